"""Saves each detected object as an image file."""

import re
from pathlib import Path

from PIL import Image

from utils.detections import Detections
from utils.images import encode_image
from utils.output_directory import OutputDirectory

CROP_DIRECTORY = "crops"
UNSAFE_CHARACTERS = re.compile(r'[\x00-\x1f<>:"/\\|?*%]|^\.|[. ]$|^(?=(?:con|prn|aux|nul|com\d|lpt\d)$).', re.I)


def escape_path_component(label: str) -> str:
    """Percent-encode a class name into one portable path component. Different names stay different."""
    return UNSAFE_CHARACTERS.sub(lambda match: f"%{ord(match[0]):02X}", label)


def save_crops(
    image: Image.Image, detections: Detections, output_directory: OutputDirectory, name: Path | str
) -> list[Path]:
    """Save object N as `crops/LABEL/NAME-N.jpg`, counting from 1, and return the paths.

    Args:
        image: The upright image, at the size of `detections`, before anything is drawn on it.
        detections: Its objects.
        output_directory: Where `crops/` goes.
        name: A relative path that identifies the image.
    """
    paths = []
    for number, detection in enumerate(detections, 1):
        x1, y1, x2, y2 = detection.box
        left, top = min(int(x1), image.width - 1), min(int(y1), image.height - 1)
        crop = image.crop((left, top, max(round(x2), left + 1), max(round(y2), top + 1)))
        crop_name = Path(CROP_DIRECTORY, escape_path_component(detection.label), f"{name}-{number}.jpg")
        with output_directory.write_file(crop_name) as temporary_path:
            encode_image(crop, temporary_path)
        paths.append(output_directory.path / crop_name)
    return paths
