"""Opens a model on the engine that the settings select, and runs it on images."""

import functools
import itertools
import logging
import numbers
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from utils.data.classes import read_classes
from utils.detections import Detections
from utils.devices import describe_gpu_problem, get_cpu_count, has_gpu, set_thread_count, start_tensorflow
from utils.errors import UserError
from utils.export.onnx_cache import RESIZE_SETTINGS, OnnxCacheEntry
from utils.export.parity import PARITY_IMAGE_COUNT, ParityError, ParityReference
from utils.images import DecodedImage, ImageSource, load_image
from utils.inference.summary import format_model_summary
from utils.inference.tiling import detect_in_tiles
from utils.runtime.engine import Engine, ModelInfo
from utils.runtime.onnx_engine import create_onnx_engine, load_onnx_export
from utils.settings import Settings, replace_config
from utils.weights.checkpoint import Checkpoint, is_checkpoint, read_checkpoint
from utils.weights.load import BUNDLED_MODELS, load_checkpoint, resolve_model_path, validate_architecture

MAX_WORKER_COUNT = 16  # each holds an image and the network's activations
MAX_SIDE = 4096  # the limit of `Config.max_size`
NETWORK_OVERRIDES = ("min_size", "proposals", "class_agnostic_nms")
CALIBRATION_OVERRIDES = ("objectness_threshold", "objectness_exponent")
Sources = Iterable[ImageSource | DecodedImage]

logger = logging.getLogger("frcnn")


def map_in_parallel[Item, Result](function: Callable[[Item], Result], items: Iterable[Item]) -> Generator[Result]:
    """`map`, in order and in constant memory, with a thread per core. Each decodes, detects and draws one item."""
    worker_count = min(get_cpu_count(), MAX_WORKER_COUNT)
    pool = ThreadPoolExecutor(worker_count)
    try:
        yield from pool.map(function, items, buffersize=2 * worker_count + 2)
    finally:
        pool.shutdown(cancel_futures=True)


class Predictor:
    """A model with the settings of `settings.predict`. Its engine starts at the first image.

    Args:
        other_classes_ok: `classes` may differ from the model's own names, because it also selects the data's.

    Attributes:
        model: the model's path.
        config: its `Config`, with the overrides of NETWORK_OVERRIDES.
        confidence: the setting, else the model's calibrated value, else 0.5.
        trained_images: see `Checkpoint`.
    """

    def __init__(self, settings: Settings, other_classes_ok: bool = False) -> None:
        self._all_settings, self.settings = settings, settings.predict
        if self.settings.threads:
            set_thread_count(self.settings.threads)
        self.model = resolve_model_path(self.settings.model)
        self.is_export = self.model.is_dir() or self.model.suffix.lower() == ".onnx"
        class_file = self.settings.classes
        self._class_names = read_classes(Path(class_file), self.settings.encoding) if class_file else None
        self._engine: Engine | None = None
        self._engine_lock = threading.Lock()

        info = self._read_info()
        self.classes, self.trained_images = info.classes, info.trained_images
        self._stored_sizes: dict[str, Any] = {name: getattr(info.config, name) for name in RESIZE_SETTINGS}
        self.confidence = info.confidence if self.settings.confidence is None else self.settings.confidence
        self.nms_iou = info.nms_iou if self.settings.nms_iou is None else self.settings.nms_iou
        if self.is_export:
            self._validate_export_settings(info)
            self.config = info.config
        else:
            validate_architecture(info.config, str(self.model))
            overrides = self._get_overrides(NETWORK_OVERRIDES)
            if "min_size" in overrides:
                max_size = round(info.config.max_size * overrides["min_size"] / info.config.min_size)
                overrides["max_size"] = min(max_size, MAX_SIDE)
            self.config = replace_config(info.config, **overrides)
        self._validate_classes(other_classes_ok)

    def _get_overrides(self, names: Iterable[str]) -> dict[str, Any]:
        return {name: value for name in names if (value := getattr(self.settings, name)) is not None}

    def _read_info(self) -> ModelInfo:
        if self.is_export:
            return self.engine().info
        if is_checkpoint(self.model):
            return ModelInfo.from_checkpoint(read_checkpoint(self.model, with_weights=False))
        return ModelInfo.from_checkpoint(load_checkpoint(self.model, self._all_settings, self._class_names))

    def _validate_export_settings(self, info: ModelInfo) -> None:
        for name, value in self._get_overrides((*NETWORK_OVERRIDES, *CALIBRATION_OVERRIDES)).items():
            fixed_value = getattr(info.config if name in NETWORK_OVERRIDES else info, name)
            if value != fixed_value:
                raise UserError(
                    f"setting {name}: {self.model} is an export with a fixed {name} of {fixed_value}, "
                    f"got {value}. Use its checkpoint, or export again with that setting"
                )
        if self.settings.exact and (info.precision != "float32" or info.objectness_threshold is not None):
            raise UserError(f"setting exact: {self.model} was exported without --exact. Use its checkpoint")

    def _validate_classes(self, other_classes_ok: bool) -> None:
        # A class file that config.py names is a default for weights without names, and not an error for others.
        is_default = self.settings.classes == type(self.settings).classes
        if self._class_names not in (None, self.classes) and not (other_classes_ok or is_default):
            raise UserError(
                f"{self.model}: has its own {len(self.classes)} class names; --classes is for weights with none"
            )
        for name in self.settings.only:
            if name not in self.classes:
                raise UserError(f"setting only: the model has no class '{name}'. It has: {', '.join(self.classes)}")

    def engine(self, sources: Sources = ()) -> Engine:
        """Return the engine, and start it if necessary. A new int8 model's parity check uses the first `sources`."""
        with self._engine_lock:
            if self._engine is None:
                self._engine = self._load_export() if self.is_export else self._create_engine(sources)
        return self._engine

    def _start_engine_on_first_images(self, sources: Iterable[ImageSource]) -> Iterator[ImageSource]:
        """Yield `sources`, after starting the engine on the first few: one image is too noisy for a parity check."""
        iterator = iter(sources)
        head = list(itertools.islice(iterator, 0 if self._engine else PARITY_IMAGE_COUNT))
        if rereadable_sources := [source for source in head if not hasattr(source, "read")]:
            self.engine(rereadable_sources)
        yield from itertools.chain(head, iterator)

    def _load_export(self) -> Engine:
        engine_name = "tensorflow" if self.model.is_dir() else "onnx"
        if self.settings.engine not in ("auto", engine_name):
            raise UserError(
                f"setting engine: expected {engine_name} for the export {self.model}, got {self.settings.engine}"
            )
        if engine_name == "onnx":
            return load_onnx_export(self.model)
        start_tensorflow()
        from utils.runtime.tensorflow_engine import load_saved_model

        return load_saved_model(self.model)

    def _create_engine(self, sources: Sources) -> Engine:
        uses_gpu = self.settings.engine != "onnx" and has_gpu()
        if self.settings.engine != "onnx" and not uses_gpu and (problem := describe_gpu_problem()):
            logger.warning("%s", problem)
        if not uses_gpu and self.settings.engine != "tensorflow":
            return self._create_onnx_engine(sources)
        start_tensorflow()
        from utils.runtime.tensorflow_engine import create_tensorflow_engine

        return create_tensorflow_engine(self.checkpoint(), batched=uses_gpu and not self.settings.exact)

    def _create_onnx_engine(self, sources: Sources) -> Engine:
        graph_options = self._get_overrides(("exact", *CALIBRATION_OVERRIDES))
        entry = OnnxCacheEntry(self.model, self.config, self.classes, graph_options)
        if content := entry.read():
            return create_onnx_engine(content, self.model, self.config)
        from utils.export.onnx_graph import build_onnx_model

        logger.info("Preparing %s for ONNX Runtime. The result is cached in %s", self.model.name, entry.directory)
        # The entry serves every min_size, so its parity is checked at the size that the ranges were measured at.
        checkpoint = replace(self.checkpoint(), config=replace(self.config, **self._stored_sizes))

        def build_engine(int8: bool) -> tuple[bytes, Engine]:
            content = build_onnx_model(checkpoint, int8).SerializeToString()
            return content, create_onnx_engine(content, self.model)

        content, engine = build_engine(int8=bool(checkpoint.calibration.ranges))
        # The test suite checks the bundled models' parity.
        if checkpoint.calibration.ranges and self.model not in BUNDLED_MODELS.values():
            float_content, float_engine = build_engine(int8=False)
            try:
                ParityReference(float_engine, sources).check_parity(engine)
            except ParityError as error:
                logger.warning("%s runs in float32 instead of int8: %s", self.model, error)
                content, engine = float_content, float_engine
        entry.write(content)
        return engine if checkpoint.config == self.config else create_onnx_engine(content, self.model, self.config)

    def checkpoint(self) -> Checkpoint:
        """Read the model's weights, and return it with this predictor's settings."""
        if self.is_export:
            raise UserError(f"{self.model}: is an export, and this needs the checkpoint that it was made from")
        checkpoint = load_checkpoint(self.model, self._all_settings, self._class_names)
        if self.settings.exact:
            checkpoint = checkpoint.disable_optimizations()
        overrides = self._get_overrides(CALIBRATION_OVERRIDES)
        calibration = replace(checkpoint.calibration, nms_iou=self.nms_iou, **overrides)
        if self.confidence != ModelInfo.from_checkpoint(checkpoint).confidence:
            calibration = replace(calibration, confidence=self.confidence)
        return replace(checkpoint, config=self.config, calibration=calibration)

    def load(self, source: ImageSource) -> DecodedImage:
        """Decode an image, at no higher a resolution than the network needs."""
        needs_full_size = self.settings.tile or self.settings.exact
        return load_image(source, None if needs_full_size else self.config.min_size)

    def resolve_confidence(self, confidence: float | None) -> float:
        """Return a validated per-call `confidence`, or this predictor's for None."""
        if confidence is None:
            return self.confidence
        if not isinstance(confidence, numbers.Real) or not 0 <= confidence <= 1:
            raise UserError(f"confidence: expected a number from 0 to 1, got {confidence!r}")
        return float(confidence)

    def detect_decoded(self, image: DecodedImage, confidence: float | None = None) -> Detections:
        """Return the objects of `image` that score above `confidence`; None is `self.confidence`."""
        confidence = self.resolve_confidence(confidence)
        detect = functools.partial(self.engine([image]).detect, confidence=confidence, nms_iou=self.nms_iou)
        tile_size = self.settings.tile
        detections = detect_in_tiles(image, tile_size, detect, self.nms_iou) if tile_size else detect(image)
        if not self.settings.only:
            return detections
        class_ids = [self.classes.index(name) for name in self.settings.only]
        return detections.select(np.isin(detections.class_ids, class_ids))

    def summary(self) -> str:
        """Return a table of parameters and multiply-adds."""
        validate_architecture(self.config, str(self.model))
        return format_model_summary(self.config, self.classes)
