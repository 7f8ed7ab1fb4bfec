"""Upstream's 2007_train.txt: `image x1,y1,x2,y2,class_id ...`, with the coordinates of the VOC XML."""

import re
from collections.abc import Iterator
from pathlib import Path

from utils.data.annotations import ImageAnnotation, ObjectAnnotation, convert_voc_box, parse_float
from utils.data.class_ids import parse_class_id
from utils.data.dataset import UNREADABLE
from utils.data.file_index import FileIndex, read_probe
from utils.data.paths import parse_path
from utils.errors import UserError
from utils.images import IMAGE_SUFFIXES

# The path may contain spaces, so it ends at its suffix.
_LINE = re.compile(rf'(.+(?:{"|".join(map(re.escape, IMAGE_SUFFIXES))})"?)(\s.*)?', re.IGNORECASE)
_LINE_WITH_BOX = re.compile(rb"\.[a-zA-Z]{3,4}\"?[ \t]+(?:-?[\d.]+, ?){4}\d")


def find_lines_files(index: FileIndex) -> list[Path]:
    """Return the text files that have an image path followed by a box."""
    paths = (path for path in index.get_files(".txt") if not index.has_image(path.stem))
    return [path for path in paths if _LINE_WITH_BOX.search(read_probe(path, 1 << 20))]


def read_lines_files(index: FileIndex, paths: list[Path]) -> Iterator[ImageAnnotation]:
    """Yield the annotation on each line of `paths`, with class ids as names."""
    for path in paths:
        for line_number, line in index.iterate_lines(path):
            location = f"line {line_number}"
            match = _LINE.fullmatch(line)
            if match is None:
                index.report(UNREADABLE, path, f"{location}: expected an image path first, got {line[:80]!r}")
                continue
            annotation = ImageAnnotation(path, parse_path(match[1]))
            try:
                entries = re.sub(r",\s+", ",", match[2] or "").split()
                annotation.objects = [_parse_object(entry, location) for entry in entries]
            except UserError as error:
                annotation.error = str(error)
            yield annotation


def _parse_object(entry: str, location: str) -> ObjectAnnotation:
    *corners, class_id = entry.split(",")
    if len(corners) != 4:
        raise UserError(f"{location}: expected `x1,y1,x2,y2,class_id`, got {entry!r}")
    box = convert_voc_box(*(parse_float(corner, f"{location}: a coordinate") for corner in corners))
    return ObjectAnnotation(parse_class_id(class_id, location), box)
