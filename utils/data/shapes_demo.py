"""A small dataset of drawn shapes, to try training with."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from nets.geometry import box_intersections
from utils.data.formats.voc import format_voc_xml
from utils.files import write_bytes
from utils.images import save_image

SHAPES = ("circle", "square", "triangle")
SIDE = 256
DEMO_SETTINGS = {
    "data": "demo",
    "max_minutes": 1.0,
    "min_size": SIDE,
    "num_rois": 12,
    "proposals": 32,
    "cached_views": 1,
    "coarse_until": 0.0,  # tracing a second graph would cost more than it saves
}


def draw_demo_data(directory: Path, image_count: int = 120, side: int = SIDE, seed: int = 0) -> Path:
    """Write `image_count` images of `side` x `side` pixels with VOC XML into `directory`, and return it."""
    rng = np.random.default_rng(seed)
    for index in range(image_count):
        image = Image.fromarray(rng.integers(150, 256, (4, 4, 3), np.uint8)).resize((side, side))
        image_draw, boxes = ImageDraw.Draw(image), np.zeros((0, 4))
        labels: list[str] = []
        for _ in range(4):
            size = int(rng.integers(side // 5, side // 2))
            x, y = rng.integers(0, side - size, 2).tolist()
            box = np.array([[x, y, x + size, y + size]])
            if box_intersections(box, boxes).any():
                continue
            shape, color = SHAPES[(index + len(labels)) % len(SHAPES)], tuple(rng.integers(0, 170, 3).tolist())
            right, bottom = x + size - 1, y + size - 1
            if shape == "triangle":
                image_draw.polygon([(x, bottom), (right, bottom), ((x + right) / 2, y)], color)
            else:
                (image_draw.ellipse if shape == "circle" else image_draw.rectangle)((x, y, right, bottom), color)
            boxes, labels = np.vstack([boxes, box]), [*labels, shape]
        path = save_image(image, directory / f"shapes_{index:03}.jpg")
        write_bytes(path.with_suffix(".xml"), format_voc_xml(path.name, side, side, boxes, labels))
    return directory
