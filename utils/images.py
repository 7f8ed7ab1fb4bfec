"""Decodes any supported image to the upright 8-bit RGB that the network expects. Thread-safe."""

import io
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import pillow_heif
from PIL import Image, ImageFile, UnidentifiedImageError

from config import Config
from nets.geometry import get_resized_size
from utils.bit_depth import convert_to_8_bits
from utils.errors import UserError
from utils.files import write_atomically
from utils.orientation import apply_orientation, get_orientation, has_trailing_png_metadata

ImageSource = str | os.PathLike | bytes | bytearray | memoryview | IO[bytes] | Image.Image | np.ndarray
IMAGE_SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".dib", ".gif", ".tif", ".tiff", ".webp", ".avif"}
IMAGE_SUFFIXES |= {".heic", ".heif", ".hif", ".ppm", ".pgm", ".pbm"}
# These are TIFF containers, of which Pillow would decode only the embedded thumbnail.
CAMERA_RAW_SUFFIXES = {".dng", ".cr2", ".nef", ".nrw", ".arw", ".pef", ".srw"}
# Not every format that Pillow supports: some of the others start external programs.
FORMATS = ("JPEG", "PNG", "BMP", "DIB", "GIF", "TIFF", "WEBP", "AVIF", "HEIF", "PPM")
JPEG_FORMATS = ("JPEG", "MPO")
TRANSPOSED_ORIENTATIONS = {5, 6, 7, 8}  # the EXIF orientations that swap width and height
REDUCING_GAP = 1.4  # a box filter reduces by an integer factor first, which halves the time for a 1080p frame
JPEG_QUALITY = 90
JPEG_END_MARKER = b"\xff\xd9"
# Arbitrary entropy-coded data before and after each of the eight restart markers.
JPEG_FILLER = b"".join(b"\x5a\xc3\x96\x2d" * 16 + bytes([0xFF, marker]) for marker in [*range(0xD0, 0xD8), 0xD0])

pillow_heif.register_heif_opener()
# Set once and for malformed metadata only. `warnings.catch_warnings` around a decode is not thread-safe.
warnings.filterwarnings(
    "ignore",
    message="(Possibly c|C)orrupt EXIF|Metadata Warning|Tag (data|offset)|Overlapping tag|.*malformed MPO",
    category=UserWarning,
    module=r"PIL\.",
)


@dataclass(frozen=True)
class DecodedImage:
    """An upright RGB image.

    Attributes:
        image: The pixels, which may have been decoded at less than `width` x `height`.
        width: The full upright width.
        height: The full upright height.
        has_more_pages: Whether the file has further pages or animation frames, which are not decoded.
    """

    image: Image.Image
    width: int
    height: int
    has_more_pages: bool = False

    def resize(self, config: Config, scale: float = 1.0) -> Image.Image:
        """Return the image at the network's input size, times `scale`."""
        height, width = get_resized_size(self.height, self.width, config)
        size = round(width * scale), round(height * scale)
        return self.image.resize(size, Image.Resampling.BICUBIC, reducing_gap=REDUCING_GAP)


def read_header(path: Path) -> tuple[int, int, int]:
    """Return the upright width and height that `load_image` gives, and the orientation (1 to 8), without decoding."""
    with _convert_read_errors(path), path.open("rb") as file:
        stored = Image.open(file, formats=FORMATS)
        if stored.format == "PNG" and has_trailing_png_metadata(file):
            stored.load()
        orientation = get_orientation(stored)
        # Pillow reports a TIFF's upright size itself.
        is_transposed = orientation in TRANSPOSED_ORIENTATIONS and stored.format != "TIFF"
        width, height = stored.size[::-1] if is_transposed else stored.size
        return width, height, orientation


def is_image(path: Path) -> bool:
    """Decide by the suffix, so that a corrupt image is reported, and for an unknown suffix by the content."""
    if path.suffix.lower() in IMAGE_SUFFIXES:
        return True
    try:
        return path.is_file() and bool(read_header(path))
    except UserError:
        return False


def is_portable_image(path: Path) -> bool:
    """Return whether every viewer and annotation tool shows this file as `load_image` does."""
    expected_format = {".jpg": "JPEG", ".jpeg": "JPEG", ".png": "PNG"}.get(path.suffix.lower())
    with _convert_read_errors(path), Image.open(path, formats=FORMATS) as stored:
        is_opaque_8_bit = stored.mode in ("RGB", "L") and not (stored.has_transparency_data or _is_16_bit_rgb(stored))
        return stored.format == expected_format and is_opaque_8_bit and read_header(path)[2] == 1


def load_image(source: ImageSource, short_side: int | None = None) -> DecodedImage:
    """Decode an image, apply its orientation and convert it to 8-bit RGB. The result never shares `source`'s pixels.

    Args:
        source: A path, an encoded image as bytes or a binary file object, a PIL image, or a uint8 or uint16 array
            of shape (H, W), (H, W, 3) or (H, W, 4).
        short_side: If set, a large JPEG is decoded at 1/2, 1/4 or 1/8 scale, keeping at least this short side.

    Raises:
        UserError: `source` is missing, corrupt, too large or of an unsupported type.
    """
    if isinstance(source, np.ndarray):
        image = _convert_to_rgb(_convert_array(source))
        return DecodedImage(image, *image.size)
    if isinstance(source, Image.Image):
        if 0 in source.size:
            raise UserError(f"expected an image with pixels, got the size {source.size}")
        with _convert_read_errors(getattr(source, "filename", "") or "the PIL image"):
            source.load()
            image = _normalize_image(source.copy(), get_orientation(source))
        return DecodedImage(image, *image.size)
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        with _convert_read_errors(path), path.open("rb") as file:
            return _decode_file(file, short_side)
    if isinstance(source, bytes | bytearray | memoryview):
        with _convert_read_errors(f"the image of {len(source)} bytes"):
            return _decode_file(io.BytesIO(source), short_side)
    if hasattr(source, "read") and not isinstance(source, io.TextIOBase):
        with _convert_read_errors(getattr(source, "name", "the file object")):
            with suppress(AttributeError, OSError):  # like Pillow, read a seekable file from its start
                source.seek(0)
            return _decode_file(io.BytesIO(source.read()), short_side)
    raise UserError(
        f"expected a path, bytes, a binary file object, a PIL image or an RGB array, got {type(source).__name__}"
    )


def encode_image(image: Image.Image, path: Path) -> None:
    """Write `image` directly to `path`, as the JPEG or PNG that its suffix names."""
    image.save(path, quality=JPEG_QUALITY, compress_level=1, icc_profile=image.info.get("icc_profile"))


def save_image(image: Image.Image, path: Path) -> Path:
    """`encode_image` atomically, and return `path`."""
    with write_atomically(path) as temporary_path:
        encode_image(image, temporary_path)
    return path


@contextmanager
def _convert_read_errors(name: object) -> Iterator[None]:
    if isinstance(name, Path) and name.suffix.lower() in CAMERA_RAW_SUFFIXES:
        raise UserError(f"{name}: camera RAW files are not supported; export it as JPEG or TIFF")
    try:
        yield
    except UnidentifiedImageError as error:
        raise UserError(f"{name}: corrupt, or not an image in a supported format") from error
    except Image.DecompressionBombError as error:
        limit = 2 * (Image.MAX_IMAGE_PIXELS or 0) // 10**6
        raise UserError(f"{name}: larger than the limit of {limit} megapixels") from error
    except Exception as error:  # on malformed files, decoders also raise TypeError, struct.error and others
        reason = getattr(error, "strerror", None) or str(error).strip() or type(error).__name__
        raise UserError(f"{name}: cannot be read: {reason}") from error


def _decode_file(file: IO[bytes], short_side: int | None) -> DecodedImage:
    stored = Image.open(file, formats=FORMATS)
    is_jpeg = stored.format in JPEG_FORMATS
    has_more_pages = not is_jpeg and getattr(stored, "is_animated", False)  # an MPO's are previews and gain maps
    if is_jpeg:
        width, height = stored.size
        orientation = get_orientation(stored)
        image = _normalize_image(_decode_jpeg(stored, file, short_side), orientation)
        if orientation in TRANSPOSED_ORIENTATIONS:
            width, height = height, width
        return DecodedImage(image, width, height)
    if _is_16_bit_rgb(stored):
        pixels = _decode_16_bit_rgb(stored, file)
        if stored.format == "PNG" and has_trailing_png_metadata(file):
            stored.load()
    else:
        pixels = stored.copy()  # this loads the file, which applies and removes a TIFF's orientation
    image = _normalize_image(pixels, get_orientation(stored))
    return DecodedImage(image, *image.size, has_more_pages)


def _decode_jpeg(stored: Image.Image, file: IO[bytes], short_side: int | None) -> Image.Image:
    """Decode a JPEG that is complete or lacks only its end marker."""

    def decode(image: Image.Image) -> Image.Image:
        if short_side:
            image.draft(None, (short_side, short_side))
        image.load()
        return image

    try:
        return decode(stored)
    except OSError:
        # libjpeg accepts any truncated file that ends in the marker, and fills the rest with gray. The pixel data is
        # complete only if further data before the marker has no effect.
        file.seek(0)
        content = file.read().removesuffix(b"\xff")
        with suppress(OSError):
            terminated = decode(Image.open(io.BytesIO(content + JPEG_END_MARKER)))
            padded = decode(Image.open(io.BytesIO(content + JPEG_FILLER + JPEG_END_MARKER)))
            if terminated.tobytes() == padded.tobytes():
                return terminated
        raise


def _is_16_bit_rgb(stored: ImageFile.ImageFile) -> bool:
    if stored.mode not in ("RGB", "RGBA") or stored.format not in ("PNG", "TIFF", "PPM"):
        return False
    arguments: Any = stored.tile[0].args
    if stored.format == "PPM":
        return stored.tile[0].codec_name == "ppm" and arguments[-1] > 255
    return ";16" in str(arguments)


def _decode_16_bit_rgb(stored: Image.Image, file: IO[bytes]) -> Image.Image:
    """Decode with FFmpeg, because Pillow keeps only the top 8 bits, which leaves 12-bit data nearly black."""
    import av

    file.seek(0)
    decoder: Any = av.CodecContext.create(str(stored.format).lower(), "r")
    frames = decoder.decode(av.Packet(file.read())) or decoder.decode()
    return _convert_array(frames[0].to_ndarray(format="rgba64le" if stored.mode == "RGBA" else "rgb48le"))


def _convert_array(array: np.ndarray) -> Image.Image:
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[:, :, 0]
    if array.dtype not in (np.uint8, np.uint16) or array.shape[2:] not in ((), (3,), (4,)) or array.ndim < 2:
        raise UserError(f"expected a (height, width, 3) RGB array of uint8, got {array.shape} of {array.dtype}")
    if array.size == 0:
        raise UserError(f"expected an image with pixels, got the shape {array.shape}")
    if array.dtype == np.uint8:
        return Image.fromarray(array)
    if array.shape[2:] == (4,):
        alpha = array[:, :, 3]
        opaque_level = max(2 ** int(alpha.max()).bit_length() - 1, 255)
        alpha = (alpha.astype(np.uint32) * 255 // opaque_level).astype(np.uint8)
        return Image.fromarray(np.dstack([convert_to_8_bits(array[:, :, :3]), alpha]))
    return Image.fromarray(convert_to_8_bits(array))


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = Image.fromarray(convert_to_8_bits(np.asarray(image)))
    if image.has_transparency_data:  # composite on white, as viewers do: the color of a transparent pixel is arbitrary
        foreground = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(foreground, mask=foreground)
    return image if image.mode == "RGB" else image.convert("RGB")


def _normalize_image(image: Image.Image, orientation: int) -> Image.Image:
    """Return upright RGB without metadata other than an RGB color profile, so that nothing rotates it again."""
    icc_profile = image.info.get("icc_profile") if image.mode in ("RGB", "RGBA") else None
    image = apply_orientation(_convert_to_rgb(image), orientation)
    image.info = {"icc_profile": icc_profile} if isinstance(icc_profile, bytes) else {}
    return image
