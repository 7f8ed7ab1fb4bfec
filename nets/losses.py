"""Training, step 4 (equation 1): a classification loss and a regression loss for each stage.

Each is a weighted sum whose weights are normalized within an image, so that images add up alike on any device.
"""

import tensorflow as tf

from nets.bbox import BBoxUtility
from nets.geometry import box_areas
from nets.targets import AnchorTargets, RoiTargets

GIOU_LOSS_WEIGHT = 4.0  # gives it about the magnitude of the smooth L1 loss over four scaled deltas


def compute_smooth_l1(errors: tf.Tensor, beta: float) -> tf.Tensor:
    """(..., 4) -> (...): quadratic below `beta` and linear above it, summed over the four deltas."""
    magnitudes = tf.abs(errors)
    quadratic = tf.minimum(magnitudes, beta)
    return tf.reduce_sum(quadratic * quadratic / (2 * beta) + magnitudes - quadratic, axis=-1)


def compute_giou_loss(boxes: tf.Tensor, gt_boxes: tf.Tensor) -> tf.Tensor:
    """(..., 4) pairs -> (...): 1 minus their generalized IoU (Rezatofighi et al., 2019)."""
    inner_x1, inner_y1, outer_x2, outer_y2 = tf.unstack(tf.maximum(boxes, gt_boxes), 4, axis=-1)
    outer_x1, outer_y1, inner_x2, inner_y2 = tf.unstack(tf.minimum(boxes, gt_boxes), 4, axis=-1)
    intersection = tf.nn.relu(inner_x2 - inner_x1) * tf.nn.relu(inner_y2 - inner_y1)
    union = box_areas(boxes) + box_areas(gt_boxes) - intersection + 1e-3
    enclosure = (outer_x2 - outer_x1) * (outer_y2 - outer_y1) + 1e-3
    return 2 - intersection / union - union / enclosure


def compute_box_losses(
    deltas: tf.Tensor, references: tf.Tensor, gt_boxes: tf.Tensor, std: tuple[float, ...], box_loss: str, beta: float
) -> tf.Tensor:
    """Return the (...) losses of the (..., 4) `deltas` that should move `references` onto `gt_boxes`."""
    if box_loss == "giou":
        return GIOU_LOSS_WEIGHT * compute_giou_loss(BBoxUtility.decode(deltas, references, std), gt_boxes)
    return compute_smooth_l1(deltas - BBoxUtility.encode(gt_boxes, references, std), beta)


def rpn_cls_loss(logits: tf.Tensor, targets: AnchorTargets, focal_gamma: float) -> tf.Tensor:
    """Binary cross-entropy of (N, S, k) `logits`. With `focal_gamma`, nearly correct anchors weigh less."""
    losses = tf.nn.weighted_cross_entropy_with_logits(targets.objectness, logits, targets.positive_weights)
    focal_weights = tf.stop_gradient(tf.abs(tf.sigmoid(logits) - targets.objectness)) ** focal_gamma
    return tf.reduce_sum(losses * focal_weights * targets.objectness_weights)


def rpn_regr_loss(
    deltas: tf.Tensor, targets: AnchorTargets, std: tuple[float, ...], box_loss: str, beta: float
) -> tf.Tensor:
    """The box loss of (N, S, k, 4) `deltas`, on the foreground anchors."""
    losses = compute_box_losses(deltas, targets.anchors, targets.gt_boxes, std, box_loss, beta)
    return tf.reduce_sum(losses * targets.box_weights)


def classifier_cls_loss(logits: tf.Tensor, targets: RoiTargets) -> tf.Tensor:
    """Cross-entropy of (R, K + 1) `logits`, against `targets.foreground` on the class and the rest on background."""
    log_probs = tf.nn.log_softmax(logits)
    class_log_probs = tf.reduce_sum(log_probs * tf.one_hot(targets.class_ids, logits.shape[1]), axis=1)
    losses = -targets.foreground * class_log_probs - (1 - targets.foreground) * log_probs[:, -1]
    return tf.reduce_sum(losses * targets.class_weights)


def classifier_regr_loss(
    deltas: tf.Tensor,
    targets: RoiTargets,
    std: tuple[float, ...],
    box_loss: str,
    beta: float,
    class_agnostic_fraction: float,
) -> tf.Tensor:
    """The box loss of (R, 4 K) `deltas`, on the foreground RoIs.

    `class_agnostic_fraction` of the weight is spread over all K classes and the rest is on the ground-truth class,
    which regularizes the class-specific regressors toward a class-agnostic one.
    """
    num_classes = deltas.shape[1] // 4
    deltas = tf.reshape(deltas, (-1, num_classes, 4))
    losses = compute_box_losses(deltas, targets.rois[:, None], targets.gt_boxes[:, None], std, box_loss, beta)
    class_weights = (1 - class_agnostic_fraction) * tf.one_hot(targets.class_ids, num_classes)
    class_weights += class_agnostic_fraction / num_classes
    return tf.reduce_sum(losses * class_weights * targets.box_weights[:, None])
