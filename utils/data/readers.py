"""The table of annotation formats, and the choice between them when a directory holds several."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from utils.data.annotations import ImageAnnotation
from utils.data.class_ids import name_class_ids
from utils.data.classes import normalize_class_name
from utils.data.data_yaml import DataYaml, find_data_yamls
from utils.data.file_index import FileIndex
from utils.data.formats import coco, csv_table, cvat, keras_frcnn, labelme, lines, voc, yolo
from utils.data.formats.unsupported import find_unsupported_format
from utils.data.image_lookup import ImageLookup
from utils.data.pairing import Pairing, pair_images
from utils.data.split_names import find_file_splits
from utils.errors import UserError
from utils.images import read_header

# Converters differ on VOC's 1-based corners, and round to whole pixels.
AGREEMENT_TOLERANCE_PIXELS = 2.0


@dataclass(frozen=True)
class AnnotationFormat:
    """How to find and read the files of one format. YOLO's reader also takes the data.yaml files."""

    title: str
    find_files: Callable[[FileIndex], list[Path]]
    read_files: Callable[..., Iterable[ImageAnnotation]]
    has_class_ids: bool = False


# By `TrainConfig.format`. Of formats that agree, the first is used.
FORMATS = {
    "voc": AnnotationFormat("VOC XML", voc.find_voc_files, voc.read_voc_files),
    "coco": AnnotationFormat("COCO JSON", coco.find_coco_files, coco.read_coco_files),
    "yolo": AnnotationFormat("YOLO text", yolo.find_yolo_files, yolo.read_yolo_files, has_class_ids=True),
    "lines": AnnotationFormat("annotation lines", lines.find_lines_files, lines.read_lines_files, has_class_ids=True),
    "cvat": AnnotationFormat("CVAT XML", cvat.find_cvat_files, cvat.read_cvat_files),
    "labelme": AnnotationFormat("labelme JSON", labelme.find_labelme_files, labelme.read_labelme_files),
    "csv": AnnotationFormat("CSV", csv_table.find_csv_files, csv_table.read_csv_files),
    "keras-frcnn": AnnotationFormat(
        "keras-frcnn lines", keras_frcnn.find_keras_frcnn_files, keras_frcnn.read_keras_frcnn_files
    ),
}


@dataclass
class Reading:
    """A dataset according to one format."""

    format: str
    files: list[Path]
    pairing: Pairing
    classes: Sequence[str] | None
    """The classes in order, if `--classes` or a class file gives them."""
    data_yamls: list[DataYaml]


def find_annotation_files(index: FileIndex, format: str | None = None) -> dict[str, list[Path]]:
    """Return the files of each format that `index` holds, or only of `format`. Raise `UserError` if there are none."""
    names = [format] if format else list(FORMATS)
    files_by_format = {name: files for name in names if (files := FORMATS[name].find_files(index))}
    if files_by_format:
        return files_by_format
    expected = ", ".join(FORMATS[name].title for name in names)
    if unsupported := find_unsupported_format(index):
        title, path = unsupported
        raise UserError(f"{path}: has the {title} format, which is not supported. Convert it to one of: {expected}")
    raise UserError(
        f"{index.root}: has no annotations; expected {expected}. KITTI, DOTA and CreateML are not supported. "
        "To try training without data, use --demo"
    )


def read_annotations(
    index: FileIndex,
    files_by_format: dict[str, list[Path]],
    classes: Sequence[str] | None,
    data_yaml: DataYaml | None,
) -> Reading:
    """Read each format, and return the reading that covers the others. Raise `UserError` if they disagree.

    `data_yaml` is the file that `--data` names, which replaces any other data.yaml and class file.
    """
    lookup = ImageLookup(index)
    readings, errors = [], {}
    for name, files in files_by_format.items():
        try:
            readings.append(_read_format(name, files, lookup, classes, data_yaml))
        except UserError as error:
            if len(files_by_format) == 1:
                raise
            errors[name] = str(error)
    _drop_predictions(readings, index)
    readings = [reading for reading in readings if _has_objects(reading)] or readings[:1]
    if errors:
        raise _build_format_error(index, files_by_format, next(iter(errors.values())))
    chosen = max(readings, key=lambda reading: len(set(reading.pairing.images.values())))
    for other in readings:
        if other is not chosen:
            if difference := _find_difference(chosen, other):
                raise _build_format_error(index, {item.format: item.files for item in readings}, difference)
            _merge_equivalent(chosen, other, index)
    index.accounted_files.update(chosen.files)
    return chosen


def _read_format(
    name: str, files: list[Path], lookup: ImageLookup, classes: Sequence[str] | None, data_yaml: DataYaml | None
) -> Reading:
    index, annotation_format = lookup.index, FORMATS[name]
    data_yamls = []
    if annotation_format.has_class_ids:
        data_yamls = [data_yaml] if data_yaml else find_data_yamls(index)
    arguments = (data_yamls,) if name == "yolo" else ()
    annotations = list(annotation_format.read_files(index, files, *arguments))
    if annotation_format.has_class_ids and any(annotation.objects for annotation in annotations):
        named_yamls = [item for item in data_yamls if item.names]
        classes = name_class_ids(annotations, index, named_yamls, classes, bool(data_yaml and data_yaml.names))
    file_splits = find_file_splits({item.source for item in annotations if not item.is_sidecar}, index)
    for annotation in annotations:
        annotation.split = annotation.split or file_splits.get(annotation.source)
    return Reading(name, files, pair_images(annotations, lookup), classes, data_yamls)


def _has_objects(reading: Reading) -> bool:
    return any(annotation.objects for annotation in reading.pairing.images)


def _drop_predictions(readings: list[Reading], index: FileIndex) -> None:
    """Remove the files that have scores or no objects, where other files have the ground truth."""
    entries_by_source = defaultdict(list)
    for reading in readings:
        for annotation, image in reading.pairing.images.items():
            entries_by_source[annotation.source].append((annotation, image, reading))
    doubtful_sources = {
        source: entries
        for source, entries in entries_by_source.items()
        if entries[0][0].is_prediction
        or not any(item.objects or item.is_sidecar or item.error for item, _, _ in entries)
    }
    labeled_images = {
        image
        for source, entries in entries_by_source.items()
        if source not in doubtful_sources
        for _, image, _ in entries
    }
    for source, entries in doubtful_sources.items():
        first = entries[0][0]
        is_redundant = any(image in labeled_images for _, image, _ in entries)
        # Scores in a training file of its own are pseudo-labels.
        is_unusable = first.split != "train" if first.is_prediction else first.split == "test"
        if is_redundant or (labeled_images and is_unusable and not first.is_sidecar):
            reason = "predictions with scores" if first.is_prediction else "annotation file with no objects"
            index.report(f"{reason} beside the ground truth: not read", source)
            for annotation, _, reading in entries:
                del reading.pairing.images[annotation]
        elif first.is_prediction and not first.is_sidecar:
            index.report("predictions with scores: used as the ground truth, since their images have no other", source)


def _find_difference(chosen: Reading, other: Reading) -> str | None:
    """Describe the first image whose objects in `other` are not those in `chosen`."""
    annotations = {image: annotation for annotation, image in chosen.pairing.images.items()}
    for annotation, image in other.pairing.images.items():
        reference = annotations.get(image)
        if reference is None:
            return f"only {annotation.source} describes {image}"
        if not (reference.error or annotation.error or _have_same_objects(reference, annotation, image)):
            return f"{reference.source} and {annotation.source} have different objects for {image.name}"
    return None


def _have_same_objects(reference: ImageAnnotation, annotation: ImageAnnotation, image: Path) -> bool:
    """Compare the objects in any order. Difficult ones may be absent, since converters drop them."""
    scale = np.ones(4)
    if reference.is_normalized or annotation.is_normalized:
        try:
            scale = np.tile(read_header(image)[:2], 2)
        except UserError:
            return True  # The image is reported and excluded in either reading.

    def get_boxes(source: ImageAnnotation) -> np.ndarray:
        boxes = np.array([instance.box for instance in source.objects]).reshape(-1, 4)
        return boxes * scale if source.is_normalized else boxes

    def is_covered(source: ImageAnnotation, target: ImageAnnotation) -> bool:
        target_boxes = get_boxes(target)
        target_names = np.array([normalize_class_name(instance.name) for instance in target.objects], str)
        for instance, box in zip(source.objects, get_boxes(source), strict=True):
            is_close = (np.abs(target_boxes - box) <= AGREEMENT_TOLERANCE_PIXELS).all(axis=1)
            if not instance.difficult and not (is_close & (target_names == normalize_class_name(instance.name))).any():
                return False
        return True

    return is_covered(reference, annotation) and is_covered(annotation, reference)


def _merge_equivalent(chosen: Reading, other: Reading, index: FileIndex) -> None:
    """Take from `other` the splits that `chosen` does not state, as from train_labels.csv and test_labels.csv."""
    splits = {image: annotation.split for annotation, image in other.pairing.images.items()}
    for annotation, image in chosen.pairing.images.items():
        annotation.split = annotation.split or splits.get(image)
    for path in other.files:
        if path not in index.accounted_files:
            index.report(
                f"{FORMATS[other.format].title} that repeats the {FORMATS[chosen.format].title}: not needed", path
            )


def _build_format_error(index: FileIndex, files_by_format: dict[str, list[Path]], reason: str) -> UserError:
    choices = "; or ".join(
        f"--format {name} for {FORMATS[name].title} such as {files[0]}" for name, files in files_by_format.items()
    )
    return UserError(f"{index.root}: has {len(files_by_format)} annotation formats ({reason}). Give {choices}")
