import functools
import itertools
from dataclasses import replace

import numpy as np
import pytest
from helpers import detections
from PIL import Image, ImageCms

from config import TrainConfig
from utils.data.dataset import Sample, ValidationIssue
from utils.data.load import load_splits
from utils.evaluation.error_analysis import analyze_errors
from utils.evaluation.metrics import compute_class_metrics
from utils.visualization import image_grids
from utils.visualization.boxes import draw_boxes, draw_detections
from utils.visualization.colors import PALETTE, get_class_color
from utils.visualization.fonts import find_font_file, load_font
from utils.visualization.plots import plot_confusion, plot_precision_recall, plot_training

VOC_COOCCURRING_IDS = (1, 6, 8, 10, 12, 13, 14)  # bicycle, car, chair, diningtable, horse, motorbike, person
SPECIAL_CLASSES = ("$\\frac{$", "_猫 dog", "two\nlines")


@pytest.fixture(scope="module")
def dataset(synthetic_dataset):
    return load_splits(TrainConfig(data=str(synthetic_dataset)))


@pytest.fixture
def saved_grids(monkeypatch):
    """The captions, title and legend of each grid that is saved."""
    calls, save_grid = [], image_grids._save_grid

    def record_call(cells, title, legend, path):
        calls.append(([caption for _, caption in cells], title, dict(legend)))
        return save_grid(cells, title, legend, path)

    monkeypatch.setattr(image_grids, "_save_grid", record_call)
    return calls


@functools.cache
def convert_to_lab(color):
    profiles = ImageCms.createProfile("sRGB"), ImageCms.createProfile("LAB")
    lab = ImageCms.profileToProfile(Image.new("RGB", (1, 1), color), *profiles, outputMode="LAB")
    return np.multiply(lab.getpixel((0, 0)), (100 / 255, 1, 1))


def compute_color_distance(class_id_a, class_id_b):
    """Return the CIE76 distance of two classes' colors. About 2 is just noticeable."""
    return np.linalg.norm(convert_to_lab(get_class_color(class_id_a)) - convert_to_lab(get_class_color(class_id_b)))


def count_pixels(image, color, tolerance=0):
    return (np.abs(np.asarray(image.convert("RGB"), int) - color) <= tolerance).all(axis=2).sum()


def predict_exactly(sample, classes, score=0.9):
    return detections(sample.boxes, [score] * len(sample.boxes), sample.class_ids, classes, (128, 128))


@pytest.mark.parametrize(
    ("pairs", "min_distance"),
    [
        (list(itertools.combinations(range(5), 2)), 60),
        (list(itertools.combinations(VOC_COOCCURRING_IDS, 2)), 50),
        ([(14, class_id) for class_id in range(20) if class_id != 14], 40),
        (list(itertools.pairwise(range(2 * len(PALETTE)))), 40),
        (list(itertools.combinations(range(20), 2)), 25),
    ],
)
def test_class_colors_are_distinct(pairs, min_distance):
    assert min(compute_color_distance(*pair) for pair in pairs) > min_distance


def test_label_at_the_corner_stays_inside_the_image():
    images = [
        draw_detections(Image.new("RGB", (300, 200)), detections([box], [0.9], [1], size=(300, 200)))
        for box in ([299, 0, 300, 1], [100, 100, 101, 101])
    ]
    corner_count, center_count = (count_pixels(image, get_class_color(1)) for image in images)
    assert corner_count == pytest.approx(center_count, abs=12)
    assert corner_count > 300


def test_labels_of_coincident_boxes_do_not_overlap():
    colors = [get_class_color(class_id) for class_id in range(4)]
    image = draw_boxes(Image.new("RGB", (400, 300)), np.array([[50.0, 50, 200, 200]] * 4), ["label"] * 4, colors)
    assert all(count_pixels(image, color) > 200 for color in colors)


@pytest.mark.parametrize("size", [(1, 1), (5, 400), (400, 5)])
def test_image_smaller_than_a_label_is_drawn(size):
    image = draw_detections(Image.new("RGB", size), detections([[0, 0, *size]], [0.9], size=size))
    assert count_pixels(image, get_class_color(0))


def test_detections_are_rescaled_to_the_image():
    image = draw_detections(Image.new("RGB", (250, 250)), detections([[100, 100, 400, 400]], [0.9]))
    assert image.getpixel((200, 150)) == get_class_color(0)


@pytest.mark.parametrize("pair", ["猫狗", "あい", "개말", "жя", "אב"])
def test_font_has_distinct_glyphs(pair):
    first, second = (bytes(load_font(find_font_file(pair), 20).getmask(character)) for character in pair)
    assert first != second and any(first)


def test_sample_grid_starts_with_images_that_have_issues(dataset, saved_grids, tmp_path):
    image_path = dataset.splits["val"][0].image
    issues = [
        ValidationIssue("unrelated", tmp_path),
        ValidationIssue("box clipped", tmp_path / "a.xml", "", image_path),
    ]
    path = image_grids.draw_samples(replace(dataset, issues=issues, classes=SPECIAL_CLASSES), tmp_path / "grid.png")
    captions, _, legend = saved_grids[0]
    assert captions[0] == [image_path.name, "box clipped"]
    assert legend == {name: get_class_color(class_id) for class_id, name in enumerate(SPECIAL_CLASSES)}
    assert all(count_pixels(Image.open(path), color) > 500 for color in legend.values())


def test_prediction_grid_applies_the_confidence(dataset, saved_grids, tmp_path):
    samples = dataset.splits["train"]
    predictions = [predict_exactly(sample, dataset.classes, score=0.3) for sample in samples]
    for confidence in (0.2, 0.4):
        image_grids.draw_predictions(samples, predictions, confidence, tmp_path / "grid.jpg")
    assert list(saved_grids[0][2]) == ["ground truth", *dataset.classes]
    assert list(saved_grids[1][2]) == ["ground truth"]
    assert "above 0.4" in saved_grids[1][1]


def test_error_grid_shows_scores_and_explains_colors(dataset, saved_grids, tmp_path):
    sample = dataset.splits["train"][0]
    predictions = predict_exactly(sample, dataset.classes)
    predictions = replace(predictions, class_ids=(predictions.class_ids + 1) % 3)
    path = image_grids.draw_errors(analyze_errors([sample], [predictions], 0.5, range(3)), 0.5, tmp_path / "grid.png")
    captions, _, legend = saved_grids[0]
    assert captions[0][1].startswith("false negative: wrong class") and "0.90" in captions[0][1]
    assert [name.split(" (")[0] for name in legend] == ["false negative", "false positive", "ground truth"]
    assert all(count_pixels(Image.open(path), color) > 500 for color in legend.values())


def test_error_grid_enlarges_a_small_object(tmp_path):
    image = Image.new("RGB", (3000, 2000))
    image.paste((0, 255, 0), (2980, 1000, 3000, 1020))
    image.save(tmp_path / "large.jpg")
    ground_truth = Sample(
        tmp_path / "large.jpg", 3000, 2000, np.array([[2980.0, 1000, 3000, 1020]]), np.array([0]), np.array([False])
    )
    errors = analyze_errors([ground_truth], [detections([], [])], 0.5, {0})
    grid = np.asarray(Image.open(image_grids.draw_errors(errors, 0.5, tmp_path / "grid.png")), int)
    rows, columns = np.nonzero((np.abs(grid - (0, 255, 0)) < 40).all(axis=2))
    assert np.ptp(rows) > 35 and np.ptp(columns) > 35  # 3 pixels in a thumbnail of the whole image
    assert (grid[rows.min() - 3 : rows.min(), round(columns.mean())] == image_grids.FALSE_NEGATIVE_COLOR).all(1).any()


def test_error_grid_without_errors_says_so(dataset, saved_grids, tmp_path):
    sample = dataset.splits["train"][0]
    errors = analyze_errors([sample], [predict_exactly(sample, dataset.classes)], 0.5, range(3))
    assert image_grids.draw_errors(errors, 0.5, tmp_path / "grid.jpg").is_file()
    assert saved_grids[0][1] == "No errors at confidence 0.5."


@pytest.mark.filterwarnings("error::UserWarning")
def test_plots_treat_class_names_as_plain_text(dataset, tmp_path):
    samples = dataset.splits["train"]
    predictions = [predict_exactly(sample, SPECIAL_CLASSES) for sample in samples]
    confusion = analyze_errors(samples, predictions, 0.5, range(3)).confusion
    for path in (
        plot_precision_recall(compute_class_metrics(samples, predictions), SPECIAL_CLASSES, 0.5, tmp_path / "a.png"),
        plot_confusion(confusion, SPECIAL_CLASSES, 0.5, tmp_path / "b.png"),
    ):
        assert count_pixels(Image.open(path), (0, 0, 0), tolerance=60) > 500


def test_training_plot_skips_missing_values(tmp_path):
    log = [{"epoch": 1, "loss": 2.0}, {"epoch": 2, "loss": 1.0, "val_map": 50.0, "val_loss": None}]
    validation_color = (255, 127, 14)
    assert count_pixels(Image.open(plot_training(log, tmp_path / "a.png")), validation_color) > 20
    assert count_pixels(Image.open(plot_training([], tmp_path / "b.png")), validation_color) == 0
