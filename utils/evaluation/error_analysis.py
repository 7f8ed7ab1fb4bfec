"""Lists a model's false negatives and false positives at one confidence, each with its cause."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from nets.geometry import box_areas, box_iou
from utils.data.dataset import Sample
from utils.detections import Detections
from utils.evaluation.matching import FALSE_POSITIVE, MATCH_IOU, TRUE_POSITIVE, find_candidate_pairs, match_voc

MIN_LOCALIZATION_IOU = 0.1  # a false positive that overlaps an object of its class less than this is on background

BACKGROUND = "background"
DUPLICATE = "duplicate"
LOCALIZATION_ERROR = "localization error"
LOW_SCORE = "low score"
NOT_DETECTED = "not detected"
WRONG_CLASS = "wrong class"


@dataclass(frozen=True)
class DetectionError:
    """A false negative, whose `box` is the object's, or a false positive, whose `box` is the detection's.

    The other fields describe the object and the detection that explain `cause`; they are None if there is none.
    """

    sample: Sample
    box: np.ndarray
    cause: str
    true_label: str | None = None
    predicted_label: str | None = None
    score: float | None = None
    iou: float | None = None


@dataclass(frozen=True)
class ErrorAnalysis:
    """The errors of a set of images."""

    confusion: np.ndarray
    """(K + 1, K + 1) counts, by true class and then predicted class. The last index is the background."""
    false_negatives: list[DetectionError]
    """By descending area as a fraction of the image; those with a low score come last."""
    false_positives: list[DetectionError]
    """By descending score."""


def analyze_errors(
    samples: Sequence[Sample], detections: Sequence[Detections], confidence: float, labeled_class_ids: Collection[int]
) -> ErrorAnalysis:
    """Find the errors at `confidence` by the VOC protocol.

    Detections below `confidence`, or of a class outside `labeled_class_ids`, only explain false negatives.
    """
    background_index = len(detections[0].classes)
    confusion = np.zeros((background_index + 1, background_index + 1), int)
    false_negatives, false_positives = [], []
    for sample, candidates in zip(samples, detections, strict=True):
        candidates = candidates.select(np.argsort(-candidates.scores, kind="stable"))
        positives = candidates.select(candidates.scores > confidence)
        outcomes, matched_objects = match_voc(find_candidate_pairs([sample], [positives]))
        true_positive_ids = positives.class_ids[outcomes == TRUE_POSITIVE]
        np.add.at(confusion, (true_positive_ids, true_positive_ids), 1)
        is_missed = ~sample.difficult
        is_missed[matched_objects] = False

        iou = box_iou(candidates.boxes, sample.boxes)
        is_unpaired = is_missed.copy()  # an object is counted once in the confusion matrix
        for index in np.flatnonzero(outcomes == FALSE_POSITIVE).tolist():
            class_id = int(candidates.class_ids[index])
            if class_id in labeled_class_ids:
                false_positives.append(_explain_false_positive(sample, candidates, index, iou[index]))
            confusion_iou = iou[index] * (is_unpaired & (sample.class_ids != class_id))
            if confusion_iou.max(initial=0) >= MATCH_IOU:
                is_unpaired[confusion_iou.argmax()] = False
                confusion[sample.class_ids[confusion_iou.argmax()], class_id] += 1
            elif class_id in labeled_class_ids:
                confusion[background_index, class_id] += 1
        np.add.at(confusion[:, background_index], sample.class_ids[is_unpaired], 1)

        is_false_positive = np.zeros(len(candidates), bool)
        is_false_positive[: len(positives)] = outcomes == FALSE_POSITIVE
        is_low_score = np.arange(len(candidates)) >= len(positives)
        for index in np.flatnonzero(is_missed).tolist():
            error = _explain_false_negative(sample, index, candidates, iou[:, index], is_false_positive, is_low_score)
            false_negatives.append(error)

    false_negatives.sort(key=lambda error: (error.cause == LOW_SCORE, -_compute_area_fraction(error)))
    false_positives.sort(key=lambda error: -(error.score or 0))
    return ErrorAnalysis(confusion, false_negatives, false_positives)


def _explain_false_positive(sample: Sample, detections: Detections, index: int, iou: np.ndarray) -> DetectionError:
    """Find the cause of detection `index`, whose (G,) IoUs with the objects are `iou`."""
    box, score = detections.boxes[index], float(detections.scores[index])
    label = detections.classes[detections.class_ids[index]]
    is_same_class = sample.class_ids == detections.class_ids[index]
    for cause, object_mask in (
        (DUPLICATE, is_same_class & (iou >= MATCH_IOU)),
        (WRONG_CLASS, ~is_same_class & (iou >= MATCH_IOU)),
        (LOCALIZATION_ERROR, is_same_class & (iou >= MIN_LOCALIZATION_IOU)),
    ):
        if object_mask.any():
            object_index = (iou * object_mask).argmax()
            true_label = detections.classes[sample.class_ids[object_index]]
            return DetectionError(sample, box, cause, true_label, label, score, float(iou[object_index]))
    return DetectionError(sample, box, BACKGROUND, predicted_label=label, score=score)


def _explain_false_negative(
    sample: Sample,
    index: int,
    detections: Detections,
    iou: np.ndarray,
    is_false_positive: np.ndarray,
    is_low_score: np.ndarray,
) -> DetectionError:
    """Find the cause of missing object `index`. The three arrays are (D,), for `detections` by descending score."""
    box, true_label = sample.boxes[index], detections.classes[sample.class_ids[index]]
    is_same_class = detections.class_ids == sample.class_ids[index]
    for cause, detection_mask in (
        (WRONG_CLASS, is_false_positive & ~is_same_class & (iou >= MATCH_IOU)),
        (LOW_SCORE, is_low_score & is_same_class & (iou >= MATCH_IOU)),
        (LOCALIZATION_ERROR, is_false_positive & is_same_class & (iou >= MIN_LOCALIZATION_IOU)),
    ):
        if detection_mask.any():
            best_index = detection_mask.argmax()
            label, score = detections.classes[detections.class_ids[best_index]], float(detections.scores[best_index])
            return DetectionError(sample, box, cause, true_label, label, score, float(iou[best_index]))
    return DetectionError(sample, box, NOT_DETECTED, true_label)


def _compute_area_fraction(error: DetectionError) -> float:
    return float(box_areas(error.box)) / (error.sample.width * error.sample.height)
