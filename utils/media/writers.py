"""Streams results to the JSON, CSV and COCO files."""

import itertools
import json
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TextIO

from utils.detections import Detections
from utils.media.sources import Source
from utils.output_directory import OutputDirectory
from utils.tables import format_csv

RESULT_FILES = {"json": "detections.json", "csv": "detections.csv", "coco": "coco.json"}
CSV_COLUMNS = ("image", "frame", "label", "score", "x1", "y1", "x2", "y2")


@dataclass(frozen=True)
class Result:
    """The detections of an image, or of the frame `frame_index` at `seconds` in a video."""

    source: Source
    detections: Detections
    frame_index: int | None = None
    seconds: float = 0.0


WriteResult = Callable[[Result], None]


@contextmanager
def open_result_writer(
    result_format: str, output_directory: OutputDirectory, classes: tuple[str, ...]
) -> Iterator[WriteResult]:
    """Yield a function that appends a result to `RESULT_FILES[result_format]`, which appears when the block ends."""
    open_writer = {"json": _open_json_writer, "csv": _open_csv_writer, "coco": _open_coco_writer}[result_format]
    with (
        output_directory.write_file(RESULT_FILES[result_format]) as temporary_path,
        temporary_path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
        open_writer(file, classes) as write_result,
    ):
        yield write_result


@contextmanager
def _open_json_list(file: TextIO) -> Iterator[Callable[[Any], None]]:
    separator = "\n"

    def append_entry(entry: Any) -> None:
        nonlocal separator
        file.write(separator + json.dumps(entry, ensure_ascii=False))
        separator = ",\n"

    file.write("[")
    yield append_entry
    file.write("\n]\n")


@contextmanager
def _open_json_writer(file: TextIO, classes: tuple[str, ...]) -> Iterator[WriteResult]:
    def write_result(result: Result) -> None:
        row: dict[str, Any] = {"image": str(result.source)}
        if result.frame_index is not None:
            row |= {"frame": result.frame_index, "seconds": round(result.seconds, 4)}
        detections = result.detections
        append_row(row | {"width": detections.width, "height": detections.height, "detections": detections.to_dicts()})

    with _open_json_list(file) as append_row:
        yield write_result


@contextmanager
def _open_csv_writer(file: TextIO, classes: tuple[str, ...]) -> Iterator[WriteResult]:
    def write_result(result: Result) -> None:
        prefix = [str(result.source), result.frame_index]
        rows = ([*prefix, entry["label"], entry["score"], *entry["box"]] for entry in result.detections.to_dicts())
        file.write(format_csv(rows))

    file.write("\ufeff" + format_csv([CSV_COLUMNS]))  # without the BOM, Excel misreads non-ASCII names
    yield write_result


@contextmanager
def _open_coco_writer(file: TextIO, classes: tuple[str, ...]) -> Iterator[WriteResult]:
    image_ids, annotation_ids = itertools.count(1), itertools.count(1)

    def write_result(result: Result) -> None:
        image_id, detections = next(image_ids), result.detections
        image = {
            "id": image_id,
            "file_name": str(result.source),
            "width": detections.width,
            "height": detections.height,
        }
        append_image(image if result.frame_index is None else image | {"frame": result.frame_index})
        for class_id, entry in zip(detections.class_ids.tolist(), detections.to_dicts(), strict=True):
            x1, y1, x2, y2 = entry["box"]
            width, height = round(x2 - x1, 2), round(y2 - y1, 2)
            append_annotation(
                {
                    "id": next(annotation_ids),
                    "image_id": image_id,
                    "category_id": class_id + 1,
                    "bbox": [x1, y1, width, height],
                    "area": round(width * height, 2),
                    "iscrowd": 0,
                    "score": entry["score"],
                }
            )

    categories = json.dumps([{"id": index, "name": name} for index, name in enumerate(classes, 1)], ensure_ascii=False)
    with tempfile.TemporaryFile("w+", encoding="utf-8") as annotation_file:
        file.write(f'{{"info": {{"description": "model-labelled"}},\n"categories": {categories},\n"images": ')
        with _open_json_list(file) as append_image, _open_json_list(annotation_file) as append_annotation:
            yield write_result
        file.write(',"annotations": ')
        annotation_file.seek(0)
        shutil.copyfileobj(annotation_file, file)
        file.write("}\n")
