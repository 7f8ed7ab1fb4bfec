from dataclasses import replace

import numpy as np
import pytest
from helpers import build_plan
from PIL import Image

from config import Config
from utils.data.dataset import Sample
from utils.training.augmentation import Augmentation, Placement, get_plain_view

CONFIG = Config(min_size=128, max_size=256)


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    """Black images of several sizes, each with one off-center rectangle in the color channel of its class."""
    directory, samples = tmp_path_factory.mktemp("rectangles"), []
    layouts = [((200, 100), (20, 30, 80, 60)), ((90, 160), (40, 20, 85, 90)), ((700, 500), (380, 240, 660, 470))]
    for class_id, (size, box) in enumerate(layouts):
        image, path = Image.new("RGB", size), directory / f"{class_id}.png"
        image.paste(("red", "lime", "blue")[class_id], box)
        image.save(path)
        samples.append(Sample(path, *size, np.float32([box]), np.array([class_id]), np.array([False])))
    return samples


@pytest.mark.parametrize(
    "settings",
    [
        {"scale_jitter": 0.5, "colour_jitter": 0.1},
        {"flip": True},
        {"crop_size": 64, "flip": True, "scale_jitter": 0.3},
        {"mosaic": 1.0, "flip": True, "scale_jitter": 0.4},
    ],
    ids=["jitter", "flip", "crop", "mosaic"],
)
def test_boxes_follow_their_pixels(samples, settings):
    augmentation = Augmentation(CONFIG, seed=3, **settings)
    for view_number in range(45):
        index = view_number % 3
        view = augmentation.sample_view(samples, index, view_number)
        pixels, objects = view.render((0, 0, 0)), view.transform_objects()
        assert pixels.shape[:2] == view.size
        assert (np.array(view.size) <= augmentation.get_canvas_size(samples[index])).all()
        assert index in objects["class_ids"]
        ys, xs = np.mgrid[: view.size[0], : view.size[1]] + 0.5
        is_near_box = np.zeros(pixels.shape, bool)
        for (x1, y1, x2, y2), class_id in zip(objects["boxes"], objects["class_ids"], strict=True):
            depth = np.min([xs - x1, x2 - xs, ys - y1, y2 - ys], axis=0)
            assert (pixels[..., class_id][depth > 1] > 128).all()
            is_near_box[..., class_id] |= depth > -1
        assert (pixels[~is_near_box] < 128).all()


@pytest.mark.parametrize("frozen", [True, False])
def test_default_augmentation_never_mirrors(samples, frozen):
    def count_mirrored_views(**settings):
        augmentation = build_plan(**settings).build_augmentation(CONFIG, frozen)
        views = [augmentation.sample_view(samples, 0, view_number) for view_number in range(20)]
        return sum(any(placement.flip for placement in view.placements) for view in views)

    assert (count_mirrored_views(), count_mirrored_views(flip=True)) == (0, 10)


def test_view_depends_only_on_the_seed_index_and_number(samples):
    augmentation = Augmentation(CONFIG, 1, True, 0.3, 0.2, 0.5)
    views = [augmentation.sample_view(samples, 0, view_number) for view_number in range(6)]
    assert views[::-1] == [augmentation.sample_view(samples, 0, view_number) for view_number in range(5, -1, -1)]
    assert len({view.cache_key for view in views}) == 6
    assert views[0] == get_plain_view(samples[0], CONFIG)
    assert views[1] != replace(augmentation, seed=2).sample_view(samples, 0, 1)


def test_crop_ignores_barely_visible_objects_and_drops_invisible_ones(samples):
    boxes = np.float32([[10, 10, 50, 50], [98, 10, 138, 50], [150, 10, 190, 50], [20, 60, 60, 90]])
    is_crowd = np.array([False, False, False, True])
    sample = replace(samples[0], boxes=boxes, class_ids=np.arange(4), difficult=is_crowd, crowd=is_crowd)
    objects = Placement(sample, (0, 0, 100, 100), (0, 0, 200, 200), flip=True).transform_objects()
    assert objects["boxes"].tolist() == [[100, 20, 180, 100], [0, 20, 4, 100], [80, 120, 160, 180]]
    assert objects["is_ignored"].tolist() == [False, True, True] and objects["is_crowd"].tolist() == [
        False,
        False,
        True,
    ]
