"""YOLO's data.yaml: the class names, the keypoint shape, and where each split's images are."""

import re
from dataclasses import dataclass
from pathlib import Path

import yaml

from utils.data.file_index import FileIndex, read_probe
from utils.data.paths import SPLIT_WORDS, parse_path
from utils.errors import UserError
from utils.files import read_text

YAML_SUFFIXES = (".yaml", ".yml")
_NAMES_KEY = re.compile(rb"(?:^|[{,])[ \t]*[\"']?names[\"']?\s*:", re.MULTILINE)
_DATASET_KEY = re.compile(rb"(?:^|[{,])[ \t]*[\"']?(?:train(?:ing)?|val\w*|test|nc|kpt_shape)[\"']?\s*:", re.MULTILINE)


@dataclass(frozen=True)
class DataYaml:
    """The content of one data.yaml."""

    path: Path
    names: list[str]
    root: Path
    """Its `path` if that is an existing directory, else the file's directory."""
    splits: list[tuple[str, Path]]
    """Each split's image directories or image lists, as written."""
    keypoint_value_count: int | None
    """The product of `kpt_shape`: how many values follow the box in a label row."""


def read_data_yaml(path: Path, encoding: str = "utf-8") -> DataYaml:
    """Parse the data.yaml at `path`. Absent keys give empty values."""
    try:
        # BaseLoader keeps every scalar a string, so that the class "no" is not False.
        document = yaml.load(read_text(path, encoding), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{path}: is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(document, dict):
        document = {}
    roots = (path.parent / parse_path(text) for text in _get_strings(document.get("path")))
    splits = [
        (split, parse_path(text))
        for key, split in SPLIT_WORDS.items()
        for text in _get_strings(document.get(key))
        if text.lower() not in ("", "null", "none", "~")
    ]
    names = _parse_names(document.get("names"), path)
    root = next(filter(Path.is_dir, roots), path.parent)
    return DataYaml(path, names, root, splits, _parse_keypoint_shape(document.get("kpt_shape"), path))


def find_data_yamls(index: FileIndex) -> list[DataYaml]:
    """Read the YAML files that describe a dataset. Any other YAML file is skipped, valid or not."""
    data_yamls: list[DataYaml] = []
    name_lists: list[DataYaml] = []
    for path in index.get_files(*YAML_SUFFIXES):
        probe = read_probe(path)
        if not _NAMES_KEY.search(probe):
            continue
        is_named_as_dataset = path.stem.lower() in ("data", "dataset")
        has_dataset_key = bool(_DATASET_KEY.search(probe))
        try:
            data_yaml = read_data_yaml(path, index.encoding)
        except UserError:
            if is_named_as_dataset or (has_dataset_key and re.search(rb"^names\s*:", probe, re.MULTILINE)):
                raise
            continue
        if data_yaml.names:
            (data_yamls if is_named_as_dataset or has_dataset_key else name_lists).append(data_yaml)
    has_other_class_file = index.get_files(".names") or any(
        path.stem.lower() == "classes" for path in index.get_files(".txt")
    )
    return data_yamls if data_yamls or has_other_class_file else name_lists


def _parse_names(value: object, path: Path) -> list[str]:
    if isinstance(value, dict):
        try:
            names_by_id = {int(class_id): name for class_id, name in value.items()}
            value = [names_by_id[class_id] for class_id in range(len(value))]
        except (ValueError, KeyError) as error:
            raise UserError(f"{path}: names: expected the ids 0 to {len(value) - 1}, got {list(value)}") from error
    if not isinstance(value, list):
        return []
    if not all(isinstance(name, str) for name in value):
        raise UserError(f"{path}: names: expected one string for each class, got a nested list or mapping")
    return value


def _parse_keypoint_shape(value: object, path: Path) -> int | None:
    if value in (None, "", "null", "~"):
        return None
    sizes = _get_strings(value)
    if len(sizes) != 2 or not all(size.isdecimal() for size in sizes):
        raise UserError(f"{path}: kpt_shape: expected [keypoint count, 2 or 3], got {sizes}")
    return int(sizes[0]) * int(sizes[1])


def _get_strings(value: object) -> list[str]:
    items = value if isinstance(value, list) else [value]
    return [item for item in items if isinstance(item, str)]
