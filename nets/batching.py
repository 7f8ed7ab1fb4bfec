"""Both stages on a padded batch: each part of the network runs once, whatever the batch size."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from nets.anchors import gather_locations, generate_anchors
from nets.bbox import INVALID_SCORE, RoiOutputs, get_xyxy_extent
from nets.builders.fused_builder import LazyRoiFeatures, SampledLocations
from nets.detector import Detector, count_rois_to_classify


class FeatureBatch(NamedTuple):
    """Each image's map is at the top left of the padded (N, h, w, C) `features`."""

    features: tf.Tensor
    image_sizes: tf.Tensor
    """(N, 2) in pixels, without padding."""
    feature_shapes: tf.Tensor
    """(N, 2) in locations, without padding."""

    def get_location_mask(self) -> tf.Tensor:
        """Return (N, h w): False for the padding."""
        batch_size, height, width = tf.unstack(tf.shape(self.features, tf.int64)[:3])
        shapes = tf.cast(self.feature_shapes, tf.int64)
        rows, columns = tf.range(height) < shapes[:, :1], tf.range(width) < shapes[:, 1:]
        return tf.reshape(rows[:, :, None] & columns[:, None], (batch_size, -1))


class Proposals(NamedTuple):
    """(N, R, 4) boxes and (N, R) objectness, best first. The (N, R) mask is False for the padding."""

    boxes: tf.Tensor
    objectness: tf.Tensor
    mask: tf.Tensor


def propose_batch(
    detector: Detector, batch: FeatureBatch, training: bool = False, location_indices: tf.Tensor | None = None
) -> Proposals:
    """`Detector.propose` for a batch; from every location, or from the (N, S) `location_indices`."""
    config, batch_size = detector.config, tf.shape(batch.features)[0]
    anchor_count = len(generate_anchors(config))
    anchors = detector.bbox_utility.get_anchors(tf.shape(batch.features)[1:3], batch.image_sizes)
    location_mask = batch.get_location_mask()
    if location_indices is None:
        logits, deltas = detector.run_rpn_head(batch.features)
    else:
        logits, deltas = detector.run_rpn_head(SampledLocations(batch.features, location_indices))
        anchors = tf.reshape(gather_locations(anchors, location_indices, anchor_count), (batch_size, -1, 4))
        location_mask = tf.gather(location_mask, location_indices, batch_dims=1)
    objectness = tf.sigmoid(tf.reshape(logits, (batch_size, -1, anchor_count)))
    objectness = tf.reshape(tf.where(location_mask[..., None], objectness, INVALID_SCORE), (batch_size, -1))
    boxes, scores = detector.bbox_utility.select_candidates(
        objectness, tf.reshape(deltas, (batch_size, -1, 4)), anchors, batch.image_sizes, training
    )
    top_k = config.train_proposals if training else config.proposals
    boxes, scores, _, counts = tf.image.combined_non_max_suppression(
        boxes[:, :, None], scores[:, :, None], top_k, top_k, config.rpn_nms_iou, INVALID_SCORE / 2, clip_boxes=False
    )
    # Selecting boxes has no gradient, so the second stage treats its proposals as constants (section 3.2).
    return Proposals(tf.stop_gradient(boxes), tf.stop_gradient(scores), tf.sequence_mask(counts, top_k))


def classify_batch(
    detector: Detector, batch: FeatureBatch, rois: tf.Tensor, mask: tf.Tensor, pool_size: int, roi_multiple: int
) -> tuple[tf.Tensor, tf.Tensor]:
    """Run the RoI head on the M entries of (N, R, 4) `rois` that `mask` selects: (M, K + 1) logits, (M, 4 K) deltas.

    The head sees a multiple of `roi_multiple` RoIs, because cuDNN and oneDNN prepare kernels for each new shape.
    """
    bbox_utility = detector.bbox_utility
    normalized_rois = tf.minimum(bbox_utility.normalize(rois, batch.feature_shapes, batch.image_sizes), 1.0)
    # Bilinear sampling spans the centers of the map's cells, and max pooling spans their edges.
    margin = 0 if detector.config.roi_pooling == "max" else 1
    extents = get_xyxy_extent(tf.maximum(batch.feature_shapes - margin, 1))[:, None]
    normalized_rois *= extents / get_xyxy_extent(tf.maximum(tf.shape(batch.features)[1:3] - margin, 1))
    indices = tf.where(mask)
    crops = LazyRoiFeatures(
        batch.features,
        bbox_utility.pad_rois(tf.gather_nd(normalized_rois, indices), roi_multiple),
        tf.cast(bbox_utility.pad_rois(indices[:, 0], roi_multiple), tf.int32),
        pool_size,
    )
    logits, deltas = detector.run_roi_head(crops)
    roi_count = tf.shape(indices)[0]
    return logits[:roi_count], deltas[:roi_count]


def predict_batch(detector: Detector, batch: FeatureBatch, roi_multiple: int) -> tuple[RoiOutputs, tf.Tensor]:
    """Return the concatenated outputs of all images, and the (N,) RoI counts that `split_roi_outputs` takes."""
    proposals = propose_batch(detector, batch)
    mask = proposals.mask
    if detector.objectness_threshold is not None:
        counts = count_rois_to_classify(proposals.objectness, detector.objectness_threshold)
        mask &= tf.sequence_mask(counts, tf.shape(mask)[1])
    logits, deltas = classify_batch(detector, batch, proposals.boxes, mask, detector.config.pool_size, roi_multiple)
    rois, objectness = (tf.boolean_mask(values, mask) for values in (proposals.boxes, proposals.objectness))
    return RoiOutputs(rois, objectness, tf.nn.softmax(logits), deltas), tf.math.count_nonzero(mask, axis=1)


def split_roi_outputs(roi_outputs: RoiOutputs, roi_counts: tf.Tensor) -> list[RoiOutputs]:
    """Copy the result of `predict_batch` to NumPy arrays, one `RoiOutputs` for each image."""
    boundaries = np.cumsum(roi_counts)[:-1]
    columns = (np.split(tensor.numpy(), boundaries) for tensor in roi_outputs)
    return list(map(RoiOutputs, *columns, strict=True))
