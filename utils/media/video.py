"""Decodes the frames of a video file or a camera, and accounts for those that cannot be decoded."""

import heapq
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.video.reformatter import Interpolation, VideoReformatter
from PIL import Image

from utils.errors import UserError
from utils.images import TRANSPOSED_ORIENTATIONS, load_image
from utils.orientation import apply_orientation
from utils.tables import format_count

CAMERA_DEVICES = {"linux": ("v4l2", "/dev/video{}"), "darwin": ("avfoundation", "{}"), "win32": ("vfwcap", "{}")}
TIME_BASE = Fraction(1, 90_000)
DEFAULT_FRAME_RATE = Fraction(25)
DURATION_TOLERANCE_SECONDS = 0.1  # in addition to two frames, since containers round their duration
# The signs of a display matrix's a, b, c and d, and the EXIF orientation that has the same effect.
MATRIX_ORIENTATIONS = {
    (1, 0, 0, 1): 1,
    (-1, 0, 0, 1): 2,
    (-1, 0, 0, -1): 3,
    (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6,
    (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}
# Values of FFmpeg's AVColorSpace (ITU-T H.273 matrix coefficients).
BT709, UNSPECIFIED, BT601 = 1, 2, 6
YUV_MATRICES = {BT709: "ITU709", 4: "FCC", 5: "ITU601", BT601: "ITU601", 7: "SMPTE240M", 9: "BT2020"}
MAX_SD_SIZE = (1279, 576)  # players assume BT.601 for untagged video up to this size, and BT.709 above it
# swscale's default YUV to RGB conversion is about one level too dark.
ACCURATE_CONVERSION = Interpolation.BILINEAR | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT


@dataclass(frozen=True)
class DisplayFormat:
    """How a player shows a video's frames.

    Attributes:
        orientation: The rotation and mirroring, as an EXIF orientation.
        pixel_aspect: The width of an upright pixel divided by its height.
        yuv_matrix: The name of the YUV to RGB matrix.
        color_tags: The `colorspace`, `color_primaries` and `color_trc` for a copy that is encoded with that matrix.
    """

    orientation: int
    pixel_aspect: Fraction
    yuv_matrix: str
    color_tags: dict[str, int]


@dataclass(frozen=True)
class Frame:
    """A decoded frame. `index` also counts the frames before it that were skipped or could not be decoded."""

    index: int
    seconds: float
    decoded: av.VideoFrame
    display_format: DisplayFormat

    def to_image(self) -> Image.Image:
        """Return the upright RGB image, with the video's own pixel aspect."""
        pixel_format = self.decoded.format
        if pixel_format.name.startswith("gray") and pixel_format.components[0].bits == 16:  # as thermal cameras write
            image = load_image(self.decoded.to_ndarray(format="gray16le")).image
        else:
            rgb = VideoReformatter().reformat(
                self.decoded,
                format="rgb24",
                src_colorspace=self.display_format.yuv_matrix,
                interpolation=ACCURATE_CONVERSION,
                threads=1,
            )
            plane: Any = rgb.planes[0]
            image = Image.frombytes("RGB", (rgb.width, rgb.height), plane, "raw", "RGB", plane.line_size)
        return apply_orientation(image, self.display_format.orientation)


class VideoReader:
    """Reads the main video stream of an open container.

    Attributes:
        frame_rate: The mean frames per second.
        frame_count: The number of frames that the container states, if it does.
    """

    def __init__(self, container: av.container.InputContainer, name: str) -> None:
        stream: Any = container.streams.best("video")
        if stream is None or stream.codec_context is None:
            raise UserError(f"{name}: has no video stream in a supported codec")
        self._container, self._stream, self._name = container, stream, name
        self.frame_rate = _to_fraction(stream.average_rate or stream.guessed_rate or DEFAULT_FRAME_RATE)
        self.frame_count: int | None = stream.frames or None
        self._problems: list[str] = []

    def iterate_frames(self, stride: int = 1) -> Iterator[Frame]:
        """Yield the decodable frames whose index is a multiple of `stride`, with strictly increasing times."""
        display_format, start_time, seconds = None, 0.0, 0.0
        for index, decoded in self._decode_frames():
            if display_format is None:
                display_format, start_time = _get_display_format(self._stream, decoded), decoded.time or 0.0
            elif decoded.time is not None and decoded.time - start_time > seconds + TIME_BASE:
                seconds = decoded.time - start_time
            else:
                seconds += float(1 / self.frame_rate)
            if index % stride == 0:
                yield Frame(index, seconds, decoded, display_format)
        if display_format is None:
            self._problems.append("no frame can be decoded")

    def check_complete(self) -> None:
        """After `iterate_frames` has ended, raise `UserError` if any frame was corrupt or missing."""
        if self._problems:
            raise UserError(f"{self._name}: {'; '.join(self._problems)}")

    def _decode_frames(self) -> Iterator[tuple[int, av.VideoFrame]]:
        lost_timestamps: list[int] = []  # a heap, because packets are not in presentation order
        index = lost_count = concealed_count = 0
        for packet in self._read_packets():
            try:
                frames = self._stream.decode(packet)
            except av.FFmpegError:
                lost_count += 1
                heapq.heappush(lost_timestamps, packet.pts or 0)
                continue
            for frame in frames:
                while lost_timestamps and (frame.pts is None or lost_timestamps[0] < frame.pts):
                    heapq.heappop(lost_timestamps)
                    index += 1
                concealed_count += frame.is_corrupt
                yield index, frame
                index += 1
        if lost_count:
            self._problems.append(f"skipped {format_count(lost_count, 'corrupt frame')}")
        if concealed_count:
            self._problems.append(f"{format_count(concealed_count, 'frame')} decoded with errors")

    def _read_packets(self) -> Iterator[av.Packet]:
        """Yield the stream's packets, then an empty one that flushes the decoder."""
        indexed_count, packet_count, end_time = len(self._stream.index_entries), 0, 0.0
        try:
            for packet in self._container.demux():  # all streams, since the stated duration is that of the longest
                timestamp = packet.dts if packet.pts is None else packet.pts
                if timestamp is not None and packet.time_base:
                    end_time = max(end_time, float((timestamp + (packet.duration or 0)) * packet.time_base))
                if packet.stream_index == self._stream.index and packet.size:
                    packet_count += 1
                    yield packet
        except av.FFmpegError as error:
            self._problems.append(f"cannot be read after {format_count(packet_count, 'frame')}: {error.strerror}")
        else:
            missing_count = max(indexed_count - packet_count, self._estimate_missing_frames(end_time))
            if missing_count > 0:
                self._problems.append(
                    f"truncated: about {missing_count} of {packet_count + missing_count} frames are missing"
                )
        flush_packet = av.Packet()
        flush_packet.time_base = self._stream.time_base
        yield flush_packet

    def _estimate_missing_frames(self, end_time: float) -> int:
        if "mp4" in self._container.format.name:  # its index lists every frame, so no estimate is needed
            return 0
        stated_duration = (self._container.duration or 0) / av.time_base
        if self._container.format.name == "avi":  # FFmpeg shortens the duration of a truncated AVI to fit its size
            stated_duration = float(self._stream.frames * self._stream.time_base)
        missing_seconds = stated_duration - end_time
        if not end_time or missing_seconds <= DURATION_TOLERANCE_SECONDS + 2 / self.frame_rate:
            return 0
        return round(missing_seconds * self.frame_rate)


@contextmanager
def open_video(source: Path | int) -> Iterator[VideoReader]:
    """Open a video file, or the camera with the index `source`. FFmpeg's errors are raised as `UserError`."""
    name = f"camera {source}" if isinstance(source, int) else str(source)
    try:
        if isinstance(source, int):
            driver, device = CAMERA_DEVICES[sys.platform]
            container = av.open(device.format(source), format=driver, options={"framerate": "30"})
        else:  # a playlist with a video's suffix must not open network URLs
            container = av.open(f"file:{source}", options={"protocol_whitelist": "file"})
        with container:
            yield VideoReader(container, name)
    except av.FFmpegError as error:
        raise UserError(f"{name}: cannot be read: {error.strerror}") from error


def _to_fraction(rational: Any) -> Fraction:
    return Fraction(rational.numerator, rational.denominator)


def _get_display_format(stream: av.VideoStream, frame: av.VideoFrame) -> DisplayFormat:
    orientation = 1
    if (side_data := frame.side_data.get("DISPLAYMATRIX")) is not None:
        matrix = np.frombuffer(bytes(side_data), np.int32)[[0, 1, 3, 4]].astype(float)
        orientation = MATRIX_ORIENTATIONS[max(MATRIX_ORIENTATIONS, key=lambda signs: matrix @ signs)]

    pixel_aspect = _to_fraction(stream.sample_aspect_ratio or 1)
    if orientation in TRANSPOSED_ORIENTATIONS:
        pixel_aspect = 1 / pixel_aspect

    colorspace = int(frame.colorspace)
    if colorspace in YUV_MATRICES:
        yuv_matrix = YUV_MATRICES[colorspace]
    elif frame.width <= MAX_SD_SIZE[0] and frame.height <= MAX_SD_SIZE[1]:
        yuv_matrix, colorspace = YUV_MATRICES[BT601], BT601
    else:
        # Players disagree about untagged HD, so only an untagged copy matches its source in all of them.
        yuv_matrix, colorspace = YUV_MATRICES[BT709], BT709 if frame.format.is_rgb else UNSPECIFIED
    color_tags = {"colorspace": colorspace, "color_primaries": frame.color_primaries, "color_trc": frame.color_trc}
    return DisplayFormat(orientation, pixel_aspect, yuv_matrix, color_tags)
