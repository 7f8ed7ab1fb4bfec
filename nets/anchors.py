"""Anchors (section 3.1.1): the fixed reference boxes that the RPN scores and regresses."""

import numpy as np
import tensorflow as tf

from config import Config
from nets.geometry import get_anchor_shapes


def generate_anchors(config: Config) -> np.ndarray:
    """Return one location's (k, 4) anchors, centered on the origin."""
    half_sizes = get_anchor_shapes(config) / 2
    return np.concatenate([-half_sizes, half_sizes], axis=1)


def shift(shape: tf.Tensor, anchors: np.ndarray | tf.Tensor, stride: int = 16, offset: float = 0.5) -> tf.Tensor:
    """Tile one location's (k, 4) `anchors` over an (h, w) map: (A, 4), by row, then column, then anchor."""
    xs = (tf.cast(tf.range(shape[1]), tf.float32) + offset) * stride
    ys = (tf.cast(tf.range(shape[0]), tf.float32) + offset) * stride
    coordinates = tf.reshape(anchors, [-1])  # one long inner axis broadcasts faster than two short ones
    x_mask = tf.tile([1.0, 0.0], tf.shape(coordinates) // 2)
    return tf.reshape((xs[:, None] * x_mask + coordinates) + ys[:, None, None] * (1 - x_mask), (-1, 4))


def gather_locations(values: tf.Tensor, location_indices: tf.Tensor, anchor_count: int) -> tf.Tensor:
    """(N, A, ...) per-anchor `values` -> (N, S, k, ...), for the k anchors of each of (N, S) locations."""
    by_location = tf.reshape(values, (tf.shape(values)[0], -1, anchor_count, *values.shape[2:]))
    return tf.gather(by_location, location_indices, batch_dims=1)
