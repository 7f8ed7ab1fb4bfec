"""labelme's JSON file for each image, which AnyLabeling writes too."""

import math
from collections.abc import Hashable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from utils.data.annotations import (
    Box,
    ImageAnnotation,
    ObjectAnnotation,
    compute_bounding_box,
    convert_center_box,
    parse_flag,
    parse_float,
    parse_name,
    parse_size,
)
from utils.data.file_index import FileIndex, format_error, read_json, read_probe
from utils.data.paths import parse_path
from utils.errors import UserError

_AREA_SHAPES = ("rectangle", "polygon", "mask", "rotation", "quadrilateral", "oriented_rectangle")
_SHAPES_WITHOUT_AREA = ("point", "points", "line", "linestrip")
_RESERVED_LABELS = ("__ignore__", "_background_")


def find_labelme_files(index: FileIndex) -> list[Path]:
    """Return the JSON files that have labelme's keys."""

    def is_labelme(path: Path) -> bool:
        probe = read_probe(path)
        if b'"shapes"' in probe:
            return b'"imagePath"' in probe or (b'"points"' in probe and b'"label"' in probe)
        return b'"imageData"' in probe  # With sorted keys, the embedded image comes before the shapes.

    return list(filter(is_labelme, index.get_files(".json")))


def read_labelme_files(index: FileIndex, paths: list[Path]) -> Iterator[ImageAnnotation]:
    """Yield the annotation in each of `paths`."""
    for path in paths:
        annotation = ImageAnnotation(path, is_sidecar=True)
        try:
            _fill_annotation(annotation, read_json(path, index.encoding))
        except KeyError as error:
            annotation.error = f"is not complete labelme JSON: {error} is missing"
        except (TypeError, AttributeError) as error:
            annotation.error = f"is not valid labelme JSON: {error}"
        except (UserError, OSError) as error:
            annotation.error = format_error(error, path)
        yield annotation


def _fill_annotation(annotation: ImageAnnotation, document: dict[str, Any]) -> None:
    annotation.written_path = parse_path(document.get("imagePath") or "")
    if "imageWidth" in document:
        annotation.declared_size = parse_size(document["imageWidth"], document.get("imageHeight"))
    objects: dict[Hashable, ObjectAnnotation] = {}
    for number, shape in enumerate(document["shapes"], 1):
        name = parse_name(shape.get("label"), f"shape {number}: the label")
        shape_type = str(shape.get("shape_type") or "polygon").strip().lower()
        box = _parse_box(shape_type, shape["points"], f"shape {number}")
        if box is None or name in _RESERVED_LABELS:
            annotation.add_unsupported_shape(shape_type, name)
            continue
        # Polygons with the same label and group_id are the visible parts of one object.
        is_part = shape_type == "polygon" and shape.get("group_id") is not None
        key = (name, shape["group_id"]) if is_part else number
        if key in objects:
            objects[key] = replace(objects[key], box=compute_bounding_box(objects[key].box + box))
        else:
            is_difficult = parse_flag(
                shape.get("difficult") or (shape.get("flags") or {}).get("difficult"), "difficult"
            )
            objects[key] = ObjectAnnotation(name, box, is_difficult)
    annotation.objects = list(objects.values())


def _parse_box(shape_type: str, points: list[list[object]], location: str) -> Box | None:
    coordinates = [parse_float(value, f"{location}: a coordinate") for point in points for value in point]
    if shape_type == "circle" and len(coordinates) == 4:
        diameter = 2 * math.dist(coordinates[:2], coordinates[2:])
        return convert_center_box(coordinates[0], coordinates[1], diameter, diameter)
    if shape_type in _AREA_SHAPES:
        return compute_bounding_box(coordinates)
    if shape_type in _SHAPES_WITHOUT_AREA:
        return None
    raise UserError(f"{location}: expected one of labelme's shapes, got {shape_type!r} with {len(points)} points")
