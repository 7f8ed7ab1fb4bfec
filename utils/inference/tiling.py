"""Detects small objects in a large image by running the detector on overlapping tiles.

An object that a tile border truncates is complete in the next tile, if it is smaller than their overlap. Larger
objects are left to tiles of twice the size, and so on up to the whole image.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from nets.geometry import box_areas, box_intersections, box_sizes
from utils.detections import Detections
from utils.images import DecodedImage

TILE_OVERLAP = 1 / 3
MIN_IMAGE_TO_TILE_RATIO = 1.5  # larger tiles differ too little from the whole image
BORDER_MARGIN = 0.015  # a box within this fraction of the tile size from an inner border is treated as truncated
SMALL_OBJECT_FRACTION = 0.08  # of the tile size; for a smaller object, the box from a finer tile is preferred
FRAGMENT_CONTAINMENT = 0.8  # a fragment has more than this fraction of its area inside the complete object's box
FRAGMENT_MAX_VISIBILITY = 0.9  # its tile contains less than this fraction of that box
FRAGMENT_MAX_SCORE_RATIO = 2  # and its score is less than this multiple of that box's
GRID_CELLS_PER_TILE = 2


def _compute_spans(length: int, tile_size: int) -> list[tuple[int, int]]:
    span_count = 1 + max(math.ceil((length - tile_size) / (tile_size * (1 - TILE_OVERLAP))), 0)
    starts = np.linspace(0, max(length - tile_size, 0), span_count).astype(int).tolist()
    return [(start, min(start + tile_size, length)) for start in starts]


def iterate_tile_windows(width: int, height: int, tile_size: int) -> Iterator[tuple[int, int, int, int]]:
    """Yield the x1, y1, x2, y2 of the tiles of `tile_size`, of twice that size and so on, then the whole image."""
    while tile_size * MIN_IMAGE_TO_TILE_RATIO <= max(width, height):
        for (y1, y2), (x1, x2) in itertools.product(
            _compute_spans(height, tile_size), _compute_spans(width, tile_size)
        ):
            yield x1, y1, x2, y2
        tile_size *= 2
    yield 0, 0, width, height


def detect_in_tiles(
    image: DecodedImage, tile_size: int, detect: Callable[[DecodedImage], Detections], nms_iou: float
) -> Detections:
    """Run `detect` on every tile, and merge the results.

    Args:
        image: An image that was decoded at its full size.
        tile_size: The side of the smallest tiles, in pixels.
        detect: Returns the detections of one tile, in the tile's coordinates.
        nms_iou: Boxes of one class from different tiles are duplicates above this IoU.
    """
    image_window = (0, 0, image.width, image.height)
    tile_results, windows, scale_weights = [], [], []
    for window in iterate_tile_windows(image.width, image.height, tile_size):
        tile = image.image if window == image_window else image.image.crop(window)
        detections = detect(DecodedImage(tile, *tile.size))
        detections = replace(detections, boxes=detections.boxes + np.array(window[:2] * 2, np.float32))
        near_border_mask = np.abs(detections.boxes - window) < BORDER_MARGIN * max(tile.size)
        detections = detections.select(~(near_border_mask & np.not_equal(window, image_window)).any(axis=1))
        relative_sizes = box_sizes(detections.boxes).max(axis=1) / max(tile.size)
        tile_results.append(detections)
        windows += [window] * len(detections)
        scale_weights.append(np.minimum(relative_sizes / SMALL_OBJECT_FRACTION, 1))

    candidates = replace(
        tile_results[-1],  # the whole image, which has the size and the classes
        boxes=np.concatenate([result.boxes for result in tile_results]),
        scores=np.concatenate([result.scores for result in tile_results]),
        class_ids=np.concatenate([result.class_ids for result in tile_results]),
        best_score=max(result.best_score for result in tile_results),
    )
    merge_scores = candidates.scores * np.concatenate(scale_weights)
    cell_size = tile_size / GRID_CELLS_PER_TILE
    indices = _merge_tiles(candidates, np.array(windows).reshape(-1, 4), merge_scores, nms_iou, cell_size)
    return candidates.select(indices[np.argsort(-candidates.scores[indices], kind="stable")])


def _find_overlapping_pairs(candidates: Detections, cell_size: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the (P,) first and second indices of the intersecting pairs of one class, sorted by the first.

    Only boxes that share a grid cell are compared, so the time is linear in the image's area.
    """
    cells = defaultdict(list)
    cell_ranges = (candidates.boxes // cell_size).astype(int).tolist()
    for index, (class_id, (x1, y1, x2, y2)) in enumerate(zip(candidates.class_ids.tolist(), cell_ranges, strict=True)):
        for cell in itertools.product([class_id], range(x1, x2 + 1), range(y1, y2 + 1)):
            cells[cell].append(index)
    pair_keys = [np.zeros(0, int)]
    for indices in (np.array(members) for members in cells.values() if len(members) > 1):
        rows, columns = np.nonzero(box_intersections(candidates.boxes[indices], candidates.boxes[indices]))
        pair_keys.append(indices[rows] * len(candidates) + indices[columns])
    return np.divmod(np.unique(np.concatenate(pair_keys)), max(len(candidates), 1))


def _compute_paired_intersections(boxes_a: np.ndarray, boxes_b: np.ndarray) -> np.ndarray:
    sizes = np.minimum(boxes_a[:, 2:], boxes_b[:, 2:]) - np.maximum(boxes_a[:, :2], boxes_b[:, :2])
    return sizes.clip(0).prod(axis=1)


def _merge_tiles(
    candidates: Detections, windows: np.ndarray, merge_scores: np.ndarray, nms_iou: float, cell_size: float
) -> np.ndarray:
    """Return the indices that remain after greedy removal of duplicates and of fragments of larger objects.

    Args:
        candidates: The D detections of all tiles, in image coordinates.
        windows: (D, 4) the tile of each.
        merge_scores: (D,) their priority.
        nms_iou: The IoU above which two boxes are duplicates.
        cell_size: The side of the spatial index's cells, in pixels.
    """
    boxes, scores, areas = candidates.boxes, candidates.scores, box_areas(candidates.boxes)
    first, second = _find_overlapping_pairs(candidates, cell_size)
    cross_tile_mask = (windows[first] != windows[second]).any(axis=1)
    first, second = first[cross_tile_mask], second[cross_tile_mask]

    intersections = _compute_paired_intersections(boxes[first], boxes[second])
    is_duplicate = intersections > nms_iou * (areas[first] + areas[second] - intersections)
    is_contained = intersections > FRAGMENT_CONTAINMENT * areas[first]
    visible_areas = _compute_paired_intersections(windows[first], boxes[second])
    exceeds_tile = visible_areas < FRAGMENT_MAX_VISIBILITY * areas[second]
    is_fragment = is_contained & exceeds_tile & (scores[first] < FRAGMENT_MAX_SCORE_RATIO * scores[second])

    keep_mask = np.ones(len(candidates), bool)
    offsets = np.searchsorted(first, np.arange(len(candidates) + 1)).tolist()
    for index in np.argsort(-merge_scores, kind="stable").tolist():
        if not keep_mask[index]:
            continue
        pairs = slice(offsets[index], offsets[index + 1])
        if keep_mask[second[pairs][is_fragment[pairs]]].any():
            keep_mask[index] = False
        else:
            keep_mask[second[pairs][is_duplicate[pairs]]] = False
    return np.flatnonzero(keep_mask)
