import numpy as np
import pytest
import tensorflow as tf
from helpers import build_random_checkpoint

from nets.batching import FeatureBatch, predict_batch, propose_batch, split_roi_outputs
from nets.detector import Detector

IMAGE_SIZES = [(96, 160), (135, 100)]


@pytest.mark.parametrize(
    ("settings", "objectness_threshold"),
    [
        ({"architecture": "c4"}, None),
        ({"architecture": "fpn"}, 0.99),
        ({"architecture": "vgg16", "roi_pooling": "bilinear"}, None),
        ({"roi_pooling": "max", "clip_anchors": False, "min_proposal_size": 16}, None),
    ],
)
def test_predict_batch_equals_per_image_detection(settings, objectness_threshold):
    checkpoint = build_random_checkpoint(**settings)
    detector = Detector(checkpoint.weights, checkpoint.config, 2, objectness_threshold)
    images = [np.random.default_rng(size).integers(0, 256, (*size, 3)) for size in IMAGE_SIZES]
    maps = [detector.extract_features(pixels[None])[0] for pixels in images]
    padded = tf.stack([tf.image.pad_to_bounding_box(features, 0, 0, 23, 25) for features in maps])
    batch = FeatureBatch(padded, tf.constant(IMAGE_SIZES), tf.constant([tuple(x.shape[:2]) for x in maps]))
    outputs = split_roi_outputs(*predict_batch(detector, batch, roi_multiple=32))
    for pixels, roi_outputs in zip(images, outputs, strict=True):
        expected = detector.detect_resized(tf.constant(pixels), 0.05, 0.5)
        actual = detector.bbox_utility.postprocess(roi_outputs, pixels.shape[:2], 0.05, 0.5, 0.0)
        assert len(expected["boxes"])
        for name in expected:
            np.testing.assert_allclose(actual[name], expected[name], rtol=1e-3, atol=1e-3, err_msg=name)


def test_sparse_proposals_match_dense():
    checkpoint = build_random_checkpoint(proposals=1000, rpn_nms_iou=1.0)
    detector = Detector(checkpoint.weights, checkpoint.config, 2)
    features = detector.extract_features(np.random.default_rng(0).integers(0, 256, (1, 96, 160, 3)))
    batch = FeatureBatch(features, tf.constant([[96, 160]]), tf.constant([[6, 10]]))

    def compute_proposal_rows(location_indices):
        proposals = propose_batch(detector, batch, location_indices=location_indices)
        return np.column_stack([proposals.boxes[proposals.mask], proposals.objectness[proposals.mask]])

    dense, sparse = compute_proposal_rows(None), compute_proposal_rows(tf.constant([[0, 17, 59]]))
    assert (len(dense), len(sparse)) == (6 * 10 * 9, 3 * 9)
    assert np.abs(sparse[:, None] - dense).max(axis=2).min(axis=1).max() < 1e-2
