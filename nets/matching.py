"""Training, step 1 (section 3.1.2): match each anchor or RoI with a ground-truth box, and label it."""

from dataclasses import dataclass
from typing import NamedTuple

import tensorflow as tf

from nets.geometry import box_ioa, box_iou


class GroundTruth(NamedTuple):
    """A batch's objects, padded with empty boxes to G of at least 1."""

    boxes: tf.Tensor
    """(N, G, 4)."""
    class_ids: tf.Tensor
    """(N, G)."""
    weights: tf.Tensor
    """(N, G): 0 for difficult objects, crowd regions and padding; otherwise higher for rare classes."""
    is_crowd: tf.Tensor
    """(N, G)."""


class Matches(NamedTuple):
    """For each of (N, B) boxes. A box that is neither foreground nor background is ignored."""

    gt_indices: tf.Tensor
    iou: tf.Tensor
    foreground_mask: tf.Tensor
    background_mask: tf.Tensor


def compute_match_quality(boxes: tf.Tensor, gt: GroundTruth) -> tf.Tensor:
    """Return the (N, G, B) IoU of each object with (N, B, 4) `boxes`; 0 for ignored regions and padding."""
    return box_iou(gt.boxes * tf.cast(gt.weights > 0, tf.float32)[..., None], boxes, tf)


@dataclass(frozen=True)
class Matcher:
    """Foreground from `foreground_iou`, background below `background_iou`, and ignored between them."""

    foreground_iou: float
    background_iou: float

    def match_boxes(self, match_quality: tf.Tensor, forced_mask: tf.Tensor | None = None) -> Matches:
        """Label B boxes by their (N, G, B) `match_quality`. Those of the (N, B) `forced_mask` are always foreground."""
        iou = tf.reduce_max(match_quality, axis=1)
        foreground_mask = iou >= self.foreground_iou
        if forced_mask is not None:
            foreground_mask |= forced_mask
        background_mask = (iou < self.background_iou) & ~foreground_mask
        return Matches(tf.argmax(match_quality, axis=1), iou, foreground_mask, background_mask)


def find_low_quality_matches(match_quality: tf.Tensor) -> tf.Tensor:
    """Return the (N, B) mask of each object's best boxes, so that an object that fits no anchor still has one."""
    best_iou = tf.reduce_max(match_quality, axis=2, keepdims=True)
    return tf.reduce_any((match_quality >= best_iou) & (best_iou > 0), axis=1)


def exclude_ignored_regions(matches: Matches, boxes: tf.Tensor, gt: GroundTruth, min_overlap: float) -> Matches:
    """Ignore the background boxes that overlap a difficult object, by IoU, or a crowd region, by their own area."""
    regions = gt.boxes * tf.cast(gt.weights <= 0, tf.float32)[..., None]
    overlaps = tf.where(gt.is_crowd[:, None], box_ioa(boxes, regions, tf), box_iou(boxes, regions, tf))
    return matches._replace(background_mask=matches.background_mask & (tf.reduce_max(overlaps, axis=2) < min_overlap))
