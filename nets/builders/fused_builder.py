"""Builds a network's definition as plain TensorFlow ops, with rewrites that preserve its results.

- Frozen batch norms fold into their convolutions.
- A 1x1 convolution with stride 2 reads only the even rows and columns of a crop, so the rest is never sampled.
- Bilinear sampling commutes with a 1x1 convolution, which can thus run once on the whole map.
- The RPN's loss reads a sample of locations, so its convolution can run on their 3x3 patches alone.
- On a CPU, the float32 3x3 convolutions of stride 1 that train run as Winograd's algorithm.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from config import Config
from nets.builders.base import POOL_PADDING, GraphBuilder, LayerSpec, Tensor
from nets.builders.convolution import convolve, convolve_for_cpu_training, gather_patches
from nets.builders.folding import fold_norm
from nets.roi_pooling import pool_rois

ActivationHook = Callable[[str, tf.Tensor], tf.Tensor]


def identity_hook(name: str, x: tf.Tensor) -> tf.Tensor:
    return x


@dataclass(frozen=True)
class LazyRoiFeatures:
    """RoI crops that are not sampled until a layer determines which samples it needs."""

    features: tf.Tensor
    """(N, h, w, C)."""
    normalized_rois: tf.Tensor
    """(R, 4)."""
    image_indices: tf.Tensor
    """(R,) the image of each RoI."""
    pool_size: int

    def sample(self, features: tf.Tensor, method: str, step: int = 1) -> tf.Tensor:
        """Pool every `step`th row and column of the crops from `features`, a map of the same size as ours."""
        return pool_rois(features, self.normalized_rois, self.image_indices, method, self.pool_size, step)


@dataclass(frozen=True)
class SampledLocations:
    """(N, h, w, C) `features`, and the (N, S) row-major `indices` of the locations to compute."""

    features: tf.Tensor
    indices: tf.Tensor


class FusedBuilder(GraphBuilder):
    """`weights` may be arrays or variables, with their norms folded or not.

    `activation_hook` receives each activation by name and may replace it, for int8 calibration and export.
    """

    def __init__(
        self,
        weights: Mapping[str, Tensor],
        config: Config,
        dtype: str = "float32",
        activation_hook: ActivationHook = identity_hook,
    ) -> None:
        super().__init__()
        self.weights, self.config, self.activation_hook = weights, config, activation_hook
        self.dtype = tf.as_dtype(dtype)

    def _get_weights(self, layer: LayerSpec) -> tuple[Tensor, Tensor]:
        kernel, bias = fold_norm(self.weights, layer, self.config.norm_epsilon)
        dtype = tf.float32 if layer.is_output else self.dtype
        if isinstance(kernel, np.ndarray):
            return kernel.astype(dtype.as_numpy_dtype, copy=False), bias.astype(dtype.as_numpy_dtype)
        return tf.cast(kernel, dtype), tf.cast(bias, dtype)

    def _activate(self, x: tf.Tensor, layer: LayerSpec) -> tf.Tensor:
        if layer.relu:
            x = tf.nn.relu(x)
        return x if layer.is_output else self.activation_hook(layer.name, x)

    def _convolve(self, x: tf.Tensor, kernel: Tensor, bias: Tensor, stride: int = 1) -> tf.Tensor:
        trains_on_cpu = not isinstance(kernel, np.ndarray) and not tf.config.get_visible_devices("GPU")
        function = convolve_for_cpu_training if trains_on_cpu else convolve
        return tf.nn.bias_add(function(tf.cast(x, kernel.dtype), kernel, stride), bias)

    def _apply_conv(self, x: Tensor, layer: LayerSpec) -> tf.Tensor:
        kernel, bias = self._get_weights(layer)
        method = self.config.roi_pooling
        if isinstance(x, SampledLocations):
            patches = gather_patches(x.features, x.indices)[:, None, None]
            output = self._convolve(patches, tf.reshape(kernel, (1, 1, -1, layer.filters)), bias)
        elif not isinstance(x, LazyRoiFeatures):
            output = self._convolve(x, kernel, bias, layer.stride)
        elif layer.kernel_size == 1 and layer.stride == 1 and method != "max":
            convolved = self.activation_hook(f"{layer.name}_map", self._convolve(x.features, kernel, bias))
            output = x.sample(convolved, method)
        else:
            step = layer.stride if layer.kernel_size == 1 else 1
            crops = self.activation_hook(f"{layer.name}_crops", x.sample(x.features, method, step))
            output = self._convolve(crops, kernel, bias, layer.stride // step)
        return self._activate(output, layer)

    def _apply_dense(self, x: tf.Tensor, layer: LayerSpec) -> tf.Tensor:
        kernel, bias = self._get_weights(layer)
        return self._activate(tf.nn.bias_add(tf.matmul(tf.cast(x, kernel.dtype), kernel), bias), layer)

    def add(self, x: tf.Tensor, shortcut: tf.Tensor, name: str, relu: bool = True) -> tf.Tensor:
        return self.activation_hook(name, tf.nn.relu(x + shortcut) if relu else x + shortcut)

    def max_pool(self, x: tf.Tensor, source: str, kernel_size: int, padding_mode: str) -> tf.Tensor:
        padding: str | list[tuple[int, int]] = padding_mode.upper()
        if padding_mode not in ("same", "valid"):
            padding = [(0, 0), POOL_PADDING[padding_mode], POOL_PADDING[padding_mode], (0, 0)]
        return self.activation_hook(source, tf.nn.max_pool2d(x, kernel_size, 2, padding))

    def upsample(self, x: tf.Tensor, source: str, reference: tf.Tensor) -> tf.Tensor:
        doubled = self.activation_hook(source, tf.image.resize(x, 2 * tf.shape(x)[1:3], "nearest"))
        # The gradient of tf.slice is several times faster than that of a strided slice.
        cropped = tf.slice(doubled, [0] * 4, tf.concat([tf.shape(reference)[:3], [-1]], axis=0))
        return self.activation_hook(source, tf.ensure_shape(cropped, (None, None, None, x.shape[-1])))

    def average_pool(self, x: tf.Tensor) -> tf.Tensor:
        return tf.reduce_mean(tf.cast(x, tf.float32), axis=(1, 2))

    def flatten(self, crops: LazyRoiFeatures) -> tf.Tensor:
        length = crops.pool_size**2 * crops.features.shape[-1]
        sampled = crops.sample(crops.features, self.config.roi_pooling)
        return self.activation_hook("flatten", tf.reshape(sampled, (-1, length)))
