"""Class files, and the numbering of the class names that annotations use."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from utils.data.annotations import ImageAnnotation
from utils.data.data_yaml import YAML_SUFFIXES, read_data_yaml
from utils.data.file_index import FileIndex, read_json
from utils.data.paths import normalize_file_name
from utils.errors import UserError
from utils.files import read_lines

MAX_CLASSES = 5000


def clean_class_name(name: str) -> str:
    """Return `name` in NFC, stripped, with each run of whitespace or control characters as one space."""
    return re.sub(r"[\s\x00-\x1f]+", " ", unicodedata.normalize("NFC", name)).strip()


def normalize_class_name(name: str) -> str:
    """Return a key that is equal for names that differ only by case, spaces or underscores."""
    return re.sub(r"[\s_]+", "", normalize_file_name(name))


def read_classes(path: Path, encoding: str = "utf-8") -> tuple[str, ...]:
    """Read class names: one on each line, the `names` of a data.yaml, or the `categories` of a notes.json by id."""
    if path.suffix.lower() in YAML_SUFFIXES:
        names = read_data_yaml(path, encoding).names
    elif path.suffix.lower() == ".json":
        names = list(read_categories(path, encoding).values())
    else:
        names = read_lines(path, encoding)
    names = [clean_class_name(name) for name in names]
    if "" in names:
        raise UserError(f"{path}: class {names.index('')} has no name")
    if not 0 < len(names) <= MAX_CLASSES:
        raise UserError(f"{path}: expected 1 to {MAX_CLASSES} class names, got {len(names)}")
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise UserError(f"{path}: expected distinct class names, got '{name}' {count} times")
    return tuple(names)


def read_optional_classes(setting: str | None, encoding: str = "utf-8") -> tuple[str, ...] | None:
    """Read the class file that the `classes` setting names, if it names one."""
    return read_classes(Path(setting), encoding) if setting else None


def read_categories(path: Path, encoding: str) -> dict[int, str]:
    """Read the name of each id in a JSON file's `categories`, in the order of the ids."""
    document = read_json(path, encoding)
    try:
        return dict(sorted((int(entry["id"]), clean_class_name(entry["name"])) for entry in document["categories"]))
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{path}: expected `categories`, each with an integer `id` and a `name`") from error


def assign_class_ids(
    annotations: Iterable[ImageAnnotation], listed_classes: Sequence[str] | None, index: FileIndex
) -> tuple[tuple[str, ...], dict[str, int]]:
    """Return the class names, and the class id of each spelling in `annotations` that is one of them.

    The classes are `listed_classes`, or else the names in use, sorted.
    """
    first_sources: dict[str, Path] = {}
    for annotation in annotations:
        for instance in annotation.objects:
            first_sources.setdefault(instance.name, annotation.source)
    classes = tuple(listed_classes or sorted({clean_class_name(name) for name in first_sources}))
    if len(classes) > MAX_CLASSES:
        raise UserError(f"{index.root}: has {len(classes)} classes, and the limit is {MAX_CLASSES}")
    class_ids = {name: class_id for class_id, name in enumerate(classes)}
    classes_by_key = defaultdict(list)
    for name in classes:
        classes_by_key[normalize_class_name(name)].append(name)
    for name, source in first_sources.items():
        similar_names, cleaned_name = classes_by_key[normalize_class_name(name)], clean_class_name(name)
        if name not in class_ids and (cleaned_name in class_ids or len(similar_names) == 1):
            listed_name = cleaned_name if cleaned_name in class_ids else similar_names[0]
            class_ids[name] = class_ids[listed_name]
            index.report("class spelled another way: merged", source, f"'{name}' is '{listed_name}'")
        elif len(similar_names) > 1:
            kind = "classes that differ only by case or spaces: kept distinct, unless --classes lists just one"
            index.report(kind, source, f"'{name}', of {similar_names}")
    return classes, class_ids
