"""Replaces the class ids of the YOLO and lines formats with the names in the dataset's own class files."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from utils.data.annotations import ImageAnnotation, parse_float
from utils.data.classes import normalize_class_name, read_categories, read_classes
from utils.data.data_yaml import DataYaml
from utils.data.file_index import FileIndex, read_probe
from utils.errors import UserError
from utils.files import read_text

STANDARD_NAMES = ("classes.txt", "_classes.txt", "obj.names", "_darknet.labels")
# Upstream's repositories and LabelImg include these, whatever the dataset is.
STOCK_NAMES = ("voc_classes.txt", "coco_classes.txt", "predefined_classes.txt", "coco.names", "voc.names")


@dataclass(frozen=True, eq=False)
class ClassFile:
    """The name of each class id according to `path`."""

    path: Path
    names_by_id: dict[int, str]
    first_blank_id: int | None = None
    """The index of the first blank line that a name follows. Tools disagree on whether such a line takes an id."""


def parse_class_id(text: str, location: str) -> str:
    """Return the class id in `text` in canonical form. It is an object's name until `name_class_ids` replaces it."""
    class_id = parse_float(text, f"{location}: the class id")
    if not class_id.is_integer() or class_id < 0:
        raise UserError(f"{location}: the class id: expected an integer from 0, got {text!r}")
    return str(int(class_id))


def name_class_ids(
    annotations: list[ImageAnnotation],
    index: FileIndex,
    data_yamls: list[DataYaml],
    selected_classes: Sequence[str] | None,
    is_yaml_explicit: bool,
) -> tuple[str, ...]:
    """Replace the class ids in `annotations` with names, in place, and return the dataset's classes in order.

    `selected_classes` selects from and orders those names. It names the ids only if the dataset has no class file
    of its own, and it chooses between class files that disagree if it equals one of them.
    """
    used_ids = {int(instance.name) for annotation in annotations for instance in annotation.objects}
    class_files = [
        ClassFile(item.path, dict(enumerate(read_classes(item.path, index.encoding)))) for item in data_yamls
    ]
    if not is_yaml_explicit:
        class_files += _read_standard_class_files(index)
    class_files = class_files or _read_other_class_files(index, selected_classes, used_ids)
    if not class_files:
        if not selected_classes:
            raise UserError(f"{index.root}: has no classes.txt, obj.names or data.yaml; name one with --classes")
        class_files = [ClassFile(Path("--classes"), dict(enumerate(selected_classes)))]
    index.accounted_files.update(class_file.path for class_file in class_files)

    files_by_directory, annotations_by_directory = defaultdict(list), defaultdict(list)
    for class_file in class_files:
        files_by_directory[class_file.path.parent].append(class_file)
    for annotation in annotations:
        annotations_by_directory[annotation.source.parent].append(annotation)
    classes: dict[str, None] = {}
    for directory, members in annotations_by_directory.items():
        # In merged exports, each class file describes the labels below its own directory.
        enclosing_files = [
            file for parent in (*directory.parents[::-1], directory) for file in files_by_directory[parent]
        ]
        class_file = _choose_class_file(enclosing_files or class_files, members, selected_classes)
        classes |= dict.fromkeys(class_file.names_by_id.values())
        for annotation in members:
            _apply_class_file(annotation, class_file)
    if selected_classes and classes and _normalize_names(selected_classes).isdisjoint(_normalize_names(list(classes))):
        raise UserError(
            f"--classes selects from the names in {class_files[0].path}: expected some of {list(classes)[:20]}, "
            f"got {list(selected_classes)[:20]}. To rename the classes, edit that file"
        )
    return tuple(selected_classes or classes)


def _normalize_names(names: Sequence[str]) -> set[str]:
    return set(map(normalize_class_name, names))


def _read_class_file(path: Path, encoding: str) -> ClassFile:
    lines = [line.strip() for line in read_text(path, encoding).rstrip().splitlines()]
    first_blank_id = lines.index("") if "" in lines else None
    return ClassFile(path, dict(enumerate(read_classes(path, encoding))), first_blank_id)


def _read_standard_class_files(index: FileIndex) -> list[ClassFile]:
    paths = [path for path in index.get_files(".txt", ".names", ".labels") if path.name.lower() in STANDARD_NAMES]
    class_files = [_read_class_file(path, index.encoding) for path in paths]
    for path in index.get_files(".json"):
        if path.name.lower() == "notes.json" and re.search(rb'"categories"\s*:\s*\[\s*\{', read_probe(path)):
            class_files.append(ClassFile(path, read_categories(path, index.encoding)))
    return class_files


def _read_other_class_files(
    index: FileIndex, selected_classes: Sequence[str] | None, used_ids: set[int]
) -> list[ClassFile]:
    """Read files such as pet_classes.txt, which may also be another dataset's or the `--classes` file itself."""
    paths = [path for path in index.get_files(".txt") if re.search(r"(classes|names|^labels)$", path.stem.lower())]
    class_files = [_read_class_file(path, index.encoding) for path in paths + index.get_files(".names", ".labels")]
    if not selected_classes:
        return class_files

    def is_selected_from(class_file: ClassFile) -> bool:
        names, selected_names = (
            _normalize_names(list(class_file.names_by_id.values())),
            _normalize_names(selected_classes),
        )
        if class_file.path.name.lower() in STOCK_NAMES and selected_names != names:
            return selected_names <= names and max(used_ids, default=0) >= len(selected_classes)
        return selected_names <= names

    return list(filter(is_selected_from, class_files))


def _choose_class_file(
    class_files: list[ClassFile], annotations: list[ImageAnnotation], selected_classes: Sequence[str] | None
) -> ClassFile:
    used_ids = sorted({int(instance.name) for annotation in annotations for instance in annotation.objects})
    # A file that lacks some of the ids is a selection or is out of date.
    complete_files = [file for file in class_files if all(class_id in file.names_by_id for class_id in used_ids)]
    chosen, *others = complete_files or class_files
    for other in others:
        for class_id in used_ids:
            name, other_name = chosen.names_by_id.get(class_id), other.names_by_id.get(class_id)
            if name and other_name and normalize_class_name(name) != normalize_class_name(other_name):
                for class_file in (chosen, *others):
                    if tuple(class_file.names_by_id.values()) == tuple(selected_classes or ()):
                        return _choose_class_file([class_file], annotations, selected_classes)
                raise UserError(
                    f"class id {class_id} is '{name}' in {chosen.path} and '{other_name}' in {other.path}; "
                    "give the correct file as --classes"
                )
    is_confirmed = any(other.first_blank_id is None for other in others)
    if chosen.first_blank_id is not None and not is_confirmed and max(used_ids, default=-1) >= chosen.first_blank_id:
        raise UserError(
            f"{chosen.path}: line {chosen.first_blank_id + 1} is blank, so the class ids of the later names are "
            "ambiguous. Delete that line, or write a name on it if it takes an id"
        )
    return chosen


def _apply_class_file(annotation: ImageAnnotation, class_file: ClassFile) -> None:
    names = class_file.names_by_id
    try:
        annotation.objects = [replace(instance, name=names[int(instance.name)]) for instance in annotation.objects]
    except KeyError as error:
        annotation.objects = []
        annotation.error = (
            f"expected a class id from {min(names)} to {max(names)}, as in {class_file.path}, got {error}"
        )
