"""One graph from an image's pixels to its detections (figure 2 of the paper)."""

from collections.abc import Mapping

import tensorflow as tf

from config import Config
from nets.architecture import build_architecture
from nets.bbox import BBoxUtility, RoiOutputs, count_above, get_xyxy_extent
from nets.builders.base import Tensor
from nets.builders.fused_builder import ActivationHook, FusedBuilder, LazyRoiFeatures, SampledLocations, identity_hook
from nets.geometry import get_resized_size
from nets.heads import build_box_predictor, build_rpn_head
from nets.rpn import flatten_rpn_outputs

PIXELS = tf.TensorSpec((None, None, 3), tf.uint8, "pixels")
MIN_ROI_COUNT = 16
ROI_COUNT_MULTIPLE = 4


class Detector:
    """The network of `config` on the fused builder.

    Args:
        weights: arrays or variables, by checkpoint name.
        objectness_threshold: proposals below it are not classified. None classifies all.
        dtype: of the hidden layers, "float32" or "bfloat16".
        activation_hook: see `FusedBuilder`.
        objectness_exponent: see `rescore_by_objectness`.
    """

    def __init__(
        self,
        weights: Mapping[str, Tensor],
        config: Config,
        num_classes: int,
        objectness_threshold: float | None = None,
        dtype: str = "float32",
        activation_hook: ActivationHook = identity_hook,
        objectness_exponent: float = 0.0,
    ) -> None:
        self.objectness_exponent = objectness_exponent
        self.config, self.num_classes, self.objectness_threshold = config, num_classes, objectness_threshold
        self.architecture = build_architecture(config)
        self.builder = FusedBuilder(weights, config, dtype, activation_hook)
        self.bbox_utility = BBoxUtility(config)

    def detect(self, pixels: tf.Tensor, confidence: Tensor, nms_iou: Tensor) -> dict[str, tf.Tensor]:
        """(H, W, 3) uint8 RGB of any size -> `boxes` in its pixels, `scores`, `class_ids` and `best_score`."""
        resized = resize_pixels(pixels, self.config)
        detections = self.detect_resized(resized, confidence, nms_iou)
        return detections | {"boxes": rescale_boxes(detections["boxes"], tf.shape(resized)[:2], tf.shape(pixels)[:2])}

    def detect_resized(self, pixels: tf.Tensor, confidence: Tensor, nms_iou: Tensor) -> dict[str, tf.Tensor]:
        """`detect`, for pixels that already have the network's input size."""
        image_size = tf.shape(pixels)[:2]
        features = self.extract_features(pixels[None])
        rois, objectness = self.propose(features, image_size)
        if self.objectness_threshold is not None:
            roi_count = count_rois_to_classify(objectness, self.objectness_threshold)
            rois, objectness = rois[:roi_count], objectness[:roi_count]
        probs, deltas = self.classify(features, rois, image_size)
        roi_outputs = RoiOutputs(rois, objectness, probs, deltas)
        return self.bbox_utility.postprocess(roi_outputs, image_size, confidence, nms_iou, self.objectness_exponent)

    def run_backbone(self, pixels: tf.Tensor) -> list[tf.Tensor]:
        """(N, H, W, 3) RGB from 0 to 255 -> the maps that the neck reads."""
        row_means = tf.tile([self.config.pixel_mean], (tf.shape(pixels)[2], 1))  # broadcasts faster than 3 numbers
        images = self.builder.activation_hook("pixels", tf.cast(pixels, tf.float32) - row_means)
        return self.architecture.build_backbone(images, self.builder)

    def run_neck(self, backbone_features: list[tf.Tensor]) -> tf.Tensor:
        """The backbone's maps -> the (N, h, w, C) map that both stages read."""
        return self.architecture.build_neck(backbone_features, self.builder)

    def extract_features(self, pixels: tf.Tensor) -> tf.Tensor:
        """(N, H, W, 3) RGB from 0 to 255 -> (N, h, w, C)."""
        return self.run_neck(self.run_backbone(pixels))

    def run_rpn_head(self, features: tf.Tensor | SampledLocations) -> tuple[tf.Tensor, tf.Tensor]:
        """(N, h, w, C) -> (N, A) objectness logits and (N, A, 4) deltas; for sampled locations, (N S, k, ...)."""
        outputs = build_rpn_head(features, self.architecture.rpn_channels, self.config, self.builder)
        logits, deltas = flatten_rpn_outputs(*outputs, self.config)
        return tf.squeeze(logits, 2), deltas

    def run_roi_head(self, crops: LazyRoiFeatures) -> tuple[tf.Tensor, tf.Tensor]:
        """R crops -> (R, K + 1) logits and (R, 4 K) deltas."""
        roi_features = self.architecture.build_roi_head(crops, self.builder)
        return build_box_predictor(roi_features, self.num_classes, self.builder)

    def propose(self, features: tf.Tensor, image_size: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """One image's (1, h, w, C) features -> (R, 4) proposals and their (R,) objectness, best first."""
        logits, deltas = self.run_rpn_head(features)
        anchors = self.bbox_utility.get_anchors(tf.shape(features)[1:3], image_size)
        return self.bbox_utility.detection_out(tf.sigmoid(logits[0]), deltas[0], anchors, image_size)

    def classify(self, features: tf.Tensor, rois: tf.Tensor, image_size: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """One image's features and (R, 4) RoIs -> (R, K + 1) probabilities and (R, 4 K) deltas."""
        padded_rois = self.bbox_utility.pad_rois(rois, ROI_COUNT_MULTIPLE)
        normalized_rois = self.bbox_utility.normalize(padded_rois, tf.shape(features)[1:3], image_size)
        image_indices = tf.zeros(tf.shape(padded_rois)[:1], tf.int32)
        crops = LazyRoiFeatures(features, normalized_rois, image_indices, self.config.pool_size)
        logits, deltas = self.run_roi_head(crops)
        roi_count = tf.shape(rois)[0]
        return tf.nn.softmax(logits)[:roi_count], deltas[:roi_count]


def resize_pixels(pixels: tf.Tensor, config: Config) -> tf.Tensor:
    """(H, W, 3) uint8 -> float32 from 0 to 255, at the network's input size."""
    original_size = tf.shape(pixels)[:2]
    image_size = tf.stack(get_resized_size(original_size[0], original_size[1], config, tf))
    return tf.clip_by_value(tf.image.resize(pixels[None], image_size, "bicubic", antialias=True)[0], 0.0, 255.0)


def rescale_boxes(boxes: tf.Tensor, image_size: tf.Tensor, original_size: tf.Tensor) -> tf.Tensor:
    """Map (D, 4) boxes from the resized image to the original."""
    return BBoxUtility.clip(boxes / get_xyxy_extent(image_size) * get_xyxy_extent(original_size), original_size)


def count_rois_to_classify(objectness: tf.Tensor, threshold: Tensor) -> tf.Tensor:
    """How many of the (..., R) sorted proposals to classify: those above `threshold`, rounded up. May exceed R."""
    count = tf.maximum(count_above(objectness, threshold), MIN_ROI_COUNT)
    return (count + ROI_COUNT_MULTIPLE - 1) // ROI_COUNT_MULTIPLE * ROI_COUNT_MULTIPLE
