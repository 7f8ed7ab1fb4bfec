"""Training, step 2 (section 3.1.3): sample the few anchors and RoIs that enter the losses.

Sampling is stateless. An image's sample depends on its own (2,) seed, and not on the batch, its padding or the device.
"""

from typing import NamedTuple

import tensorflow as tf


class Selection(NamedTuple):
    """(N, S) indices. The (N, S) mask is False where an image has fewer than S."""

    indices: tf.Tensor
    mask: tf.Tensor


def generate_random_values(mask: tf.Tensor, seeds: tf.Tensor, stream: int | None = None) -> tf.Tensor:
    """Return (N, B) uniform values: the i-th True entry of the (N, B) `mask` gets the i-th value of its image's seed.

    Each `stream`, from 0 to 2, is independent of the others.
    """
    shape = tf.shape(mask)[1:]

    @tf.autograph.experimental.do_not_convert
    def generate(seed: tf.Tensor) -> tf.Tensor:
        seed = seed if stream is None else tf.random.split(seed, 3)[stream]
        return tf.random.stateless_uniform(shape, seed, minval=1e-7, maxval=1 - 1e-7)

    with tf.device("/CPU:0"):  # a loop on a GPU waits for the host at each iteration
        values = tf.map_fn(generate, seeds, fn_output_signature=tf.float32)
    positions = tf.cumsum(tf.cast(mask, tf.int64), axis=1) - 1
    return tf.gather(values, tf.maximum(positions, 0), batch_dims=1)


def compute_sampling_keys(weights: tf.Tensor, uniform: tf.Tensor) -> tf.Tensor:
    """Return `weights / Exponential(1)`. The k largest keys are a weighted sample of size k without replacement."""
    return weights / -tf.math.log(uniform)


def select_largest_keys(keys: tf.Tensor, counts: tf.Tensor | int, max_count: int) -> Selection:
    """Select up to (N,) `counts` of each image's (N, B) `keys`, and none that is 0."""
    values, indices = tf.math.top_k(keys, tf.minimum(max_count, tf.shape(keys)[1]), index_type=tf.int32)
    ranks = tf.cast(tf.range(tf.shape(values)[1]), tf.float32)
    return Selection(indices, (values > 0) & (ranks < tf.reshape(tf.cast(counts, tf.float32), (-1, 1))))


def sample_balanced(
    foreground_keys: tf.Tensor,
    background_keys: tf.Tensor,
    foreground_quota: tf.Tensor | int,
    total_count: tf.Tensor | int,
    max_count: int,
) -> Selection:
    """Sample up to `foreground_quota` foreground boxes, and fill up to `total_count` with background.

    The keys are (N, B), and 0 for a box of another label. The counts are scalars or (N,), up to `max_count`.
    """
    foreground = select_largest_keys(foreground_keys, foreground_quota, max_count)
    remaining_count = tf.cast(total_count, tf.float32) - tf.reduce_sum(tf.cast(foreground.mask, tf.float32), axis=1)
    background = select_largest_keys(background_keys, remaining_count, max_count)
    indices = tf.concat([foreground.indices, background.indices], axis=1)
    mask = tf.concat([foreground.mask, background.mask], axis=1)
    # Move the selected entries to the front, in order.
    order = tf.math.top_k(tf.cast(mask, tf.float32), tf.minimum(max_count, tf.shape(mask)[1])).indices
    return Selection(tf.gather(indices, order, batch_dims=1), tf.gather(mask, order, batch_dims=1))


def subsample_locations(feature_shape: tf.Tensor, seed: tf.Tensor, min_location_count: int = 300) -> tf.Tensor:
    """Return the indices of a fifth of an (h, w) map, such that every other location is adjacent to one of them.

    Adjacent locations propose nearly the same boxes. A map of up to `min_location_count` locations keeps them all.
    """
    indices = tf.range(feature_shape[0] * feature_shape[1])
    residues = (2 * (indices // feature_shape[1]) + indices % feature_shape[1]) % 5
    is_selected = residues == tf.random.stateless_uniform((), seed, 0, 5, tf.int32)
    return tf.boolean_mask(indices, is_selected | (tf.size(indices) <= min_location_count))
