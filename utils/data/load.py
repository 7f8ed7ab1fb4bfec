"""Loads a dataset in any supported format, and gives every command the same splits."""

import re
from collections.abc import Sequence
from pathlib import Path

from config import TrainConfig
from utils.data.accounting import find_background_images, report_unpaired_annotations, report_unused_files
from utils.data.class_ids import STANDARD_NAMES
from utils.data.classes import assign_class_ids, read_optional_classes
from utils.data.data_yaml import YAML_SUFFIXES, DataYaml, read_data_yaml
from utils.data.dataset import Dataset, Sample
from utils.data.file_index import FileIndex
from utils.data.holdout import hold_out_validation
from utils.data.paths import SPLIT_WORDS, get_path_key
from utils.data.readers import FORMATS, Reading, find_annotation_files, read_annotations
from utils.data.repair import build_sample
from utils.data.split_lists import SplitLists
from utils.data.split_names import find_directory_splits
from utils.data.splits import get_image_splits, resolve_split_overlaps
from utils.data.validation import drop_corrupt_images, format_issues
from utils.errors import UserError

_ANNOTATION_FILE_SUFFIXES = (".json", ".txt", ".csv", ".tsv", ".xml")


def load_splits(settings: TrainConfig, trained_digests: frozenset[str] = frozenset()) -> Dataset:
    """Return the splits for training, the data check and evaluation.

    Corrupt images are dropped. If the data has no validation split, or with `settings.merge_val`, one is held out,
    which contains no image whose `Sample.digest` is in `trained_digests`.
    """
    dataset = load_decodable_dataset(settings)
    if dataset.splits["val"] and not settings.merge_val:
        return dataset
    return hold_out_validation(dataset, settings.val_share, settings.seed, trained_digests)


def load_decodable_dataset(settings: TrainConfig) -> Dataset:
    """Return the splits that the data states, without the corrupt images."""
    classes = read_optional_classes(settings.classes, settings.encoding)
    return drop_corrupt_images(load_dataset(Path(settings.data), settings.format, classes, settings.encoding))


def load_dataset(
    data: Path, format: str | None = None, classes: Sequence[str] | None = None, encoding: str = "utf-8"
) -> Dataset:
    """Read the annotations, the image headers and the splits that the data states.

    Args:
        data: A directory, a data.yaml, or an annotation file, which stands for the directory around it.
        format: A key of `FORMATS`. None: the format that the files have.
        classes: The class names to keep, in order. None: those of the data.
        encoding: The encoding of the text files.
    """
    index, data_yaml = index_dataset(data, encoding)
    files_by_format = find_annotation_files(index, format or ("yolo" if data_yaml else None))
    if data.is_file() and not data_yaml:
        files_by_format = _select_named_files(files_by_format, data)
    reading = read_annotations(index, files_by_format, classes, data_yaml)
    report_unpaired_annotations(reading, index)
    class_names, class_ids = assign_class_ids(reading.pairing.images, reading.classes, index)
    splits_by_sample = _build_samples(reading, class_ids, index)
    if not splits_by_sample:
        details = f"\n{format_issues(index.issues, max_per_kind=3)}" if index.issues else ""
        raise UserError(f"{data}: has no usable labeled image{details}")
    splits = resolve_split_overlaps(splits_by_sample, index)
    report_unused_files(index)
    return Dataset(index.root, FORMATS[reading.format].title, class_names, splits, index.issues)


def index_dataset(data: Path, encoding: str) -> tuple[FileIndex, DataYaml | None]:
    """Return the index of the directory that `data` stands for, and the content of `data` if it is a data.yaml."""
    try:
        b"a".decode(encoding, "replace")
    except LookupError as error:
        raise UserError(f"--encoding: expected a text encoding such as utf-8 or gbk, got {encoding!r}") from error
    if data.is_dir():
        return FileIndex(data, encoding), None
    if not data.exists():
        raise UserError(f"{data}: no such directory or file")
    if data.suffix.lower() in YAML_SUFFIXES:
        data_yaml = read_data_yaml(data, encoding)
        return FileIndex(data_yaml.root, encoding), data_yaml
    if data.suffix.lower() not in _ANNOTATION_FILE_SUFFIXES or data.name.lower() in STANDARD_NAMES:
        raise UserError(f"--data: expected a directory, a data.yaml or an annotation file, got {data}")
    root = data.parent.parent if data.parent.name.lower() == "annotations" else data.parent
    return FileIndex(root, encoding), None


def _select_named_files(files_by_format: dict[str, list[Path]], data: Path) -> dict[str, list[Path]]:
    """Keep the annotation file `data`, and those whose names differ from it only in the split."""

    def remove_split_word(path: Path) -> tuple[str, list[str]]:
        tokens = re.findall(r"[^\W\d_]+|\d+", path.name.lower())
        return get_path_key(path.parent), [token for token in tokens if token not in SPLIT_WORDS]

    data_key = get_path_key(data)
    for name, files in files_by_format.items():
        if any(get_path_key(path) == data_key for path in files):
            return {name: [path for path in files if remove_split_word(path) == remove_split_word(data)]}
    expected = ", ".join(annotation_format.title for annotation_format in FORMATS.values())
    raise UserError(f"{data}: is not an annotation file of the expected format ({expected}); give its directory")


def _build_samples(reading: Reading, class_ids: dict[str, int], index: FileIndex) -> dict[Sample, set[str]]:
    """Return each usable sample with the names of its splits."""
    images = reading.pairing.images
    lists = SplitLists(index, frozenset(images.values()), reading.data_yamls if reading.format == "yolo" else [])
    images = images | find_background_images(reading, lists, index)
    directories = {path.parent for annotation, image in images.items() for path in (annotation.source, image)}
    directory_splits = find_directory_splits(directories, index)
    splits_by_sample: dict[Sample, set[str]] = {}
    first_sources: dict[tuple[Path, frozenset[str]], Path] = {}
    for annotation, image in images.items():
        index.accounted_files.add(image)
        splits = get_image_splits(annotation, image, lists, directory_splits)
        key = image, frozenset(splits)
        if not splits:
            index.report("image in no split list: excluded", image, image=image)
        elif key in first_sources:
            detail = f"{image.name}, first in {first_sources[key]}"
            index.report("image labeled twice: the first is used", annotation.source, detail, image)
        elif sample := build_sample(annotation, image, class_ids, index):
            splits_by_sample[sample] = splits
            first_sources[key] = annotation.source
    return splits_by_sample
