"""The second stage, Fast R-CNN (section 3.2): class probabilities and per-class box deltas for each RoI."""

import keras

from config import Config
from nets.architecture import build_architecture
from nets.builders.base import Tensor
from nets.builders.keras_builder import KerasBuilder
from nets.heads import build_box_predictor
from nets.roi_pooling import RoiPoolingConv


def get_classifier(features: Tensor, rois: Tensor, config: Config, num_classes: int) -> tuple[Tensor, Tensor]:
    """Keras layers from features and (N, R, 4) RoIs to (N, R, K + 1) probabilities and (N, R, 4 K) deltas."""
    builder = KerasBuilder(config.norm_epsilon, per_roi=True)
    crops = RoiPoolingConv(config.roi_pooling, config.pool_size, name="roi_pooling")([features, rois])
    roi_features = build_architecture(config).build_roi_head(crops, builder)
    logits, deltas = build_box_predictor(roi_features, num_classes, builder)
    return keras.layers.Softmax(name="class_probs")(logits), deltas
