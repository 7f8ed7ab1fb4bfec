"""Builds a network's definition as Keras layers."""

from typing import Any

import keras

from nets.builders.base import POOL_PADDING, GraphBuilder, LayerSpec, ParameterGroup, Role, Tensor

PIXEL_SCALE = 64  # about the standard deviation of mean-subtracted pixels
# Frozen batch norms cannot normalize a random network, so its input and its residual branches start small.
INITIAL_GAINS = {Role.INPUT: 1 / PIXEL_SCALE, Role.RESIDUAL: 0.2}
INITIAL_STDDEVS = {ParameterGroup.RPN: 0.01, ParameterGroup.RPN_OUTPUT: 0.01, ParameterGroup.ROI_OUTPUT: 0.001}
INITIAL_OBJECTNESS_LOGIT = -3.0  # most anchors are background


@keras.saving.register_keras_serializable("frcnn")
class TimeDistributed(keras.layers.TimeDistributed):
    """Applies a layer to each RoI of (N, R, ...), in one call.

    Keras' own class loops over R, and in a graph with an unknown R it silently drops RoIs.
    """

    def call(self, inputs: Tensor, training: bool | None = None, mask: Tensor = None) -> Tensor:
        shape = keras.ops.shape(inputs)
        outputs = self.layer(keras.ops.reshape(inputs, (-1, *shape[2:])))
        return keras.ops.reshape(outputs, (*shape[:2], *keras.ops.shape(outputs)[1:]))


@keras.saving.register_keras_serializable("frcnn")
class FrozenBatchNormalization(keras.layers.BatchNormalization):
    """A batch norm that stays frozen even when its model is set to `trainable = True`."""

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        super().build(input_shape)
        self.trainable = False

    @property
    def trainable(self) -> bool:
        return False

    @trainable.setter
    def trainable(self, value: bool) -> None:
        keras.layers.BatchNormalization.trainable.fset(self, False)


@keras.saving.register_keras_serializable("frcnn")
class UpSampleLike(keras.layers.Layer):
    """[(N, h / 2, w / 2, C), (N, h, w, C)] -> the first map, doubled by repetition and cropped to the second."""

    def call(self, inputs: list[Tensor]) -> Tensor:
        x, reference = inputs
        _, height, width, _ = keras.ops.shape(reference)
        return keras.ops.repeat(keras.ops.repeat(x, 2, axis=1), 2, axis=2)[:, :height, :width]

    def compute_output_shape(self, shapes: list[tuple[int | None, ...]]) -> tuple[int | None, ...]:
        return shapes[1]


def _get_kernel_initializer(layer: LayerSpec) -> keras.initializers.Initializer:
    if layer.group in INITIAL_STDDEVS:
        return keras.initializers.RandomNormal(stddev=INITIAL_STDDEVS[layer.group])
    if layer.norm:
        return keras.initializers.HeNormal()
    variance = (2.0 if layer.relu else 1.0) * INITIAL_GAINS.get(layer.role, 1.0) ** 2
    return keras.initializers.VarianceScaling(variance)


class KerasBuilder(GraphBuilder):
    """Creates a Keras layer for each operation. With `per_roi`, it is time-distributed over (N, R, ...) tensors."""

    def __init__(self, norm_epsilon: float = 1e-3, per_roi: bool = False) -> None:
        super().__init__()
        self.norm_epsilon = norm_epsilon
        self.per_roi = per_roi

    def _apply_layer(self, x: Tensor, name: str, layer_class: type, *args: Any, **options: Any) -> Tensor:
        layer = layer_class(*args, name=name, **options)
        return (TimeDistributed(layer, name=name) if self.per_roi else layer)(x)

    def _apply_conv(self, x: Tensor, layer: LayerSpec) -> Tensor:
        padding = "same"
        if layer.stride > 1 and layer.kernel_size > 1:  # "same" would pad one side only, and shift the map
            x = self._apply_layer(x, f"{layer.name}_pad", keras.layers.ZeroPadding2D, layer.kernel_size // 2)
            padding = "valid"
        bias = INITIAL_OBJECTNESS_LOGIT if layer.role is Role.OBJECTNESS else 0.0
        x = self._apply_layer(
            x,
            layer.name,
            keras.layers.Conv2D,
            layer.filters,
            layer.kernel_size,
            layer.stride,
            padding,
            kernel_initializer=_get_kernel_initializer(layer),
            bias_initializer=keras.initializers.Constant(bias),
        )
        if layer.norm:
            gamma = keras.initializers.Constant(INITIAL_GAINS.get(layer.role, 1.0))
            options = {"epsilon": self.norm_epsilon, "gamma_initializer": gamma}
            x = self._apply_layer(x, layer.norm, FrozenBatchNormalization, **options)
        return self._activate(x, layer)

    def _apply_dense(self, x: Tensor, layer: LayerSpec) -> Tensor:
        initializer = _get_kernel_initializer(layer)
        x = self._apply_layer(x, layer.name, keras.layers.Dense, layer.filters, kernel_initializer=initializer)
        return self._activate(x, layer)

    @staticmethod
    def _activate(x: Tensor, layer: LayerSpec) -> Tensor:
        return keras.layers.Activation("relu", name=f"{layer.name}_relu")(x) if layer.relu else x

    def add(self, x: Tensor, shortcut: Tensor, name: str, relu: bool = True) -> Tensor:
        x = keras.layers.Add(name=f"{name}_add")([x, shortcut])
        return keras.layers.Activation("relu", name=name)(x) if relu else x

    def max_pool(self, x: Tensor, source: str, kernel_size: int, padding_mode: str) -> Tensor:
        if padding_mode != "same":
            x = keras.layers.ZeroPadding2D((POOL_PADDING[padding_mode],) * 2, name=f"{source}_pool_pad")(x)
        padding = "same" if padding_mode == "same" else "valid"
        return keras.layers.MaxPooling2D(kernel_size, 2, padding, name=f"{source}_pool")(x)

    def upsample(self, x: Tensor, source: str, reference: Tensor) -> Tensor:
        return UpSampleLike(name=f"{source}_upsample")([x, reference])

    def average_pool(self, x: Tensor) -> Tensor:
        return self._apply_layer(x, "avg_pool", keras.layers.GlobalAveragePooling2D)

    def flatten(self, crops: Tensor) -> Tensor:
        return self._apply_layer(crops, "flatten", keras.layers.Flatten)
