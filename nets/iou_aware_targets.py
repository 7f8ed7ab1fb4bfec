"""The default targets: labels from the IoU of predicted boxes, and importance sampling."""

from dataclasses import dataclass

import tensorflow as tf

from config import Config
from nets.anchors import gather_locations, generate_anchors
from nets.batching import Proposals
from nets.geometry import box_areas, box_centers, box_iou
from nets.matching import GroundTruth, Matcher, compute_match_quality, exclude_ignored_regions
from nets.sampling import compute_sampling_keys, generate_random_values, sample_balanced
from nets.targets import AnchorTargets, RoiTargets, append_gt_boxes, gather_rows


def _compute_labels(iou: tf.Tensor, ramp: tuple[float, float], is_soft: bool) -> tf.Tensor:
    """Soft labels rise linearly from 0 to 1 over the IoU interval `ramp`. Hard labels step at its midpoint."""
    if is_soft:
        return tf.clip_by_value((iou - ramp[0]) / (ramp[1] - ramp[0]), 0.0, 1.0)
    return tf.cast(iou >= sum(ramp) / 2, tf.float32)


def _normalize(values: tf.Tensor) -> tf.Tensor:
    return values / tf.maximum(tf.reduce_sum(values, axis=1, keepdims=True), 1e-9)


def _offset_by_image(indices: tf.Tensor, row_length: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Turn (N, B) indices into each image's row into indices into the flattened rows. Also return their length."""
    batch_size, row_length = tf.shape(indices, tf.int64)[0], tf.cast(row_length, tf.int64)
    return tf.cast(indices, tf.int64) + tf.range(batch_size)[:, None] * row_length, batch_size * row_length


def _normalize_per_instance(weights: tf.Tensor, gt_indices: tf.Tensor, gt: GroundTruth) -> tf.Tensor:
    """Scale (N, B) weights so that each object's sum to 1: a large object has many more matches than a small one."""
    instance_ids, instance_count = _offset_by_image(gt_indices, tf.shape(gt.weights)[1])
    totals = tf.math.unsorted_segment_sum(weights, instance_ids, instance_count)
    return weights / tf.maximum(tf.gather(totals, instance_ids), 1e-9)


@dataclass(frozen=True)
class IouAwareAssignment:
    """Implements `TargetAssignment`. `config` switches its heuristics, and the other fields are its constants."""

    config: Config
    anchor_matcher: Matcher = Matcher(foreground_iou=0.45, background_iou=0.45)
    """Which anchors have a regression target, besides each object's best."""
    center_distance_scale: float = 64.0
    """In pixels. Anchors that contain a small object all have the same IoU, so the distance breaks the tie."""
    locations_per_roi: int = 4
    min_locations_per_image: int = 128
    background_location_weight: float = 0.1
    typical_anchors_per_object: int = 80
    """An object with fewer foreground anchors gets more weight on each, up to `config.max_positive_weight`."""
    objectness_matcher: Matcher = Matcher(foreground_iou=0.6, background_iou=0.6)
    """Which decoded anchors are objects."""
    ignored_anchor_overlap: float = 0.4
    """A decoded anchor with this overlap of a difficult object or a crowd region is not background."""
    objectness_normalizer: float = 960.0
    anchor_box_normalizer: float = 8.0
    rpn_beta: float = 0.2

    roi_matcher: Matcher = Matcher(foreground_iou=0.5, background_iou=0.5)
    foreground_ramp: tuple[float, float] = (0.35, 0.65)
    """A RoI's target moves from background to its object's class over this IoU interval."""
    base_num_rois: int = 32
    """The next three counts grow in proportion to a `num_rois` above this."""
    rois_per_object: float = 3.5
    extra_background_rois: int = 8
    roi_normalizer: float = 16.0
    rank_prior_scale: tuple[float, float] = (15, 4)
    """A proposal's prior halves at this rank: a constant, plus a count for each object."""
    roi_beta: float = 0.4

    @property
    def focal_gamma(self) -> float:
        return self.config.focal_gamma

    @property
    def class_agnostic_fraction(self) -> float:
        return self.config.class_agnostic_box_loss

    def _match_best_anchors(self, match_quality: tf.Tensor, anchors: tf.Tensor, gt: GroundTruth) -> tf.Tensor:
        """Return (N, A): the index of the object that each anchor is the best anchor of, or -1."""
        anchor_x, anchor_y = tf.unstack(box_centers(anchors)[:, None], 2, axis=-1)
        gt_x, gt_y = tf.unstack(box_centers(gt.boxes)[:, :, None], 2, axis=-1)
        distance = tf.abs(gt_x - anchor_x) + tf.abs(gt_y - anchor_y)
        quality = match_quality / (1 + distance / self.center_distance_scale)
        gt_indices = tf.where(tf.reduce_max(quality, axis=2) > 0, tf.range(tf.shape(quality)[1]), -1)
        anchor_ids, count = _offset_by_image(tf.argmax(quality, axis=2), tf.shape(anchors)[1])
        forced = tf.math.unsorted_segment_max(tf.cast(gt_indices, tf.float32), anchor_ids, count)
        return tf.cast(tf.reshape(tf.maximum(forced, -1.0), tf.shape(anchors)[:2]), tf.int64)

    def assign_anchor_targets(
        self, anchors: tf.Tensor, location_mask: tf.Tensor, gt: GroundTruth, seeds: tf.Tensor
    ) -> AnchorTargets:
        """Sample locations mostly on and near objects, and weight each by the inverse of its inclusion probability."""
        anchor_count = len(generate_anchors(self.config))
        anchor_mask = tf.repeat(tf.cast(location_mask, tf.float32), anchor_count, axis=1)
        match_quality = compute_match_quality(anchors * anchor_mask[..., None], gt)
        forced_gt_indices = self._match_best_anchors(match_quality, anchors, gt)
        matches = self.anchor_matcher.match_boxes(match_quality, forced_gt_indices >= 0)
        gt_indices = tf.where(forced_gt_indices >= 0, forced_gt_indices, matches.gt_indices)
        weights = tf.maximum(matches.iou, self.anchor_matcher.foreground_iou) ** 2
        weights = _normalize_per_instance(tf.where(matches.foreground_mask, weights, 0.0), gt_indices, gt)

        by_location = (tf.shape(anchors)[0], -1, anchor_count)
        proximity = tf.reduce_max(tf.reshape(matches.iou, by_location), axis=2) + self.background_location_weight
        sampling_weights = _normalize(tf.reduce_sum(tf.reshape(weights, by_location), axis=2))
        sampling_weights += _normalize(tf.where(location_mask, proximity, 0.0))
        keys = compute_sampling_keys(sampling_weights, generate_random_values(location_mask, seeds))
        location_count = max(self.locations_per_roi * self.config.num_rois, self.min_locations_per_image)
        keys, location_indices = tf.math.top_k(keys, tf.minimum(location_count, tf.shape(keys)[1]))
        smallest_key = tf.reduce_min(tf.where(keys > 0, keys, tf.float32.max), axis=1, keepdims=True)
        inclusion_probability = 1 - tf.exp(-gather_rows(sampling_weights, location_indices) / smallest_key)
        location_weights = tf.math.reciprocal_no_nan(inclusion_probability)[..., None]

        anchors, gt_indices, weights = (
            gather_locations(values, location_indices, anchor_count) for values in (anchors, gt_indices, weights)
        )
        class_weights = tf.where(weights > 0, gather_rows(gt.weights, gt_indices), 1.0)
        positive_weights = tf.sqrt(weights * self.typical_anchors_per_object)
        positive_weights = tf.clip_by_value(positive_weights, 1.0, self.config.max_positive_weight)
        return AnchorTargets(
            location_indices=location_indices,
            anchors=anchors,
            gt_boxes=gather_rows(gt.boxes, gt_indices),
            box_weights=weights * class_weights * location_weights / self.anchor_box_normalizer,
            objectness=tf.zeros_like(weights),
            objectness_weights=tf.ones_like(weights) * location_weights / self.objectness_normalizer,
            positive_weights=positive_weights * class_weights,
        )

    def refine_objectness(self, targets: AnchorTargets, decoded_boxes: tf.Tensor, gt: GroundTruth) -> AnchorTargets:
        """An anchor is an object if the box that it decodes to would be a good proposal."""
        matches = self.objectness_matcher.match_boxes(compute_match_quality(decoded_boxes, gt))
        matches = exclude_ignored_regions(matches, decoded_boxes, gt, self.ignored_anchor_overlap)
        shape = tf.shape(targets.objectness)
        is_counted = tf.reshape(tf.cast(matches.foreground_mask | matches.background_mask, tf.float32), shape)
        objectness = tf.reshape(tf.cast(matches.foreground_mask, tf.float32), shape)
        return targets._replace(objectness=objectness, objectness_weights=targets.objectness_weights * is_counted)

    def _compute_sampling_priors(self, proposals: Proposals, gt: GroundTruth) -> tuple[tf.Tensor, tf.Tensor | float]:
        """Return each proposal's (N, P) prior by its rank, and the (N, P) prior mass that overlaps it."""
        uniform_prior = tf.cast(proposals.mask, tf.float32)
        if not self.config.rank_sampling:
            return uniform_prior, 1.0
        instance_count = tf.reduce_sum(tf.cast(box_areas(gt.boxes) > 0, tf.float32), axis=1, keepdims=True)
        half_rank = self.rank_prior_scale[0] + self.rank_prior_scale[1] * tf.maximum(instance_count, 1.0)
        ranks = tf.cast(tf.range(tf.shape(proposals.mask)[1]), tf.float32)
        rank_prior = uniform_prior / (1 + (ranks / half_rank) ** 2)
        iou = box_iou(proposals.boxes, proposals.boxes, tf)
        return rank_prior, 0.5 + tf.reduce_sum(iou * rank_prior[:, None], axis=2)

    def sample_rois(self, proposals: Proposals, gt: GroundTruth, seeds: tf.Tensor) -> RoiTargets:
        """Sample a few proposals for each object, and a few more of background, preferring high-ranking ones."""
        if self.config.add_gt_as_proposals:  # they rank last, so an object's own proposals are preferred
            proposals = append_gt_boxes(proposals, gt)
        num_rois, mask = self.config.num_rois, proposals.mask
        scale = max(num_rois / self.base_num_rois, 1)
        matches = self.roi_matcher.match_boxes(compute_match_quality(proposals.boxes, gt))
        matches = exclude_ignored_regions(matches, proposals.boxes, gt, self.foreground_ramp[0])
        prior, overlap_density = self._compute_sampling_priors(proposals, gt)
        foreground_weights = tf.where(matches.foreground_mask, prior, 0.0)
        foreground_weights = _normalize_per_instance(foreground_weights, matches.gt_indices, gt)
        foreground_weights *= gather_rows(gt.weights, matches.gt_indices)
        # Divide by overlap_density, so that a cluster of duplicate proposals has about the same total sampling
        # weight as one isolated false positive.
        background_weights = tf.where(matches.background_mask, prior / overlap_density, 0.0)
        quota = tf.math.ceil(self.rois_per_object * scale * tf.reduce_sum(tf.minimum(gt.weights, 1.0), axis=1))
        selection = sample_balanced(
            compute_sampling_keys(foreground_weights, generate_random_values(mask, seeds, 1)),
            compute_sampling_keys(background_weights, generate_random_values(mask, seeds, 2)),
            foreground_quota=tf.minimum(quota, num_rois // 2),
            total_count=tf.minimum((2 * quota + self.extra_background_rois * scale) // 4 * 4, num_rois),
            max_count=num_rois,
        )

        gt_indices, iou = (gather_rows(values, selection.indices) for values in (matches.gt_indices, matches.iou))
        foreground = _compute_labels(iou, self.foreground_ramp, self.config.soft_roi_labels)
        weights = tf.cast(selection.mask, tf.float32) / (self.roi_normalizer * scale)
        return RoiTargets(
            rois=gather_rows(proposals.boxes, selection.indices),
            mask=selection.mask,
            class_ids=gather_rows(gt.class_ids, gt_indices),
            foreground=foreground,
            class_weights=weights,
            gt_boxes=gather_rows(gt.boxes, gt_indices),
            box_weights=weights * tf.minimum(2 * foreground, 1.0),
        )
