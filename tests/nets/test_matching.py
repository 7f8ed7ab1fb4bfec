import numpy as np
import pytest
from helpers import build_ground_truth, generate_boxes

from nets.matching import Matcher, compute_match_quality, find_low_quality_matches


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("foreground_iou", "background_iou", "allow_low_quality"), [(0.7, 0.3, True), (0.5, 0.5, False)]
)
def test_matcher_equals_torchvision(seed, foreground_iou, background_iou, allow_low_quality):
    torch, torchvision = pytest.importorskip("torch"), pytest.importorskip("torchvision")
    rng = np.random.default_rng(seed)
    gt_boxes, boxes = generate_boxes(rng, 6), generate_boxes(rng, 2000)
    reference = torchvision.models.detection._utils.Matcher(foreground_iou, background_iou, allow_low_quality)
    expected = reference(torchvision.ops.box_iou(torch.tensor(gt_boxes), torch.tensor(boxes))).numpy()

    match_quality = compute_match_quality(boxes[None], build_ground_truth(gt_boxes))
    forced_mask = find_low_quality_matches(match_quality) if allow_low_quality else None
    matches = Matcher(foreground_iou, background_iou).match_boxes(match_quality, forced_mask)
    unmatched = np.where(matches.background_mask, reference.BELOW_LOW_THRESHOLD, reference.BETWEEN_THRESHOLDS)
    np.testing.assert_array_equal(np.where(matches.foreground_mask, matches.gt_indices, unmatched)[0], expected)
    assert (expected >= 0).any()


def test_thresholds_and_best_anchor_rule():
    # The third object overlaps nothing, so it must not force every box with IoU 0 into the foreground.
    match_quality = np.float32([[[0.7, 0.69, 0.3, 0.29, 0, 0], [0, 0, 0, 0, 0.1, 0.05], [0] * 6]])
    matches = Matcher(0.7, 0.3).match_boxes(match_quality, find_low_quality_matches(match_quality))
    assert np.flatnonzero(matches.foreground_mask).tolist() == [0, 4]
    assert np.flatnonzero(matches.background_mask).tolist() == [3, 5]
