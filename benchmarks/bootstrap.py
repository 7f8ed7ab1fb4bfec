"""The paired bootstrap of mAP: every variant is scored on the same resamples of the images."""

from collections.abc import Sequence

import numpy as np

from utils.data.dataset import Sample
from utils.detections import Detections
from utils.evaluation.matching import IGNORED, TRUE_POSITIVE, find_candidate_pairs, match_coco, match_voc
from utils.evaluation.metrics import COCO_RECALLS, PrecisionRecallCurve


def draw_resamples(image_count: int, resample_count: int, seed: int = 0) -> np.ndarray:
    """Return (1 + resample_count, image_count): how often each image occurs. Row 0 is the original set."""
    probabilities = np.full(image_count, 1 / image_count)
    resamples = np.random.default_rng(seed).multinomial(image_count, probabilities, resample_count)
    return np.vstack([np.ones(image_count, int), resamples])


def compute_resampled_maps(
    samples: Sequence[Sample], detections: Sequence[Detections], resamples: np.ndarray
) -> np.ndarray:
    """Return the (B, 2) all-point and COCO mAP, in percent, of the (B, image_count) `resamples`.

    Matching is per image, so it runs once. A resample that has no objects scores NaN.
    """
    pairs = find_candidate_pairs(samples, detections)
    outcomes = np.vstack([match_voc(pairs)[0], match_coco(pairs)])
    image_indices = np.repeat(np.arange(len(samples)), [len(item) for item in detections])
    order = np.argsort(-pairs.scores, kind="stable")
    gt_class_ids = [sample.class_ids[~sample.difficult] for sample in samples]

    ap_sums, class_counts = np.zeros((len(resamples), 2)), np.zeros(len(resamples))
    for class_id in np.unique(np.concatenate(gt_class_ids)):
        class_indices = order[pairs.class_ids[order] == class_id]
        object_counts = resamples @ [np.count_nonzero(class_ids == class_id) for class_ids in gt_class_ids]
        for row in np.flatnonzero(object_counts):
            indices = np.repeat(class_indices, resamples[row, image_indices[class_indices]])
            scores = pairs.scores[indices]
            voc_curve, *coco_curves = (
                PrecisionRecallCurve(
                    scores[values != IGNORED], values[values != IGNORED] == TRUE_POSITIVE, object_counts[row]
                )
                for values in outcomes[:, indices]
            )
            coco_ap = np.mean([curve.compute_sampled_precision(COCO_RECALLS) for curve in coco_curves])
            ap_sums[row] += voc_curve.compute_area(), coco_ap
            class_counts[row] += 1
    return 100 * ap_sums / np.where(class_counts, class_counts, np.nan)[:, None]


def format_differences(maps: np.ndarray, baseline_maps: np.ndarray) -> list[str]:
    """Return "difference ± standard error" for both protocols, from two results of `compute_resampled_maps`."""
    differences = maps - baseline_maps
    errors = np.nanstd(differences[1:], axis=0, ddof=1)
    return [f"{value:+.2f} ± {error:.2f}" for value, error in zip(differences[0], errors, strict=True)]
