"""Validates an annotation against its image, and reports everything that it repairs or excludes."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from nets.geometry import box_sizes
from utils.data.annotations import ImageAnnotation
from utils.data.dataset import UNREADABLE, Sample
from utils.data.file_index import FileIndex, format_error
from utils.data.paths import get_image_stem, normalize_file_name
from utils.errors import UserError
from utils.images import TRANSPOSED_ORIENTATIONS, read_header

MAX_OBJECTS = 5000
ROUNDING_TOLERANCE = 0.05  # In pixels. Normalized coordinates are seldom exactly on an edge.


def build_sample(
    annotation: ImageAnnotation, image: Path, class_ids: Mapping[str, int], index: FileIndex
) -> Sample | None:
    """Return the sample for `annotation` of `image`, or None if either is unreadable. Issues go to `index`."""

    def report(kind: str, detail: str = "") -> None:
        image_name = "" if annotation.source.stem == image.stem else image.name
        index.report(kind, annotation.source, ": ".join(filter(None, (image_name, detail))), image)

    if annotation.error:
        report(UNREADABLE, annotation.error)
        return None
    if len(annotation.objects) > MAX_OBJECTS:
        report(UNREADABLE, f"has {len(annotation.objects)} objects, and the limit is {MAX_OBJECTS}")
        return None
    try:
        width, height, orientation = read_header(image)
    except UserError as error:
        index.report(UNREADABLE, image, format_error(error, image), image)
        return None

    for kind, detail in annotation.notes:
        report(kind, detail)
    if _names_another_file(annotation.written_path, image):
        report("the written file name differs from that of the image that is used", annotation.written_path.name)
    for name in sorted({instance.name for instance in annotation.objects} - class_ids.keys()):
        report("class that is not in the class list: its objects are excluded", name)
    objects = [instance for instance in annotation.objects if instance.name in class_ids]

    def report_boxes(kind: str, mask: np.ndarray) -> None:
        for object_index in np.flatnonzero(mask):
            report(kind, f"object {object_index + 1}, {objects[object_index].name}")

    boxes = np.array([instance.box for instance in objects], np.float64).reshape(-1, 4)
    report_boxes("swapped corners: reordered", (box_sizes(boxes) < 0).any(axis=1))
    boxes = np.sort(boxes.reshape(-1, 2, 2), axis=1).reshape(-1, 4)
    boxes = _convert_to_image_pixels(boxes, annotation, (width, height), orientation, report)
    clipped = boxes.clip(0, [width, height] * 2)
    has_area = (box_sizes(clipped) > 1 + ROUNDING_TOLERANCE).all(axis=1)
    report_boxes("box with no area inside the image: excluded", ~has_area)
    report_boxes("box past the edge: clipped", has_area & (np.abs(clipped - boxes) > ROUNDING_TOLERANCE).any(axis=1))
    crowd = np.array([instance.crowd for instance in objects], bool)[has_area]
    return Sample(
        image,
        width,
        height,
        boxes=clipped[has_area].astype(np.float32),
        class_ids=np.array([class_ids[instance.name] for instance in objects], int)[has_area],
        difficult=np.array([instance.difficult for instance in objects], bool)[has_area],
        crowd=crowd if crowd.any() else None,
    )


def _names_another_file(written: Path, image: Path) -> bool:
    actual_name = image.stem if get_image_stem(written) == written.name else image.name
    return bool(written.name) and normalize_file_name(written.name) != normalize_file_name(actual_name)


def _convert_to_image_pixels(
    boxes: np.ndarray,
    annotation: ImageAnnotation,
    size: tuple[int, int],
    orientation: int,
    report: Callable[..., None],
) -> np.ndarray:
    """Convert (G, 4) `boxes` to pixels of the image, whose (width, height) after its EXIF rotation is `size`."""
    width, height = size
    declared_size = annotation.declared_size or size
    has_stored_size = orientation in TRANSPOSED_ORIENTATIONS and declared_size == (height, width) != size
    if has_stored_size and not annotation.is_normalized:
        fits_only_upright = _are_inside(boxes, size) and not _are_inside(boxes, declared_size)
        if not annotation.is_upright and not fits_only_upright:
            report("labeled without its EXIF rotation: the boxes are rotated with the image")
            return _apply_transposed_orientation(boxes, orientation, width, height)
        declared_size = size
    if orientation != 1:
        report("image with an EXIF rotation: the boxes are taken to be on the rotated image")
    if annotation.is_normalized:
        return boxes * (size * 2)
    sizes = f"declared {declared_size[0]:g}x{declared_size[1]:g}, actual {width}x{height}"
    if min(declared_size) <= 0:
        report("no size declared: the image's own is used")
    elif declared_size != size:
        if math.isclose(declared_size[0] / declared_size[1], width / height, rel_tol=0.01):
            report("image resized after labeling: the boxes are scaled with it", sizes)
            return boxes * (size * 2) / (declared_size * 2)
        report("wrong size declared: the image's own is used, so check the boxes", sizes)
    return boxes


def _are_inside(boxes: np.ndarray, size: tuple[float, float]) -> bool:
    return bool((boxes[:, 2:] <= np.add(size, 1)).all())


def _apply_transposed_orientation(boxes: np.ndarray, orientation: int, width: int, height: int) -> np.ndarray:
    """EXIF orientations 5 to 8 are a transpose followed by a flip of neither axis, x, both, or y."""
    boxes = boxes[:, [1, 0, 3, 2]]
    if orientation in (6, 7):
        boxes[:, [0, 2]] = width - boxes[:, [2, 0]]
    if orientation in (7, 8):
        boxes[:, [1, 3]] = height - boxes[:, [3, 1]]
    return boxes
