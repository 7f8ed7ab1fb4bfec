"""Selects the images to score, without those that the model trained on."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from config import TrainConfig
from utils.data.classes import normalize_class_name, read_optional_classes
from utils.data.dataset import UNREADABLE, Dataset, Sample
from utils.data.load import load_dataset, load_splits
from utils.data.paths import SPLIT_WORDS
from utils.errors import UserError

TRAINING_SPLITS = ("train", "trainval")


@dataclass(frozen=True)
class ImageSelection:
    """The `samples` of `split` to score, with the class ids of `dataset`."""

    dataset: Dataset
    split: str
    samples: list[Sample]
    excluded_training_count: int

    def count_images(self, digests: frozenset[str]) -> int:
        """Return the number of `samples` whose digest is in `digests`."""
        return sum(sample.digest in digests for sample in self.samples) if digests else 0


def select_images(train_config: TrainConfig, split: str | None, trained_digests: frozenset[str]) -> ImageSelection:
    """Load `train_config.data` and select a split.

    Args:
        train_config: The data settings.
        split: The split's name. None: test, else the data's own val, else all.
        trained_digests: The images to exclude, unless `split` is one of `TRAINING_SPLITS`.
    """
    dataset = load_splits(train_config, trained_digests)
    splits = dict(dataset.splits)
    trainval = splits["train"] + splits["val"]

    def is_trained(sample: Sample) -> bool:
        return bool(trained_digests) and sample.digest in trained_digests

    if dataset.has_automatic_validation and any(map(is_trained, trainval)):
        # The run held out exactly the images that it did not train on, whatever its seed and val_share were.
        splits["train"] = [sample for sample in trainval if is_trained(sample)]
        splits["val"] = [sample for sample in trainval if not is_trained(sample)] or trainval
    splits |= {"trainval": trainval, "all": trainval + splits["test"]}

    name = _get_default_split(dataset) if split is None else SPLIT_WORDS.get(split.lower(), split.lower())
    if not splits.get(name):
        available = ", ".join(key for key, samples in splits.items() if samples) or "none (no image is readable)"
        raise UserError(f"{dataset.root}: has no split '{name}'. It has: {available}")
    if name in TRAINING_SPLITS:
        return ImageSelection(dataset, name, splits[name], excluded_training_count=0)
    untrained = [sample for sample in splits[name] if not is_trained(sample)]
    trained_count = len(splits[name]) - len(untrained)
    if not untrained:
        raise UserError(
            f"{dataset.root}: all {trained_count} images of the split '{name}' were used in training, so none is left "
            "to score. Pass other images with --data, or --split trainval to score the training images"
        )
    return ImageSelection(dataset, name, untrained, excluded_training_count=trained_count)


def is_selection_incomplete(selection: ImageSelection, train_config: TrainConfig) -> bool:
    """Return whether an unreadable file may belong to the selected split."""
    unreadable = {issue.file for issue in selection.dataset.issues if issue.kind == UNREADABLE}
    if not unreadable or selection.split == "all":
        return bool(unreadable)
    # The selection no longer has the corrupt images, so their splits come from the annotations.
    classes = read_optional_classes(train_config.classes, train_config.encoding)
    splits = load_dataset(Path(train_config.data), train_config.format, classes, train_config.encoding).splits
    splits["trainval"] = splits["train"] + splits["val"]
    all_images = {sample.image for samples in splits.values() for sample in samples}
    other_images = all_images - {sample.image for sample in splits.get(selection.split, [])}
    return bool(unreadable - other_images)


def map_class_ids(data_classes: tuple[str, ...], model_classes: tuple[str, ...]) -> np.ndarray:
    """Return the model's id for each of `data_classes`, or -1. Case and spaces matter only to break a tie."""
    exact_ids = {name: index for index, name in enumerate(model_classes)}
    normalized_ids = {normalize_class_name(name): index for index, name in enumerate(model_classes)}
    class_ids = [exact_ids.get(name, normalized_ids.get(normalize_class_name(name), -1)) for name in data_classes]
    return np.array(class_ids, int)


def relabel_sample(sample: Sample, class_id_map: np.ndarray) -> Sample:
    """Return `sample` with each class id i replaced by `class_id_map[i]`, without the objects that map to -1."""
    class_ids = class_id_map[sample.class_ids]
    keep_mask = class_ids >= 0
    return replace(
        sample,
        boxes=sample.boxes[keep_mask],
        class_ids=class_ids[keep_mask],
        difficult=sample.difficult[keep_mask],
        crowd=None if sample.crowd is None else sample.crowd[keep_mask],
    )


def _get_default_split(dataset: Dataset) -> str:
    if dataset.splits["test"]:
        return "test"
    return "val" if dataset.splits["val"] and not dataset.has_automatic_validation else "all"
