"""The automatic validation split, which depends on the images' content and not on their names or order."""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace

from utils.data.dataset import Dataset, Sample

MAX_VALIDATION_IMAGES = 500
# The number of hashes below a threshold is binomial. These bound it, as multiples of its mean, for small datasets.
MIN_SIZE_FACTOR, MAX_SIZE_FACTOR = 0.7, 1.5


class ValidationSelection:
    """Selects validation groups, and leaves at least one group of each class for training.

    A group is the samples of one image's byte-identical copies, which must be in the same split.
    """

    def __init__(self, groups: list[list[Sample]]) -> None:
        self.selected_indices: set[int] = set()
        self._groups = groups
        self._class_ids = [
            {class_id for sample in group for class_id in sample.class_ids[~sample.difficult].tolist()}
            for group in groups
        ]
        self._training_counts = Counter(class_id for class_ids in self._class_ids for class_id in class_ids)

    def add_groups(self, candidate_indices: Iterable[int], total_count: int) -> None:
        """Select from `candidate_indices`, in order, until `total_count` groups are selected in all."""
        for index in candidate_indices:
            if len(self.selected_indices) >= total_count:
                return
            class_ids = self._class_ids[index]
            if index not in self.selected_indices and all(self._training_counts[key] > 1 for key in class_ids):
                self.selected_indices.add(index)
                self._training_counts.subtract(class_ids)

    def cover_classes(self, candidate_indices: Iterable[int], max_count: int) -> None:
        """Select the first candidate of each class that has none yet, rarest class first, up to `max_count`."""
        indices_by_class = defaultdict(list)
        for index in candidate_indices:
            for class_id in self._class_ids[index]:
                indices_by_class[class_id].append(index)
        for class_id in sorted(indices_by_class, key=lambda key: (self._training_counts[key], key)):
            if self.selected_indices.isdisjoint(indices_by_class[class_id]):
                self.add_groups(indices_by_class[class_id], min(len(self.selected_indices) + 1, max_count))

    def get_samples(self) -> set[Sample]:
        """Return the samples of the selected groups."""
        return {sample for index in self.selected_indices for sample in self._groups[index]}


def hold_out_validation(
    dataset: Dataset, fraction: float, seed: int, trained_digests: frozenset[str] = frozenset()
) -> Dataset:
    """Pool the train and val splits of `dataset`, and hold out about `fraction` of the pool as val.

    An image is held out if the hash of `seed` and its digest, as a number in [0, 1), is below `fraction`, so the
    other images do not affect it. The lowest hashes also supply each missing class and the minimum size. No image
    with a digest in `trained_digests` is held out. Both splits are in hash order, so any prefix is a random sample.
    """
    samples_by_digest = defaultdict(list)
    for sample in dataset.splits["train"] + dataset.splits["val"]:
        samples_by_digest[sample.digest].append(sample)
    hashes = {digest: _hash_to_unit_interval(seed, digest) for digest in samples_by_digest}
    digests = sorted(hashes, key=hashes.__getitem__)
    groups = [samples_by_digest[digest] for digest in digests]
    candidates = [index for index, digest in enumerate(digests) if digest not in trained_digests]

    expected_count = fraction * len(groups)
    max_count = min(math.ceil(MAX_SIZE_FACTOR * expected_count), MAX_VALIDATION_IMAGES)
    min_count = round(MIN_SIZE_FACTOR * expected_count)
    if len(candidates) < len(groups):  # The untrained images are an earlier hold-out, whatever their hashes are.
        min_count = max_count
    if len(groups) > 1:
        min_count = max(min_count, 1)

    selection = ValidationSelection(groups)
    selection.cover_classes(candidates, MAX_VALIDATION_IMAGES)
    selection.add_groups((index for index in candidates if hashes[digests[index]] < fraction), max_count)
    selection.add_groups(candidates, min(min_count, max_count))
    held_out = selection.get_samples()
    pool = [sample for group in groups for sample in group]
    splits = dataset.splits | {
        "train": [sample for sample in pool if sample not in held_out],
        "val": [sample for sample in pool if sample in held_out],
    }
    return replace(dataset, splits=splits, has_automatic_validation=True)


def _hash_to_unit_interval(seed: int, digest: str) -> float:
    return int.from_bytes(hashlib.sha256(f"{seed}:{digest}".encode()).digest()[:6]) / 2**48
