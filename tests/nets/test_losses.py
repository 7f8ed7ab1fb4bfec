from math import log
from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf
from helpers import build_ground_truth, build_proposals, generate_boxes

from config import Config
from nets import losses
from nets.anchors import gather_locations
from nets.bbox import BBoxUtility
from nets.targets import AnchorTargets, PaperAssignment, RoiTargets

SEEDS, UNIT_STD = np.int32([[0, 0]]), (1, 1, 1, 1)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def detection():
    return pytest.importorskip("torchvision.models.detection")


def test_paper_rpn_losses_equal_torchvision(torch, detection):
    """The sample is larger than the map, so both implementations use every anchor that is not ignored."""
    rng, config = np.random.default_rng(0), Config(anchor_box_scales=(24, 48, 80), clip_anchors=False)
    anchors, gt_boxes = BBoxUtility(config).get_anchors((10, 10), [(160, 160)]), generate_boxes(rng, 4, 160)
    logits, deltas = np.float32(rng.normal(0, 2, (1, 900))), np.float32(rng.normal(0, 0.3, (1, 900, 4)))

    reference = detection.rpn.RegionProposalNetwork(None, None, 0.7, 0.3, 1000, 0.5, {}, {}, 0.7)
    torch_anchors = [torch.tensor(anchors[0].numpy())]
    labels, matched_boxes = reference.assign_targets_to_anchors(torch_anchors, [{"boxes": torch.tensor(gt_boxes)}])
    regression_targets = reference.box_coder.encode(matched_boxes, torch_anchors)
    expected = reference.compute_loss(torch.tensor(logits), torch.tensor(deltas[0]), labels, regression_targets)
    assert set(labels[0].tolist()) == {-1, 0, 1}

    assignment = PaperAssignment(config, anchors_per_image=1000)
    targets = assignment.assign_anchor_targets(anchors, np.ones((1, 100), bool), build_ground_truth(gt_boxes), SEEDS)
    logits, deltas = (gather_locations(values, targets.location_indices, 9) for values in (logits, deltas))
    actual = (
        losses.rpn_cls_loss(logits, targets, assignment.focal_gamma),
        losses.rpn_regr_loss(deltas, targets, UNIT_STD, "smooth_l1", assignment.rpn_beta),
    )
    np.testing.assert_allclose(actual, [float(loss) for loss in expected], rtol=1e-4)


def test_paper_classifier_losses_equal_torchvision(torch, detection):
    rng, std = np.random.default_rng(0), (10, 10, 5, 5)
    gt = build_ground_truth(generate_boxes(rng, 4), class_ids=[2, 0, 1, 2])
    assignment = PaperAssignment(Config(num_rois=64))
    targets = assignment.sample_rois(build_proposals(generate_boxes(rng, 500)), gt, SEEDS)
    targets = RoiTargets(*(values[targets.mask] for values in targets))
    logits, deltas = np.float32(rng.normal(0, 2, (64, 4))), np.float32(rng.normal(0, 1, (64, 12)))
    actual = (
        losses.classifier_cls_loss(logits, targets),
        losses.classifier_regr_loss(
            deltas, targets, std, "smooth_l1", assignment.roi_beta, assignment.class_agnostic_fraction
        ),
    )

    # torchvision puts background first, and gives it four deltas.
    reference = detection.roi_heads.RoIHeads(None, None, None, 0.5, 0.5, 64, 0.25, std, 0.05, 0.5, 100)
    rois, gt_boxes = torch.tensor(targets.rois.numpy()), torch.tensor(gt.boxes[0])
    indices, labels = reference.assign_targets_to_proposals([rois], [gt_boxes], [torch.tensor(gt.class_ids[0] + 1)])
    expected = detection.roi_heads.fastrcnn_loss(
        torch.tensor(np.roll(logits, 1, axis=1)),
        torch.tensor(np.pad(deltas, [(0, 0), (4, 0)])),
        labels,
        reference.box_coder.encode([gt_boxes[indices[0]]], [rois]),
    )
    np.testing.assert_allclose(actual, [float(loss) for loss in expected], rtol=1e-4)


def test_giou_loss_equals_torchvision(torch):
    ops, rng = pytest.importorskip("torchvision.ops"), np.random.default_rng(0)
    boxes, gt_boxes = generate_boxes(rng, 200), generate_boxes(rng, 200)
    expected = ops.generalized_box_iou_loss(torch.tensor(boxes), torch.tensor(gt_boxes)).numpy()
    np.testing.assert_allclose(losses.compute_giou_loss(boxes, gt_boxes), expected, atol=1e-4)
    deltas = BBoxUtility.encode(boxes, gt_boxes[::-1], (8, 8, 4, 4))
    weighted = losses.compute_box_losses(deltas, gt_boxes[::-1], gt_boxes, (8, 8, 4, 4), "giou", 1.0)
    np.testing.assert_allclose(weighted / losses.GIOU_LOSS_WEIGHT, expected, atol=1e-4)


@pytest.mark.parametrize("box_loss", ["smooth_l1", "giou"])
def test_box_loss_gradient_is_finite_on_empty_boxes(box_loss):
    deltas = tf.Variable(tf.ones((2, 4)))
    with tf.GradientTape() as tape:
        references = np.float32([[0, 0, 0, 0], [5, 5, 50, 50]])
        loss = losses.compute_box_losses(deltas, references, np.zeros((2, 4), "f"), UNIT_STD, box_loss, 0.2)
    assert np.isfinite(loss).all() and np.isfinite(tape.gradient(loss, deltas)).all()


def test_focal_objectness_loss_matches_worked_example():
    targets = AnchorTargets(*[None] * len(AnchorTargets._fields))._replace(
        objectness=np.float32([1, 0, 1]),
        objectness_weights=np.float32([0.1, 2, 0]),
        positive_weights=np.float32([3, 3, 1]),
    )
    logits = np.float32([log(3), 0, -9])  # probabilities of 0.75 and 0.5, and an ignored anchor
    first = 0.1 * abs(0.75 - 1) * -3 * log(0.75)
    second = 2 * abs(0.5 - 0) * -log(0.5)
    assert float(losses.rpn_cls_loss(logits, targets, focal_gamma=1.0)) == pytest.approx(first + second, rel=1e-5)


def test_soft_class_loss_matches_worked_example():
    targets = SimpleNamespace(class_ids=[1, 0], foreground=np.float32([0.25, 0]), class_weights=np.float32([0.5, 2]))
    logits = np.log(np.float32([[0.2, 0.5, 0.3], [0.1, 0.1, 0.8]]))
    expected = -0.5 * (0.25 * log(0.5) + 0.75 * log(0.3)) - 2 * log(0.8)
    assert float(losses.classifier_cls_loss(logits, targets)) == pytest.approx(expected, rel=1e-5)


def test_class_agnostic_box_loss_matches_worked_example():
    rois, gt_boxes = np.float32([[0, 0, 100, 100]]), np.float32([[10, 0, 110, 100]])  # the target is (0.8, 0, 0, 0)
    targets = SimpleNamespace(rois=rois, gt_boxes=gt_boxes, class_ids=[1], box_weights=np.float32([0.5]))
    deltas = np.float32([[-0.2, 0, 0, 0, 0.8, 0.2, 0, 0]])
    other_class, own_class = 1 - 0.4 / 2, 0.2**2 / (2 * 0.4)  # the linear and the quadratic branch
    loss = losses.classifier_regr_loss(deltas, targets, (8, 8, 4, 4), "smooth_l1", 0.4, class_agnostic_fraction=0.5)
    assert float(loss) == pytest.approx(0.5 * (0.25 * other_class + 0.75 * own_class), rel=1e-5)
