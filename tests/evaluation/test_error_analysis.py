import numpy as np
import pytest
from helpers import detections, sample

from utils.evaluation.error_analysis import analyze_errors
from utils.evaluation.metrics import compute_class_metrics, compute_operating_point

A, B, C, D, E = ([20 * index, 0, 20 * index + 10, 10] for index in range(5))
SHIFTED_D, DISJOINT = [66, 0, 76, 10], [200, 200, 210, 210]


def test_each_cause_in_worked_example():
    predictions = detections([A, A, B, DISJOINT, SHIFTED_D, C], [0.9, 0.8, 0.7, 0.6, 0.55, 0.1], [0, 0, 0, 2, 0, 2])
    errors = analyze_errors([sample([A, B, C, D, E], [0, 1, 2, 0, 0])], [predictions], 0.5, range(3))
    assert errors.confusion.tolist() == [[1, 0, 0, 2], [1, 0, 0, 0], [0, 0, 0, 1], [2, 0, 1, 0]]
    assert [(error.cause, error.true_label, error.predicted_label) for error in errors.false_positives] == [
        ("duplicate", "a", "a"),
        ("wrong class", "b", "a"),
        ("background", None, "c"),
        ("localization error", "a", "a"),
    ]
    assert [(error.cause, error.true_label, error.score) for error in errors.false_negatives] == [
        ("wrong class", "b", pytest.approx(0.7)),
        ("localization error", "a", pytest.approx(0.55)),
        ("not detected", "a", None),
        ("low score", "c", pytest.approx(0.1)),
    ]
    assert errors.false_positives[-1].iou == pytest.approx(0.25)


def test_unlabeled_class_explains_a_false_negative_but_is_no_false_positive():
    errors = analyze_errors([sample([A])], [detections([A, B], [0.9, 0.9], [2, 2])], 0.5, {0})
    assert not errors.false_positives
    assert [(error.cause, error.predicted_label) for error in errors.false_negatives] == [("wrong class", "c")]
    assert errors.confusion[0, 2] == errors.confusion.sum() == 1


@pytest.mark.parametrize("seed", range(10))
def test_error_counts_agree_with_precision_and_recall(seed):
    rng = np.random.default_rng(seed)
    corners = rng.uniform(0, 100, (30, 2))
    ground_truth = sample(np.hstack([corners, corners + 40]), rng.integers(0, 3, 30), rng.random(30) < 0.1)
    boxes = ground_truth.boxes[rng.integers(0, 30, 60)] + rng.normal(0, 4, (60, 4))
    arguments = [ground_truth, sample([])], [detections(boxes, rng.random(60), rng.integers(0, 3, 60))] * 2
    errors = analyze_errors(*arguments, 0.4, range(3))
    point = compute_operating_point(compute_class_metrics(*arguments, range(3)), 0.4)
    true_positive_count = np.trace(errors.confusion)
    assert point.recall == true_positive_count / (true_positive_count + len(errors.false_negatives))
    assert point.precision == true_positive_count / (true_positive_count + len(errors.false_positives))
    assert errors.confusion[:-1].sum() == (~ground_truth.difficult).sum()
