"""Box and size arithmetic that the graph and the data tools share: `ops` is numpy or tensorflow."""

from types import ModuleType
from typing import Any

import numpy as np

from config import Config

Array = Any
MIN_SIDE = 32  # a thin strip is stretched to this, so that every stage has cells to work on


def get_resized_size(height: Array, width: Array, config: Config, ops: ModuleType = np) -> tuple[Array, Array]:
    """The (height, width) at which the network sees an image."""
    short, long = ops.minimum(height, width), ops.maximum(height, width)

    def resize_side(side: Array) -> Array:
        fitted = ops.minimum(side * config.min_size // short, side * config.max_size // long)
        return ops.maximum(fitted, MIN_SIDE)

    return resize_side(height), resize_side(width)


def box_sizes(boxes: Array) -> Array:
    """(..., 4) -> (..., 2) widths and heights."""
    return boxes[..., 2:] - boxes[..., :2]


def box_centers(boxes: Array) -> Array:
    """(..., 4) -> (..., 2)."""
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def box_areas(boxes: Array) -> Array:
    """(..., 4) -> (...)."""
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def box_intersections(boxes_a: Array, boxes_b: Array, ops: ModuleType = np) -> Array:
    """(..., P, 4), (..., Q, 4) -> (..., P, Q) intersection areas."""

    def compute_overlap(axis: int) -> Array:
        start = ops.maximum(ops.expand_dims(boxes_a[..., axis], -1), ops.expand_dims(boxes_b[..., axis], -2))
        end = ops.minimum(ops.expand_dims(boxes_a[..., axis + 2], -1), ops.expand_dims(boxes_b[..., axis + 2], -2))
        return ops.maximum(end - start, 0.0)

    return compute_overlap(0) * compute_overlap(1)


def box_iou(boxes_a: Array, boxes_b: Array, ops: ModuleType = np) -> Array:
    """(..., P, 4), (..., Q, 4) -> (..., P, Q) intersection over union."""
    intersection = box_intersections(boxes_a, boxes_b, ops)
    union = ops.expand_dims(box_areas(boxes_a), -1) + ops.expand_dims(box_areas(boxes_b), -2) - intersection
    return intersection / ops.maximum(union, 1e-9)


def box_ioa(boxes_a: Array, boxes_b: Array, ops: ModuleType = np) -> Array:
    """(..., P, 4), (..., Q, 4) -> (..., P, Q) intersection over the area of the box from `boxes_a`."""
    return box_intersections(boxes_a, boxes_b, ops) / ops.expand_dims(ops.maximum(box_areas(boxes_a), 1e-6), -1)


def get_anchor_shapes(config: Config) -> np.ndarray:
    """(anchors per cell, 2) widths and heights; the ratio is the outer loop."""
    ratios = np.array(config.anchor_box_ratios, np.float32)
    scales = np.array(config.anchor_box_scales, np.float32)
    return (ratios[:, None, :] * scales[None, :, None]).reshape(-1, 2)
