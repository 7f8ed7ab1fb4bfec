"""The arithmetic of int8: uint8 activations with one scale each, and int8 kernels with one scale per filter."""

from typing import NamedTuple

import numpy as np

# x86 without VNNI adds pairs of products in 16 bits. 2 x 255 x 64 fits there, and 2 x 255 x 127 does not.
MAX_QUANTIZED_WEIGHT = 64
MAX_QUANTIZED_BIAS = 2**30


class Quantization(NamedTuple):
    """value = (uint8 code - zero_point) * scale."""

    scale: float
    zero_point: int


def compute_quantization(low: float, high: float) -> Quantization:
    """Return the quantization of an activation that ranges from `low` to `high`. Zero is exact."""
    low, high = min(low, 0.0), max(high, 1e-4)
    scale = float(np.float32((high - low) / 255))
    return Quantization(scale, round(-low / scale))


def round_balanced(kernel: np.ndarray) -> np.ndarray:
    """Round (filters, C, ...) so that the errors cancel within each spatial window, or else within each filter.

    Inputs are positive and spatially correlated, so the output error follows the sum of the rounding errors.
    """
    window_size = kernel[0, 0].size
    groups = kernel.reshape(-1, window_size if window_size > 1 else kernel.shape[1])
    rounded = np.rint(groups)
    errors = groups - rounded
    residuals = np.rint(errors @ np.ones(errors.shape[1], errors.dtype))
    rows = np.flatnonzero(residuals)
    signs, remaining_counts = np.sign(residuals[rows]), np.abs(residuals[rows])
    errors = errors[rows] * signs[:, None]
    while len(rows):  # in each unbalanced group, round the value that is nearest to a tie the other way
        columns = errors.argmax(axis=1)
        rounded[rows, columns] += signs
        errors[np.arange(len(rows)), columns] = -1
        mask = remaining_counts > 1
        rows, signs, errors, remaining_counts = rows[mask], signs[mask], errors[mask], remaining_counts[mask] - 1
    return rounded.reshape(kernel.shape)


def quantize_weights(
    kernel: np.ndarray, bias: np.ndarray, input_scale: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the (filters, ...) kernel in int8, the bias in int32, and the kernel's (filters,) float32 scales.

    The scales of the bias are those times `input_scale`.
    """
    kernel = np.ascontiguousarray(kernel, np.float32)
    scales = np.abs(kernel.reshape(len(kernel), -1)).max(axis=1).clip(1e-12) / MAX_QUANTIZED_WEIGHT
    scales = np.maximum(scales, np.abs(bias) / input_scale / MAX_QUANTIZED_BIAS).astype(np.float32)
    rounded = round_balanced(kernel / scales.reshape(-1, *[1] * (kernel.ndim - 1)))
    quantized_kernel = rounded.clip(-MAX_QUANTIZED_WEIGHT, MAX_QUANTIZED_WEIGHT).astype(np.int8)
    return quantized_kernel, np.rint(bias / (scales * input_scale)).astype(np.int32), scales
