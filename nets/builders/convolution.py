"""Convolutions with symmetric padding, in the form that runs fastest for each shape."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from nets.builders.base import Tensor
from nets.builders.winograd import convolve_winograd


def pad_map(x: tf.Tensor, margin: int) -> tf.Tensor:
    """Pad (N, h, w, C) with `margin` zeros on each side."""
    return tf.pad(x, [(0, 0), (margin, margin), (margin, margin), (0, 0)])


def gather_patches(x: tf.Tensor, indices: Tensor) -> tf.Tensor:
    """Return the (N S, 9 C) zero-padded 3x3 patches of (N, h, w, C) `x` at (N, S) or (S,) row-major `indices`."""
    batch_size, height, width = tf.unstack(tf.shape(x, tf.int64)[:3])
    channels, indices = x.shape[-1], tf.cast(indices, tf.int64)
    rows = tf.range(batch_size)[:, None] * (height + 2) + indices // width
    corners = rows * (width + 2) + indices % width
    offsets = tf.range(9, dtype=tf.int64) // 3 * (width + 2) + tf.range(9, dtype=tf.int64) % 3
    padded = tf.reshape(pad_map(x, 1), (-1, channels))
    return tf.reshape(tf.gather(padded, corners[:, :, None] + offsets), (-1, 9 * channels))


def _convolve_pointwise(x: tf.Tensor, kernel: Tensor) -> tf.Tensor:
    """A 1x1 convolution of stride 1, as a matrix product."""
    product = tf.matmul(tf.reshape(x, (-1, kernel.shape[2])), tf.reshape(kernel, kernel.shape[2:]))
    output = tf.reshape(product, tf.concat([tf.shape(x)[:3], kernel.shape[3:]], axis=0))
    return tf.ensure_shape(output, (*x.shape[:3], kernel.shape[3]))


def convolve(x: tf.Tensor, kernel: Tensor, stride: int) -> tf.Tensor:
    """Convolve (N, h, w, C) with a square (size, size, C, filters) kernel, padded by `size // 2`."""
    margin = kernel.shape[0] // 2
    if x.shape[1] == x.shape[2] == kernel.shape[0] == 1:  # extracted patches: far faster as a matrix product
        return _convolve_pointwise(x, kernel)
    if stride == 1 and margin:
        return tf.nn.conv2d(x, kernel, 1, "SAME")
    return tf.nn.conv2d(pad_map(x, margin) if margin else x, kernel, stride, "VALID")


def _compute_shifted_gradient(x: tf.Tensor, upstream: tf.Tensor) -> tf.Tensor:
    """For stride 1: in flattened padded maps, each of the kernel's nine taps is a constant offset between rows."""
    row_length = tf.shape(x)[2] + 2
    inputs, outputs = (tf.reshape(pad_map(values, 1), (-1, values.shape[-1])) for values in (x, upstream))
    count = tf.shape(inputs)[0] - 2 * (row_length + 1)
    outputs = outputs[row_length + 1 :][:count]
    offsets = (row * row_length + column for row in range(3) for column in range(3))
    return tf.stack([tf.matmul(inputs[offset : offset + count], outputs, transpose_a=True) for offset in offsets])


def _convolve_with_shifted_gradient(x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    """A 3x3 convolution of stride 1, with the kernel's gradient from `_compute_shifted_gradient`."""

    @tf.custom_gradient
    def forward(x: tf.Tensor, kernel: tf.Tensor) -> tuple[tf.Tensor, Callable[..., tuple[tf.Tensor, tf.Tensor]]]:
        with tf.GradientTape() as tape:
            tape.watch(x)
            output = convolve(x, kernel, 1)

        def backward(upstream: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            upstream = tf.ensure_shape(upstream, output.shape)
            return tape.gradient(output, x, upstream), tf.reshape(_compute_shifted_gradient(x, upstream), kernel.shape)

        return output, backward

    return forward(x, kernel)


def _convolve_patches(crops: tf.Tensor, kernel: tf.Tensor, stride: int) -> tf.Tensor:
    """A 3x3 convolution of square `crops` of a static size, as one matrix product with their patches (im2col)."""
    side, channels = crops.shape[2:]
    centers = np.arange(side * side).reshape(side, side)[::stride, ::stride]
    patches = tf.reshape(gather_patches(crops, centers.ravel()), (-1, *centers.shape, 9 * channels))
    return _convolve_pointwise(patches, tf.reshape(kernel, (1, 1, 9 * channels, -1)))


def convolve_for_cpu_training(x: tf.Tensor, kernel: tf.Tensor, stride: int) -> tf.Tensor:
    """`convolve` in forms whose gradients are matrix products: TensorFlow's CPU ops for them are far slower."""
    if kernel.shape[0] == stride == 1:
        return _convolve_pointwise(x, kernel)
    if kernel.shape[0] != 3:
        return convolve(x, kernel, stride)
    if stride == 1 and x.dtype == tf.float32:  # bfloat16 has too few digits for it
        return convolve_winograd(x, kernel)
    if x.shape[1] is not None and x.shape[1] == x.shape[2]:
        return _convolve_patches(x, kernel, stride)
    return _convolve_with_shifted_gradient(x, kernel) if stride == 1 else convolve(x, kernel, stride)
