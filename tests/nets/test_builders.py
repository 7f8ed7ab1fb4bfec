import numpy as np
import pytest
import tensorflow as tf
from helpers import build_random_checkpoint, keras_models

from nets.architecture import ARCHITECTURES
from nets.builders.base import ParameterGroup
from nets.builders.convolution import convolve, convolve_for_cpu_training
from nets.builders.fused_builder import SampledLocations
from nets.builders.shape_inference import ShapeInferenceBuilder, infer_feature_shapes
from nets.detector import Detector

PIXELS = np.random.default_rng(0).integers(0, 256, (1, 125, 171, 3), np.uint8)


@pytest.mark.parametrize(
    "settings",
    [
        *({"architecture": name} for name in ARCHITECTURES),
        {"stride_on": "1x1", "stem_pool": "same", "roi_pooling": "bilinear"},
        {"stem_pool": "ceil", "roi_pooling": "max", "objectness": "softmax"},
    ],
    ids=lambda settings: "-".join(settings.values()),
)
def test_fused_graph_equals_keras_models(settings):
    checkpoint = build_random_checkpoint(**settings)
    model_rpn, model_classifier, _ = keras_models(checkpoint)
    detector, image_size = Detector(checkpoint.weights, checkpoint.config, 2), tf.constant(PIXELS.shape[1:3])
    objectness, deltas, features = model_rpn(PIXELS - np.float32(checkpoint.config.pixel_mean))
    np.testing.assert_allclose(detector.extract_features(PIXELS), features, rtol=1e-3, atol=1e-3)
    assert features.shape[1:] == infer_feature_shapes(checkpoint.config, PIXELS.shape[1:3])[1]
    logits, fused_deltas = detector.run_rpn_head(features)
    np.testing.assert_allclose(tf.sigmoid(logits), objectness[..., 0], atol=1e-4)
    np.testing.assert_allclose(fused_deltas, deltas, atol=1e-3)

    rois = detector.propose(features, image_size)[0][:21]  # not a multiple of ROI_COUNT_MULTIPLE, so it is padded
    normalized_rois = detector.bbox_utility.normalize(rois, tf.shape(features)[1:3], image_size)
    expected_outputs = model_classifier([features, normalized_rois[None]])
    for actual, expected in zip(detector.classify(features, rois, image_size), expected_outputs, strict=True):
        np.testing.assert_allclose(actual, expected[0], atol=1e-3)

    _, height, width, _ = features.shape
    location_indices = [0, width - 1, 3 * width + 4, height * width - 1]
    sampled_logits, _ = detector.run_rpn_head(SampledLocations(features, tf.constant([location_indices])))
    np.testing.assert_allclose(sampled_logits, logits.numpy().reshape(height * width, -1)[location_indices], atol=1e-3)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-4), ("bfloat16", 0.03)])
@pytest.mark.parametrize("is_static", [True, False])
@pytest.mark.parametrize(
    ("size", "stride"),
    [
        ((7, 7), 1),
        ((4, 4), 1),
        ((1, 1), 1),
        ((5, 9), 1),
        ((13, 2), 1),
        ((14, 14), 2),
        ((8, 8), 2),
        ((7, 7), 2),
        ((9, 6), 2),
    ],
)
def test_training_convolution_and_its_gradients_equal_tensorflow(size, stride, is_static, dtype, tolerance):
    x, kernel = tf.random.stateless_normal((3, *size, 5), (0, 0)), tf.random.stateless_normal((3, 3, 5, 6), (0, 1))

    def compute_results(function, dtype):
        @tf.function(input_signature=[tf.TensorSpec((None, *(size if is_static else (None, None)), 5))])
        def differentiate(x):
            with tf.GradientTape() as tape:
                tape.watch([x, kernel])
                output = tf.cast(function(tf.cast(x, dtype), tf.cast(kernel, dtype), stride), tf.float32)
                loss = tf.reduce_sum(output**2)
            return output, *tape.gradient(loss, [x, kernel])

        return differentiate(x)

    results = compute_results(convolve_for_cpu_training, dtype), compute_results(convolve, "float32")
    for actual, expected in zip(*results, strict=True):
        np.testing.assert_allclose(actual, expected, atol=tolerance * np.abs(expected).max())
        if dtype == "float32":
            np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-2)


def test_layer_without_parameter_group_raises():
    builder = ShapeInferenceBuilder()
    with builder.use_group(ParameterGroup.NECK):
        builder.conv((8, 8, 3), "lateral", 4)
    assert builder.layers["lateral"].group is ParameterGroup.NECK
    with pytest.raises(ValueError, match="'extra_conv' has no parameter group"):
        builder.conv((8, 8, 4), "extra_conv", 4)
    with pytest.raises(ValueError, match="'extra_dense' has no parameter group"):
        builder.dense((4,), "extra_dense", 4)
