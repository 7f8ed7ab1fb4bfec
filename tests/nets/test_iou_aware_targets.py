import numpy as np
import pytest
import tensorflow as tf
from helpers import build_ground_truth, build_proposals

from config import Config
from nets.bbox import BBoxUtility
from nets.iou_aware_targets import IouAwareAssignment
from nets.objective import build_target_assignment
from nets.targets import AnchorTargets


def repeat_image(structure, count):
    """Return a batch of `count` copies of one image's `structure`, and a different seed for each."""
    seeds = np.int32([[0, index] for index in range(count)])
    return tf.nest.map_structure(lambda values: np.repeat(values, count, axis=0), structure), seeds


def test_objectness_target_follows_the_decoded_iou():
    decoded_boxes = np.float32([[[0, 0, 100, 100], [0, 0, 100, 65], [0, 0, 100, 55], [600, 0, 700, 100]]])
    targets = AnchorTargets(*[tf.ones((1, 1, 4))] * len(AnchorTargets._fields))
    gt = build_ground_truth([[0, 0, 100, 100]])
    targets = IouAwareAssignment(Config()).refine_objectness(targets, decoded_boxes, gt)
    assert targets.objectness.numpy().tolist() == [[[1, 1, 0, 0]]]


@pytest.mark.parametrize(("is_soft", "expected"), [(True, 1 / 3), (False, 0)])
def test_roi_target_rises_with_the_iou(is_soft, expected):
    assignment = IouAwareAssignment(Config(soft_roi_labels=is_soft), foreground_ramp=(0.35, 0.65))
    partial, distant = (0, 0, 100, 45), (600, 0, 700, 100)
    proposals = build_proposals([[0, 0, 100, 100], [0, 0, 100, 90], partial, distant])
    gt = build_ground_truth([[0, 0, 100, 100]], class_ids=[1])
    targets = assignment.sample_rois(proposals, gt, np.int32([[0, 0]]))
    rois, foreground, class_ids = (
        x[targets.mask].numpy() for x in (targets.rois, targets.foreground, targets.class_ids)
    )
    foreground_by_roi = dict(zip(map(tuple, rois), foreground, strict=True))
    assert foreground_by_roi[distant] == 0 and foreground_by_roi[partial] == pytest.approx(expected, abs=1e-5)
    assert set(class_ids[foreground > 0.5]) == {1}


def test_sampled_locations_estimate_the_sum_over_the_map():
    boxes = [[100, 100, 400, 450], [500, 40, 520, 70], [20, 480, 120, 580]]
    anchors = BBoxUtility(Config()).get_anchors((38, 38), [(600, 600)])
    inputs, seeds = repeat_image(
        (anchors, np.ones((1, 38 * 38), bool), build_ground_truth(boxes, weights=[1, 1, 0])), 10
    )
    assignment = IouAwareAssignment(Config(), objectness_normalizer=1.0, anchor_box_normalizer=1.0)
    targets = assignment.assign_anchor_targets(*inputs, seeds)
    assert np.sum(targets.objectness_weights) / 10 == pytest.approx(38 * 38 * 9, rel=0.1)
    # The tiny object has the same total weight as the large one, and the difficult object has none.
    for box, expected_weight in zip(boxes, (1, 1, 0), strict=True):
        box_weights = targets.box_weights.numpy()[(targets.gt_boxes.numpy() == box).all(axis=-1)]
        assert box_weights.sum() / 10 == pytest.approx(expected_weight, rel=0.2)


@pytest.mark.parametrize(("rank_sampling", "low", "high"), [(True, 0.25, 0.6), (False, 0.01, 0.16)])
def test_isolated_false_positive_is_sampled_as_often_as_a_cluster(rank_sampling, low, high):
    isolated = [300, 300, 350, 350]
    proposals = build_proposals([isolated] + [[100, 100, 150, 150]] * 12 + [[0, 0, 50, 50]])
    inputs, seeds = repeat_image((proposals, build_ground_truth([[0, 0, 50, 50]])), 100)
    targets = IouAwareAssignment(Config(num_rois=2, rank_sampling=rank_sampling)).sample_rois(*inputs, seeds)
    is_sampled = ((targets.rois.numpy() == isolated).all(axis=2) & targets.mask.numpy()).any(axis=1)
    assert low < is_sampled.mean() < high  # uniform sampling gives 1 / 13


def test_object_with_one_proposal_is_sampled_as_often_as_one_with_many():
    first, second = [300, 300, 350, 350], [100, 100, 150, 150]
    inputs, seeds = repeat_image((build_proposals([first] + [second] * 12), build_ground_truth([first, second])), 100)
    targets = IouAwareAssignment(Config(num_rois=2)).sample_rois(*inputs, seeds)
    is_sampled = ((targets.rois.numpy() == first).all(axis=2) & targets.mask.numpy()).any(axis=1)
    assert 0.35 < is_sampled.mean() < 0.65  # uniform sampling gives 1 / 13


def test_tiny_object_regresses_from_one_anchor_at_the_nearest_location():
    anchors = BBoxUtility(Config(clip_anchors=False)).get_anchors((10, 10), [(160, 160)])  # every location is sampled
    inputs = anchors, np.ones((1, 100), bool), build_ground_truth([[68, 68, 78, 78]]), np.int32([[0, 0]])
    targets = IouAwareAssignment(Config()).assign_anchor_targets(*inputs)
    assert targets.anchors[targets.box_weights > 0].numpy().tolist() == [[8, 8, 136, 136]]


@pytest.mark.parametrize("max_positive_weight", [1.0, 3.0])
def test_only_an_object_with_few_anchors_gets_a_higher_objectness_weight(max_positive_weight):
    config, tiny, large = Config(max_positive_weight=max_positive_weight), [8, 8, 18, 18], [20, 20, 160, 160]
    anchors = BBoxUtility(config).get_anchors((10, 10), [(160, 160)])
    inputs = anchors, np.ones((1, 100), bool), build_ground_truth([tiny, large]), np.int32([[0, 0]])
    targets = IouAwareAssignment(config).assign_anchor_targets(*inputs)
    weights, boxes = (x[targets.box_weights > 0].numpy() for x in (targets.positive_weights, targets.gt_boxes))
    is_tiny = (boxes == tiny).all(axis=1)
    assert weights[is_tiny].tolist() == [max_positive_weight] and set(weights[~is_tiny]) == {1}


@pytest.mark.parametrize("add_gt_as_proposals", [True, False])
def test_gt_box_is_the_roi_of_an_object_with_no_proposal(add_gt_as_proposals):
    box, difficult_box = [50, 50, 150, 150], [200, 0, 250, 50]
    inputs = build_proposals([[300, 300, 350, 350]]), build_ground_truth([box, difficult_box], weights=[1, 0])
    assignment = IouAwareAssignment(Config(add_gt_as_proposals=add_gt_as_proposals))
    targets = assignment.sample_rois(*inputs, np.int32([[0, 0]]))
    assert targets.rois[targets.mask & (targets.foreground > 0)].numpy().tolist() == [box] * add_gt_as_proposals


def test_proposal_is_sampled_in_preference_to_its_gt_box():
    box, proposal = [50, 50, 150, 150], [50, 50, 150, 140]
    proposals = build_proposals([proposal] + [[300, 300, 350, 350]] * 199)
    inputs, seeds = repeat_image((proposals, build_ground_truth([box])), 100)
    targets = IouAwareAssignment(Config(num_rois=2)).sample_rois(*inputs, seeds)
    assert (targets.rois.numpy()[:, 0] == proposal).all(axis=1).mean() > 0.9  # uniform sampling gives 1 / 2


def test_loss_settings_apply_to_iou_aware_only():
    for name, expected in {"iou_aware": (2, 0.25), "paper": (0, 0)}.items():
        config = Config(target_assignment=name, focal_gamma=2, class_agnostic_box_loss=0.25)
        assignment = build_target_assignment(config)
        assert (assignment.focal_gamma, assignment.class_agnostic_fraction) == expected
