"""PASCAL VOC XML, as LabelImg, CVAT, VoTT and Roboflow write it."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from lxml import etree
from lxml.builder import E

from utils.data.annotations import (
    ImageAnnotation,
    ObjectAnnotation,
    compute_rotated_bounds,
    convert_center_box,
    convert_voc_box,
    parse_flag,
    parse_float,
    parse_name,
    parse_size,
)
from utils.data.file_index import FileIndex, format_error, read_probe
from utils.data.formats.xml_files import find_root_tag, get_children, get_tag, get_text, read_xml
from utils.data.paths import parse_path
from utils.errors import UserError

MAX_XML_BYTES = 16 << 20


def find_voc_files(index: FileIndex) -> list[Path]:
    """Return the XML files with VOC's root element and, if there are any, the other XML files of an image's stem."""
    root_tags = {path: find_root_tag(read_probe(path, 4096)) for path in index.get_files(".xml")}
    if "annotation" not in root_tags.values():
        return []
    return [path for path, tag in root_tags.items() if tag == "annotation" or index.has_image(path.stem)]


def read_voc_files(index: FileIndex, paths: list[Path]) -> Iterator[ImageAnnotation]:
    """Yield the annotation in each of `paths`."""
    for path in paths:
        annotation = ImageAnnotation(path, is_sidecar=True)
        try:
            _fill_annotation(annotation, read_xml(path, index.encoding, MAX_XML_BYTES))
        except (UserError, OSError) as error:
            annotation.error = format_error(error, path)
        yield annotation


def _fill_annotation(annotation: ImageAnnotation, root: etree._Element) -> None:
    if get_tag(root) != "annotation":
        raise UserError(f"expected the root element <annotation>, got <{get_tag(root)}>")
    fields = get_children(root)
    size = get_children(fields.get("size"))
    annotation.written_path = parse_path(get_text(fields, "filename"))
    written_directory = parse_path(get_text(fields, "path")).parent
    annotation.directory_hint = written_directory if written_directory.parts else parse_path(get_text(fields, "folder"))
    annotation.declared_size = parse_size(get_text(size, "width"), get_text(size, "height"))
    # Label Studio declares the stored size of an EXIF-rotated image, but its boxes are on the displayed one.
    annotation.is_upright = get_text(get_children(fields.get("owner")), "name") == "Label Studio"
    annotation.objects = [_parse_object(element) for element in _iterate_objects(root)]


def _iterate_objects(parent: etree._Element) -> Iterator[etree._Element]:
    """Yield the <object> elements, also inside wrappers such as <objects>, but not a person's <part> elements."""
    for child in parent:
        if get_tag(child) == "object" or (len(child) and "bndbox" in get_children(child)):
            yield child
        elif len(child):
            yield from _iterate_objects(child)


def _parse_object(element: etree._Element) -> ObjectAnnotation:
    fields, location = get_children(element), f"line {element.sourceline}: the object's"

    def parse_values(parent_tag: str, *tags: str) -> list[float]:
        children = get_children(fields.get(parent_tag))
        return [parse_float(get_text(children, tag), f"{location} <{tag}>") for tag in tags]

    if "robndbox" in fields:  # roLabelImg
        *center_box, radians = parse_values("robndbox", "cx", "cy", "w", "h", "angle")
        box = compute_rotated_bounds(convert_center_box(*center_box), math.degrees(radians))
    else:
        box = convert_voc_box(*parse_values("bndbox", "xmin", "ymin", "xmax", "ymax"))
    for attribute in map(get_children, fields.get("attributes", ())):  # CVAT
        if get_text(attribute, "name") == "rotation":
            box = compute_rotated_bounds(box, parse_float(get_text(attribute, "value"), f"{location} rotation"))
    name = parse_name(get_text(fields, "name"), f"{location} <name>")
    return ObjectAnnotation(name, box, parse_flag(get_text(fields, "difficult"), f"{location} <difficult>"))


def format_voc_xml(
    filename: str, width: int, height: int, boxes: np.ndarray, labels: Sequence[str], origin: str = ""
) -> bytes:
    """Return the VOC XML of (N, 4) `boxes` and their N `labels`, rounded to whole pixels as LabelImg keeps them."""

    def escape_unprintable(value: object) -> str:
        return "".join(character if character.isprintable() else " " for character in str(value))

    def build_elements(**values: object) -> list[etree._Element]:
        return [E(tag, escape_unprintable(value)) for tag, value in values.items()]

    root = E.annotation(*build_elements(filename=filename), E.source(*build_elements(annotation=origin)))
    root.append(E.size(*build_elements(width=width, height=height, depth=3)))
    for (x1, y1, x2, y2), label in zip(np.rint(boxes).astype(int).tolist(), labels, strict=True):
        corners = build_elements(xmin=min(x1 + 1, x2), ymin=min(y1 + 1, y2), xmax=x2, ymax=y2)
        fields = build_elements(name=label, pose="Unspecified", truncated=0, difficult=0)
        root.append(E.object(*fields, E.bndbox(*corners)))
    return etree.tostring(root, encoding="utf-8", pretty_print=True)
