"""Measures how well the anchor shapes cover a dataset's boxes, and fits new ones."""

from dataclasses import dataclass, replace

import numpy as np

from config import Config
from nets.geometry import box_sizes, get_anchor_shapes, get_resized_size
from utils.data.dataset import Sample

COVERING_IOU = 0.5
MIN_TOTAL_COVERAGE = 0.5
MIN_CLASS_COVERAGE = 0.3
MAX_SEARCH_BOXES = 5000
MIN_CLASS_BOXES = 10  # A class with fewer boxes has no coverage requirement, and a lower weight in the search.
SEARCH_STEPS = 300
MUTATION_STD = 0.15
MUTATION_PROBABILITY = 0.4


@dataclass(frozen=True)
class BoxShapes:
    """The (B, 2) widths and heights of a dataset's objects in the resized images, and their (B,) class ids."""

    sizes: np.ndarray
    class_ids: np.ndarray

    @staticmethod
    def from_samples(samples: list[Sample], config: Config) -> BoxShapes:
        """Collect the objects of `samples` that are not difficult, at the input size of `config`."""

        def compute_resized_sizes(sample: Sample) -> np.ndarray:
            height, width = get_resized_size(sample.height, sample.width, config)
            return box_sizes(sample.boxes[~sample.difficult]) * (width / sample.width, height / sample.height)

        class_ids = np.concatenate([sample.class_ids[~sample.difficult] for sample in samples])
        return BoxShapes(np.concatenate([compute_resized_sizes(sample) for sample in samples]), class_ids)

    def compute_best_iou(self, config: Config) -> np.ndarray:
        """Return each box's (B,) highest IoU with an anchor of `config` that has the same center."""
        anchors = get_anchor_shapes(config)
        intersection = np.minimum(self.sizes[:, None], anchors).prod(axis=2)
        union = self.sizes.prod(axis=1)[:, None] + anchors.prod(axis=1) - intersection
        return (intersection / union).max(axis=1)

    def compute_coverage(self, config: Config) -> float:
        """Return the fraction of boxes that reach `COVERING_IOU` with an anchor of `config`."""
        return float((self.compute_best_iou(config) >= COVERING_IOU).mean())

    def is_badly_covered(self, config: Config) -> bool:
        """Return whether the anchors of `config` cover too few of all boxes, or of one class's boxes."""
        covered = self.compute_best_iou(config) >= COVERING_IOU
        box_counts = np.bincount(self.class_ids)
        covered_counts = np.bincount(self.class_ids, covered)
        uncovered_classes = (box_counts >= MIN_CLASS_BOXES) & (covered_counts < MIN_CLASS_COVERAGE * box_counts)
        return bool(covered.mean() < MIN_TOTAL_COVERAGE or uncovered_classes.any())

    def fit_anchors(self, config: Config) -> Config:
        """Return `config` with as many scales and ratios, fitted by seeded hill climbing on class-balanced log IoU."""
        rng = np.random.default_rng(0)
        indices = rng.permutation(len(self.sizes))[:MAX_SEARCH_BOXES]
        subset = BoxShapes(self.sizes[indices], self.class_ids[indices])
        box_weights = 1 / np.maximum(np.bincount(subset.class_ids), MIN_CLASS_BOXES)[subset.class_ids]
        scale_count, ratio_count = len(config.anchor_box_scales), len(config.anchor_box_ratios)

        def build_config(log_parameters: np.ndarray) -> Config:
            scales = np.sort(np.exp(log_parameters[:scale_count]).round().clip(8))
            ratios = np.exp(np.sort(log_parameters[scale_count:])[:, None] * [0.5, -0.5]).round(2).clip(0.01)
            return replace(config, anchor_box_scales=scales.tolist(), anchor_box_ratios=ratios.tolist())

        def compute_fitness(log_parameters: np.ndarray) -> float:
            return float(np.log(subset.compute_best_iou(build_config(log_parameters))) @ box_weights)

        def compute_quantiles(values: np.ndarray, count: int) -> np.ndarray:
            return np.quantile(values, (np.arange(count) + 0.5) / count, weights=box_weights, method="inverted_cdf")

        log_widths, log_heights = np.log(subset.sizes).T
        log_scales = compute_quantiles((log_widths + log_heights) / 2, scale_count)
        log_ratios = compute_quantiles(log_widths - log_heights, ratio_count)
        best = np.concatenate([log_scales, log_ratios])
        best_fitness = compute_fitness(best)
        for _ in range(SEARCH_STEPS):
            noise = rng.normal(0, MUTATION_STD, len(best))
            candidate = best + np.where(rng.random(len(best)) < MUTATION_PROBABILITY, noise, 0)
            if (fitness := compute_fitness(candidate)) > best_fitness:
                best, best_fitness = candidate, fitness
        return build_config(best)


def format_anchor_flags(config: Config) -> str:
    """Return the command-line flags that set the anchors of `config`."""
    scales = " ".join(f"{scale:g}" for scale in config.anchor_box_scales)
    ratios = " ".join(f"{width:g}:{height:g}" for width, height in config.anchor_box_ratios)
    return f"--anchor-box-scales {scales} --anchor-box-ratios {ratios}"
