"""Reads and applies an image's EXIF or XMP orientation."""

import os
import struct
from typing import IO

from PIL import ExifTags, Image

TRANSPOSE_METHODS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
PNG_SIGNATURE_BYTES = 8
PNG_METADATA_KEYWORDS = (b"XML:com.adobe.xmp\0", b"Raw profile type exif\0", b"exif\0")


def get_orientation(image: Image.Image) -> int:
    """Return the orientation, 1 to 8, in the metadata read so far. An invalid value or corrupt EXIF gives 1."""
    try:
        # The base method, because the override for PNG decodes all pixels to reach the chunks after them.
        value = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
        return int(value) if value in TRANSPOSE_METHODS else 1  # type: ignore[arg-type]
    except Exception:  # Pillow's parser has no common exception type for malformed tags
        return 1


def apply_orientation(image: Image.Image, orientation: int) -> Image.Image:
    """Return the upright image, which for orientation 1 is `image` itself.

    `ImageOps.exif_transpose` also serializes the remaining tags again, which fails on any mistyped one.
    """
    return image if orientation == 1 else image.transpose(TRANSPOSE_METHODS[orientation])


def has_trailing_png_metadata(file: IO[bytes]) -> bool:
    """Return whether a PNG has EXIF or XMP after its pixel data, where Pillow finds it only by decoding."""
    file.seek(PNG_SIGNATURE_BYTES)
    is_after_pixels = False
    while len(header := file.read(8)) == 8:
        length, chunk_type = struct.unpack(">I4s", header)
        if chunk_type == b"IEND":
            break
        is_after_pixels |= chunk_type == b"IDAT"
        prefix = file.read(min(length, 32))
        is_text = chunk_type in (b"iTXt", b"tEXt", b"zTXt")
        if is_after_pixels and (chunk_type == b"eXIf" or (is_text and prefix.startswith(PNG_METADATA_KEYWORDS))):
            return True
        file.seek(length - len(prefix) + 4, os.SEEK_CUR)  # the rest of the data, and the CRC
    return False
