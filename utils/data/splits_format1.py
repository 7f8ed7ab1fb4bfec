"""The migration for format 1 checkpoints and run directories, which do not record their training images."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Final

import numpy as np

from config import TrainConfig
from utils.data.dataset import Sample
from utils.data.holdout import ValidationSelection
from utils.data.load import index_dataset, load_decodable_dataset
from utils.data.paths import normalize_file_name
from utils.data.readers import find_annotation_files

_FORMATS: Final = ("voc", "coco", "yolo", "lines")
_MAX_VALIDATION_IMAGES = 500
_UNSUPPORTED_SUFFIXES = (".heic", ".heif", ".hif")  # Format 1 runs did not see these images.


def get_format1_training_digests(settings: TrainConfig) -> frozenset[str]:
    """Return the digests of the images that a format 1 run with `settings` trained on.

    That run's hold-out was a seeded permutation of the sorted paths, so the result is exact only while the dataset
    has the same images under the same names.
    """
    data = Path(settings.data)
    if settings.format is None and data.is_dir():  # The run ignored other formats, and the splits that they state.
        formats = find_annotation_files(index_dataset(data, settings.encoding)[0])
        settings = replace(settings, format=next((name for name in _FORMATS if name in formats), None))
    dataset = load_decodable_dataset(settings)
    train, val = (
        [sample for sample in dataset.splits[name] if sample.image.suffix.lower() not in _UNSUPPORTED_SUFFIXES]
        for name in ("train", "val")
    )
    if val and not settings.merge_val:
        return frozenset(sample.digest for sample in train)
    pool = sorted(train + val, key=lambda sample: normalize_file_name(str(sample.image)))
    pool = [pool[index] for index in np.random.default_rng(settings.seed).permutation(len(pool))]
    groups = _group_by_size_and_digest(pool)
    selection = ValidationSelection(groups)
    selection.cover_classes(range(len(groups)), len(groups))
    selection.add_groups(range(len(groups)), min(round(settings.val_share * len(groups)), _MAX_VALIDATION_IMAGES))
    return frozenset(sample.digest for sample in set(pool) - selection.get_samples())


def _group_by_size_and_digest(samples: list[Sample]) -> list[list[Sample]]:
    """Group identical files in format 1's order, in which files of equal size follow the first of that size."""
    groups: dict[int, dict[str, list[Sample]]] = defaultdict(lambda: defaultdict(list))
    for sample in samples:
        groups[sample.image.stat().st_size][sample.digest].append(sample)
    return [group for groups_of_size in groups.values() for group in groups_of_size.values()]
