"""Draws labeled boxes on an image."""

import functools
import math
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from utils.detections import Detections
from utils.visualization.colors import Color, get_class_color, get_text_color
from utils.visualization.fonts import find_font_file, load_font

MIN_FONT_SIZE = 12
CROWDED_BOX_COUNT = 30  # from this many boxes on, the labels are smaller
LINE_HEIGHT = 1.3  # in font sizes


def draw_detections(image: Image.Image, detections: Detections, font: str | None = None) -> Image.Image:
    """Draw `detections` with their labels and scores on `image` itself, and return it.

    Args:
        image: The RGB image in which they were detected, or a resized copy.
        detections: By descending score.
        font: A font file. None: a font that has the labels' characters.
    """
    texts = [f"{label} {score:.2f}" for label, score in zip(detections.labels, detections.scores, strict=True)]
    colors = [get_class_color(class_id) for class_id in detections.class_ids.tolist()]
    return draw_boxes(image, detections.rescale(*image.size).boxes, texts, colors, font)


def draw_boxes(
    image: Image.Image, boxes: np.ndarray, texts: Sequence[str], colors: Sequence[Color], font: str | None = None
) -> Image.Image:
    """Draw (N, 4) `boxes` on `image` itself, the first on top, and return it.

    Each of the N `texts` that is not empty becomes a label, inside the image and clear of the others if possible.
    """
    font_size = round(math.sqrt(image.width * image.height) / (40 if len(boxes) < CROWDED_BOX_COUNT else 60))
    font_size = max(font_size, MIN_FONT_SIZE)
    image_draw = ImageDraw.Draw(image)
    for box, color in zip(boxes[::-1].tolist(), colors[::-1], strict=True):
        image_draw.rectangle(box, outline=color, width=max(2, font_size // 7))

    padding, height = font_size // 4, round(font_size * LINE_HEIGHT)
    layout = _LabelLayout(image.size, height)
    labels = []
    for box, text, color in zip(boxes.tolist(), texts, colors, strict=True):
        # The last word is rendered apart, so that the cache holds each name and each score, not each pair of them.
        name, _, last_word = " ".join(text.split()).rpartition(" ")
        masks = [_render_text(part, font, font_size) for part in (name, last_word) if part]
        if masks:
            width = padding + sum(mask.width + padding for mask in masks)
            labels.append((*layout.allocate_position(box, width), width, masks, color))
    for left, top, width, masks, color in reversed(labels):
        image_draw.rectangle((left, top, left + width - 1, top + height - 1), fill=color)
        text_color = get_text_color(color)
        for mask in masks:
            image_draw.bitmap((left + padding, top), mask, fill=text_color)
            left += padding + mask.width
    return image


class _LabelLayout:
    """Positions labels of one height. An occupancy grid keeps the time per label constant."""

    def __init__(self, image_size: tuple[int, int], label_height: int) -> None:
        self._image_width, self._image_height = image_size
        self._label_height = label_height
        self._cell_size = max(label_height // 8, 1)
        grid_shape = (self._image_height // self._cell_size + 1, self._image_width // self._cell_size + 1)
        self._is_occupied = np.zeros(grid_shape, bool)

    def allocate_position(self, box: Sequence[float], width: int) -> tuple[int, int]:
        """Return the left and top of a label on the top or bottom edge of `box`, where it covers the least."""
        x1, y1, _, y2 = box
        height, cell_size = self._label_height, self._cell_size
        left = max(min(round(x1), self._image_width - width), 0)
        columns = slice(left // cell_size, (left + width) // cell_size)
        candidates = []
        for preferred_top in (y1 - height, y1, y2 - height, y2):
            top = max(min(round(preferred_top), self._image_height - height), 0)
            cells = self._is_occupied[top // cell_size : (top + height) // cell_size, columns]
            occupied_count = np.count_nonzero(cells)
            candidates.append((occupied_count, top, cells))
            if not occupied_count:
                break
        _, top, cells = min(candidates, key=lambda candidate: candidate[0])
        cells[:] = True
        return left, top


@functools.lru_cache(2048)
def _render_text(text: str, font_path: str | None, font_size: int) -> Image.Image:
    """Return the coverage mask of one line of text."""
    font = load_font(font_path or find_font_file(text), font_size)
    mask = Image.new("L", (max(math.ceil(font.getlength(text)), 1), round(font_size * LINE_HEIGHT)))
    ImageDraw.Draw(mask).text((0, mask.height / 2), text, 255, font, anchor="lm")
    return mask
