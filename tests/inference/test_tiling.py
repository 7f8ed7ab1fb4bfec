import itertools

import numpy as np
import pytest
from PIL import Image

from utils.detections import Detections
from utils.images import load_image
from utils.inference.tiling import detect_in_tiles


def detect_gray_levels(tile):
    """A fake detector: the box of the visible part of each red level, unless it is tiny relative to the tile."""
    levels = np.asarray(tile.image.getchannel("R"))
    boxes = [Image.fromarray(levels == level).getbbox() for level in np.flatnonzero(np.bincount(levels.ravel()))[1:]]
    boxes = np.float32([box for box in boxes if box[2] - box[0] > tile.width / 40]).reshape(-1, 4)
    scores = np.random.default_rng(int(levels.sum())).uniform(0.6, 1, len(boxes)).astype(np.float32)
    return Detections(boxes, scores, np.zeros(len(boxes), int), ("square",), tile.width, tile.height)


@pytest.mark.parametrize("seed", range(4))
def test_tiles_neither_duplicate_nor_truncate_boxes(seed):
    rng, canvas, expected_boxes = np.random.default_rng(seed), Image.new("RGB", (1500, 1000)), []
    for level, (x, y) in enumerate(itertools.product(range(0, 1500, 250), range(0, 1000, 250)), 1):
        side = rng.choice([12, 40, 90, 200])
        left, top = x + rng.integers(250 - side), y + rng.integers(250 - side)
        expected_boxes.append([left, top, left + side, top + side])
        canvas.paste((level, 0, 0), expected_boxes[-1])
    detections = detect_in_tiles(load_image(canvas), 200, detect_gray_levels, 0.3)
    assert sorted(detections.boxes.tolist()) == sorted(expected_boxes)
    assert (np.diff(detections.scores) <= 0).all()
    assert len(detect_gray_levels(load_image(canvas))) < len(expected_boxes)


def test_image_without_objects():
    detections = detect_in_tiles(load_image(Image.new("RGB", (700, 300))), 200, detect_gray_levels, 0.3)
    assert (detections.boxes.shape, detections.width, detections.height) == ((0, 4), 700, 300)
