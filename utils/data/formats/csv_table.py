"""A CSV table with a header and one row for each object, as the TensorFlow Object Detection API and VoTT use."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from utils.data.annotations import ImageAnnotation, ObjectAnnotation, parse_flag, parse_float, parse_name, parse_size
from utils.data.file_index import FileIndex, read_probe
from utils.data.paths import SPLIT_WORDS, parse_path
from utils.errors import UserError
from utils.files import read_text

DELIMITERS = ",;\t|"
MAX_TITLE_LINES = 10
MAX_NORMALIZED_COORDINATE = 1.5  # A file with no larger value cannot be in pixels.
CORNER_COLUMNS = ("xmin", "ymin", "xmax", "ymax")
# The accepted headers of each column, best first, without case and punctuation.
_HEADERS = {
    "filename": ("filename", "imagepath", "filepath", "path", "image", "imagename", "imagenames", "file", "imageid"),
    "class": ("class", "classname", "label", "labelname", "name", "category"),
    "xmin": ("xmin", "x1"),
    "ymin": ("ymin", "y1"),
    "xmax": ("xmax", "x2"),
    "ymax": ("ymax", "y2"),
    "width": ("width", "imagewidth"),
    "height": ("height", "imageheight"),
    "difficult": ("difficult",),
    "crowd": ("iscrowd", "isgroupof"),
    "score": ("score", "confidence"),
    "split": ("split", "subset", "set"),
}


def find_csv_files(index: FileIndex) -> list[Path]:
    """Return the CSV files whose header names an image, a class and four corners."""
    paths = index.get_files(".csv", ".tsv")
    return [path for path in paths if _find_header(read_probe(path, 4096).decode("ascii", "replace").splitlines())]


def read_csv_files(index: FileIndex, paths: list[Path]) -> Iterator[ImageAnnotation]:
    """Yield an annotation for each image that `paths` name."""
    for path in paths:
        text = read_text(path, index.encoding)
        header = _find_header(text[:8192].splitlines())
        if header is None:
            raise UserError(f"{path}: has no header in {index.encoding}. Pass its encoding with --encoding")
        header_line, delimiter, columns = header
        rows = (
            (line_number, {name: cells[column] for name, column in columns.items() if column < len(cells)})
            for line_number, cells in iterate_rows(text, delimiter, path)
            if line_number > header_line and not _is_repeated_header(cells, columns)
        )
        annotations = collect_annotations(rows, path)
        coordinates = [value for annotation in annotations for item in annotation.objects for value in item.box]
        is_normalized = max(coordinates, default=0) <= MAX_NORMALIZED_COORDINATE
        for annotation in annotations:
            annotation.is_normalized = is_normalized
        yield from annotations


def iterate_rows(text: str, delimiter: str, path: Path) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and the stripped cells of each row of `text` that is not blank or a # comment."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells) and not (cells[0].startswith("#") and not any(cells[1:])):
                yield reader.line_num, cells
    except csv.Error as error:
        raise UserError(f"{path}: line {reader.line_num}: is not valid CSV: {error}") from error


def collect_annotations(rows: Iterable[tuple[int, dict[str, str]]], path: Path) -> list[ImageAnnotation]:
    """Group (line number, cells by column name) rows by image. A row with only a path is a background image."""
    annotations: dict[tuple[Path, str | None], ImageAnnotation] = {}
    has_scores = False
    for line_number, row in rows:
        key = parse_path(row.get("filename", "")), SPLIT_WORDS.get(row.get("split", "").lower())
        if not key[0].name:
            raise UserError(f"{path}: line {line_number}: the image's file name is missing")
        if key not in annotations:
            size = parse_size(row["width"], row["height"]) if "width" in row and "height" in row else None
            annotations[key] = ImageAnnotation(path, key[0], declared_size=size, split=key[1])
        if not any(row.get(name) for name in ("class", *CORNER_COLUMNS)):
            continue
        location = f"line {line_number}"
        try:
            x1, y1, x2, y2 = (parse_float(row.get(name), f"{location}: {name}") for name in CORNER_COLUMNS)
            name = parse_name(row.get("class"), f"{location}: the class")
            is_crowd = parse_flag(row.get("crowd"), f"{location}: iscrowd")
            is_difficult = is_crowd or parse_flag(row.get("difficult"), f"{location}: difficult")
            has_scores |= parse_float(row.get("score") or 1, f"{location}: the score") < 1
            annotations[key].objects.append(ObjectAnnotation(name, (x1, y1, x2, y2), is_difficult, is_crowd))
            if _is_object_size(annotations[key], x2 - x1, y2 - y1) and (x1 > 1 or y1 > 1):
                annotations[key].declared_size = None
        except UserError as error:
            annotations[key].error = str(error)
    for annotation in annotations.values():
        annotation.is_prediction = has_scores
    return list(annotations.values())


def _is_object_size(annotation: ImageAnnotation, box_width: float, box_height: float) -> bool:
    """Some scripts write the box's size, and not the image's, in the width and height columns."""
    return annotation.declared_size in ((box_width, box_height), (box_width + 1, box_height + 1))


def _is_repeated_header(cells: list[str], columns: dict[str, int]) -> bool:
    """Concatenated files repeat their header."""
    column = columns["xmin"]
    return column < len(cells) and cells[column].lower().startswith("x") and _map_columns(cells) == columns


def _find_header(lines: list[str]) -> tuple[int, str, dict[str, int]] | None:
    """Return the header's line number, the delimiter and the index of each known column."""
    for line_number, line in enumerate(lines[:MAX_TITLE_LINES], 1):
        for delimiter in DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            columns = _map_columns(cells)
            if columns.keys() >= {"filename", "class", *CORNER_COLUMNS}:
                return line_number, delimiter, columns
    return None


def _map_columns(cells: list[str]) -> dict[str, int]:
    headers = [re.sub(r"[^a-z0-9]", "", cell.lower()) for cell in cells]
    columns = {}
    for name, accepted_headers in _HEADERS.items():
        if header := next((header for header in accepted_headers if header in headers), None):
            columns[name] = headers.index(header)
    return columns
