"""Matches detections to ground-truth objects, by the VOC and the COCO protocol."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nets.geometry import box_areas, box_intersections, box_iou
from utils.data.dataset import Sample
from utils.detections import Detections

TRUE_POSITIVE, FALSE_POSITIVE, IGNORED = 1, 0, -1
MATCH_IOU = 0.5
COCO_IOU_THRESHOLDS = np.linspace(MATCH_IOU, 0.95, 10)
COCO_MAX_DETECTIONS = 100  # per class and image


@dataclass(frozen=True)
class CandidatePairs:
    """D detections and G objects of any number of images, and the P same-class pairs that overlap by `MATCH_IOU`.

    Detections are numbered by image and then by descending score; objects by image and then in annotation order.
    """

    scores: np.ndarray
    """(D,)"""
    class_ids: np.ndarray
    """(D,)"""
    class_ranks: np.ndarray
    """(D,) the number of higher-scoring detections of the same class and image."""
    detection_indices: np.ndarray
    """(P,)"""
    object_indices: np.ndarray
    """(P,)"""
    overlaps: np.ndarray
    """(P,) the IoU; for a crowd region, the fraction of the detection that lies inside it."""
    is_difficult: np.ndarray
    """(P,) True if the object is difficult or a crowd region."""
    is_crowd: np.ndarray
    """(P,)"""


def find_candidate_pairs(samples: Sequence[Sample], detections: Sequence[Detections]) -> CandidatePairs:
    """Collect the possible matches of one or more images. `detections[i]` belongs to `samples[i]`."""
    rows = []
    detection_offset = object_offset = 0
    for sample, image_detections in zip(samples, detections, strict=True):
        order = np.argsort(-image_detections.scores, kind="stable")
        class_ids = image_detections.class_ids[order]
        boxes, gt_boxes = image_detections.boxes[order].astype(np.float64), sample.boxes.astype(np.float64)
        overlaps = box_iou(boxes, gt_boxes)
        is_crowd = np.zeros(len(gt_boxes), bool) if sample.crowd is None else sample.crowd
        if is_crowd.any():
            areas = np.maximum(box_areas(boxes), 1e-9)
            overlaps[:, is_crowd] = box_intersections(boxes, gt_boxes[is_crowd]) / areas[:, None]
        detection_indices, object_indices = np.nonzero(
            (overlaps >= MATCH_IOU) & (class_ids[:, None] == sample.class_ids)
        )
        rows.append(
            (
                image_detections.scores[order],
                class_ids,
                _rank_within_class(class_ids),
                detection_indices + detection_offset,
                object_indices + object_offset,
                overlaps[detection_indices, object_indices],
                (sample.difficult | is_crowd)[object_indices],
                is_crowd[object_indices],
            )
        )
        detection_offset += len(boxes)
        object_offset += len(gt_boxes)
    return CandidatePairs(*map(np.concatenate, zip(*rows, strict=True)))


def match_voc(pairs: CandidatePairs) -> tuple[np.ndarray, np.ndarray]:
    """Match each detection to the object of highest IoU only; the later detections of an object are false positives.

    Returns:
        The (D,) outcomes, and the indices of the objects of the true positives. A detection is ignored if it
        matches a difficult object, or if it would be a false positive but lies inside a crowd region.
    """
    outcomes = np.full(len(pairs.scores), FALSE_POSITIVE, np.int8)
    outcomes[pairs.detection_indices[pairs.is_crowd]] = IGNORED
    order = np.lexsort((-pairs.overlaps, pairs.detection_indices))
    order = order[~pairs.is_crowd[order]]
    best_pairs = order[_mask_first_occurrences(pairs.detection_indices[order])]
    is_difficult = pairs.is_difficult[best_pairs]
    outcomes[pairs.detection_indices[best_pairs[is_difficult]]] = IGNORED
    matches = best_pairs[~is_difficult & _mask_first_occurrences(pairs.object_indices[best_pairs])]
    outcomes[pairs.detection_indices[matches]] = TRUE_POSITIVE
    return outcomes, pairs.object_indices[matches]


def match_coco(pairs: CandidatePairs) -> np.ndarray:
    """Match each detection to the best unmatched object, as pycocotools does.

    Returns:
        (10, D) outcomes, a row for each of `COCO_IOU_THRESHOLDS`.
    """
    outcomes = np.full((len(COCO_IOU_THRESHOLDS), len(pairs.scores)), FALSE_POSITIVE, np.int8)
    # A detection prefers a regular object to an ignored one, then the higher overlap, then the later annotation.
    order = np.lexsort((-pairs.object_indices, -pairs.overlaps, pairs.is_difficult, pairs.detection_indices))
    order = order[pairs.class_ranks[pairs.detection_indices[order]] < COCO_MAX_DETECTIONS]
    # A crowd region matches any number of detections, so each of its pairs gets an object index of its own.
    object_indices = np.where(pairs.is_crowd, -1 - np.arange(len(pairs.overlaps)), pairs.object_indices)
    for row, threshold in zip(outcomes, COCO_IOU_THRESHOLDS, strict=True):
        remaining = order[pairs.overlaps[order] >= threshold]
        # Greedy matching in `order`, vectorized: a pair that is first for both of its members is a match.
        while len(remaining):
            detections, objects = pairs.detection_indices[remaining], object_indices[remaining]
            is_match = _mask_first_occurrences(detections) & _mask_first_occurrences(objects)
            row[detections[is_match]] = np.where(pairs.is_difficult[remaining[is_match]], IGNORED, TRUE_POSITIVE)
            remaining = remaining[~np.isin(detections, detections[is_match]) & ~np.isin(objects, objects[is_match])]
    outcomes[:, pairs.class_ranks >= COCO_MAX_DETECTIONS] = IGNORED
    return outcomes


def _mask_first_occurrences(values: np.ndarray) -> np.ndarray:
    mask = np.zeros(len(values), bool)
    mask[np.unique(values, return_index=True)[1]] = True
    return mask


def _rank_within_class(class_ids: np.ndarray) -> np.ndarray:
    order = np.argsort(class_ids, kind="stable")
    sorted_ids = class_ids[order]
    ranks = np.empty(len(order), int)
    ranks[order] = np.arange(len(order)) - np.searchsorted(sorted_ids, sorted_ids)
    return ranks
