"""YOLO's text file for each image: boxes, polygons, oriented boxes or poses, with optional scores and track ids."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from utils.data.annotations import (
    Box,
    ImageAnnotation,
    ObjectAnnotation,
    compute_bounding_box,
    convert_center_box,
    parse_float,
)
from utils.data.class_ids import STANDARD_NAMES, parse_class_id
from utils.data.data_yaml import DataYaml
from utils.data.file_index import FileIndex, format_error, read_probe
from utils.data.formats.unsupported import find_unsupported_text_format
from utils.data.paths import SPLIT_WORDS, get_image_stem
from utils.errors import UserError

MAX_COORDINATE = 2  # A box may extend past the image, but a larger value is in pixels.
_ROW = re.compile(rb"^[ \t]*\d+(?:\.0*)?(?:[ \t,;]+[-+]?[\d.][\d.eE+-]*){4}", re.MULTILINE)
_SCORE_NOTE = "score or track id column: ignored, so check that these are not predictions"


@dataclass(frozen=True)
class _Row:
    """One line: its class id and the numbers after it."""

    location: str
    class_id: str
    values: list[float]


@dataclass(frozen=True)
class _RowLayout:
    """How to read the rows of more than five values, which the rows of a dataset decide together."""

    box_value_counts: frozenset[int] = frozenset()
    """Rows with this many values are a box followed by keypoints, a score or a track id."""
    error: str | None = None
    """Why any other such row cannot be read as a polygon."""


def find_yolo_files(index: FileIndex) -> list[Path]:
    """Return the text files with YOLO rows and, if one has an image, the other text files of an image's stem."""
    paths, has_rows, has_other_text = [], False, False
    for path in index.get_files(".txt"):
        probe = read_probe(path, 1024)
        has_image = _has_image(path, index)
        if _ROW.search(probe) and not find_unsupported_text_format(probe):
            has_rows |= has_image
            paths.append(path)
        elif has_image and path.name.lower() not in STANDARD_NAMES and path.stem.lower() not in SPLIT_WORDS:
            has_other_text |= bool(probe.strip())
            paths.append(path)
    has_only_backgrounds = not has_other_text and any(index.has_image(path.stem) for path in paths)
    return paths if has_rows or has_only_backgrounds else []


def read_yolo_files(index: FileIndex, paths: list[Path], data_yamls: list[DataYaml]) -> Iterator[ImageAnnotation]:
    """Yield the annotation in each of `paths`, with class ids as names."""
    rows_by_annotation: dict[ImageAnnotation, list[_Row]] = {}
    for path in paths:
        annotation = ImageAnnotation(path, is_sidecar=True, is_normalized=True)
        rows_by_annotation[annotation] = []
        if not _has_image(path, index):  # It may be an unrelated table, which must not affect the layout.
            continue
        try:
            rows_by_annotation[annotation] = [_parse_row(number, line) for number, line in index.iterate_lines(path)]
        except (UserError, OSError) as error:
            annotation.error = format_error(error, path)
    layout = _infer_layout([row for rows in rows_by_annotation.values() for row in rows], data_yamls)
    for annotation, rows in rows_by_annotation.items():
        notes: dict[str, str] = {}
        try:
            annotation.objects = [ObjectAnnotation(row.class_id, _parse_box(row, layout, notes)) for row in rows]
        except UserError as error:
            annotation.error = str(error)
        annotation.is_prediction = _SCORE_NOTE in notes
        annotation.notes = list(notes.items())
        yield annotation


def _has_image(path: Path, index: FileIndex) -> bool:
    return index.has_image(path.stem) or index.has_image(get_image_stem(Path(path.stem)))


def _parse_row(line_number: int, line: str) -> _Row:
    location = f"line {line_number}"
    class_id, *fields = line.partition("#")[0].split()
    if len(fields) < 4:
        raise UserError(f"{location}: expected `class_id x y width height`, separated by spaces, got {line[:80]!r}")
    values = [parse_float(field, f"{location}: a coordinate") for field in fields]
    return _Row(location, parse_class_id(class_id, location), values)


def _infer_layout(rows: list[_Row], data_yamls: list[DataYaml]) -> _RowLayout:
    keypoint_counts = {item.keypoint_value_count for item in data_yamls if item.keypoint_value_count}
    if keypoint_counts:
        value_counts = frozenset(4 + count + extra for count in keypoint_counts for extra in range(3))
        return _RowLayout(value_counts, f"kpt_shape states {min(value_counts)} values after the class id")
    long_rows = [row.values for row in rows if len(row.values) > 5]
    value_counts = frozenset(map(len, long_rows))
    if len(value_counts) != 1:  # Only polygons vary in length.
        return _RowLayout()
    (value_count,) = value_counts
    if value_count == 6:
        has_track_ids = all(values[5].is_integer() and values[5] >= 1 for values in long_rows)
        return _RowLayout(value_counts if has_track_ids else frozenset())
    for extra_count in range(2):
        keypoint_end = value_count - extra_count
        visibilities = (value for values in long_rows for value in values[6:keypoint_end:3])
        if (keypoint_end - 4) % 3 == 0 and all(value in (0, 1, 2) for value in visibilities):
            return _RowLayout(value_counts)
    if value_count % 2 and (value_count - 4) % 3 == 0:
        return _RowLayout(error="this is a polygon with a score, or a box with keypoints; state kpt_shape in data.yaml")
    return _RowLayout()


def _parse_box(row: _Row, layout: _RowLayout, notes: dict[str, str]) -> Box:
    """Return the box of `row`, and record the first location of each kind of issue in `notes`."""
    values = row.values
    is_polygon = len(values) > 5 and len(values) not in layout.box_value_counts
    if is_polygon:
        if layout.error:
            raise UserError(f"{row.location}: has {len(values)} values after the class id, and {layout.error}")
        has_score_and_track_id = len(values) > 6 and values[-1].is_integer() and values[-1] > 1
        coordinates = values[: len(values) - (len(values) % 2 or 2 * has_score_and_track_id)]
        notes.setdefault("polygon instead of a box: its bounding box is used", row.location)
    elif len(values) == 5 and values[0].is_integer() and 0 < values[4] < 1:
        coordinates = values[1:]  # FairMOT's track id comes first. No box has its center at a whole number.
    else:
        coordinates = values[:4]
        if len(values) == 5 and not (0 <= values[4] <= 1 or values[4].is_integer()):
            raise UserError(f"{row.location}: expected a score or a track id after the box, got {values[4]:g}")
    if len(coordinates) < len(values) and (is_polygon or len(values) <= 6):
        notes.setdefault(_SCORE_NOTE, row.location)
    if (largest := max(map(abs, coordinates))) > MAX_COORDINATE:
        raise UserError(f"{row.location}: expected coordinates normalized to 0..1, got {largest:g}")
    return compute_bounding_box(coordinates) if is_polygon else convert_center_box(*coordinates)
