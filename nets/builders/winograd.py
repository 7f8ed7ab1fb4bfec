"""A 3x3 convolution with a quarter of the multiplications, or fewer.

From Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks" (2016). A convolution is a product of
polynomials, so it can be evaluated at a few points, multiplied there, and interpolated. An m x m tile of outputs then
takes (m + 2)^2 products of channel vectors instead of 9 m^2. Every step is linear, so both gradients save as much.
"""

import numpy as np
import tensorflow as tf

DEFAULT_TILE_SIZE = 4
MAX_TILE_SIZE = 7  # the relative error is then 2e-5 in float32, and it doubles with each further row


def compute_transforms(tile_size: int) -> list[np.ndarray]:
    """Return the matrices for flattened squares: (P, P) for inputs, (P, 9) for kernels and (m^2, P) for outputs."""
    point_count = tile_size + 2
    angles = np.pi * np.arange(point_count)[:, None] / point_count  # the points are their tangents

    def build_vandermonde(length: int) -> np.ndarray:
        return np.sin(angles) ** np.arange(length) * np.cos(angles) ** np.arange(length)[::-1]

    matrices = np.linalg.inv(build_vandermonde(point_count)).T, build_vandermonde(3), build_vandermonde(tile_size).T
    return [np.kron(matrix, matrix).astype(np.float32) for matrix in matrices]


def convolve_winograd(x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    """Convolve float32 (N, h, w, C) with a (3, 3, C, filters) kernel, at stride 1 and padded by 1."""
    tile_size = x.shape[1] if x.shape[1] and x.shape[1] <= MAX_TILE_SIZE else DEFAULT_TILE_SIZE
    input_transform, kernel_transform, output_transform = compute_transforms(tile_size)
    point_count, (channels, filters) = len(input_transform), kernel.shape[2:]
    batch_size, height, width = tf.unstack(tf.shape(x)[:3])
    row_count, column_count = -(-height // tile_size), -(-width // tile_size)

    # Gather T overlapping tiles as (P, T C), so that each step is a matrix product.
    padded = tf.pad(x, [(0, 0), (1, 1 + -height % tile_size), (1, 1 + -width % tile_size), (0, 0)])
    locations = tf.reshape(tf.range(tf.size(padded) // channels), tf.shape(padded)[:3])
    corners = tf.reshape(locations[:, :height:tile_size, :width:tile_size], [-1])
    offsets = tf.reshape(locations[0, : tile_size + 2, : tile_size + 2], (-1, 1))
    tiles = tf.reshape(tf.gather(tf.reshape(padded, (-1, channels)), offsets + corners), (point_count, -1))

    inputs = tf.reshape(input_transform @ tiles, (point_count, -1, channels))
    kernels = tf.reshape(kernel_transform @ tf.reshape(kernel, (9, -1)), (point_count, channels, filters))
    outputs = tf.reshape(output_transform @ tf.reshape(inputs @ kernels, (point_count, -1)), (-1, filters))

    # Reorder the rows of `outputs` as indices, because transposing six axes of the values is slow.
    indices = tf.reshape(tf.range(tf.shape(outputs)[0]), (tile_size, tile_size, batch_size, row_count, column_count))
    indices = tf.reshape(tf.transpose(indices, (2, 3, 0, 4, 1)), (batch_size, row_count * tile_size, -1))
    return tf.ensure_shape(tf.gather(outputs, indices[:, :height, :width]), (*x.shape[:3], filters))
