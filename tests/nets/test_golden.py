"""Stored outputs that restructuring must not change: the detections of commit 1108a6c, and one training step."""

from dataclasses import replace

import numpy as np
import pytest
import tensorflow as tf
from helpers import FIXTURE_DIRECTORY, build_plan

from nets import objective
from nets.builders.base import ParameterGroup
from nets.detector import Detector
from nets.iou_aware_targets import IouAwareAssignment
from nets.matching import Matcher
from nets.migrations import IOU_AWARE_CONFIG
from nets.objective import compute_losses
from utils.training.distributed import DistributedContext
from utils.training.schedule import Phase
from utils.training.train_step import TrainStep
from utils.weights.checkpoint import read_checkpoint

GOLDEN = np.load(FIXTURE_DIRECTORY / "golden.npz")
LOSS_NAMES = ("rpn_cls", "rpn_regr", "classifier_cls", "classifier_regr")
# The constants of that step. The defaults may be tuned without changing these tests.
GOLDEN_MULTIPLIERS = {
    ParameterGroup.BACKBONE: 0.3,
    ParameterGroup.RPN: 5.0,
    ParameterGroup.RPN_OUTPUT: 10.0,
    ParameterGroup.ROI_BACKBONE: 0.5,
    ParameterGroup.ROI_OUTPUT: 10.0,
}


def build_golden_assignment(config):
    return IouAwareAssignment(
        replace(config, **IOU_AWARE_CONFIG | {"max_positive_weight": 1.0, "add_gt_as_proposals": False}),
        anchor_matcher=Matcher(0.45, 0.45),
        center_distance_scale=64.0,
        locations_per_roi=4,
        min_locations_per_image=128,
        background_location_weight=0.1,
        objectness_matcher=Matcher(0.6, 0.6),
        ignored_anchor_overlap=0.4,
        objectness_normalizer=960.0,
        anchor_box_normalizer=8.0,
        rpn_beta=0.2,
        roi_matcher=Matcher(0.5, 0.5),
        foreground_ramp=(0.35, 0.65),
        base_num_rois=32,
        rois_per_object=3.5,
        extra_background_rois=8,
        roi_normalizer=16.0,
        rank_prior_scale=(15, 4),
        roi_beta=0.4,
    )


@pytest.fixture(autouse=True)
def golden_assignment(monkeypatch):
    monkeypatch.setattr(objective, "build_target_assignment", build_golden_assignment)


def build_golden_batch():
    def stack_inputs(name):
        arrays = [GOLDEN[f"input{index}/{name}"] for index in range(2)]
        length = max(map(len, arrays))
        return np.stack([np.pad(x, [(0, length - len(x))] + [(0, 0)] * (x.ndim - 1)) for x in arrays])

    batch = {name: stack_inputs(name) for name in ("pixels", "boxes", "class_ids", "weights")}
    batch |= {
        "image_sizes": stack_inputs("size"),
        "seeds": stack_inputs("seed"),
        "feature_shapes": np.full((2, 2), 15, np.int32),
    }
    return batch | {"is_crowd": batch["weights"] < 0}


@pytest.fixture(scope="module")
def detector(tiny_model):
    checkpoint = read_checkpoint(tiny_model)
    return Detector(checkpoint.weights, checkpoint.config, 3)


@pytest.mark.parametrize("index", range(2))
def test_detections(detector, index):
    detections = detector.detect_resized(tf.constant(GOLDEN[f"input{index}/pixels"]), 0.05, 0.5)
    for name in ("boxes", "scores", "class_ids"):
        np.testing.assert_allclose(detections[name], GOLDEN[f"detections{index}/{name}"], rtol=1e-3, atol=1e-3)


def test_losses(detector):
    losses = compute_losses(detector, tf.nest.map_structure(tf.constant, build_golden_batch()))
    np.testing.assert_allclose([losses[name] / 2 for name in LOSS_NAMES], GOLDEN["losses"], rtol=1e-3)


def test_sgd_update(tiny_model):
    checkpoint, batch = read_checkpoint(tiny_model), tf.nest.map_structure(tf.constant, build_golden_batch())
    plan = build_plan(checkpoint.config, optimizer="sgd", batch_size=2, weight_decay=0.0)
    train_step = TrainStep(
        checkpoint, replace(plan, learning_rate_multipliers=GOLDEN_MULTIPLIERS), DistributedContext()
    )
    batch_spec = {name: tf.TensorSpec.from_tensor(tensor) for name, tensor in batch.items()}
    losses = train_step.build_function(Phase(frozen=False), batch_spec)([batch], 2e-3)
    np.testing.assert_allclose([losses[name] for name in LOSS_NAMES], GOLDEN["losses"], rtol=1e-3)

    weights = train_step.get_weights()
    expected_updates = {key.removeprefix("update/"): GOLDEN[key] for key in GOLDEN if key.startswith("update/")}
    assert len(expected_updates) > 5
    for name, expected in expected_updates.items():
        # Eager and traced gradients differ by over 1% in the backbone.
        is_backbone = train_step.layers[name.split("/")[0]].group is ParameterGroup.BACKBONE
        tolerance = 0.05 if is_backbone else 0.005
        actual = weights[name] - checkpoint.weights[name]
        assert np.linalg.norm(actual - expected) <= tolerance * np.linalg.norm(expected), name
