"""Assigns each image to the splits that the data states, and keeps train, val and test disjoint."""

from collections import defaultdict
from pathlib import Path

from utils.data.annotations import ImageAnnotation
from utils.data.dataset import Sample
from utils.data.file_index import FileIndex
from utils.data.paths import SPLIT_WORDS
from utils.data.split_lists import SplitLists

STANDARD_SPLITS = ("train", "val", "test")


def get_image_splits(
    annotation: ImageAnnotation, image: Path, lists: SplitLists, directory_splits: dict[Path, str]
) -> set[str]:
    """Return the splits of `image`: by the lists, else by the annotation file, else by its directory, else train."""
    named_split = (
        annotation.split or directory_splits.get(image.parent) or directory_splits.get(annotation.source.parent)
    )
    if listed_splits := lists.splits_by_image.get(image):
        return (listed_splits | {"test"}) if named_split == "test" else set(listed_splits)
    if named_split in ("val", "test") or not lists.is_listing_required(image):
        return {named_split or "train"}
    return set()


def resolve_split_overlaps(splits_by_sample: dict[Sample, set[str]], index: FileIndex) -> dict[str, list[Sample]]:
    """Return disjoint train, val and test splits, and any other split as it is listed.

    Byte-identical images in two splits stay in test, or else in train.
    """
    if not any(names & {"train", "trainval"} for names in splits_by_sample.values()):
        for names in splits_by_sample.values():  # Lists with other names, such as CVAT's subsets, are all there is.
            if names.isdisjoint(SPLIT_WORDS.values()):
                names.add("train")
    for copies in _group_identical_images(list(splits_by_sample)):
        val_images = {sample.image for sample in copies if "val" in splits_by_sample[sample]}
        for sample in copies:
            names = splits_by_sample[sample]
            if "trainval" in names and sample.image not in val_images:
                names.add("train")
            names.discard("trainval")
        claimed = [name for name in ("test", "train", "val") if any(name in splits_by_sample[item] for item in copies)]
        if len(claimed) > 1:
            image = copies[0].image
            duplicates = "".join(f", same as {sample.image}" for sample in copies[1:] if sample.image != image)
            kind = f"image in two splits: kept in {claimed[0]} only"
            index.report(kind, image, " and ".join(claimed) + duplicates, image)
            for sample in copies:
                splits_by_sample[sample].difference_update(claimed[1:])
    splits: dict[str, list[Sample]] = {name: [] for name in STANDARD_SPLITS}
    for sample, names in splits_by_sample.items():
        for name in sorted(names):
            splits.setdefault(name, []).append(sample)
    return splits


def _group_identical_images(samples: list[Sample]) -> list[list[Sample]]:
    """Group the samples by file content. Only files of equal size are hashed."""
    samples_by_size, groups = defaultdict(list), defaultdict(list)
    for sample in samples:
        samples_by_size[sample.image.stat().st_size].append(sample)
    for size, candidates in samples_by_size.items():
        for sample in candidates:
            groups[size, sample.digest if len(candidates) > 1 else ""].append(sample)
    return list(groups.values())
