import numpy as np
import pytest
import tensorflow as tf
from helpers import generate_boxes
from hypothesis import given, settings
from hypothesis import strategies as st

from config import Config
from nets.bbox import BBoxUtility
from nets.geometry import box_areas

quick_examples = settings(max_examples=40, deadline=None, derandomize=True, database=None)
BOXES = st.tuples(*[st.floats(0, 900)] * 2, *[st.floats(10, 500)] * 2).map(
    lambda box: np.float32([[box[0], box[1], box[0] + box[2], box[1] + box[3]]])
)


def test_encode_matches_worked_example():
    deltas = BBoxUtility.encode(np.float32([[10, 0, 210, 50]]), np.float32([[0, 0, 100, 100]]), (8, 8, 4, 4))
    np.testing.assert_allclose(deltas, [[0.6 * 8, -0.25 * 8, 4 * np.log(2), -4 * np.log(2)]], rtol=1e-6)


@quick_examples
@given(BOXES, BOXES)
def test_decode_inverts_encode(box, reference):
    deltas = BBoxUtility.encode(box, reference, (8, 8, 4, 4))
    np.testing.assert_allclose(BBoxUtility.decode(deltas, reference, (8, 8, 4, 4)), box, atol=0.01)


VOTING_CONFIG = Config(low_support_penalty=0.3, soft_nms_sigma=0.5)
PLAIN_NMS_CONFIG = Config(box_voting=False, soft_nms_sigma=0)


def test_nms_is_per_class_and_keeps_subpixel_coordinates():
    rois = np.float32([[10.25, 10.5, 100.75, 100], [12, 12, 100, 100], [11, 11, 100, 100]])
    probs = np.float32([[0.9, 0, 0.1], [0.8, 0, 0.2], [0, 0.7, 0.3]])
    bbox_utility = BBoxUtility(PLAIN_NMS_CONFIG)
    boxes, _, class_ids = bbox_utility.nms_for_out(rois, probs, np.zeros((3, 8), "f"), (200, 200), 0.5, 0.3)
    assert class_ids.numpy().tolist() == [0, 1]
    np.testing.assert_allclose(boxes, rois[[0, 2]], atol=1e-4)


@pytest.mark.parametrize("confidence", [0.1, 0.5])
def test_voting_is_a_mean_by_squared_score_at_any_confidence(confidence):
    rois, probs = np.float32([[0, 0, 100, 100], [0, 0, 100, 115]]), np.float32([[0.8, 0.2], [0.4, 0.6]])
    boxes, scores, _ = BBoxUtility(VOTING_CONFIG).nms_for_out(
        rois, probs, np.zeros((2, 4), "f"), (200, 200), confidence, 0.3
    )
    np.testing.assert_allclose(boxes, [[0, 0, 100, 103]], atol=1e-4)
    np.testing.assert_allclose(scores, [0.8 * (1 - 0.3 * np.exp(-0.4 / 0.8 / 1.15))], 1e-5)


def test_soft_nms_applies_within_a_class():
    rois = np.float32([[0, 0, 100, 100], [10, 10, 30, 30], [90, 0, 110, 20], [50, 50, 70, 70]])
    probs = np.float32([[1, 0, 0], [0.9, 0, 0.1], [0.8, 0, 0.2], [0, 0.6, 0.4]])
    boxes, scores, _ = BBoxUtility(VOTING_CONFIG).nms_for_out(rois, probs, np.zeros((4, 8), "f"), (200, 200), 0.3, 0.3)
    np.testing.assert_allclose(boxes, rois, atol=1e-4)
    expected = 0.7 * np.array([1, 0.9 * np.exp(-2 / 25**2), 0.8 * np.exp(-2 / 51**2), 0.6])  # IoUs of 1/25 and 1/51
    np.testing.assert_allclose(scores, expected, 1e-5)


def test_soft_nms_decays_scores_below_the_nms_iou():
    rois, probs = np.float32([[0, 0, 100, 100], [50, 0, 150, 100]]), np.float32([[1, 0], [0.9, 0.1]])

    def compute_scores(nms_iou):
        return BBoxUtility(VOTING_CONFIG).nms_for_out(rois, probs, np.zeros((2, 4), "f"), (200, 200), 0.1, nms_iou)[1]

    np.testing.assert_allclose(compute_scores(0.5), [0.7, 0.7 * 0.9 * np.exp(-2 / 9)], 1e-5)  # IoU 1/3
    np.testing.assert_allclose(compute_scores(0.3), [0.7], 1e-5)


def test_soft_nms_does_not_need_box_voting():
    rois, probs = np.float32([[0, 0, 100, 100], [50, 0, 150, 100]]), np.float32([[1, 0], [0.9, 0.1]])
    bbox_utility = BBoxUtility(Config(box_voting=False, soft_nms_sigma=0.5))
    _, scores, _ = bbox_utility.nms_for_out(rois, probs, np.zeros((2, 4), "f"), (200, 200), 0.1, 0.5)
    np.testing.assert_allclose(scores, [1, 0.9 * np.exp(-2 / 9)], 1e-5)


@pytest.mark.parametrize(("count", "padded"), [(0, 32), (1, 32), (32, 32), (33, 64), (150, 160)])
def test_pad_rois_to_a_multiple(count, padded):
    rois = BBoxUtility.pad_rois(tf.ones((count, 4)), 32).numpy()
    assert len(rois) == padded and rois[:count].all()


@pytest.mark.parametrize("box_voting", [False, True])
@pytest.mark.parametrize("confidence", [0.0, 0.3])
def test_zero_area_boxes_are_dropped(box_voting, confidence):
    valid, zero_width, point, outside = [10, 10, 60, 60], [80, 20, 80, 70], [5, 5, 5, 5], [210, 20, 260, 70]
    rois, probs = np.float32([zero_width, point, outside, valid]), np.float32([[0.9, 0.1]] * 4)
    bbox_utility = BBoxUtility(Config(box_voting=box_voting))
    boxes, _, _ = bbox_utility.nms_for_out(rois, probs, np.zeros((4, 4), "f"), (200, 200), confidence, 0.3)
    np.testing.assert_allclose(boxes, [valid], atol=1e-4)


@pytest.mark.parametrize("seed", range(5))
def test_detections_have_area_and_are_sorted_inside_the_image(seed):
    rng = np.random.default_rng(seed)
    probs, deltas = np.float32(rng.dirichlet([0.3] * 4, 40)), np.float32(rng.normal(0, 12, (40, 12)))
    outputs = BBoxUtility(Config()).nms_for_out(generate_boxes(rng, 40), probs, deltas, (200, 250), 0.0, 0.5)
    boxes, scores, _ = (tensor.numpy() for tensor in outputs)
    assert len(boxes) and (box_areas(boxes) > 0).all()
    assert (boxes >= 0).all() and (boxes <= [250, 200, 250, 200]).all()
    assert (np.diff(scores) <= 0).all()


def test_nms_resolves_subpixel_boxes_with_1200_classes():
    # The first two boxes have an IoU of 0.48 and the last two of 0.52. Rounding to 1/4 pixel would make them equal.
    rois = np.float32(
        [[100, 100, 102, 102], [100.7, 100, 102.7, 102], [3000, 50, 3002, 52], [3000.63, 50, 3002.63, 52]]
    )
    probs = np.zeros((4, 1201), np.float32)
    probs[:, 1199] = 0.9, 0.8, 0.7, 0.6
    bbox_utility = BBoxUtility(PLAIN_NMS_CONFIG)
    boxes, _, class_ids = bbox_utility.nms_for_out(rois, probs, np.zeros((4, 4800), "f"), (4000, 4000), 0.5, 0.5)
    np.testing.assert_allclose(boxes, rois[:3], atol=1e-3)
    assert class_ids.numpy().tolist() == [1199] * 3


@pytest.mark.parametrize(("class_agnostic_nms", "expected_class_ids"), [(False, [1, 0, 0]), (True, [1, 0])])
def test_class_agnostic_nms_gives_an_object_one_label(class_agnostic_nms, expected_class_ids):
    rois, probs = np.float32([[0, 0, 50, 50], [100, 100, 150, 150]]), np.float32([[0.4, 0.6, 0], [0.5, 0, 0.5]])
    bbox_utility = BBoxUtility(Config(class_agnostic_nms=class_agnostic_nms))
    _, _, class_ids = bbox_utility.nms_for_out(rois, probs, np.zeros((2, 8), "f"), (200, 200), 0.1, 0.5)
    assert class_ids.numpy().tolist() == expected_class_ids
