"""The headerless `path,x1,y1,x2,y2,name` lines of keras-frcnn and keras-retinanet."""

import re
from collections.abc import Iterator
from pathlib import Path

from utils.data.annotations import ImageAnnotation
from utils.data.file_index import FileIndex, read_probe
from utils.data.formats.csv_table import CORNER_COLUMNS, collect_annotations, find_csv_files, iterate_rows
from utils.files import read_text

BACKGROUND_CLASS = "bg"  # keras-frcnn's name for a hard negative
_COLUMNS = ("filename", *CORNER_COLUMNS, "class")
_ROW = re.compile(
    rb'\.[a-zA-Z]{3,4}"? *(?P<delimiter>[,;\t])(?: *"?[-+]?\d[\d.eE+-]*"? *(?P=delimiter)){4}[^,;\t\n]+[,;\t]*$',
    re.MULTILINE,
)


def find_keras_frcnn_files(index: FileIndex) -> list[Path]:
    """Return the text and CSV files that have such a line and no header."""
    tables = set(find_csv_files(index))
    return [path for path in index.get_files(".txt", ".csv") if path not in tables and _find_delimiter(path)]


def read_keras_frcnn_files(index: FileIndex, paths: list[Path]) -> Iterator[ImageAnnotation]:
    """Yield an annotation for each image that `paths` name."""
    for path in paths:
        delimiter = _find_delimiter(path) or ","
        rows = iterate_rows(read_text(path, index.encoding), delimiter, path)
        named_rows = ((line_number, _name_cells(cells, delimiter)) for line_number, cells in rows)
        for annotation in collect_annotations(named_rows, path):
            if any(instance.name == BACKGROUND_CLASS for instance in annotation.objects):
                annotation.notes.append((f"keras-frcnn's class '{BACKGROUND_CLASS}': trained as background", ""))
                annotation.objects = [instance for instance in annotation.objects if instance.name != BACKGROUND_CLASS]
            yield annotation


def _find_delimiter(path: Path) -> str | None:
    match = _ROW.search(read_probe(path))
    return match["delimiter"].decode() if match else None


def _name_cells(cells: list[str], delimiter: str) -> dict[str, str]:
    while len(cells) > len(_COLUMNS) and not cells[-1]:
        cells = cells[:-1]
    path_cell_count = max(len(cells) - len(_COLUMNS), 0) + 1  # An unquoted path may contain the delimiter.
    return dict(zip(_COLUMNS, [delimiter.join(cells[:path_cell_count]), *cells[path_cell_count:]], strict=False))
