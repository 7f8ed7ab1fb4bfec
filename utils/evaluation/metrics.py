"""Average precision by three protocols (VOC07's 11 points, VOC2010's all points, COCO's), and operating points."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from utils.data.dataset import Sample
from utils.detections import Detections
from utils.evaluation.matching import IGNORED, TRUE_POSITIVE, find_candidate_pairs, match_coco, match_voc

SCORING_CONFIDENCE = 0.01
"""The confidence at which to detect for AP, which needs the whole precision-recall curve."""
VOC07_RECALLS = np.arange(11) / 10
COCO_RECALLS = np.linspace(0, 1, 101)
UNTUNED_CONFIDENCE = 0.5  # when there is no true positive to tune on
F1_TOLERANCE_RANGE = (0.005, 0.1)  # as fractions of the maximum
F1_TOLERANCE_ERRORS = 1.5  # with N objects, one more error lowers F1 by about 1 / (2 N)


@dataclass(frozen=True)
class PrecisionRecallCurve:
    """The D scored detections of one class, by descending score."""

    scores: np.ndarray
    is_true_positive: np.ndarray
    object_count: int

    @property
    def precision(self) -> np.ndarray:
        """(D,) the precision of the first 1, 2, ... detections."""
        return np.cumsum(self.is_true_positive) / np.arange(1, len(self.scores) + 1)

    @property
    def recall(self) -> np.ndarray:
        """(D,) the recall of the first 1, 2, ... detections."""
        return np.cumsum(self.is_true_positive) / max(self.object_count, 1)

    def compute_area(self) -> float:
        """Return the area under the interpolated curve."""
        return float(np.sum(np.diff(self.recall, prepend=0) * self._interpolate_precision()))

    def compute_sampled_precision(self, recalls: np.ndarray) -> float:
        """Return the mean of the interpolated precision at `recalls`."""
        return float(np.append(self._interpolate_precision(), 0)[np.searchsorted(self.recall, recalls)].mean())

    def _interpolate_precision(self) -> np.ndarray:
        """Return the highest precision at each recall or a higher one."""
        return np.maximum.accumulate(self.precision[::-1])[::-1]


@dataclass(frozen=True)
class ClassMetrics:
    """One class's AP by each protocol, as fractions, and its curve at IoU 0.5."""

    object_count: int
    voc07: float
    all_point: float
    coco: float
    curve: PrecisionRecallCurve


@dataclass(frozen=True)
class OperatingPoint:
    """Precision, recall and F1, as fractions, of the detections that score above `confidence`, at IoU 0.5."""

    confidence: float
    precision: float
    recall: float
    f1: float


def compute_class_metrics(
    samples: Sequence[Sample], detections: Sequence[Detections], labeled_class_ids: Iterable[int] = ()
) -> dict[int, ClassMetrics]:
    """Score `detections[i]` against `samples[i]`. Difficult objects and crowd regions count neither for nor against.

    Args:
        samples: The ground truth.
        detections: The detections above `SCORING_CONFIDENCE`, with the same class ids.
        labeled_class_ids: The classes that the dataset labels in any split. One that has no object in `samples` gets
            an entry with `object_count` 0: its detections are false positives in an operating point, and mAP skips it.

    Returns:
        An entry for each class id that has objects, and for each of `labeled_class_ids`. Detections of other classes
        are not scored, since the images may well hold unlabeled objects of a class that the dataset never labels.
    """
    if not samples:
        return {}
    pairs = find_candidate_pairs(samples, detections)
    voc_outcomes, _ = match_voc(pairs)
    coco_outcomes = match_coco(pairs)
    gt_class_ids = np.concatenate([sample.class_ids[~sample.difficult] for sample in samples])
    order = np.argsort(-pairs.scores, kind="stable")
    sorted_class_ids = pairs.class_ids[order]

    class_metrics = {}
    for class_id in sorted({*gt_class_ids.tolist(), *map(int, labeled_class_ids)}):
        indices = order[sorted_class_ids == class_id]
        scores, object_count = pairs.scores[indices], int(np.count_nonzero(gt_class_ids == class_id))
        curve = _build_curve(scores, voc_outcomes[indices], object_count)
        coco_curves = (_build_curve(scores, outcomes, object_count) for outcomes in coco_outcomes[:, indices])
        class_metrics[class_id] = ClassMetrics(
            object_count=object_count,
            voc07=curve.compute_sampled_precision(VOC07_RECALLS),
            all_point=curve.compute_area(),
            coco=float(np.mean([coco_curve.compute_sampled_precision(COCO_RECALLS) for coco_curve in coco_curves])),
            curve=curve,
        )
    return class_metrics


def compute_map(class_metrics: Mapping[int, ClassMetrics], ap_protocol: str = "all_point") -> float:
    """Return the mean AP, in percent, of the classes that have objects. `ap_protocol` is voc07, all_point or coco."""
    values = [getattr(metrics, ap_protocol) for metrics in class_metrics.values() if metrics.object_count]
    return 100 * float(np.mean(values)) if values else 0.0


def compute_operating_point(class_metrics: Mapping[int, ClassMetrics], confidence: float) -> OperatingPoint:
    """Pool the objects of all of `class_metrics`, and score the detections above `confidence`."""
    curve = _pool_curves(class_metrics)
    is_true_positive = curve.is_true_positive[curve.scores > confidence]
    true_positive_count, detection_count = int(is_true_positive.sum()), len(is_true_positive)
    return OperatingPoint(
        confidence=confidence,
        precision=true_positive_count / max(detection_count, 1),
        recall=true_positive_count / max(curve.object_count, 1),
        f1=2 * true_positive_count / max(detection_count + curve.object_count, 1),
    )


def find_best_operating_point(class_metrics: Mapping[int, ClassMetrics], exact: bool = False) -> OperatingPoint:
    """Find the one confidence with the best pooled F1.

    On few objects, the maximum itself is often a narrow interval that does not generalize. So this takes the
    midpoint of the widest interval of confidences in which F1 is within about one error of the maximum.
    With `exact`, F1 must be the maximum itself.
    """
    curve = _pool_curves(class_metrics)
    if not curve.is_true_positive.any():
        return compute_operating_point(class_metrics, UNTUNED_CONFIDENCE)
    # Every confidence in [bounds[i + 1], bounds[i]) keeps the same detection_counts[i] detections.
    distinct_scores, score_counts = np.unique(curve.scores, return_counts=True)
    lowest_confidence = SCORING_CONFIDENCE if distinct_scores[0] > SCORING_CONFIDENCE else 0.0
    bounds = np.append(distinct_scores[::-1].astype(float), lowest_confidence)
    detection_counts = np.cumsum(score_counts[::-1])
    f1 = 2 * np.cumsum(curve.is_true_positive)[detection_counts - 1] / (detection_counts + curve.object_count)

    tolerance = 0 if exact else np.clip(F1_TOLERANCE_ERRORS / (2 * curve.object_count), *F1_TOLERANCE_RANGE)
    is_near_best = f1 >= f1.max() * (1 - tolerance)
    starts, ends = np.flatnonzero(np.diff(is_near_best, prepend=False, append=False)).reshape(-1, 2).T
    widest = np.argmax(bounds[starts] - bounds[ends])
    upper, lower = float(bounds[starts[widest]]), float(bounds[ends[widest]])
    midpoint = (lower + upper) / 2
    rounded_values = (round(midpoint, digits) for digits in range(2, 6))
    confidence = next((value for value in rounded_values if lower + 1e-6 < value < upper - 1e-6), midpoint)
    return compute_operating_point(class_metrics, confidence)


def _build_curve(sorted_scores: np.ndarray, outcomes: np.ndarray, object_count: int) -> PrecisionRecallCurve:
    is_scored = outcomes != IGNORED
    return PrecisionRecallCurve(sorted_scores[is_scored], outcomes[is_scored] == TRUE_POSITIVE, object_count)


def _pool_curves(class_metrics: Mapping[int, ClassMetrics]) -> PrecisionRecallCurve:
    curves = [metrics.curve for metrics in class_metrics.values()]
    scores = np.concatenate([np.zeros(0, np.float32), *(curve.scores for curve in curves)])
    is_true_positive = np.concatenate([np.zeros(0, bool), *(curve.is_true_positive for curve in curves)])
    order = np.argsort(-scores, kind="stable")
    return PrecisionRecallCurve(scores[order], is_true_positive[order], sum(curve.object_count for curve in curves))
