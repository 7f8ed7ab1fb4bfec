import time
from dataclasses import replace

import numpy as np
import pytest
from helpers import detections, sample
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from utils.evaluation.metrics import (
    compute_class_metrics,
    compute_map,
    compute_operating_point,
    find_best_operating_point,
)

A, B, C, DISJOINT = [0, 0, 10, 10], [20, 0, 30, 10], [40, 0, 50, 10], [100, 100, 110, 110]


def score_outcomes(true_positive_scores, false_positive_scores, object_count):
    """Return the metrics of one image with detections of these scores."""
    boxes = [[20 * index, 0, 20 * index + 10, 10] for index in range(object_count)]
    predicted_boxes = boxes[: len(true_positive_scores)] + [DISJOINT] * len(false_positive_scores)
    predictions = detections(predicted_boxes, [*true_positive_scores, *false_positive_scores])
    return compute_class_metrics([sample(boxes)], [predictions])


def test_ap_matches_worked_example():
    # Precision is 1 up to recall 1/3, and 2/3 up to recall 2/3.
    metrics = score_outcomes([0.9, 0.7], [0.8], object_count=3)[0]
    assert metrics.all_point == pytest.approx(1 / 3 + 2 / 9)
    assert metrics.voc07 == pytest.approx((4 + 3 * 2 / 3) / 11)


def test_duplicate_is_false_positive():
    class_metrics = compute_class_metrics([sample([A, B])], [detections([A, A, B], [0.9, 0.8, 0.7])])
    assert class_metrics[0].all_point == pytest.approx(5 / 6)


def test_voc_detection_matches_only_its_best_object():
    # The second detection overlaps the unmatched object by 0.67, but the matched one by 1.
    ground_truth = sample([A, [2, 0, 12, 10]])
    assert compute_class_metrics([ground_truth], [detections([A, A], [0.9, 0.8])])[0].all_point == 0.5


def test_difficult_objects_are_ignored():
    ground_truth = sample([A, B, C], difficult=[False, True, True])
    metrics = compute_class_metrics([ground_truth], [detections([B, A], [0.9, 0.8])])[0]
    assert (metrics.object_count, metrics.voc07, metrics.all_point, metrics.coco) == (1, 1, 1, 1)


def test_detections_inside_crowd_are_ignored_by_every_protocol():
    ground_truth = replace(sample([A, [0, 0, 60, 60]], difficult=[False, True]), crowd=np.array([False, True]))
    metrics = compute_class_metrics([ground_truth], [detections([B, C, A], [0.9, 0.8, 0.7])])[0]
    assert (metrics.object_count, metrics.voc07, metrics.all_point, metrics.coco) == (1, 1, 1, 1)


def test_undetected_class_scores_zero_and_absent_class_is_skipped():
    class_metrics = compute_class_metrics([sample([A, B], [0, 1])], [detections([A, C], [0.9, 0.9], [0, 2])])
    assert set(class_metrics) == {0, 1}
    assert compute_map(class_metrics) == 50


def test_absent_class_lowers_precision_only_if_the_dataset_labels_it():
    arguments = [sample([A])], [detections([A, C], [0.9, 0.9], [0, 2])]
    assert compute_operating_point(compute_class_metrics(*arguments), 0.5).precision == 1
    class_metrics = compute_class_metrics(*arguments, labeled_class_ids=range(3))
    assert compute_operating_point(class_metrics, 0.5).precision == 0.5
    assert compute_map(class_metrics) == 100


def test_operating_point_pools_objects_over_classes():
    predictions = detections([A, B, DISJOINT, C], [0.9, 0.8, 0.7, 0.5], [0, 0, 1, 1])
    class_metrics = compute_class_metrics([sample([A, B, C, [60, 0, 70, 10]], [0, 0, 1, 0])], [predictions])
    point = compute_operating_point(class_metrics, 0.5)  # a score of exactly 0.5 is not above it
    assert (point.precision, point.recall, point.f1) == pytest.approx((2 / 3, 2 / 4, 4 / 7))


def test_best_confidence_is_the_middle_of_the_gap():
    point = find_best_operating_point(score_outcomes([0.8] * 16, [0.2] * 10, object_count=16))
    assert (point.confidence, point.f1) == (0.5, 1)


def test_best_confidence_avoids_a_narrow_maximum():
    # F1 is 1 only in [0.1, 0.11), and 30/31 in [0.11, 0.9).
    class_metrics = score_outcomes([0.9] * 15 + [0.11], [0.1] * 20, object_count=16)
    assert find_best_operating_point(class_metrics).confidence == 0.5
    exact = find_best_operating_point(class_metrics, exact=True)
    assert (exact.confidence, exact.f1) == pytest.approx((0.105, 1))


def test_best_confidence_has_the_fewest_digits_that_stay_in_the_gap():
    point = find_best_operating_point(score_outcomes([0.20431] * 16, [0.20272] * 30, object_count=16))
    assert (point.confidence, point.f1) == (0.204, 1)


def test_best_confidence_follows_low_scores():
    point = find_best_operating_point(score_outcomes([0.08] * 16, [0.04] * 30, object_count=16))
    assert (point.confidence, point.f1) == (0.06, 1)


@pytest.mark.parametrize("seed", range(20))
def test_best_operating_point_matches_exhaustive_search(seed):
    rng = np.random.default_rng(seed)
    true_scores, false_scores = (rng.beta(*shape, 40).round(2).clip(0.02) for shape in ((4, 2), (2, 4)))
    class_metrics = score_outcomes(true_scores, false_scores, object_count=50)
    expected = max(compute_operating_point(class_metrics, step / 100 + 0.005).f1 for step in range(100))
    assert find_best_operating_point(class_metrics, exact=True).f1 == pytest.approx(expected)
    assert find_best_operating_point(class_metrics).f1 >= 0.985 * expected - 1e-9


@pytest.mark.parametrize("class_metrics", [{}, score_outcomes([], [], 2), score_outcomes([], [0.9], 2)])
def test_no_true_positive_gives_default_confidence(class_metrics):
    point = find_best_operating_point(class_metrics)
    assert (point.confidence, point.precision, point.recall, point.f1) == (0.5, 0, 0, 0)


def generate_image(rng, object_count, detection_count, class_count=3, extent=80):
    """Return overlapping objects, some of them crowds, and detections with tied scores and tied overlaps."""
    corners = rng.integers(0, extent // 10, (object_count, 2)) * 10
    sizes = rng.integers(4, 9, (object_count, 2)) * 10
    is_crowd = rng.random(object_count) < 0.2
    sizes[is_crowd] *= 2
    boxes, class_ids = np.hstack([corners, corners + sizes]), rng.integers(0, class_count, object_count)
    sources = rng.integers(0, max(object_count, 1), detection_count if object_count else 0)
    predicted_boxes = boxes[sources] + rng.integers(-2, 3, (len(sources), 4)) * 5
    predicted_ids = np.where(rng.random(len(sources)) < 0.8, class_ids[sources], 0)
    ground_truth = replace(sample(boxes, class_ids, is_crowd), crowd=is_crowd)
    return ground_truth, detections(predicted_boxes, rng.random(len(sources)).round(2), predicted_ids)


def run_pycocotools(samples, predictions):
    """Return the AP of each class that has objects."""

    def convert_boxes(image_id, source, key, values):
        for (x1, y1, x2, y2), class_id, value in zip(source.boxes.tolist(), source.class_ids, values, strict=True):
            bbox = [x1, y1, x2 - x1, y2 - y1]
            yield {"image_id": image_id, "category_id": int(class_id), "bbox": bbox, "area": 1, key: value.item()}

    annotations, results = [], []
    for image_id, (ground_truth, predicted) in enumerate(zip(samples, predictions, strict=True)):
        annotations += convert_boxes(image_id, ground_truth, "iscrowd", ground_truth.crowd)
        results += convert_boxes(image_id, predicted, "score", predicted.scores)
    coco = COCO()
    coco.dataset = {
        "info": {},
        "images": [{"id": index} for index in range(len(samples))],
        "categories": [{"id": index} for index in range(3)],
        "annotations": [annotation | {"id": index} for index, annotation in enumerate(annotations, 1)],
    }
    coco.createIndex()
    evaluator = COCOeval(coco, coco.loadRes(results), "bbox")
    evaluator.params.areaRng, evaluator.params.maxDets = evaluator.params.areaRng[:1], [100]
    evaluator.evaluate()
    evaluator.accumulate()
    class_aps = evaluator.eval["precision"][..., 0, 0].mean(axis=(0, 1))
    return {class_id: ap for class_id, ap in enumerate(class_aps) if ap >= 0}


@pytest.mark.parametrize("seed", range(10))
def test_coco_protocol_matches_pycocotools_with_crowds(seed):
    rng = np.random.default_rng(seed)
    images = [generate_image(rng, rng.integers(0, 9), rng.integers(0, 25)) for _ in range(20)]
    images.append(generate_image(rng, 30, 400))  # more than 100 detections of a class
    samples, predictions = zip(*images, strict=True)
    actual = {class_id: metrics.coco for class_id, metrics in compute_class_metrics(samples, predictions).items()}
    assert actual == pytest.approx(run_pycocotools(samples, predictions), abs=1e-9)


def test_crowded_images_are_scored_quickly():
    rng = np.random.default_rng(0)
    samples, predictions = zip(*(generate_image(rng, 100, 300, extent=900) for _ in range(100)), strict=True)
    start_time = time.process_time()
    point = find_best_operating_point(compute_class_metrics(samples, predictions))
    assert time.process_time() - start_time < 2
    assert point.f1 > 0
