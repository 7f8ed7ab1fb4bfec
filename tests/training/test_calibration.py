import numpy as np
import pytest
from helpers import sample as build_sample

from config import Config
from nets.bbox import RoiOutputs
from utils.evaluation.metrics import compute_operating_point
from utils.training.calibration import OBJECTNESS_THRESHOLD_RANGE, calibrate_thresholds, estimate_objectness_threshold
from utils.training.validation import DEFAULT_NMS_IOU, RawPredictions, Scorer
from utils.weights.checkpoint import Checkpoint

CHECKPOINT = Checkpoint(Config(box_voting=False, soft_nms_sigma=0), ("a", "b"), {})
LEFT, RIGHT, EMPTY = [0, 0, 100, 100], [300, 0, 400, 100], [0, 300, 100, 400]


def build_predictions(sample, rois, class_probs, objectness=None):
    probs = np.float32([[*row, 1 - sum(row)] for row in class_probs])
    objectness = np.float32(objectness or [0.9] * len(rois))
    roi_outputs = RoiOutputs(np.float32(rois), objectness, probs, np.zeros((len(rois), 8), "f"))
    return RawPredictions(sample, np.int32([500, 500]), roi_outputs)


@pytest.fixture(scope="module")
def scorer():
    return Scorer(CHECKPOINT.config, CHECKPOINT.classes)


def test_objectness_threshold_is_below_each_objects_best_proposal():
    low, high = OBJECTNESS_THRESHOLD_RANGE

    def estimate_threshold(objectness, difficult=False):
        sample = build_sample([LEFT, RIGHT], difficult=[False, difficult])
        rois, scores = [LEFT, RIGHT, RIGHT, EMPTY], [0.99, objectness, 1e-4, 1e-5]
        return estimate_objectness_threshold([build_predictions(sample, rois, [[0, 0]] * 4, scores)] * 10)

    assert low <= estimate_threshold(high) < high
    assert (estimate_threshold(low / 2), estimate_threshold(0.99)) == (low, high)
    assert estimate_threshold(low / 2, difficult=True) == high
    assert estimate_objectness_threshold([build_predictions(build_sample([LEFT]), [EMPTY], [[0, 0]])]) == low


@pytest.mark.parametrize(("true_score", "false_score"), [(0.3, 0.1), (0.9, 0.7), (0.999, 0.995), (0.014, 0.012)])
def test_confidence_separates_true_from_false_positives(scorer, true_score, false_score):
    predictions = [build_predictions(build_sample([LEFT]), [LEFT, EMPTY], [[true_score, 0], [false_score, 0]])] * 10
    checkpoint, metrics = calibrate_thresholds(CHECKPOINT, predictions, scorer, try_class_agnostic=False)
    assert compute_operating_point(metrics.class_metrics, checkpoint.calibration.confidence).f1 == 1
    assert checkpoint.calibration.nms_iou == DEFAULT_NMS_IOU


@pytest.mark.parametrize("is_second_object", [False, True])
def test_nms_iou_is_lowered_only_if_overlapping_boxes_are_duplicates(scorer, is_second_object):
    overlapping = [0, 0, 100, 45]
    sample = build_sample([LEFT, RIGHT, overlapping] if is_second_object else [LEFT, RIGHT])
    predictions = [build_predictions(sample, [LEFT, overlapping, RIGHT], [[0.9, 0], [0.8, 0], [0.7, 0]])] * 10
    checkpoint, metrics = calibrate_thresholds(CHECKPOINT, predictions, scorer, try_class_agnostic=False)
    assert (checkpoint.calibration.nms_iou > 0.45) == is_second_object and metrics.all_point == pytest.approx(100)


@pytest.mark.parametrize(
    ("objects_overlap", "try_class_agnostic", "expected"),
    [(False, True, True), (False, False, False), (True, True, False)],
)
def test_class_agnostic_nms_is_chosen_only_if_it_helps(scorer, objects_overlap, try_class_agnostic, expected):
    sample = build_sample([LEFT, RIGHT, LEFT], [0, 1, 1]) if objects_overlap else build_sample([LEFT, RIGHT], [0, 1])
    predictions = [build_predictions(sample, [LEFT, RIGHT], [[0.55, 0.45], [0, 0.3]])] * 10
    checkpoint, _ = calibrate_thresholds(CHECKPOINT, predictions, scorer, try_class_agnostic)
    assert checkpoint.config.class_agnostic_nms == expected


@pytest.mark.parametrize(("false_objectness", "expected_exponent"), [(0.95, 0.0), (0.3, 0.5), (0.6, 1.0)])
def test_rescoring_is_chosen_only_if_objectness_ranks_better(scorer, false_objectness, expected_exponent):
    sample, probs = build_sample([LEFT]), [[0.6, 0], [0.8, 0]]
    predictions = [build_predictions(sample, [LEFT, EMPTY], probs, [0.9, false_objectness])] * 10
    checkpoint, metrics = calibrate_thresholds(CHECKPOINT, predictions, scorer, try_class_agnostic=False)
    assert checkpoint.calibration.objectness_exponent == expected_exponent
    assert metrics.all_point == pytest.approx(100 if expected_exponent else 50)
