"""The interface of an engine: the same detections, whichever runtime computes them."""

import json
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from config import Config
from nets.migrations import FORMAT_VERSION, build_stored_config, migrate_config
from utils.detections import Detections
from utils.errors import UserError
from utils.format_version import validate_format_version
from utils.images import DecodedImage
from utils.weights.checkpoint import Checkpoint

DEFAULT_CONFIDENCE = 0.5
RunFunction = Callable[[np.ndarray, float, float], Mapping[str, Any]]


@dataclass(frozen=True)
class ModelInfo:
    """A model's metadata, which an export stores as JSON. The defaults are for format 1, which lacks those fields."""

    config: Config
    classes: tuple[str, ...]
    nms_iou: float
    precision: str
    confidence: float = DEFAULT_CONFIDENCE
    objectness_threshold: float | None = None
    objectness_exponent: float = 0.0
    trained_images: frozenset[str] | None = None

    @staticmethod
    def from_checkpoint(checkpoint: Checkpoint, precision: str = "float32") -> ModelInfo:
        calibration = checkpoint.calibration
        return ModelInfo(
            checkpoint.config,
            checkpoint.classes,
            calibration.nms_iou,
            precision,
            DEFAULT_CONFIDENCE if calibration.confidence is None else calibration.confidence,
            calibration.objectness_threshold,
            calibration.objectness_exponent,
            checkpoint.trained_images,
        )

    def to_json(self) -> str:
        return json.dumps(asdict(self) | {"format": FORMAT_VERSION}, default=sorted)

    @staticmethod
    def from_json(text: str | bytes | None, path: Path) -> ModelInfo:
        """Parse the metadata of the export `path`, of any format version."""
        try:
            values = dict(json.loads(text or ""))
            version = values.pop("format", 1)
            validate_format_version(version, path)
            values["config"] = build_stored_config(migrate_config(values["config"], version))
            values["classes"] = tuple(values["classes"])
            if values.get("trained_images") is not None:
                values["trained_images"] = frozenset(values["trained_images"])
            return ModelInfo(**values)
        except UserError:
            raise
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{path}: was not written by export.py") from error


@dataclass(frozen=True)
class Engine:
    """A loaded model. Several threads may call it at once."""

    info: ModelInfo
    device: str
    run: RunFunction
    """(H, W, 3) uint8 pixels, confidence, nms_iou -> the outputs of `Detector.detect`."""
    resizes_in_graph: bool = False
    """Leave resizing to an export's own graph, as its consumers do. Pillow is faster."""

    def detect(self, image: DecodedImage, confidence: float, nms_iou: float | None = None) -> Detections:
        """Return the detections in the pixels of the original image. `nms_iou=None` is the model's own."""
        pixels = np.asarray(image.image if self.resizes_in_graph else image.resize(self.info.config))
        return self.detect_pixels(pixels, confidence, nms_iou).rescale(image.width, image.height)

    def detect_pixels(self, pixels: np.ndarray, confidence: float, nms_iou: float | None = None) -> Detections:
        """`detect`, for (H, W, 3) uint8 pixels that are already resized."""
        outputs = self.run(pixels, confidence, self.info.nms_iou if nms_iou is None else nms_iou)
        boxes, scores, class_ids = (np.asarray(outputs[name]) for name in ("boxes", "scores", "class_ids"))
        height, width = pixels.shape[:2]
        return Detections(boxes, scores, class_ids, self.info.classes, width, height, float(outputs["best_score"]))

    def __str__(self) -> str:
        return f"{self.device}, in {self.info.precision}"


def describe_cpu(thread_count: int) -> str:
    """Return the device name of an engine on the CPU."""
    return f"the CPU ({thread_count} {'thread' if thread_count == 1 else 'threads'})"
