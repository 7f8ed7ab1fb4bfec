"""COCO JSON, as COCO, CVAT, Label Studio and Roboflow write it."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from utils.data.annotations import (
    Box,
    ImageAnnotation,
    ObjectAnnotation,
    compute_bounding_box,
    compute_rotated_bounds,
    parse_flag,
    parse_float,
    parse_name,
    parse_size,
)
from utils.data.dataset import NO_IMAGE
from utils.data.file_index import FileIndex, read_json, read_probe
from utils.data.paths import parse_path
from utils.errors import UserError
from utils.files import MAX_TEXT_BYTES

Entry = dict[str, Any]
_OTHER_TASK = "COCO file without detection boxes: not read"
# COCO's own download describes the images of its instances_*.json again in these.
_SECONDARY_PREFIXES = ("person_keypoints", "stuff_")


def find_coco_files(index: FileIndex) -> list[Path]:
    """Return the JSON files that have COCO's keys."""

    def is_coco(path: Path) -> bool:
        content = read_probe(path, min(path.stat().st_size, MAX_TEXT_BYTES))
        names_images = b'"file_name"' in content or b'"coco_url"' in content
        return names_images and b'"images"' in content and (b'"categories"' in content or b'"category_id"' in content)

    paths = [path for path in index.get_files(".json") if path.is_file() and is_coco(path)]
    return [path for path in paths if not path.name.startswith(_SECONDARY_PREFIXES)] or paths


def read_coco_files(index: FileIndex, paths: list[Path]) -> Iterator[ImageAnnotation]:
    """Yield an annotation for each image entry. Files for other tasks, such as panoptic ones, are reported."""
    for path in paths:
        document = read_json(path, index.encoding)
        if not isinstance(document, dict) or not isinstance(document.get("images"), list):
            index.report(_OTHER_TASK, path, "it has no list of images")
            continue
        try:
            if reason := _find_other_task(document, path):
                index.report(_OTHER_TASK, path, reason)
            else:
                yield from _read_document(document, path, index)
        except KeyError as error:
            raise UserError(f"{path}: is not complete COCO JSON: {error} is missing") from error
        except (UserError, ValueError, TypeError, AttributeError) as error:
            raise UserError(f"{path}: is not valid COCO JSON: {error}") from error


def _find_other_task(document: Entry, path: Path) -> str | None:
    entries = document.get("annotations")
    if entries is None or (not entries and path.name.startswith("image_info")):
        return "it has no annotations"
    if any("segments_info" in entry for entry in entries):
        return "it has panoptic segments"
    if entries and not any("bbox" in entry or "segmentation" in entry for entry in entries):
        return "no annotation has a bbox"
    return None


def _normalize_id(value: object) -> str:
    """Tools write the same id as 1, 1.0 or "1"."""
    return str(value).strip().removesuffix(".0")


def _index_by_id(document: Entry, key: str) -> dict[str, Entry]:
    entries: dict[str, Entry] = {}
    for entry in document[key]:
        if entries.setdefault(_normalize_id(entry["id"]), entry) != entry:
            raise UserError(f"two {key} have the id {entry['id']}")
    return entries


def _read_document(document: Entry, path: Path, index: FileIndex) -> Iterator[ImageAnnotation]:
    categories = _index_by_id(document, "categories")
    scores = [entry.get("score") for entry in document["annotations"]]
    has_scores = any(isinstance(score, float) and 0 < score < 1 for score in scores)
    # Label Studio declares the stored size of an EXIF-rotated image, but its boxes are on the displayed one.
    is_upright = "label studio" in str(document.get("info")).lower()
    annotations = {
        image_id: ImageAnnotation(
            path,
            parse_path(parse_name(entry.get("file_name") or entry.get("coco_url"), f"image {image_id}: file_name")),
            declared_size=parse_size(entry.get("width"), entry.get("height")),
            is_upright=is_upright,
            is_prediction=has_scores,
        )
        for image_id, entry in _index_by_id(document, "images").items()
    }
    for entry in document["annotations"]:
        annotation = annotations.get(_normalize_id(entry["image_id"]))
        if annotation is None:
            index.report(NO_IMAGE, path, f"image_id {entry['image_id']}")
            continue
        try:
            annotation.objects.append(_parse_object(entry, categories))
        except UserError as error:
            annotation.error = str(error)
    yield from annotations.values()


def _parse_object(entry: Entry, categories: dict[str, Entry]) -> ObjectAnnotation:
    category_id = _normalize_id(entry.get("category_id"))
    if category_id not in categories:
        raise UserError(f"category_id {category_id} is not among the categories")
    name = parse_name(categories[category_id].get("name"), f"the name of category {category_id}")
    is_crowd = parse_flag(entry.get("iscrowd"), "iscrowd")
    is_ignored = any(parse_flag(entry.get(key), key) for key in ("ignore", "difficult"))
    return ObjectAnnotation(name, _parse_box(entry), difficult=is_crowd or is_ignored, crowd=is_crowd)


def _parse_box(entry: Entry) -> Box:
    bbox, polygons = entry.get("bbox"), entry.get("segmentation")
    if not bbox and polygons and isinstance(polygons, list) and all(isinstance(item, list) for item in polygons):
        return compute_bounding_box([parse_float(value, "segmentation") for item in polygons for value in item])
    if not isinstance(bbox, list) or len(bbox) != 4:
        raise UserError(f"bbox: expected [x, y, width, height], got {bbox!r}")
    x, y, width, height = (parse_float(value, "a bbox value") for value in bbox)
    attributes = entry.get("attributes")
    degrees = attributes.get("rotation") if isinstance(attributes, dict) else None  # CVAT
    return compute_rotated_bounds((x, y, x + width, y + height), parse_float(degrees or 0, "rotation"))
