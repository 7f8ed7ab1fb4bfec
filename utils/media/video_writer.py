"""Encodes drawn frames as an H.264 MP4 that has its source's timing, colors and pixel aspect."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.video.reformatter import ColorRange, VideoReformatter
from PIL import Image

from utils.errors import UserError
from utils.media.video import TIME_BASE, DisplayFormat, Frame
from utils.output_directory import OutputDirectory

ENCODER_OPTIONS = {"preset": "veryfast", "crf": "20"}


def convert_to_yuv(image: Image.Image, source_frame: Frame) -> av.VideoFrame:
    """Return the encoder's input for `image`, a drawn copy of `source_frame`. Thread-safe."""
    if image.width % 2 or image.height % 2:  # 4:2:0 chroma needs even sides
        image = image.crop((0, 0, image.width + image.width % 2, image.height + image.height % 2))
    yuv_frame = VideoReformatter().reformat(
        av.VideoFrame.from_numpy_buffer(np.asarray(image), "rgb24"),
        format="yuv420p",
        dst_colorspace=source_frame.display_format.yuv_matrix,
        dst_color_range=ColorRange.MPEG,
        threads=1,
    )
    yuv_frame.pts, yuv_frame.time_base = round(source_frame.seconds / TIME_BASE), TIME_BASE
    return yuv_frame


class VideoWriter:
    """Creates its file at the first frame, so that a source without frames replaces no earlier result."""

    def __init__(self, stack: ExitStack, output_directory: OutputDirectory, name: Path, frame_rate: Fraction) -> None:
        self._stack, self._output_directory, self._name, self._frame_rate = stack, output_directory, name, frame_rate
        self._stream: Any = None

    def write_frame(self, yuv_frame: av.VideoFrame, display_format: DisplayFormat) -> None:
        """Encode a result of `convert_to_yuv`. A frame of another size than the first is scaled to it."""
        if self._stream is None:
            self._stream = self._stack.enter_context(self._open_stream(yuv_frame, display_format))
        self._stream.container.mux(self._stream.encode(yuv_frame))

    @contextmanager
    def _open_stream(self, first_frame: av.VideoFrame, display_format: DisplayFormat) -> Iterator[av.VideoStream]:
        try:
            with (
                self._output_directory.write_file(self._name) as temporary_path,
                av.open(f"file:{temporary_path}", "w", format="mp4") as container,
            ):
                stream = container.add_stream("libx264", self._frame_rate, options=ENCODER_OPTIONS)
                encoder = stream.codec_context
                encoder.width, encoder.height = first_frame.width, first_frame.height
                encoder.pix_fmt, encoder.time_base, encoder.color_range = "yuv420p", TIME_BASE, ColorRange.MPEG
                encoder.sample_aspect_ratio = display_format.pixel_aspect
                for tag, value in display_format.color_tags.items():
                    setattr(encoder, tag, value)
                yield stream
                container.mux(stream.encode())
        except av.FFmpegError as error:
            path = self._output_directory.path / self._name
            raise UserError(f"{path}: cannot be written: {error.strerror}") from error


@contextmanager
def open_video_writer(output_directory: OutputDirectory, name: Path, frame_rate: Fraction) -> Iterator[VideoWriter]:
    """Yield a writer for the output `name`. Each frame keeps its own timestamp, so a variable rate is preserved."""
    with ExitStack() as stack:
        yield VideoWriter(stack, output_directory, name, frame_rate)
