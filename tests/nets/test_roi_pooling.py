import numpy as np
import pytest
import tensorflow as tf

from nets.builders.fused_builder import LazyRoiFeatures
from nets.roi_pooling import pool_rois


def test_bilinear_pooling_reads_a_ramp():
    ramp = np.stack(np.meshgrid(np.arange(11), np.arange(21)), axis=-1)[None].astype("f")
    crop = pool_rois(tf.constant(ramp), tf.constant([[0.1, 0.5, 1.0, 1.0]]), tf.constant([0]), "bilinear", 14)[0]
    np.testing.assert_allclose(crop[0, :, 0], np.linspace(1, 10, 14), atol=1e-4)
    np.testing.assert_allclose(crop[:, 0, 1], np.linspace(10, 20, 14), atol=1e-4)


def test_max_pooling_agrees_with_adaptive_pooling():
    torch = pytest.importorskip("torch")
    rng = np.random.default_rng(0)
    features = rng.random((2, 40, 110, 3), np.float32)
    for image, x1, y1, x2, y2 in [(0, 0, 0, 109, 39), (1, 5, 7, 8, 8), (1, 20, 3, 70, 30), (0, 9, 9, 9, 9)]:
        roi = tf.constant([[x1 / 110, y1 / 40, x2 / 110, y2 / 40]])
        region = torch.from_numpy(features[image, y1 : y2 + 1, x1 : x2 + 1]).permute(2, 0, 1)
        expected = torch.nn.functional.adaptive_max_pool2d(region, 14).permute(1, 2, 0)
        np.testing.assert_array_equal(
            pool_rois(tf.constant(features), roi, tf.constant([image]), "max", 14)[0], expected
        )


@pytest.mark.parametrize("pool_size", [14, 8])
def test_crops_of_any_size_span_their_box(pool_size):
    column_indices = tf.broadcast_to(tf.range(11.0)[:, None], (1, 5, 11, 1))
    crops = LazyRoiFeatures(column_indices, tf.constant([[0.2, 0, 0.9, 1]]), tf.constant([0]), pool_size)
    for step in (1, 2):
        actual = crops.sample(column_indices, "aligned", step)[0, 0, :, 0]
        np.testing.assert_allclose(actual, np.linspace(2, 9, pool_size)[::step], 1e-5)
