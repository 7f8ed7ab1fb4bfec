"""Rescoring around NMS: by objectness, by box voting (Gidaris and Komodakis, 2015) and by Soft-NMS
(Bodla et al., 2017).
"""

import tensorflow as tf

from nets.geometry import box_iou

VOTING_IOU = 0.5
VOTING_SCORE = 0.01  # candidates vote from this score, so that a detection does not depend on the confidence


def rescore_by_objectness(probs: tf.Tensor, objectness: tf.Tensor, exponent: tf.Tensor | float) -> tf.Tensor:
    """Multiply (R, K + 1) `probs` by a power of the (R,) `objectness`, so that both stages must agree on a RoI."""
    return probs * objectness[:, None] ** exponent


def apply_box_voting(
    boxes: tf.Tensor, scores: tf.Tensor, class_ids: tf.Tensor, kept_indices: tf.Tensor, low_support_penalty: float
) -> tuple[tf.Tensor, tf.Tensor]:
    """Return the (D, 4) voted boxes and (D,) scores of the `kept_indices` among B candidates.

    A kept box moves to the mean of its duplicates, weighted by their squared scores, and loses up to
    `low_support_penalty` of its score if they are few.
    """
    same_class = tf.equal(tf.gather(class_ids, kept_indices)[:, None], class_ids)
    iou = box_iou(tf.gather(boxes, kept_indices), boxes, tf)
    votes = tf.cast(same_class & (iou >= VOTING_IOU), tf.float32) * scores
    vote_weights = votes * scores
    # Not a matmul, which a GPU would round to TF32: about half a pixel.
    sums = [tf.reduce_sum(vote_weights * coordinate, axis=1) for coordinate in tf.unstack(boxes, 4, axis=1)]
    means = tf.stack(sums, axis=1) / tf.maximum(tf.reduce_sum(vote_weights, axis=1, keepdims=True), 1e-30)
    kept_scores = tf.gather(scores, kept_indices)
    vote_support = tf.maximum(tf.reduce_sum(votes * iou, axis=1) / kept_scores - 1, 0.0)
    return means, kept_scores * (1 - low_support_penalty * tf.exp(-vote_support))


def apply_soft_nms(boxes: tf.Tensor, scores: tf.Tensor, class_ids: tf.Tensor, sigma: float) -> tf.Tensor:
    """Decay each of the (D,) scores by its box's highest IoU with a higher-scoring box of its class."""
    higher_score_mask = tf.cast(tf.equal(class_ids[:, None], class_ids) & (scores[:, None] < scores), tf.float32)
    max_iou = tf.reduce_max(tf.pad(box_iou(boxes, boxes, tf) * higher_score_mask, [[0, 0], [0, 1]]), axis=1)
    return scores * tf.exp(-(max_iou**2) / sigma)
