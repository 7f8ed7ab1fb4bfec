"""Builds a network's definition as standard ONNX nodes, in float32 or int8, without TensorFlow.

It makes the rewrites of `FusedBuilder` and names activations as its hook does. An int8 layer is a float node between
DequantizeLinear and QuantizeLinear nodes, which a runtime fuses into one integer kernel.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from onnx import TensorProto

from config import Config
from nets.builders.base import POOL_PADDING, GraphBuilder, LayerSpec
from nets.builders.folding import fold_norm
from utils.export.onnx_roi_pooling import add_max_roi_pool, add_quantized_roi_align, add_roi_align
from utils.export.onnx_writer import OnnxWriter
from utils.export.quantization import Quantization, compute_quantization, quantize_weights

CHANNELS_FIRST, CHANNELS_LAST = (0, 3, 1, 2), (0, 2, 3, 1)
Ranges = Mapping[str, Sequence[float]]


@dataclass(frozen=True)
class Activation:
    """An (N, C, h, w) map or (R, C) vectors: uint8 if it has a `quantization`, else float32."""

    value: str
    quantization: Quantization | None = None
    crop_size: int | None = None
    """For flattened crops, their side."""


@dataclass(frozen=True)
class RoiCrops:
    """The crops of one image's `features` at (R, 4) `normalized_rois`, which are not sampled yet."""

    features: Activation
    normalized_rois: str


class OnnxBuilder(GraphBuilder):
    """Activations that `ranges` names are quantized. Output layers return float32, with the channels last."""

    def __init__(self, writer: OnnxWriter, weights: Mapping[str, np.ndarray], config: Config, ranges: Ranges) -> None:
        super().__init__()
        self.writer, self.weights, self.config = writer, weights, config
        self.quantizations = {name: compute_quantization(*bounds) for name, bounds in ranges.items()}

    def _add_parameters(self, quantization: Quantization) -> tuple[str, str]:
        return self.writer.add_constant(quantization.scale), self.writer.add_constant(quantization.zero_point, np.uint8)

    def _quantize(self, value: str, quantization: Quantization | None, relu: bool = False) -> Activation:
        if relu and (quantization is None or quantization.zero_point):  # otherwise saturation is the ReLU
            value = self.writer.add_node("Relu", value)
        if quantization is not None:
            value = self.writer.add_node("QuantizeLinear", value, *self._add_parameters(quantization))
        return Activation(value, quantization)

    def _dequantize(self, x: Activation) -> str:
        if x.quantization is None:
            return x.value
        return self.writer.add_node("DequantizeLinear", x.value, *self._add_parameters(x.quantization))

    def transpose(self, x: Activation, permutation: Sequence[int]) -> Activation:
        return replace(x, value=self.writer.add_node("Transpose", x.value, perm=permutation))

    def preprocess(self, pixels: str) -> Activation:
        """(H, W, 3) RGB from 0 to 255 -> the (1, 3, H, W) input of the backbone."""
        writer = self.writer
        batch = writer.add_node(
            "Cast", writer.add_node("Unsqueeze", pixels, writer.add_indices(0)), to=TensorProto.FLOAT
        )
        row_shape = writer.add_node("Shape", pixels, start=1)
        row_means = writer.add_node("Expand", writer.add_constant(self.config.pixel_mean), row_shape)
        centered = writer.add_node("Sub", batch, row_means)  # a row broadcasts ten times faster than 3 numbers
        return self.transpose(self._quantize(centered, self.quantizations.get("pixels")), CHANNELS_FIRST)

    def _add_weighted_node(
        self, op_type: str, x: Activation, kernel: np.ndarray, bias: np.ndarray, name: str, **attributes: Any
    ) -> str:
        """Add a Conv or Gemm with a (filters, C, size, size) `kernel`: in int8, if `x` and the output `name` are."""
        writer = self.writer

        def arrange(kernel: np.ndarray) -> np.ndarray:
            return kernel if op_type == "Conv" else kernel.transpose(CHANNELS_LAST).reshape(len(kernel), -1)

        if x.quantization is None or name not in self.quantizations:
            weights = [writer.add_constant(arrange(kernel)), writer.add_constant(bias)]
        else:
            kernel, bias, scales = quantize_weights(kernel, bias, x.quantization.scale)
            weights = [
                writer.add_node(
                    "DequantizeLinear",
                    writer.add_constant(codes, codes.dtype),
                    writer.add_constant(scales * factor),
                    writer.add_constant(np.zeros(len(scales)), codes.dtype),
                    axis=0,
                )
                for codes, factor in ((arrange(kernel), 1.0), (bias, x.quantization.scale))
            ]
        return writer.add_node(op_type, self._dequantize(x), *weights, label=name, **attributes)

    def _convolve(self, x: Activation, layer: LayerSpec, name: str) -> Activation:
        kernel, bias = fold_norm(self.weights, layer, self.config.norm_epsilon)
        attributes = {"strides": [layer.stride] * 2, "pads": [layer.kernel_size // 2] * 4}
        output = self._add_weighted_node("Conv", x, kernel.transpose(3, 2, 0, 1), bias, name, **attributes)
        return self._quantize(output, self.quantizations.get(name), layer.relu)

    def _apply_output_layer(self, x: Activation, layer: LayerSpec) -> Activation:
        kernel, bias = fold_norm(self.weights, layer, self.config.norm_epsilon)
        matrix = self.writer.add_constant(kernel.reshape(-1, layer.filters))
        product = self.writer.add_node("MatMul", self._dequantize(x), matrix, label=layer.name)
        return Activation(self.writer.add_node("Add", product, self.writer.add_constant(bias)))

    def _apply_conv(self, x: Activation | RoiCrops, layer: LayerSpec) -> Activation:
        if isinstance(x, Activation):
            if layer.is_output:
                return self._apply_output_layer(self.transpose(x, CHANNELS_LAST), layer)
            return self._convolve(x, layer, layer.name)
        is_linear_pointwise = layer.kernel_size == 1 and self.config.roi_pooling != "max"
        map_name = f"{layer.name}_map"
        has_map_range = map_name in self.quantizations or not self.quantizations  # format 1 may have none
        if is_linear_pointwise and layer.stride == 1 and has_map_range:
            convolved = self._convolve(x.features, replace(layer, relu=False), map_name)
            return self._pool_rois(convolved, x.normalized_rois, self.quantizations.get(layer.name), relu=layer.relu)
        step = layer.stride if is_linear_pointwise else 1
        quantization = self.quantizations.get(f"{layer.name}_crops", x.features.quantization)
        sampled = self._pool_rois(x.features, x.normalized_rois, quantization, step)
        return self._convolve(sampled, replace(layer, stride=layer.stride // step), layer.name)

    def _pool_rois(
        self, features: Activation, rois: str, quantization: Quantization | None, step: int = 1, relu: bool = False
    ) -> Activation:
        """Return the (R, C, size, size) crops of `nets.roi_pooling.pool_rois`, then a ReLU."""
        writer, size = self.writer, self.config.pool_size
        if self.config.roi_pooling == "max":
            crops = add_max_roi_pool(writer, self._dequantize(features), rois, size)
        elif features.quantization is None or quantization is None or (relu and quantization.zero_point):
            crops = add_roi_align(writer, self._dequantize(features), rois, size, step)
        else:
            parameters = self._add_parameters(features.quantization), self._add_parameters(quantization)
            channels_last = self.transpose(features, CHANNELS_LAST).value
            crops = add_quantized_roi_align(writer, channels_last, rois, size, step, *parameters)
            return self.transpose(Activation(crops, quantization), CHANNELS_FIRST)
        return self._quantize(crops, quantization, relu)

    def _apply_dense(self, x: Activation, layer: LayerSpec) -> Activation:
        if layer.is_output and not x.crop_size:
            return self._apply_output_layer(x, layer)
        kernel, bias = fold_norm(self.weights, layer, self.config.norm_epsilon)
        side = x.crop_size or 1
        kernel = kernel.reshape(side, side, -1, layer.filters).transpose(3, 2, 0, 1)
        output = self._add_weighted_node("Gemm", x, kernel, bias, layer.name, transB=1)
        return self._quantize(output, self.quantizations.get(layer.name), layer.relu)

    def add(self, x: Activation, shortcut: Activation, name: str, relu: bool = True) -> Activation:
        total = self.writer.add_node("Add", self._dequantize(x), self._dequantize(shortcut), label=name)
        return self._quantize(total, self.quantizations.get(name), relu)

    def max_pool(self, x: Activation, source: str, kernel_size: int, padding_mode: str) -> Activation:
        padding: dict[str, Any] = {"auto_pad": "SAME_UPPER"}
        if padding_mode != "same":
            before, after = POOL_PADDING[padding_mode]
            padding = {"pads": [before, before, after, after]}
        attributes = {"kernel_shape": [kernel_size] * 2, "strides": [2, 2], **padding}
        return self._quantize(self.writer.add_node("MaxPool", self._dequantize(x), **attributes), x.quantization)

    def upsample(self, x: Activation, source: str, reference: Activation) -> Activation:
        # A Gather along each axis repeats and crops at once. With the channels last, it copies contiguous vectors.
        writer = self.writer
        value, shape = self.transpose(x, CHANNELS_LAST).value, writer.add_node("Shape", reference.value)
        zero, one, two = (writer.add_constant(number, np.int64) for number in range(3))
        for axis in (2, 1):
            length = writer.add_node("Gather", shape, writer.add_constant(axis + 1, np.int64))
            indices = writer.add_node("Div", writer.add_node("Range", zero, length, one), two)
            value = writer.add_node("Gather", value, indices, axis=axis, label=f"{source}_upsample")
        return self.transpose(replace(x, value=value), CHANNELS_FIRST)

    def average_pool(self, x: Activation) -> Activation:
        vectors = self._dequantize(self.transpose(x, CHANNELS_LAST))
        return Activation(self.writer.add_node("ReduceMean", vectors, self.writer.add_indices(1, 2), keepdims=0))

    def flatten(self, crops: RoiCrops) -> Activation:
        quantization = self.quantizations.get("flatten", crops.features.quantization)
        sampled = self.transpose(self._pool_rois(crops.features, crops.normalized_rois, quantization), CHANNELS_LAST)
        return Activation(self.writer.add_node("Flatten", sampled.value), quantization, self.config.pool_size)
