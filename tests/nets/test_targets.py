"""The paper's assignment, and what must hold for both assignments."""

import numpy as np
import pytest
import tensorflow as tf
from helpers import build_ground_truth, build_proposals, generate_boxes

from config import Config
from nets.batching import FeatureBatch, Proposals
from nets.bbox import BBoxUtility
from nets.geometry import box_ioa, box_iou
from nets.matching import GroundTruth
from nets.objective import build_target_assignment

SEEDS = np.int32([[0, 7]])
both_assignments = pytest.mark.parametrize("name", ["paper", "iou_aware"])


def build_assignment(name, **settings):
    return build_target_assignment(Config(target_assignment=name, anchor_box_scales=(32, 64, 128), **settings))


def assign_anchor_targets(assignment, gt, image_sizes=((320, 320),), padded_shape=(20, 20), seeds=SEEDS):
    """Return the targets for an RPN whose deltas are all 0."""
    image_sizes = np.int32(image_sizes)
    batch = FeatureBatch(tf.zeros((len(seeds), *padded_shape, 1)), image_sizes, image_sizes // 16)
    anchors = BBoxUtility(assignment.config).get_anchors(padded_shape, image_sizes)
    targets = assignment.assign_anchor_targets(anchors, batch.get_location_mask(), gt, seeds)
    targets = assignment.refine_objectness(targets, tf.reshape(targets.anchors, (len(seeds), -1, 4)), gt)
    return tf.nest.map_structure(np.array, targets)


def sample_rois(assignment, proposals, gt, seeds=SEEDS):
    return tf.nest.map_structure(np.array, assignment.sample_rois(proposals, gt, seeds))


def test_paper_samples_256_anchors_with_binary_labels():
    gt_boxes = np.float32([[40, 40, 168, 168], [250, 250, 262, 258]])
    targets = assign_anchor_targets(build_assignment("paper"), build_ground_truth(gt_boxes))
    mask = targets.objectness_weights > 0
    np.testing.assert_allclose(targets.objectness_weights[mask], np.full(256, 1 / 256))
    iou, labels = box_iou(targets.anchors[mask], gt_boxes), targets.objectness[mask]
    assert set(labels) == {0, 1} and iou[labels == 0].max() < 0.3
    is_large_object = (targets.gt_boxes[mask] == gt_boxes[0]).all(axis=1)
    assert iou[(labels == 1) & is_large_object, 0].min() >= 0.7
    assert 0 < iou[(labels == 1) & ~is_large_object, 1].max() < 0.3  # the small object's best anchors
    np.testing.assert_array_equal(targets.box_weights[mask] > 0, labels == 1)


def test_paper_samples_a_quarter_foreground_rois():
    rng, gt_boxes = np.random.default_rng(0), np.float32([[40, 40, 168, 168]])
    boxes = np.concatenate([gt_boxes + rng.uniform(-9, 9, (100, 4)), generate_boxes(rng, 200)])
    gt = build_ground_truth(gt_boxes, class_ids=[2])
    targets = sample_rois(build_assignment("paper", num_rois=128), build_proposals(boxes), gt)
    assert targets.mask.sum() == 128 and targets.foreground.sum() == 32
    np.testing.assert_array_equal(targets.foreground[0], box_iou(targets.rois[0], gt_boxes)[:, 0] >= 0.5)
    assert set(targets.class_ids[targets.foreground == 1]) == {2}


@both_assignments
@pytest.mark.parametrize("is_crowd", [False, True])
def test_ignored_regions_are_neither_positive_nor_negative(name, is_crowd):
    region = np.float32([[150, 150, 310, 310] if is_crowd else [168, 168, 296, 296]])
    gt = build_ground_truth([[8, 8, 72, 72], *region], weights=[1, 0], is_crowd=[False, is_crowd])
    compute_overlap, assignment = box_ioa if is_crowd else box_iou, build_assignment(name, num_rois=128)

    control = assign_anchor_targets(assignment, gt._replace(weights=np.ones((1, 2), np.float32)))
    assert control.objectness_weights[compute_overlap(control.anchors, region)[..., 0] >= 0.5].any()
    targets = assign_anchor_targets(assignment, gt)
    in_region = compute_overlap(targets.anchors, region)[..., 0] >= 0.5
    assert targets.objectness_weights[~in_region].any()
    assert not targets.objectness_weights[in_region].any() and not targets.box_weights[in_region].any()
    assert np.unique(targets.gt_boxes[targets.box_weights > 0], axis=0).tolist() == [[8, 8, 72, 72]]

    inside = [200, 200, 230, 230]  # background for a difficult object, and a possible member of a crowd
    targets = sample_rois(assignment, build_proposals([*region, *region + 5, inside, [200, 0, 300, 60]]), gt)
    rois = targets.rois[targets.class_weights > 0]
    assert compute_overlap(rois, region).max() < 0.5
    assert [200, 0, 300, 60] in rois.tolist() and (inside in rois.tolist()) != is_crowd


@both_assignments
def test_image_without_objects_is_all_background(name):
    assignment, gt = build_assignment(name), build_ground_truth([[0, 0, 0, 0]], weights=[0])
    anchor_targets = assign_anchor_targets(assignment, gt, [(64, 64)], (4, 4))
    assert len(np.unique(anchor_targets.location_indices)) == 16 and anchor_targets.objectness_weights.any()
    assert not anchor_targets.box_weights.any() and not anchor_targets.objectness.any()
    roi_targets = sample_rois(assignment, build_proposals([[0, 0, 50, 50], [10, 10, 90, 90], [5, 5, 20, 20]]), gt)
    assert roi_targets.foreground[roi_targets.mask].tolist() == [0] * 3 and not roi_targets.box_weights.any()
    assert all(np.isfinite(values).all() for values in (*anchor_targets, *roi_targets))


@both_assignments
@pytest.mark.parametrize("clip_anchors", [True, False])
@pytest.mark.parametrize("image_size", [(240, 320), (96, 128)])
def test_padding_changes_no_target(name, clip_anchors, image_size):
    """Compare an image alone with the same image after a larger one, which pads its map, objects and proposals."""
    assignment, rng = build_assignment(name, clip_anchors=clip_anchors), np.random.default_rng(0)
    gt = build_ground_truth(generate_boxes(rng, 3, image_size[0]), [0, 1, 2], [1, 2, 0])
    proposals = build_proposals(generate_boxes(rng, 40, image_size[0]))

    def append_padded(first, second):
        for other, values in zip(first, second, strict=True):
            padding = [(0, target - size) for target, size in zip(other.shape, values.shape, strict=True)]
            yield np.concatenate([other, np.pad(values, padding)])

    batch_gt = GroundTruth(*append_padded(build_ground_truth(generate_boxes(rng, 7)), gt))
    batch_proposals = Proposals(*append_padded(build_proposals(generate_boxes(rng, 60)), proposals))
    image_sizes, seeds = [(400, 368), image_size], np.int32([[0, 1], *SEEDS])

    expected = assign_anchor_targets(assignment, gt, [image_size], tuple(side // 16 for side in image_size))
    actual = assign_anchor_targets(assignment, batch_gt, image_sizes, (25, 23), seeds)
    assert not actual.box_weights[1][actual.anchors[1, ..., 0] >= image_size[1]].any()
    for field in set(expected._fields) - {"location_indices"}:
        actual_values = getattr(actual, field)[1][actual.objectness_weights[1] > 0]
        expected_values = getattr(expected, field)[0][expected.objectness_weights[0] > 0]
        np.testing.assert_allclose(actual_values, expected_values, rtol=1e-4, atol=1e-6, err_msg=field)

    expected = sample_rois(assignment, proposals, gt)
    actual = sample_rois(assignment, batch_proposals, batch_gt, seeds)
    for field, actual_values, expected_values in zip(expected._fields, actual, expected, strict=True):
        np.testing.assert_allclose(
            actual_values[1][actual.mask[1]], expected_values[expected.mask], 1e-5, err_msg=field
        )
