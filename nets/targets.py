"""Training, step 3: what each sampled anchor and RoI should predict, as the paper defines it."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import tensorflow as tf

from config import Config
from nets.anchors import gather_locations, generate_anchors
from nets.batching import Proposals
from nets.matching import (
    GroundTruth,
    Matcher,
    Matches,
    compute_match_quality,
    exclude_ignored_regions,
    find_low_quality_matches,
)
from nets.sampling import Selection, compute_sampling_keys, generate_random_values, sample_balanced


class AnchorTargets(NamedTuple):
    """For the k anchors of each of (N, S) sampled locations. The weights include the loss normalizers."""

    location_indices: tf.Tensor
    anchors: tf.Tensor
    """(N, S, k, 4)."""
    gt_boxes: tf.Tensor
    """(N, S, k, 4) the box that each anchor regresses to."""
    box_weights: tf.Tensor
    """(N, S, k)."""
    objectness: tf.Tensor
    """(N, S, k), 0 or 1."""
    objectness_weights: tf.Tensor
    """(N, S, k)."""
    positive_weights: tf.Tensor
    """(N, S, k) an additional factor on the cross-entropy's positive term."""


class RoiTargets(NamedTuple):
    """For (N, R) sampled RoIs. The weights include the loss normalizers."""

    rois: tf.Tensor
    mask: tf.Tensor
    """False for the padding."""
    class_ids: tf.Tensor
    foreground: tf.Tensor
    """The target probability of the class, from 0 to 1. The rest is background."""
    class_weights: tf.Tensor
    gt_boxes: tf.Tensor
    box_weights: tf.Tensor


class TargetAssignment(Protocol):
    """How both stages get their targets, with the constants of their losses."""

    @property
    def focal_gamma(self) -> float: ...
    @property
    def rpn_beta(self) -> float: ...
    @property
    def roi_beta(self) -> float: ...
    @property
    def class_agnostic_fraction(self) -> float: ...

    def assign_anchor_targets(
        self, anchors: tf.Tensor, location_mask: tf.Tensor, gt: GroundTruth, seeds: tf.Tensor
    ) -> AnchorTargets:
        """Sample from (N, A, 4) anchors, on the (N, h w) locations of `location_mask`, with (N, 2) seeds."""

    def refine_objectness(self, targets: AnchorTargets, decoded_boxes: tf.Tensor, gt: GroundTruth) -> AnchorTargets:
        """Update the targets from the (N, S k, 4) boxes that the RPN predicted for the sampled anchors."""

    def sample_rois(self, proposals: Proposals, gt: GroundTruth, seeds: tf.Tensor) -> RoiTargets:
        """Sample up to `config.num_rois` RoIs of each image."""


def gather_rows(values: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    """(N, B, ...) values and (N, *shape) indices -> (N, *shape, ...)."""
    return tf.gather(values, indices, batch_dims=1)


def _average_over(selection: Selection) -> tf.Tensor:
    """Return (N, S) weights that sum to 1 over each image's sample."""
    weights = tf.cast(selection.mask, tf.float32)
    return weights / tf.maximum(tf.reduce_sum(weights, axis=1, keepdims=True), 1.0)


def append_gt_boxes(proposals: Proposals, gt: GroundTruth) -> Proposals:
    """Add the ground-truth boxes as the last proposals, so that every object has a foreground RoI to sample."""
    extra = Proposals(gt.boxes, tf.zeros_like(gt.weights), gt.weights > 0)
    return Proposals(*(tf.concat(pair, axis=1) for pair in zip(proposals, extra, strict=True)))


def _sample_uniformly(
    matches: Matches, mask: tf.Tensor, count: int, foreground_fraction: float, seeds: tf.Tensor, stream: int
) -> Selection:
    keys = compute_sampling_keys(tf.cast(mask, tf.float32), generate_random_values(mask, seeds, stream))
    foreground_keys = tf.where(matches.foreground_mask, keys, 0.0)
    background_keys = tf.where(matches.background_mask, keys, 0.0)
    return sample_balanced(foreground_keys, background_keys, int(count * foreground_fraction), count, count)


@dataclass(frozen=True)
class PaperAssignment:
    """Binary labels by IoU, and uniform sampling: sections 3.1.2 and 3.1.3, and Fast R-CNN's section 2.3."""

    config: Config
    anchor_matcher: Matcher = Matcher(foreground_iou=0.7, background_iou=0.3)
    anchors_per_image: int = 256
    anchor_foreground_fraction: float = 0.5
    roi_matcher: Matcher = Matcher(foreground_iou=0.5, background_iou=0.5)
    roi_foreground_fraction: float = 0.25
    focal_gamma: float = 0.0
    rpn_beta: float = 1 / 9
    roi_beta: float = 1 / 9
    class_agnostic_fraction: float = 0.0

    def assign_anchor_targets(
        self, anchors: tf.Tensor, location_mask: tf.Tensor, gt: GroundTruth, seeds: tf.Tensor
    ) -> AnchorTargets:
        anchor_count = len(generate_anchors(self.config))
        anchor_mask = tf.repeat(location_mask, anchor_count, axis=1)
        match_quality = compute_match_quality(anchors, gt) * tf.cast(anchor_mask, tf.float32)[:, None]
        matches = self.anchor_matcher.match_boxes(match_quality, find_low_quality_matches(match_quality))
        matches = exclude_ignored_regions(matches, anchors, gt, self.anchor_matcher.background_iou)
        selection = _sample_uniformly(
            matches, anchor_mask, self.anchors_per_image, self.anchor_foreground_fraction, seeds, stream=0
        )

        # The RPN computes all k anchors of a location together, so the other k - 1 get weight 0.
        location_indices = selection.indices // anchor_count
        weights = tf.one_hot(selection.indices % anchor_count, anchor_count) * _average_over(selection)[..., None]
        objectness = gather_locations(tf.cast(matches.foreground_mask, tf.float32), location_indices, anchor_count)
        return AnchorTargets(
            location_indices=location_indices,
            anchors=gather_locations(anchors, location_indices, anchor_count),
            gt_boxes=gather_rows(gt.boxes, gather_locations(matches.gt_indices, location_indices, anchor_count)),
            box_weights=weights * objectness,
            objectness=objectness,
            objectness_weights=weights,
            positive_weights=tf.ones_like(weights),
        )

    def refine_objectness(self, targets: AnchorTargets, decoded_boxes: tf.Tensor, gt: GroundTruth) -> AnchorTargets:
        return targets

    def sample_rois(self, proposals: Proposals, gt: GroundTruth, seeds: tf.Tensor) -> RoiTargets:
        candidates, _, mask = append_gt_boxes(proposals, gt)
        matches = self.roi_matcher.match_boxes(compute_match_quality(candidates, gt))
        matches = exclude_ignored_regions(matches, candidates, gt, self.roi_matcher.background_iou)
        selection = _sample_uniformly(matches, mask, self.config.num_rois, self.roi_foreground_fraction, seeds, 1)

        gt_indices = gather_rows(matches.gt_indices, selection.indices)
        foreground = gather_rows(tf.cast(matches.foreground_mask, tf.float32), selection.indices)
        weights = _average_over(selection)
        return RoiTargets(
            rois=gather_rows(candidates, selection.indices),
            mask=selection.mask,
            class_ids=gather_rows(gt.class_ids, gt_indices),
            foreground=foreground,
            class_weights=weights,
            gt_boxes=gather_rows(gt.boxes, gt_indices),
            box_weights=weights * foreground,
        )
