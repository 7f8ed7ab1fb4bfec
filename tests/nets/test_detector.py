import numpy as np
import pytest
import tensorflow as tf
from helpers import build_random_checkpoint

from nets.detector import MIN_ROI_COUNT, PIXELS, ROI_COUNT_MULTIPLE, Detector, count_rois_to_classify
from nets.tracing import trace_function


def test_one_trace_serves_all_sizes_and_an_image_without_proposals():
    checkpoint = build_random_checkpoint(min_proposal_size=200)
    detector = Detector(checkpoint.weights, checkpoint.config, 2)
    detect = trace_function(detector.detect, PIXELS, tf.TensorSpec(()), tf.TensorSpec(()))
    for shape in ((1, 1, 3), (12, 6000, 3), (90, 100, 3)):
        assert detect(np.zeros(shape, np.uint8), 0.0, 0.3)["boxes"].shape == (0, 4)
    assert detect.experimental_get_tracing_count() == 1


@pytest.mark.parametrize("confident_count", [0, 3, 41, 250])
def test_roi_count_follows_the_objectness_threshold(confident_count):
    objectness = np.where(np.arange(300) < confident_count, 0.3, 0.05).astype(np.float32)
    roi_count = int(count_rois_to_classify(objectness, 0.1))
    assert 0 <= roi_count - max(confident_count, MIN_ROI_COUNT) < ROI_COUNT_MULTIPLE
    assert roi_count % ROI_COUNT_MULTIPLE == 0
