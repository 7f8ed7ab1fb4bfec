"""The region proposal network (section 3.1): an objectness score and four box deltas for each anchor."""

import keras

from config import Config
from nets.architecture import build_architecture
from nets.builders.base import Tensor
from nets.builders.keras_builder import KerasBuilder
from nets.heads import build_rpn_head


def flatten_rpn_outputs(logits: Tensor, deltas: Tensor, config: Config) -> tuple[Tensor, Tensor]:
    """Flatten the RPN head's two maps to (N, A, 1) logits and (N, A, 4) deltas."""
    if config.objectness == "softmax":  # the softmax of a pair is the sigmoid of its difference
        background, foreground = keras.ops.split(keras.layers.Reshape((-1, 2))(logits), 2, axis=2)
        logits = keras.ops.subtract(foreground, background)
    return keras.layers.Reshape((-1, 1))(logits), keras.layers.Reshape((-1, 4))(deltas)


def get_rpn(features: Tensor, config: Config) -> tuple[Tensor, Tensor]:
    """Keras layers from (N, h, w, C) features to (N, A, 1) objectness and (N, A, 4) deltas."""
    outputs = build_rpn_head(features, build_architecture(config).rpn_channels, config, KerasBuilder())
    logits, deltas = flatten_rpn_outputs(*outputs, config)
    return keras.layers.Activation("sigmoid", name="objectness")(logits), deltas
