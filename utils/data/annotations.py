"""What the format readers produce, and the parsing of numbers and shapes that they share."""

import math
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from utils.errors import UserError

Box = tuple[float, float, float, float]


@dataclass(frozen=True)
class ObjectAnnotation:
    """One object, with an x1, y1, x2, y2 box."""

    name: str
    box: Box
    difficult: bool = False
    crowd: bool = False


@dataclass(eq=False)
class ImageAnnotation:
    """What the file `source` states about one image, before that image is located and the boxes are validated."""

    source: Path
    written_path: Path = Path()
    """The image's path as `source` has it, which may be stale or empty."""
    objects: list[ObjectAnnotation] = field(default_factory=list)
    declared_size: tuple[float, float] | None = None
    """(width, height)."""
    is_sidecar: bool = False
    """Whether `source` describes only this image, and by convention has its stem."""
    is_normalized: bool = False
    """Whether the coordinates are fractions of the image size, and not pixels."""
    is_upright: bool = False
    """Whether the boxes are known to be on the EXIF-rotated image, whatever `declared_size` is."""
    is_prediction: bool = False
    """Whether `source` has detection scores."""
    directory_hint: Path = Path()
    """A directory that `source` mentions, which only decides between images of the same name."""
    split: str | None = None
    error: str | None = None
    """Why the annotation is unreadable. Its image is then excluded, and never trained as background."""
    notes: list[tuple[str, str]] = field(default_factory=list)
    """The (kind, detail) of each issue to report if the annotation is used."""

    def add_unsupported_shape(self, shape_type: str, name: str) -> None:
        """Note a shape, such as a point or a line, from which no box follows."""
        self.notes.append(("shape that has no box: ignored", f"{shape_type}, {name}"))


def parse_float(value: object, description: str) -> float:
    """Parse a finite number. A comma is a decimal separator, unless it could be a thousands separator."""
    text = unicodedata.normalize("NFKC", str(value)).strip()
    if "," in text and not re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", text):
        text = text.replace(",", ".")
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if math.isfinite(number):
        return number
    if value is None or not text:
        raise UserError(f"{description} is missing")
    raise UserError(f"{description}: expected a finite number without thousands separators, got {value!r}")


def parse_flag(value: object, description: str) -> bool:
    """Parse a Boolean that is written as a number or a word. A missing one is False."""
    text = str(value).strip().lower()
    if text in ("", "0", "none", "false", "no", "unspecified"):
        return False
    return text in ("true", "yes") or parse_float(value, description) != 0


def parse_name(value: object, description: str) -> str:
    """Parse a class name or a file name, which must not be blank."""
    if value is None or not str(value).strip():
        raise UserError(f"{description} is missing")
    return str(value).strip()


def parse_size(width: object, height: object) -> tuple[float, float]:
    """Parse a declared image size. It is (0, 0) if it is missing or invalid, since the image has its own."""
    try:
        return parse_float(width, "width"), parse_float(height, "height")
    except UserError:
        return 0.0, 0.0


def convert_voc_box(x1: float, y1: float, x2: float, y2: float) -> Box:
    """Convert 1-based inclusive pixel indices to continuous coordinates. Swapped corners stay swapped."""

    def convert_interval(start: float, end: float) -> tuple[float, float]:
        return (start - 1, end) if start <= end else (start, end - 1)

    (x1, x2), (y1, y2) = convert_interval(x1, x2), convert_interval(y1, y2)
    return x1, y1, x2, y2


def compute_bounding_box(coordinates: Sequence[float]) -> Box:
    """Return the bounding box of the points x, y, x, y, ..."""
    if len(coordinates) < 4 or len(coordinates) % 2:
        raise UserError(f"expected two or more x, y points, got {len(coordinates)} coordinates")
    xs, ys = coordinates[::2], coordinates[1::2]
    return min(xs), min(ys), max(xs), max(ys)


def compute_rotated_bounds(box: Box, degrees: float, is_ellipse: bool = False) -> Box:
    """Return the bounding box of `box`, or of its inscribed ellipse, after a rotation about its center."""
    if degrees % 180 == 0:
        return box
    x1, y1, x2, y2 = box
    cosine, sine = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    width, height = abs(x2 - x1), abs(y2 - y1)
    if is_ellipse:
        size = math.hypot(width * cosine, height * sine), math.hypot(width * sine, height * cosine)
    else:
        size = width * cosine + height * sine, width * sine + height * cosine
    return convert_center_box((x1 + x2) / 2, (y1 + y2) / 2, *size)


def convert_center_box(x: float, y: float, width: float, height: float) -> Box:
    """Convert a center and a size to corners."""
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2
