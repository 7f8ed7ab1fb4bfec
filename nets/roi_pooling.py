"""RoI pooling: sample a box of any size from the feature map as a fixed grid (Girshick, "Fast R-CNN", section 2.1).

RoIs are (x1, y1, x2, y2) in normalized coordinates, from 0 to 1: see `BBoxUtility.normalize`.
"""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

WINDOWS = (1, 2, 4, 8)  # two windows of 8 span a bin of 16 cells, which serves images of up to 3,300 pixels
MAX_ROI_CELLS = 511


def pool_rois(
    features: tf.Tensor, rois: tf.Tensor, image_indices: tf.Tensor, method: str, size: int, step: int = 1
) -> tf.Tensor:
    """(N, h, w, C), (R, 4) and each RoI's (R,) image -> every `step`th row and column of (R, size, size, C)."""
    pool = _max_pool if method == "max" else _bilinear_pool
    return tf.cast(pool(features, rois, image_indices, step, size), features.dtype)


def _bilinear_pool(features: tf.Tensor, rois: tf.Tensor, image_indices: tf.Tensor, step: int, size: int) -> tf.Tensor:
    # A sample that rounding pushes past the last cell would come back as zeros.
    x1, y1, x2, y2 = tf.unstack(tf.clip_by_value(rois, 0.0, 1 - 1e-6), 4, axis=1)
    sample_count = size // step
    span_fraction = (sample_count - 1) * step / (size - 1)  # skipping samples ends the grid short of the far edge
    boxes = tf.stack([y1, x1, y1 + (y2 - y1) * span_fraction, x1 + (x2 - x1) * span_fraction], axis=1)
    return tf.image.crop_and_resize(tf.cast(features, tf.float32), boxes, image_indices, (sample_count, sample_count))


def _max_pool(features: tf.Tensor, rois: tf.Tensor, image_indices: tf.Tensor, step: int, size: int) -> tf.Tensor:
    """Fast R-CNN's pooling: the maximum of each bin.

    Bins differ in size, but any bin is covered by four overlapping windows, one in each corner.
    So take the maxima of a few window sizes over the whole map, and look four of them up per bin.
    """
    batch_size, height, width = tf.unstack(tf.shape(features)[:3])
    tables = [
        table for rows in _compute_running_maxima(features, axis=1) for table in _compute_running_maxima(rows, axis=2)
    ]
    table = tf.reshape(tf.stack(tables), (-1, features.shape[-1]))

    row_window, rows, has_rows = _compute_bins(rois[:, 1], rois[:, 3], height, step, size)
    column_window, columns, has_columns = _compute_bins(rois[:, 0], rois[:, 2], width, step, size)
    window = row_window[:, :, None] * len(WINDOWS) + column_window[:, None, :]
    first_row = (window * batch_size + image_indices[:, None, None]) * height
    a, b, c, d = (tf.gather(table, (first_row + y[:, :, None]) * width + x[:, None, :]) for y in rows for x in columns)
    is_nonempty = has_rows[:, :, None, None] & has_columns[:, None, :, None]
    return tf.maximum(tf.maximum(a, b), tf.maximum(c, d)) * tf.cast(is_nonempty, features.dtype)


def _compute_running_maxima(x: tf.Tensor, axis: int) -> list[tf.Tensor]:
    """For each of WINDOWS, the maximum over that many cells from each cell on."""
    maxima, length = [x], tf.shape(x)[axis]
    for window in WINDOWS[:-1]:
        shifted_indices = tf.minimum(tf.range(length) + window, length - 1)
        maxima.append(tf.maximum(maxima[-1], tf.gather(maxima[-1], shifted_indices, axis=axis)))
    return maxima


def _compute_bins(
    low: tf.Tensor, high: tf.Tensor, cell_count: tf.Tensor, step: int, size: int
) -> tuple[tf.Tensor, list[tf.Tensor], tf.Tensor]:
    """Along one axis, for each (R, bins): its index in WINDOWS, where its two windows start, and if it has cells."""
    extent = tf.cast(cell_count, tf.float32)
    first, last = tf.floor(low[:, None] * extent + 0.5), tf.floor(high[:, None] * extent + 0.5)
    # Looked up, because graph optimizers multiply by 1/14 instead of dividing, which moves some bins' edges.
    bin_sizes = np.arange(MAX_ROI_CELLS + 1, dtype=np.float32) / size
    bin_size = tf.gather(bin_sizes, tf.cast(tf.clip_by_value(last - first + 1, 1.0, MAX_ROI_CELLS), tf.int32))
    index = tf.range(0, size, step, dtype=tf.float32)
    start = tf.cast(tf.clip_by_value(first + tf.floor(index * bin_size), 0.0, extent), tf.int32)
    end = tf.cast(tf.clip_by_value(first + tf.math.ceil((index + 1) * bin_size), 0.0, extent), tf.int32)
    window = sum(tf.cast(end - start >= span, tf.int32) for span in WINDOWS[1:])
    starts = [tf.maximum(tf.minimum(cell, cell_count - 1), 0) for cell in (start, end - tf.gather(WINDOWS, window))]
    return window, starts, end > start


@keras.saving.register_keras_serializable("frcnn")
class RoiPoolingConv(keras.layers.Layer):
    """[(N, h, w, C) features, (N, R, 4) RoIs] -> (N, R, pool_size, pool_size, C)."""

    def __init__(self, method: str = "bilinear", pool_size: int = 14, **options: Any) -> None:
        super().__init__(**options)
        self.method = method
        self.pool_size = pool_size

    def call(self, inputs: list[tf.Tensor]) -> tf.Tensor:
        features, rois = inputs
        batch_size, count = tf.shape(rois)[0], tf.shape(rois)[1]
        crops = pool_rois(
            features, tf.reshape(rois, (-1, 4)), tf.repeat(tf.range(batch_size), count), self.method, self.pool_size
        )
        return tf.reshape(crops, (batch_size, count, self.pool_size, self.pool_size, features.shape[-1]))

    def compute_output_shape(self, shapes: list[tuple[int | None, ...]]) -> tuple[int | None, ...]:
        features, rois = shapes
        return (*rois[:2], self.pool_size, self.pool_size, features[-1])

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "method": self.method, "pool_size": self.pool_size}
