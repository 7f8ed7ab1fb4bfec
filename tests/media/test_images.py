import io
import struct
import warnings
import zlib
from concurrent.futures import ThreadPoolExecutor

import av
import numpy as np
import pytest
from helpers import ROOT
from PIL import Image

from utils.errors import UserError
from utils.images import is_image, load_image, read_header

IMAGE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (3, 4, 3), np.uint8)).resize((64, 48))
CAT = Image.open(ROOT / "img/cat.jpg").convert("RGB")
CAT_LEVELS = np.asarray(CAT.convert("L")) / 255
# The inverse of each EXIF orientation, which gives the pixels that a camera stores.
STORAGE_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}
XMP = b'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:Description tiff:Orientation="6"/></x:xmpmeta>'


def compute_mean_error(actual, expected):
    return np.abs(np.asarray(actual, float) - np.asarray(expected.convert("RGB"), float)).mean()


def encode(image, image_format, **options):
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


def build_exif(*entries):
    """Each entry is a tag, a type, a count and a 4-byte value."""
    fields = b"".join(struct.pack("<HHI4s", *entry) for entry in entries)
    return b"II*\0\x08\0\0\0" + struct.pack("<H", len(entries)) + fields + bytes(4)


def encode_16_bit_rgb(values, codec):
    pixel_format = "rgb48le" if codec == "tiff" else "rgb48be"
    encoder = av.CodecContext.create(codec, "w")
    encoder.height, encoder.width, encoder.pix_fmt = *values.shape[:2], pixel_format
    return bytes([*encoder.encode(av.VideoFrame.from_ndarray(values, pixel_format)), *encoder.encode()][0])


def assert_same_contrast(decoded, levels=CAT_LEVELS):
    actual = np.asarray(decoded.image.convert("L")) / 255
    assert np.corrcoef(actual.ravel(), levels.ravel())[0, 1] > 0.95
    assert 0.9 < actual.std() / levels.std() < 1.7


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp", "heic", "avif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_once(tmp_path, orientation, suffix):
    exif, path = Image.Exif(), tmp_path / f"image.{suffix}"
    exif[0x0112] = orientation
    stored = IMAGE.transpose(STORAGE_TRANSPOSES[orientation]) if orientation > 1 else IMAGE
    stored.save(path, exif=exif.tobytes(), quality=90)
    assert read_header(path)[:2] == (64, 48)
    for source in (path, Image.open(path), load_image(path).image):
        assert compute_mean_error(load_image(source).image, IMAGE) < 6


@pytest.mark.parametrize("is_trailing", [False, True])
@pytest.mark.parametrize(
    "chunk",
    [b"eXIf" + build_exif((0x0112, 3, 1, b"\6")), b"iTXtXML:com.adobe.xmp\0\0\0\0\0" + XMP],
    ids=["exif", "xmp"],
)
def test_png_header_agrees_with_pixels(tmp_path, chunk, is_trailing):
    content = encode(IMAGE.transpose(STORAGE_TRANSPOSES[6]), "PNG")
    offset = content.index(b"IEND" if is_trailing else b"IDAT") - 4
    chunk = struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    (tmp_path / "a.png").write_bytes(content[:offset] + chunk + content[offset:])
    assert read_header(tmp_path / "a.png") == (64, 48, 6)
    assert compute_mean_error(load_image(tmp_path / "a.png").image, IMAGE) == 0


@pytest.mark.parametrize("entry", [(3, 1, b"\0"), (3, 1, b"\x09"), (3, 1, b"\xff\xff"), (2, 2, b"6"), (5, 1, b"\xff")])
@pytest.mark.filterwarnings("ignore:Tag data", "ignore:Metadata Warning")
def test_invalid_orientation_is_no_rotation(tmp_path, entry):
    IMAGE.save(tmp_path / "a.jpg", exif=b"Exif\0\0" + build_exif((0x0112, *entry)))
    assert read_header(tmp_path / "a.jpg") == (64, 48, 1)
    assert compute_mean_error(load_image(tmp_path / "a.jpg").image, IMAGE) < 6


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize(
    "entry", [(0x011A, 2, 3, b"72"), (0x010F, 3, 1, b"\1"), (0x8769, 2, 2, b"x"), (0x0128, 11, 1, b"1")]
)
def test_mistyped_tag_keeps_the_orientation(image_format, entry):
    exif = b"Exif\0\0" + build_exif((0x0112, 3, 1, b"\6"), entry)
    content = encode(IMAGE.transpose(STORAGE_TRANSPOSES[6]), image_format, exif=exif)
    assert compute_mean_error(load_image(content).image, IMAGE) < 6


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "TIFF", "GIF", "BMP", "WEBP", "HEIF"])
@pytest.mark.filterwarnings("ignore")
def test_corruption_raises_only_user_errors(image_format):
    rng, error_count = np.random.default_rng(0), 0
    original = np.frombuffer(
        encode(IMAGE, image_format, exif=b"Exif\0\0" + build_exif((0x0112, 3, 1, b"\6"))), np.uint8
    )
    for _ in range(30):
        content = original.copy()
        content[rng.integers(0, 200, 2)] = rng.integers(0, 256, 2)
        try:
            assert load_image(content[: rng.choice([len(content), 300])].tobytes()).image.mode == "RGB"
        except UserError:
            error_count += 1
    assert error_count > 0


@pytest.mark.parametrize("short_side", [None, 100])
@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"optimize": True}, {"restart_marker_rows": 1}])
def test_jpeg_may_lack_its_end_marker_but_not_pixels(options, short_side):
    content = encode(CAT, "JPEG", **options)
    expected = load_image(content, short_side).image.tobytes()
    for removed_bytes in (1, 2):
        assert load_image(content[:-removed_bytes], short_side).image.tobytes() == expected
    sizes = [len(content) // 10, *([content.index(b"\xff\xd3")] if "restart_marker_rows" in options else [])]
    for size in sizes if "progressive" in options else [*sizes, len(content) // 2, len(content) - 100]:
        with pytest.raises(UserError, match="truncated"):
            load_image(content[:size], short_side)


@pytest.mark.parametrize(("mode", "image_format"), [("L", "PNG"), ("P", "GIF"), ("CMYK", "JPEG"), ("1", "BMP")])
def test_mode_is_converted_whatever_the_suffix(tmp_path, mode, image_format):
    IMAGE.convert(mode).save(tmp_path / "a.JPEG", image_format)
    assert compute_mean_error(load_image(tmp_path / "a.JPEG").image, IMAGE.convert(mode)) < 4


def test_transparency_is_composited_on_white():
    pixels = np.array([[[10, 20, 30, 0], [10, 20, 30, 255], [0, 0, 0, 51]]], np.uint8)
    assert np.asarray(load_image(pixels).image).tolist() == [[[255] * 3, [10, 20, 30], [204] * 3]]


@pytest.mark.parametrize("image_format", ["PNG", "TIFF"])
@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("defect", [np.s_[:0], np.s_[5, 7], np.s_[:, 9], np.s_[20:25, 30:35], np.s_[::20, ::20]])
def test_bit_depth_ignores_hot_pixels(image_format, bits, defect):
    values, expected = np.rint(CAT_LEVELS * (2**bits - 1)).astype(np.uint16), np.array(CAT.convert("L"))
    values[defect], expected[defect] = 65535, 255
    decoded = load_image(encode(Image.fromarray(values), image_format))
    assert compute_mean_error(decoded.image, Image.fromarray(expected)) < 0.1


@pytest.mark.parametrize(
    ("dtype", "offset", "scale", "outliers"),
    [
        (np.uint16, 29000, 600, (0, 65535)),
        (np.uint16, 7000, 40, (0, 16383)),
        (np.int32, -1000, 2000, (-(2**31), 2**31 - 1)),
        (np.int32, 0, 2**24, (0, 2**31 - 1)),
        (np.float32, 0, 1, (np.nan, 5000)),
        (np.float32, 0, 255, (-np.inf, np.inf)),
        (np.float32, 290, 15, (-3e38, 1e4)),
        (np.float32, -1, 2, (-9999, 1e9)),
        (np.float32, 0, 1e-4, (0, 1)),
    ],
)
@pytest.mark.filterwarnings("error")
def test_any_value_range_keeps_its_contrast(dtype, offset, scale, outliers):
    values = (offset + CAT_LEVELS * scale).astype(dtype)
    values[10, 10], values[200, 300] = outliers
    assert_same_contrast(load_image(encode(Image.fromarray(values), "TIFF")))


def test_small_warm_object_is_not_an_outlier():
    values = np.random.default_rng(0).normal(30000, 5, (512, 640)).astype(np.uint16)
    values[100:114, 200:214] += 500
    pixels = np.asarray(load_image(values).image)
    assert pixels[100:114, 200:214].min() > 240 and pixels[200:].max() < 30


@pytest.mark.parametrize(("value", "expected"), [(0, 0), (65535, 255), (2048, 128), (np.nan, 0), (1e6, 255)])
@pytest.mark.filterwarnings("error")
def test_constant_deep_image(value, expected):
    for size in ((1, 1), (20, 20)):
        assert load_image(Image.new("F", size, value)).image.getpixel((0, 0)) == (expected,) * 3


@pytest.mark.parametrize("codec", ["png", "tiff", "ppm"])
@pytest.mark.parametrize("bits", [12, 16])
def test_16_bit_rgb(codec, bits):
    values = (np.asarray(CAT) / 255 * (2**bits - 1)).astype(np.uint16)
    values[3, 3, 1] = 65535
    assert compute_mean_error(load_image(encode_16_bit_rgb(values, codec)).image, CAT) < 1


def test_reference_cases(reference_directory):
    directory = reference_directory / "cases/media"
    for name in ("12bit_hot_pixel.png", "thermal_narrow_range.png"):
        assert_same_contrast(load_image(directory / name))
    assert compute_mean_error(load_image(directory / "missing_end_marker.jpg").image, CAT) < 4
    for name in ("exif_mistyped_tag.jpg", "xmp_orientation.png"):
        assert load_image(directory / name).image.size == read_header(directory / name)[:2] == (300, 451)
    assert load_image(directory / "two_pages.tif").has_more_pages


@pytest.mark.parametrize(("image_format", "expected"), [("TIFF", True), ("GIF", True), ("WEBP", True), ("MPO", False)])
def test_further_pages_are_flagged(image_format, expected):
    decoded = load_image(encode(IMAGE, image_format, save_all=True, append_images=[IMAGE.rotate(180)]))
    assert decoded.has_more_pages == expected and compute_mean_error(decoded.image, IMAGE) < 8
    assert not load_image(encode(IMAGE, image_format)).has_more_pages


def test_camera_raw_thumbnail_is_not_used(tmp_path):
    IMAGE.save(tmp_path / "a.NEF", "TIFF")
    assert not is_image(tmp_path / "a.NEF")
    with pytest.raises(UserError, match="a.NEF: camera RAW"):
        load_image(tmp_path / "a.NEF")


def test_large_jpeg_is_decoded_at_reduced_scale():
    content = encode(IMAGE.resize((2000, 1500)), "JPEG", exif=b"Exif\0\0" + build_exif((0x0112, 3, 1, b"\6")))
    decoded = load_image(content, 300)
    assert (decoded.width, decoded.height, decoded.image.size) == (1500, 2000, (375, 500))


def test_bytes_and_file_objects(tmp_path):
    content = encode(IMAGE, "PNG")
    (tmp_path / "a.png").write_bytes(content)
    with (tmp_path / "a.png").open("rb") as file:
        for source in (content, bytearray(content), memoryview(content), io.BytesIO(content), file, file):
            assert load_image(source).image.tobytes() == IMAGE.tobytes()
        assert not file.closed


def test_result_does_not_share_the_source_pixels():
    source = IMAGE.copy()
    load_image(source).image.paste("red", (0, 0, 9, 9))
    assert source.tobytes() == IMAGE.tobytes()


@pytest.mark.parametrize(
    "source",
    [np.zeros((4, 4, 3)), np.zeros((3, 8, 8), np.uint8), np.zeros((0, 4, 3), np.uint8), 7, b"", io.StringIO(), "none"],
)
def test_invalid_source_raises(source):
    with pytest.raises(UserError):
        load_image(source)


def test_threads_leave_the_warning_filters_unchanged(tmp_path):
    CAT.save(tmp_path / "a.jpg")
    expected = list(warnings.filters)

    def load_and_get_filters(path):
        load_image(path)
        return list(warnings.filters)

    with ThreadPoolExecutor(8) as pool:
        assert all(filters == expected for filters in pool.map(load_and_get_filters, [tmp_path / "a.jpg"] * 100))
    assert warnings.filters == expected
