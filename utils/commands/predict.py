"""The body of predict.py: detects objects in the sources, writes the results and prints a summary."""

import functools
import math
import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING

from PIL import Image
from tqdm.auto import tqdm

from utils.commands.common import INTERRUPTED, format_command
from utils.errors import UserError
from utils.files import SAMPLE_IMAGE_DIRECTORY, remove_stale_temporary_files
from utils.images import DecodedImage, encode_image, load_image
from utils.inference.predictor import Predictor, map_in_parallel
from utils.media.crops import CROP_DIRECTORY, save_crops
from utils.media.dataset_writers import DATASET_WRITERS
from utils.media.sources import Source, describe_skipped_files, find_sources
from utils.media.writers import RESULT_FILES, Result, WriteResult, open_result_writer
from utils.output_directory import OutputDirectory
from utils.settings import Settings
from utils.tables import format_count
from utils.visualization.boxes import draw_detections
from utils.visualization.fonts import load_font

if TYPE_CHECKING:
    import av

    from utils.media.video import Frame

DEFAULT_SOURCE = Path("img")
SUGGESTED_CONFIDENCE_RATIO = 0.9


@dataclass(frozen=True)
class OutputOptions:
    """What predict.py writes besides detections.json.

    Attributes:
        directory: The output directory.
        formats: Further result formats: csv, coco, voc or yolo.
        draw: Write a drawn copy of each source.
        crop: Write each object as an image.
        frame_stride: Process only the video frames whose index is a multiple of this.
    """

    directory: Path = Path("img_out")
    formats: Sequence[str] = ()
    draw: bool = True
    crop: bool = False
    frame_stride: int = 1


def run_predict(settings: Settings, source_arguments: Sequence[str], options: OutputOptions) -> int:
    """Detect objects in images, directories, videos and cameras, and return the exit code.

    An unreadable source is reported and does not stop the others. The results before a Ctrl-C are saved.
    """
    if options.frame_stride < 1:
        raise UserError(f"--frame-stride: expected an integer of at least 1, got {options.frame_stride}")
    default_source = DEFAULT_SOURCE if DEFAULT_SOURCE.is_dir() else SAMPLE_IMAGE_DIRECTORY
    # Entered before the worker threads start. Pillow warns from half of the documented size limit.
    with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        sources, skipped_paths = find_sources(source_arguments or [str(default_source)])
        if skipped_paths:
            print(f"warning: {describe_skipped_files(skipped_paths)}", file=sys.stderr)
        return PredictJob(Predictor(settings), sources, options).run()


def print_model_summary(settings: Settings) -> None:
    """Print the model's parameter and multiply-add counts."""
    print(Predictor(settings).summary())


@dataclass
class Statistics:
    """The totals of a command's summary."""

    label_counts: Counter[str] = field(default_factory=Counter)
    image_count: int = 0
    frame_count: int = 0
    error_count: int = 0
    best_score: float = 0.0


class PredictJob:
    """One run over a list of sources. The constructor refuses unsafe outputs before any work is done."""

    def __init__(self, predictor: Predictor, sources: list[Source], options: OutputOptions) -> None:
        self.predictor, self.sources, self.options = predictor, sources, options
        self.statistics = Statistics()
        input_paths = (source.origin for source in sources if isinstance(source.origin, Path))
        self.output_directory = OutputDirectory(options.directory, input_paths)
        formats = dict.fromkeys(["json", *options.formats])
        self._result_formats = [name for name in formats if name in RESULT_FILES]
        self._dataset_writers = [
            DATASET_WRITERS[name](options.directory / name, sources, predictor.classes)
            for name in formats
            if name not in RESULT_FILES
        ]
        self._result_writers: list[WriteResult] = []
        self._superseded_names = {Path(name) for name in RESULT_FILES.values()}
        for name in self._result_formats:
            self.output_directory.check(RESULT_FILES[name])
        if options.draw:
            for source in sources:
                self.output_directory.check(source.name)
        if predictor.settings.font:
            load_font(predictor.settings.font, 12)

    def run(self) -> int:
        """Process every source, and return the exit code."""
        image_sources = [source for source in self.sources if not source.is_video]
        self._start_engine(image_sources)
        remove_stale_temporary_files(self.options.directory)
        start_time, is_interrupted = time.perf_counter(), False
        with ExitStack() as stack:
            for name in self._result_formats:
                writer = open_result_writer(name, self.output_directory, self.predictor.classes)
                self._result_writers.append(stack.enter_context(writer))
            for dataset_writer in self._dataset_writers:
                dataset_writer.create_directory()
            try:
                self._process_images(image_sources)
                for source in self.sources:
                    if source.is_video:
                        self._process_video(source)
            except KeyboardInterrupt:
                is_interrupted = True
        elapsed_seconds = time.perf_counter() - start_time
        self._reconcile_outputs()
        self._print_summary(elapsed_seconds)
        return INTERRUPTED if is_interrupted else int(self.statistics.error_count > 0)

    def _start_engine(self, image_sources: list[Source]) -> None:
        engine = self.predictor.engine(Path(str(source.origin)) for source in image_sources)
        print(f"Running {self.predictor.model.name} on {engine}")

    def _process_images(self, sources: list[Source]) -> None:
        with closing(map_in_parallel(self._process_image, sources)) as outcomes:
            for result, error in tqdm(outcomes, total=len(sources), unit="image", disable=not sources, leave=False):
                if result is not None:
                    self._record_result(result)
                if error is not None:
                    self._report_error(error)

    def _process_image(self, source: Source) -> tuple[Result | None, UserError | None]:
        """Runs in a worker thread. The detections are returned even if an output of the image cannot be written."""
        path, result = Path(str(source.origin)), None

        @functools.cache
        def get_full_image() -> Image.Image:
            is_reduced = decoded.image.size != (decoded.width, decoded.height)
            return load_image(path).image if is_reduced else decoded.image

        try:
            decoded = self.predictor.load(path)
            if decoded.has_more_pages:
                tqdm.write(f"warning: {path}: has several pages or frames; only the first is processed", sys.stderr)
            result = Result(source, self.predictor.detect_decoded(decoded))
            self._write_undrawn_outputs(result, get_full_image)
            if self.options.draw:
                drawn_image = draw_detections(get_full_image(), result.detections, self.predictor.settings.font)
                with self.output_directory.write_file(source.name) as temporary_path:
                    encode_image(drawn_image, temporary_path)
        except UserError as error:
            return result, error
        return result, None

    def _write_undrawn_outputs(self, result: Result, get_image: Callable[[], Image.Image]) -> None:
        for dataset_writer in self._dataset_writers:
            dataset_writer.write_sample(result, get_image)
        if self.options.crop and len(result.detections):
            frame_suffix = "" if result.frame_index is None else f"-frame{result.frame_index}"
            save_crops(get_image(), result.detections, self.output_directory, f"{result.source.name}{frame_suffix}")

    def _process_video(self, source: Source) -> None:
        from utils.media.video import open_video  # importing FFmpeg would delay commands that have only images
        from utils.media.video_writer import open_video_writer

        stride, interrupt = self.options.frame_stride, None
        try:
            with (
                open_video(source.origin) as video,
                open_video_writer(self.output_directory, source.name, video.frame_rate / stride) as video_writer,
            ):
                frames = video.iterate_frames(stride)
                frame_count = video.frame_count and math.ceil(video.frame_count / stride)
                with closing(map_in_parallel(functools.partial(self._process_frame, source), frames)) as outcomes:
                    try:
                        for frame, result, drawn in tqdm(outcomes, str(source), frame_count, leave=False, unit="frame"):
                            if drawn is not None:
                                video_writer.write_frame(drawn, frame.display_format)
                            self._record_result(result)
                    except KeyboardInterrupt as error:  # the normal end of a camera recording, so the video is kept
                        interrupt = error
                    except UserError as error:  # such as a crop that cannot be written; the frames so far are kept
                        self._report_error(error)
            video.check_complete()
        except UserError as error:
            self._report_error(error)
        if interrupt:
            raise interrupt

    def _process_frame(self, source: Source, frame: Frame) -> tuple[Frame, Result, av.VideoFrame | None]:
        """Runs in a worker thread. The network, the crops and the datasets get square pixels."""
        from utils.media.video_writer import convert_to_yuv

        image = frame.to_image()
        display_image = _resample_to_square_pixels(image, frame.display_format.pixel_aspect)
        detections = self.predictor.detect_decoded(DecodedImage(display_image, *display_image.size))
        result = Result(source, detections, frame.index, frame.seconds)
        self._write_undrawn_outputs(result, lambda: display_image)
        if display_image is not image:
            result = replace(result, detections=detections.rescale(*image.size))
        if not self.options.draw:
            return frame, result, None
        drawn_image = draw_detections(image, result.detections, self.predictor.settings.font)
        return frame, result, convert_to_yuv(drawn_image, frame)

    def _record_result(self, result: Result) -> None:
        if result.frame_index is None:
            self.statistics.image_count += 1
        else:
            self.statistics.frame_count += 1
        self.statistics.label_counts.update(result.detections.labels)
        self.statistics.best_score = max(self.statistics.best_score, result.detections.best_score)
        self._superseded_names.add(result.source.name)
        for write_result in self._result_writers:
            write_result(result)

    def _report_error(self, error: UserError | str) -> None:
        self.statistics.error_count += 1
        tqdm.write(f"error: {error}", sys.stderr)

    def _reconcile_outputs(self) -> None:
        """Delete the earlier results that would contradict the new detections.json, and report locked files."""
        for path, fallback_path in self.output_directory.fallback_paths.items():
            self._report_error(f"{path}: is open in another program, so the new result is in {fallback_path}")
        removed_count = self.output_directory.remove_stale_outputs(
            lambda name: name in self._superseded_names or name.is_relative_to(CROP_DIRECTORY)
        )
        if removed_count:
            print(f"Deleted {format_count(removed_count, 'outdated result file')} of an earlier command.")

    def _print_summary(self, elapsed_seconds: float) -> None:
        statistics = self.statistics
        counts = {"image": statistics.image_count, "frame": statistics.frame_count}
        counts = {noun: count for noun, count in counts.items() if count}
        if counts:
            print(self._describe_detections())
            for writer in self._dataset_writers:
                train_command = format_command("train", "--data", writer.directory)
                print(f"Correct the labels in {writer.directory} with an annotation tool, then: {train_command}")
        counts = counts or {"image": 0}
        fields = [" and ".join(format_count(count, noun) for noun, count in counts.items())]
        if statistics.error_count:
            fields.append(format_count(statistics.error_count, "error"))
        units = " and ".join(f"{noun}s" for noun in counts)
        fields.append(f"{sum(counts.values()) / elapsed_seconds:.1f} {units} a second")
        print(f"{', '.join(fields)}. The results are in {self.options.directory}")

    def _describe_detections(self) -> str:
        label_counts, best_score = self.statistics.label_counts, self.statistics.best_score
        if label_counts:
            listing = ", ".join(f"{count} {label}" for label, count in label_counts.most_common())
            return f"Found {listing}" + (
                " (an object counts once in each frame)" if self.statistics.frame_count else ""
            )
        if best_score <= self.predictor.confidence:
            confidence = SUGGESTED_CONFIDENCE_RATIO * best_score
            return f"Found nothing. The best score was {best_score:.3g}; --confidence {confidence:.2g} would show it."
        if self.predictor.settings.only:
            return "Found nothing of the classes in --only."
        return "Found only boxes that a tile border truncates. Try a larger --tile."


def _resample_to_square_pixels(image: Image.Image, pixel_aspect: Fraction) -> Image.Image:
    width = max(round(image.width * pixel_aspect), 1)
    return image if width == image.width else image.resize((width, image.height), Image.Resampling.BILINEAR)
