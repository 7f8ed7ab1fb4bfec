"""The forward pass of training, from a batch to the four losses: section 3.2's approximate joint training."""

from typing import Any

import tensorflow as tf

from config import Config
from nets import losses
from nets.batching import FeatureBatch, classify_batch, propose_batch
from nets.builders.fused_builder import SampledLocations
from nets.detector import ROI_COUNT_MULTIPLE, Detector
from nets.iou_aware_targets import IouAwareAssignment
from nets.matching import GroundTruth
from nets.sampling import subsample_locations
from nets.targets import PaperAssignment, RoiTargets, TargetAssignment

COARSE_POOL_SIZE = 8  # for early training: stage 5 costs a third of what it does on 14x14
Batch = dict[str, Any]
"""N padded images: `image_sizes`, `feature_shapes`, `seeds`, the fields of `GroundTruth`, and either uint8 `pixels`
or a frozen backbone's uint8 `backbone_features` with their `feature_scales`."""


def build_target_assignment(config: Config) -> TargetAssignment:
    return PaperAssignment(config) if config.target_assignment == "paper" else IouAwareAssignment(config)


def extract_batch_features(detector: Detector, batch: Batch) -> FeatureBatch:
    """Run the backbone, unless the batch holds its outputs, and the neck."""
    if "pixels" in batch:
        backbone_features = detector.run_backbone(batch["pixels"])
    else:
        dtype = detector.builder.dtype
        scales = tf.unstack(tf.cast(batch["feature_scales"], dtype), len(batch["backbone_features"]))
        backbone_features = [
            tf.cast(x, dtype) * scale for x, scale in zip(batch["backbone_features"], scales, strict=True)
        ]
    return FeatureBatch(detector.run_neck(backbone_features), batch["image_sizes"], batch["feature_shapes"])


def compute_losses(
    detector: Detector,
    batch: Batch,
    rpn_only: bool = False,
    coarse: bool = False,
    roi_multiple: int = ROI_COUNT_MULTIPLE,
) -> dict[str, tf.Tensor]:
    """Return `rpn_cls`, `rpn_regr`, `classifier_cls` and `classifier_regr`, each summed over the batch's images.

    Args:
        rpn_only: compute the first two only.
        coarse: propose from a fifth of the locations, and pool COARSE_POOL_SIZE crops.
        roi_multiple: see `classify_batch`.
    """
    features = extract_batch_features(detector, batch)
    gt = GroundTruth(*(batch[name] for name in GroundTruth._fields))
    rpn_losses = compute_rpn_losses(detector, features, gt, batch["seeds"])
    if rpn_only:
        return rpn_losses
    return rpn_losses | compute_classifier_losses(detector, features, gt, batch["seeds"], coarse, roi_multiple)


def compute_rpn_losses(
    detector: Detector, batch: FeatureBatch, gt: GroundTruth, seeds: tf.Tensor
) -> dict[str, tf.Tensor]:
    config, bbox_utility = detector.config, detector.bbox_utility
    assignment = build_target_assignment(config)
    anchors = bbox_utility.get_anchors(tf.shape(batch.features)[1:3], batch.image_sizes)
    targets = assignment.assign_anchor_targets(anchors, batch.get_location_mask(), gt, seeds)

    logits, deltas = detector.run_rpn_head(SampledLocations(batch.features, targets.location_indices))
    logits, deltas = tf.reshape(logits, tf.shape(targets.objectness)), tf.reshape(deltas, tf.shape(targets.anchors))
    decoded_boxes = bbox_utility.decode(tf.stop_gradient(deltas), targets.anchors, config.rpn_regr_std)
    decoded_boxes = bbox_utility.clip(tf.reshape(decoded_boxes, (tf.shape(logits)[0], -1, 4)), batch.image_sizes)
    targets = assignment.refine_objectness(targets, decoded_boxes, gt)
    return {
        "rpn_cls": losses.rpn_cls_loss(logits, targets, assignment.focal_gamma),
        "rpn_regr": losses.rpn_regr_loss(deltas, targets, config.rpn_regr_std, config.box_loss, assignment.rpn_beta),
    }


def compute_classifier_losses(
    detector: Detector, batch: FeatureBatch, gt: GroundTruth, seeds: tf.Tensor, coarse: bool, roi_multiple: int
) -> dict[str, tf.Tensor]:
    config = detector.config
    assignment = build_target_assignment(config)
    pool_size, location_indices = config.pool_size, None
    if coarse:
        pool_size = COARSE_POOL_SIZE
        indices = subsample_locations(tf.shape(batch.features)[1:3], seeds[0])
        location_indices = tf.tile(indices[None], (tf.shape(seeds)[0], 1))
    proposals = propose_batch(detector, batch, training=True, location_indices=location_indices)
    targets = assignment.sample_rois(proposals, gt, seeds)

    logits, deltas = classify_batch(detector, batch, targets.rois, targets.mask, pool_size, roi_multiple)
    indices = tf.where(targets.mask)
    targets = RoiTargets(*(tf.gather_nd(values, indices) for values in targets))
    box_options = config.classifier_regr_std, config.box_loss, assignment.roi_beta, assignment.class_agnostic_fraction
    return {
        "classifier_cls": losses.classifier_cls_loss(logits, targets),
        "classifier_regr": losses.classifier_regr_loss(deltas, targets, *box_options),
    }
