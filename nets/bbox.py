"""Every operation on boxes between the network's outputs and its detections.

`image_size` is the resized image's (height, width), and `feature_shape` its feature map's (h, w).
"""

import math
from typing import NamedTuple

import tensorflow as tf

from config import Config
from nets.anchors import generate_anchors, shift
from nets.architecture import build_architecture
from nets.geometry import box_centers, box_sizes
from nets.voting import VOTING_SCORE, apply_box_voting, apply_soft_nms, rescore_by_objectness

MAX_LOG_SCALE_DELTA = math.log(1000 / 16)  # keeps exp() of a size delta finite
MAX_DETECTIONS = 1000
INVALID_SCORE = -1.0
CLASS_GRID_WIDTH = 64


class RoiOutputs(NamedTuple):
    """What both stages give for R RoIs: (R, 4) boxes, (R,) objectness, (R, K + 1) probabilities and (R, 4 K) deltas."""

    rois: tf.Tensor
    objectness: tf.Tensor
    probs: tf.Tensor
    deltas: tf.Tensor

    @staticmethod
    def get_spec() -> RoiOutputs:
        return RoiOutputs(*(tf.TensorSpec(shape) for shape in ((None, 4), (None,), (None, None), (None, None))))


def get_xyxy_extent(image_size: tf.Tensor) -> tf.Tensor:
    """(..., 2) heights and widths -> (..., 4) of (W, H, W, H), to scale or clip boxes with."""
    return tf.gather(tf.cast(image_size, tf.float32), [1, 0, 1, 0], axis=-1)


def count_above(scores: tf.Tensor, threshold: tf.Tensor | float) -> tf.Tensor:
    """Return how many of `scores` exceed `threshold`, along the last axis."""
    return tf.reduce_sum(tf.cast(scores > threshold, tf.int32), axis=-1)


def _offset_by_class(boxes: tf.Tensor, class_ids: tf.Tensor) -> tf.Tensor:
    """Move each class's (B, 4) boxes to a region of its own, so that one NMS serves all classes.

    The regions form a grid. In a single row, the offsets of 1,000 classes would cost float32 its sub-pixel digits.
    """
    padded = tf.pad(boxes, [[0, 1], [0, 0]])
    spacing = tf.reduce_max(padded) - tf.reduce_min(padded) + 1
    cells = tf.stack([class_ids % CLASS_GRID_WIDTH, class_ids // CLASS_GRID_WIDTH] * 2, axis=1)
    return boxes + tf.cast(cells, tf.float32) * spacing


class BBoxUtility:
    """TensorFlow's NMS ops document (y1, x1, y2, x2) boxes, but IoU is the same with the axes swapped."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.stride = build_architecture(config).stride
        self.base_anchors = generate_anchors(config)

    @staticmethod
    def encode(boxes: tf.Tensor, references: tf.Tensor, std: tuple[float, ...]) -> tf.Tensor:
        """Equation 2: the (..., 4) deltas (dx, dy, dw, dh) from `references` to `boxes`, times `std`."""
        sizes = tf.maximum(box_sizes(references), 1e-3)
        center_deltas = (box_centers(boxes) - box_centers(references)) / sizes
        log_scale_deltas = tf.math.log(tf.maximum(box_sizes(boxes), 1e-3) / sizes)
        return tf.concat([center_deltas, log_scale_deltas], axis=-1) * tf.constant(std, tf.float32)

    @staticmethod
    def decode(deltas: tf.Tensor, references: tf.Tensor, std: tuple[float, ...]) -> tf.Tensor:
        """The inverse of `encode`."""
        deltas = deltas / tf.constant(std, tf.float32)
        sizes = box_sizes(references)
        centers = box_centers(references) + deltas[..., :2] * sizes
        half_sizes = sizes * tf.exp(tf.minimum(deltas[..., 2:], MAX_LOG_SCALE_DELTA)) / 2
        return tf.concat([centers - half_sizes, centers + half_sizes], axis=-1)

    @staticmethod
    def clip(boxes: tf.Tensor, image_size: tf.Tensor) -> tf.Tensor:
        """Clip (..., B, 4) boxes to their (..., 2) image sizes."""
        return tf.minimum(tf.maximum(boxes, 0.0), tf.expand_dims(get_xyxy_extent(image_size), -2))

    def get_anchors(self, feature_shape: tf.Tensor, image_size: tf.Tensor) -> tf.Tensor:
        """Return (..., A, 4) anchors in the order of the RPN's outputs, for (..., 2) image sizes."""
        anchors = shift(feature_shape, self.base_anchors, self.stride, self.config.anchor_offset)
        if self.config.clip_anchors:
            return self.clip(anchors, image_size)
        return anchors + tf.expand_dims(tf.zeros_like(get_xyxy_extent(image_size)), -2)

    def select_candidates(
        self, objectness: tf.Tensor, deltas: tf.Tensor, anchors: tf.Tensor, image_size: tf.Tensor, training: bool
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Decode the highest-scoring anchors: (..., B, 4) boxes and (..., B) scores, INVALID_SCORE if unusable."""
        config, batch_dims = self.config, len(objectness.shape) - 1

        def decode_anchors(deltas: tf.Tensor, anchors: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            boxes = self.clip(self.decode(deltas, anchors, config.rpn_regr_std), image_size)
            width, height = tf.unstack(box_sizes(boxes), 2, axis=-1)
            min_size = float(config.min_proposal_size)
            return boxes, (width >= min_size) & (height >= min_size)  # False for NaN, which would crash RoI pooling

        is_valid = objectness >= 0
        if config.min_proposal_size:
            is_valid &= decode_anchors(deltas, anchors)[1]
        pre_nms_top_k = config.train_pre_nms_proposals if training else config.pre_nms_proposals
        objectness = tf.where(is_valid, objectness, INVALID_SCORE)
        scores, indices = tf.math.top_k(objectness, tf.minimum(pre_nms_top_k, tf.shape(objectness)[-1]))
        boxes, is_valid = decode_anchors(*(tf.gather(x, indices, batch_dims=batch_dims) for x in (deltas, anchors)))
        return boxes, tf.where(is_valid, scores, INVALID_SCORE)

    def detection_out(
        self,
        objectness: tf.Tensor,
        deltas: tf.Tensor,
        anchors: tf.Tensor,
        image_size: tf.Tensor,
        training: bool = False,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Select proposals (section 3.3): (A,) objectness, (A, 4) deltas -> (R, 4) boxes, (R,) scores, best first."""
        boxes, scores = self.select_candidates(objectness, deltas, anchors, image_size, training)
        post_nms_top_k = self.config.train_proposals if training else self.config.proposals
        kept = tf.image.non_max_suppression(boxes, scores, post_nms_top_k, self.config.rpn_nms_iou, INVALID_SCORE / 2)
        return tf.gather(boxes, kept), tf.gather(scores, kept)

    @staticmethod
    def pad_rois(rois: tf.Tensor, multiple: int) -> tf.Tensor:
        """Append zeros to (R, ...) up to a positive multiple of `multiple`, so that the RoI head sees few shapes."""
        count = tf.shape(rois)[0]
        padded_count = tf.maximum((count + multiple - 1) // multiple, 1) * multiple
        return tf.pad(rois, [[0, padded_count - count]] + [[0, 0]] * (len(rois.shape) - 1))

    def normalize(self, rois: tf.Tensor, feature_shape: tf.Tensor, image_size: tf.Tensor) -> tf.Tensor:
        """(..., R, 4) pixel boxes -> the normalized coordinates that RoI pooling takes."""
        if self.config.roi_pooling == "aligned":
            image_size = tf.maximum(feature_shape - 1, 1) * self.stride
        return rois / tf.expand_dims(get_xyxy_extent(image_size), -2)

    def nms_for_out(
        self,
        rois: tf.Tensor,
        class_probs: tf.Tensor,
        class_deltas: tf.Tensor,
        image_size: tf.Tensor,
        confidence: tf.Tensor | float,
        nms_iou: tf.Tensor | float,
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Post-process one image: (R, 4), (R, K + 1), (R, 4 K) -> (D, 4) boxes, (D,) scores, (D,) ids, best first."""
        config, num_classes = self.config, tf.shape(class_probs)[1] - 1
        probs = class_probs[:, :num_classes]
        candidate_mask = probs > tf.minimum(confidence, VOTING_SCORE)
        if not config.every_class:
            candidate_mask &= probs >= tf.reduce_max(probs, axis=1, keepdims=True)
        candidate_indices = tf.cast(tf.where(tf.reshape(candidate_mask, [-1]))[:, 0], tf.int32)
        class_ids = candidate_indices % num_classes
        scores = tf.gather(tf.reshape(probs, [-1]), candidate_indices)
        deltas = tf.gather(tf.reshape(class_deltas, (-1, 4)), candidate_indices)
        boxes = self.decode(deltas, tf.gather(rois, candidate_indices // num_classes), config.classifier_regr_std)

        nms_boxes = boxes if config.class_agnostic_nms else _offset_by_class(boxes, class_ids)
        kept = tf.image.non_max_suppression(nms_boxes, scores, MAX_DETECTIONS, nms_iou)
        if config.box_voting:
            boxes, scores = apply_box_voting(boxes, scores, class_ids, kept, config.low_support_penalty)
        else:
            boxes, scores = tf.gather(boxes, kept), tf.gather(scores, kept)
        boxes, class_ids = self.clip(boxes, image_size), tf.gather(class_ids, kept)
        if config.soft_nms_sigma:
            scores = apply_soft_nms(boxes, scores, class_ids, config.soft_nms_sigma)
        has_area = (boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1])
        scores *= tf.cast(has_area, tf.float32)
        scores, order = tf.math.top_k(scores, count_above(scores, confidence))
        return tf.gather(boxes, order), scores, tf.gather(class_ids, order)

    def postprocess(
        self,
        roi_outputs: RoiOutputs,
        image_size: tf.Tensor,
        confidence: tf.Tensor | float,
        nms_iou: tf.Tensor | float,
        objectness_exponent: tf.Tensor | float,
    ) -> dict[str, tf.Tensor]:
        """Rescore, and return `nms_for_out` as a dict, with the `best_score` even if it is below `confidence`."""
        rois, objectness, probs, deltas = roi_outputs
        probs = rescore_by_objectness(probs, objectness, objectness_exponent)
        min_score = tf.minimum(confidence, VOTING_SCORE)
        boxes, scores, class_ids = self.nms_for_out(rois, probs, deltas, image_size, min_score, nms_iou)
        count = count_above(scores, confidence)
        return {
            "boxes": boxes[:count],
            "scores": scores[:count],
            "class_ids": class_ids[:count],
            "best_score": tf.reduce_max(tf.pad(scores, [[0, 1]])),
        }
