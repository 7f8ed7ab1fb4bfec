"""Compares a converted model's detections with those of its float32 source."""

import itertools
from collections.abc import Iterable, Sequence
from contextlib import suppress

from PIL import Image

from nets.geometry import box_iou
from utils.detections import Detections
from utils.errors import UserError
from utils.files import SAMPLE_IMAGE_DIRECTORY, iterate_files
from utils.images import DecodedImage, ImageSource, is_image, load_image
from utils.runtime.engine import Engine

PARITY_IMAGE_COUNT = 6
PARITY_CONFIDENCE = 0.05
PARITY_NMS_IOU = 0.7  # high, so that a near-tie between two boxes of one object does not count as divergence
MATCH_IOU = 0.6
TOLERANCES = {"float32": 0.05, "float16": 0.1, "int8": 0.15}
MIN_SCORE_SUM = 2.0


class ParityError(UserError):
    """A converted model's detections differ from its source's."""


def compute_score_divergence(expected: Sequence[Detections], actual: Sequence[Detections]) -> float:
    """Return the fraction of the summed scores that one side gives to an object and the other does not: 0 to 1."""
    unmatched_sum = score_sum = 0.0
    for first, second in (*zip(expected, actual, strict=True), *zip(actual, expected, strict=True)):
        is_match = (box_iou(first.boxes, second.boxes) >= MATCH_IOU) & (first.class_ids[:, None] == second.class_ids)
        matched_scores = (is_match * second.scores).max(axis=1, initial=PARITY_CONFIDENCE)
        unmatched_sum += float((first.scores - matched_scores).clip(0).sum())
        score_sum += float(first.scores.sum())
    return 2 * unmatched_sum / (score_sum + unmatched_sum + 1)


def _load_images(sources: Iterable[ImageSource | DecodedImage], short_side: int) -> list[DecodedImage]:
    def iterate_readable() -> Iterable[DecodedImage]:
        for source in sources:
            with suppress(UserError):  # the command reports it when it processes that image
                yield source if isinstance(source, DecodedImage) else load_image(source, short_side)

    return list(itertools.islice(iterate_readable(), PARITY_IMAGE_COUNT))


def _detect_all(engine: Engine, images: Sequence[DecodedImage]) -> list[Detections]:
    return [engine.detect(image, PARITY_CONFIDENCE, PARITY_NMS_IOU) for image in images]


class ParityReference:
    """The detections of `engine` on the first readable `sources`, and on the sample images if those yield too few."""

    def __init__(self, engine: Engine, sources: Iterable[ImageSource | DecodedImage]) -> None:
        self.images = _load_images(sources, engine.info.config.min_size)
        self.detections = _detect_all(engine, self.images)
        if sum(detections.scores.sum() for detections in self.detections) < MIN_SCORE_SUM:
            paths = filter(is_image, iterate_files(SAMPLE_IMAGE_DIRECTORY))
            sample_images = _load_images(paths, engine.info.config.min_size)
            self.images += sample_images
            self.detections += _detect_all(engine, sample_images)

    def check_parity(self, engine: Engine) -> float:
        """Return the score divergence of `engine`. Raise `ParityError` if it exceeds its precision's tolerance."""
        divergence = compute_score_divergence(self.detections, _detect_all(engine, self.images))
        precision = engine.info.precision
        if not divergence <= TOLERANCES[precision]:
            raise ParityError(
                f"score divergence from the float32 model is {divergence:.1%}; "
                f"the {precision} tolerance is {TOLERANCES[precision]:.0%}"
            )
        boxes = engine.detect(load_image(Image.new("RGB", (64, 48))), confidence=1.0).boxes
        if boxes.shape != (0, 4):
            raise ParityError(f"expected boxes of shape (0, 4) for a blank image at confidence=1.0, got {boxes.shape}")
        return divergence
