"""Fits the input size, the crops, the anchors and the proposal counts to a dataset. An explicit setting is kept."""

import math
from dataclasses import replace

import numpy as np

from config import Config
from utils.data.anchor_fit import BoxShapes, format_anchor_flags
from utils.data.dataset import Dataset, Sample
from utils.settings import ANCHOR_SETTINGS, Settings, create_config, replace_config
from utils.training.augmentation import get_input_size

SMALL_OBJECT_QUANTILE = 0.2
# The side of such a small object, in feature map locations: enlarge below the first, and shrink above the second.
OBJECT_SIDE_RANGE = (3.0, 20.0)
UPSAMPLED_OBJECT_SIDE = 8.0  # an image is enlarged beyond its own pixels only until they have this side
SCALE_RANGE = (0.75, 2.5)
SIZE_MULTIPLE = 32
LARGE_OBJECT_QUANTILE, CROP_SIDE_PER_OBJECT_SIDE = 0.95, 2
MAX_CROP_AREA_FRACTION = 1 / 3  # of the median input: a larger crop saves too little
PROPOSALS_PER_OBJECT, MAX_PROPOSALS = 8, 1000
PROPOSAL_COUNT_FACTORS = {"proposals": 1, "train_proposals": 1, "pre_nms_proposals": 15, "train_pre_nms_proposals": 15}


def choose_min_size(samples: list[Sample], config: Config) -> int:
    """Return the `min_size` at which the dataset's small objects span a useful number of locations."""
    sizes = BoxShapes.from_samples(samples, config).sizes
    object_side = np.quantile(np.sqrt(sizes.prod(axis=1)), SMALL_OBJECT_QUANTILE) / config.rpn_stride
    scale = np.clip(np.clip(object_side, *OBJECT_SIDE_RANGE) / object_side, *SCALE_RANGE)
    native_scale = np.median([min(sample.width, sample.height) for sample in samples]) / config.min_size
    scale = min(scale, max(native_scale, UPSAMPLED_OBJECT_SIDE / object_side))
    if abs(scale - 1) < 0.1:
        return config.min_size
    return max(round(config.min_size * scale / SIZE_MULTIPLE), 4) * SIZE_MULTIPLE


def choose_crop_size(samples: list[Sample], config: Config) -> int | None:
    """Return a `crop_size` that holds nearly every object, or None if the input is not much larger than that."""
    object_side = np.quantile(BoxShapes.from_samples(samples, config).sizes.max(axis=1), LARGE_OBJECT_QUANTILE)
    crop_size = math.ceil(CROP_SIDE_PER_OBJECT_SIDE * object_side / SIZE_MULTIPLE) * SIZE_MULTIPLE
    crop_size = max(crop_size, create_config(config.architecture).min_size)
    input_area = np.median([math.prod(get_input_size(sample, config)) for sample in samples])
    return crop_size if crop_size**2 <= MAX_CROP_AREA_FRACTION * input_area else None


def adapt_config_to_dataset(
    config: Config, dataset: Dataset, settings: Settings, fit_input_size: bool
) -> tuple[Config, list[str]]:
    """Return the adapted `config`, and a line for the user about each change."""
    samples, explicit, notes = dataset.splits["train"], settings.explicit, []
    if "class_agnostic_nms" not in explicit:  # the initial model's choice was made on other data
        config = replace(config, class_agnostic_nms=False)
    if fit_input_size and explicit.isdisjoint(("min_size", "max_size")):
        min_size = choose_min_size(samples, config)
        if min_size != config.min_size:
            notes.append(f"Chose --min-size {min_size} instead of {config.min_size}, from the image and object sizes.")
            config = replace_config(config, min_size=min_size)

    shapes = BoxShapes.from_samples(samples, config)
    may_fit_anchors = settings.train.fit_anchors and explicit.isdisjoint(ANCHOR_SETTINGS) and not settings.preset
    if may_fit_anchors and shapes.is_badly_covered(config):
        fitted = shapes.fit_anchors(config)
        notes.append(
            f"Fitted the anchors to the data: they cover {shapes.compute_coverage(fitted):.0%} of its boxes, "
            f"up from {shapes.compute_coverage(config):.0%}.\n  {format_anchor_flags(fitted)}"
        )
        config = fitted

    object_count = int(np.quantile([len(sample.boxes) for sample in samples], 0.99))
    required_proposal_count = min(PROPOSALS_PER_OBJECT * object_count, MAX_PROPOSALS)
    counts = {
        name: factor * required_proposal_count
        for name, factor in PROPOSAL_COUNT_FACTORS.items()
        if name not in explicit and getattr(config, name) < factor * required_proposal_count
    }
    if "proposals" in counts:
        notes.append(f"The images are crowded, so the model keeps up to {required_proposal_count} proposals.")
    return replace(config, **counts), notes  # type: ignore[arg-type]
