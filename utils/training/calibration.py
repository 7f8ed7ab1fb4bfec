"""Measures a model's `Calibration` on validation images: its thresholds, and its int8 activation ranges."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np
import tensorflow as tf

from nets.detector import Detector
from nets.geometry import box_iou
from utils.data.dataset import Sample
from utils.evaluation.metrics import find_best_operating_point
from utils.training.augmentation import get_plain_view
from utils.training.validation import DEFAULT_NMS_IOU, RawPredictions, Scorer, ValidationMetrics
from utils.weights.checkpoint import Calibration, Checkpoint

Ranges = dict[str, tuple[float, float]]
CANDIDATE_VALUES = {"objectness_exponent": (0.0, 0.5, 1.0), "nms_iou": (DEFAULT_NMS_IOU, 0.4, 0.3)}
MIN_MAP_GAIN = 0.3  # points, for a later candidate to replace an earlier one
MIN_F1_GAIN, MAX_MAP_DROP = 0.005, 1.0  # for class-agnostic NMS to be turned on
OBJECTNESS_QUANTILE, OBJECTNESS_MARGIN = 0.03, 0.7
OBJECTNESS_THRESHOLD_RANGE = (0.02, 0.2)
BACKBONE_RANGE_IMAGE_COUNT = 6


def estimate_objectness_threshold(predictions: Iterable[RawPredictions]) -> float:
    """Return a threshold that is well below the best proposal of nearly every object."""
    best_objectness = []
    for sample, (height, width), (rois, objectness, *_) in predictions:
        boxes = sample.boxes[~sample.difficult] * np.tile([width / sample.width, height / sample.height], 2)
        best_objectness += ((box_iou(boxes, rois) >= 0.5) * objectness).max(axis=1, initial=0).tolist()
    proposed = [value for value in best_objectness if value > 0] or [0.0]
    return float(np.clip(OBJECTNESS_MARGIN * np.quantile(proposed, OBJECTNESS_QUANTILE), *OBJECTNESS_THRESHOLD_RANGE))


def calibrate_thresholds(
    checkpoint: Checkpoint, predictions: Sequence[RawPredictions], scorer: Scorer, try_class_agnostic: bool
) -> tuple[Checkpoint, ValidationMetrics]:
    """Choose the objectness threshold, the rescoring, the NMS and the confidence. Also return their metrics."""
    config = checkpoint.config
    options = {"objectness_threshold": estimate_objectness_threshold(predictions)}
    options |= {name: values[0] for name, values in CANDIDATE_VALUES.items()}
    metrics = scorer.score(predictions, **options)
    for name, values in CANDIDATE_VALUES.items():
        for value in values[1:]:
            candidate = scorer.score(predictions, **options | {name: value})
            if candidate.all_point > metrics.all_point + MIN_MAP_GAIN:
                options[name], metrics = value, candidate
    if try_class_agnostic and len(checkpoint.classes) > 1 and not config.class_agnostic_nms:
        agnostic_config = replace(config, class_agnostic_nms=True)
        candidate = Scorer(agnostic_config, checkpoint.classes, scorer.labeled_class_ids).score(predictions, **options)
        f1, candidate_f1 = (find_best_operating_point(item.class_metrics).f1 for item in (metrics, candidate))
        if candidate_f1 >= f1 + MIN_F1_GAIN and candidate.all_point >= metrics.all_point - MAX_MAP_DROP:
            config, metrics = agnostic_config, candidate
    confidence = find_best_operating_point(metrics.class_metrics).confidence
    calibration = Calibration(ranges=checkpoint.calibration.ranges, confidence=confidence, **options)
    return replace(checkpoint, config=config, calibration=calibration), metrics


def measure_activation_ranges[Input](
    checkpoint: Checkpoint, run: Callable[[Detector, Input], object], inputs: Iterable[Input]
) -> Ranges:
    """Return the range of each activation that `run` computes, on a typical busy image: int8 has 256 steps for it."""
    extremes = defaultdict(list)

    def record_extremes(name: str, x: tf.Tensor) -> tf.Tensor:
        extremes[name].append((float(tf.reduce_min(x)), float(tf.reduce_max(x))))
        return x

    threshold = checkpoint.calibration.objectness_threshold
    detector = Detector(
        checkpoint.weights, checkpoint.config, len(checkpoint.classes), threshold, activation_hook=record_extremes
    )
    for item in inputs:
        run(detector, item)
    ranges = {}
    for name, pairs in extremes.items():
        minima, maxima = zip(*pairs, strict=True)
        ranges[name] = float(np.quantile(minima, 0.25)), float(np.quantile(maxima, 0.75))
    pixel_mean = checkpoint.config.pixel_mean
    return ranges | {"pixels": (-max(pixel_mean), 255 - min(pixel_mean))}


def measure_backbone_ranges(checkpoint: Checkpoint, samples: Sequence[Sample]) -> Ranges:
    """`measure_activation_ranges` for the backbone alone, on a few images from across `samples`."""
    spacing = max(len(samples) // BACKBONE_RANGE_IMAGE_COUNT, 1)
    views = (get_plain_view(sample, checkpoint.config) for sample in samples[::spacing][:BACKBONE_RANGE_IMAGE_COUNT])
    return measure_activation_ranges(
        checkpoint, lambda detector, view: detector.run_backbone(view.render((0, 0, 0))[None]), views
    )
