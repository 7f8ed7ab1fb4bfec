"""CVAT's own XML, for images and for video."""

import re
from collections.abc import Iterator
from pathlib import Path

from lxml import etree

from utils.data.annotations import (
    Box,
    ImageAnnotation,
    ObjectAnnotation,
    compute_bounding_box,
    compute_rotated_bounds,
    convert_center_box,
    parse_flag,
    parse_float,
    parse_name,
    parse_size,
)
from utils.data.file_index import FileIndex, read_probe
from utils.data.formats.xml_files import find_root_tag, get_tag, read_xml
from utils.data.paths import SPLIT_WORDS, parse_path
from utils.errors import UserError
from utils.files import MAX_TEXT_BYTES


def find_cvat_files(index: FileIndex) -> list[Path]:
    """Return the XML files that have CVAT's root element and content."""

    def is_cvat(probe: bytes) -> bool:
        return find_root_tag(probe) == "annotations" and bool(re.search(rb"<(meta|image|track)\b", probe))

    return [path for path in index.get_files(".xml") if is_cvat(read_probe(path, 4096))]


def read_cvat_files(index: FileIndex, paths: list[Path]) -> Iterator[ImageAnnotation]:
    """Yield an annotation for each <image>, and for each video frame that a <track> mentions."""
    for path in paths:
        root = read_xml(path, index.encoding, MAX_TEXT_BYTES)
        for element in root.iterfind("{*}image"):
            annotation = _create_annotation(path, element.get("name", ""), element.get("subset", ""))
            annotation.declared_size = parse_size(element.get("width"), element.get("height"))
            for shape in element:
                _add_shape(annotation, shape, shape.get("label"))
            yield annotation
        yield from _read_tracks(root, path)


def _create_annotation(path: Path, name: str, subset: str) -> ImageAnnotation:
    # A project's export keeps each subset's images in images/<subset>/.
    written_path = parse_path(subset) / parse_path(name)
    return ImageAnnotation(path, written_path, split=SPLIT_WORDS.get(subset.strip().lower()))


def _read_tracks(root: etree._Element, path: Path) -> Iterator[ImageAnnotation]:
    frames: dict[tuple[str, str], ImageAnnotation] = {}
    sizes = {(size.findtext("width"), size.findtext("height")) for size in root.iterfind("meta//original_size")}
    declared_size = parse_size(*sizes.pop()) if len(sizes) == 1 else None
    for track in root.iterfind("{*}track"):
        for shape in track.iterfind("*[@frame]"):
            key = f"frame_{shape.get('frame').strip().zfill(6)}", track.get("subset", "")
            if key not in frames:
                frames[key] = _create_annotation(path, *key)
                frames[key].declared_size = declared_size
            _add_shape(frames[key], shape, track.get("label"))
    yield from frames.values()


def _add_shape(annotation: ImageAnnotation, shape: etree._Element, label: str | None) -> None:
    location = f"line {shape.sourceline}: the {get_tag(shape)}'s"
    try:
        if get_tag(shape) == "tag" or parse_flag(shape.get("outside"), f"{location} outside"):
            return
        name = parse_name(label, f"{location} label")
        box = _parse_box(shape, location)
        is_difficult = parse_flag(shape.findtext("attribute[@name='difficult']"), f"{location} difficult")
    except UserError as error:
        annotation.error = str(error)
        return
    if box is None:
        annotation.add_unsupported_shape(get_tag(shape), name)
    else:
        annotation.objects.append(ObjectAnnotation(name, box, is_difficult))


def _parse_box(shape: etree._Element, location: str) -> Box | None:
    def parse_values(*names: str) -> list[float]:
        return [parse_float(shape.get(name), f"{location} {name}") for name in names]

    degrees = parse_float(shape.get("rotation") or 0, f"{location} rotation")
    match get_tag(shape):
        case "box":
            x1, y1, x2, y2 = parse_values("xtl", "ytl", "xbr", "ybr")
            return compute_rotated_bounds((x1, y1, x2, y2), degrees)
        case "ellipse":
            x, y, x_radius, y_radius = parse_values("cx", "cy", "rx", "ry")
            box = convert_center_box(x, y, 2 * x_radius, 2 * y_radius)
            return compute_rotated_bounds(box, degrees, is_ellipse=True)
        case "mask":
            x, y, width, height = parse_values("left", "top", "width", "height")
            return x, y, x + width, y + height
        case "polygon":
            values = re.split("[,;]", shape.get("points", ""))
            return compute_bounding_box([parse_float(value, f"{location} points") for value in values])
    return None
