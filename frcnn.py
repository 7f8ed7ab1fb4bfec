"""Faster R-CNN for Keras 3 and TensorFlow: the Python API."""

import os
import shutil
import tempfile
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from PIL import Image

from config import Config, PredictConfig, TrainConfig
from utils.data.classes import read_classes
from utils.detections import Detections
from utils.devices import start_tensorflow
from utils.errors import UserError
from utils.files import iterate_files
from utils.images import ImageSource, is_image, load_image
from utils.inference.predictor import Predictor, map_in_parallel
from utils.media.crops import save_crops
from utils.output_directory import OutputDirectory
from utils.settings import ANCHOR_SETTINGS, Settings, build_settings, get_field_names, validate_keys
from utils.visualization.boxes import draw_detections
from utils.weights.checkpoint import write_checkpoint
from utils.weights.keras_formats import encode_model_metadata

if TYPE_CHECKING:
    import keras
    import tensorflow as tf

    from utils.commands.train import TrainingResult
    from utils.evaluation.result import EvaluationResult

__all__ = ["FRCNN", "Detections", "UserError"]

DEFAULT_CROP_DIRECTORY = Path("img_crop")
DATA_SETTINGS = ("format", "classes", "encoding", "val_share", "merge_val", "seed")
PathLike = str | os.PathLike[str]


class FRCNN(Predictor):
    """A trained detector. Bad input raises `UserError`.

    Args:
        model: "c4" or "fpn" (bundled), a checkpoint, a run directory, a Keras save, upstream weights or an export.
        settings: those of `PredictConfig` in config.py. Upstream weights also take `anchor_box_scales` and
            `anchor_box_ratios`.
    """

    def __init__(self, model: PathLike | None = None, **settings: Any) -> None:
        validate_keys(settings, [*get_field_names(PredictConfig), *ANCHOR_SETTINGS], "FRCNN")
        if model:
            settings["model"] = os.fspath(model)
        self._inherited_settings = {name: settings[name] for name in ("threads", *ANCHOR_SETTINGS) if name in settings}
        super().__init__(build_settings(settings, source="FRCNN"))

    @classmethod
    def from_keras(
        cls,
        model_all: keras.Model,
        classes: Sequence[str] | PathLike | None = None,
        config: Config | None = None,
        **settings: Any,
    ) -> Self:
        """Return a detector with a copy of the present weights of `model_all`.

        Args:
            classes: the names, or a file of them. None: those of the detector that the model came from.
            config: the network's settings. None: those that `get_model` recorded in the model.
        """
        from utils.weights.keras_model import convert_keras_model

        if isinstance(classes, str | os.PathLike):
            classes = read_classes(Path(classes), settings.get("encoding", PredictConfig.encoding))
        checkpoint = convert_keras_model(model_all, classes, config)
        path = Path(tempfile.mkdtemp(prefix="frcnn-"), "keras_model.h5")
        try:
            write_checkpoint(checkpoint, path)
            detector = cls(path, **settings)
        except BaseException:
            shutil.rmtree(path.parent)
            raise
        weakref.finalize(detector, shutil.rmtree, path.parent, ignore_errors=True)
        return detector

    def detect(self, image: ImageSource, confidence: float | None = None) -> Detections:
        """Return the objects in a path, encoded bytes, a binary file object, a PIL image or an RGB array.

        `confidence` replaces the detector's for this call.
        """
        return replace(self.detect_decoded(self.load(image), confidence), source=image)

    def detect_many(
        self, images: PathLike | Iterable[ImageSource], confidence: float | None = None, skip_errors: bool = False
    ) -> Iterator[Detections]:
        """Yield `detect` of each image, in order, using every core. A result's `source` is its input.

        Args:
            images: an iterable of images, or a directory, which is searched recursively.
            skip_errors: for an unreadable image, yield an empty result with its `error` instead of raising.
        """
        confidence = self.resolve_confidence(confidence)
        if isinstance(images, str | os.PathLike):
            path = Path(images)
            if not path.exists():
                raise UserError(f"{path}: no such file or directory")
            images = (file for file in iterate_files(path) if is_image(file)) if path.is_dir() else [path]
        elif isinstance(images, bytes | bytearray | memoryview | Image.Image) or hasattr(images, "read"):
            raise UserError(f"images: expected a directory or an iterable of images, got {type(images).__name__}")
        elif isinstance(images, np.ndarray) and images.ndim == 3 and images.shape[2] in (1, 3, 4):
            raise UserError(f"images: expected an iterable of images, got one image of shape {images.shape}")

        def detect_source(source: ImageSource) -> Detections:
            try:
                image = self.load(source)
            except UserError as error:
                if not skip_errors:
                    raise
                return Detections.from_error(error, self.classes, source)
            return replace(self.detect_decoded(image, confidence), source=source)

        return map_in_parallel(detect_source, self._start_engine_on_first_images(images))

    def detect_image(
        self, image: ImageSource, crop: bool | PathLike = False, count: bool = False, confidence: float | None = None
    ) -> Image.Image:
        """Return an upright copy of the image, with its objects drawn on it.

        Args:
            crop: also save each object as an image, in this directory, or in img_crop/ for True.
            count: also print the number of objects of each class.
        """
        decoded = load_image(image)
        detections = self.detect_decoded(decoded, confidence)
        if crop:
            input_paths = [Path(image)] if isinstance(image, str | os.PathLike) else []
            directory = OutputDirectory(DEFAULT_CROP_DIRECTORY if crop is True else Path(crop), input_paths)
            save_crops(decoded.image, detections, directory, input_paths[0].name if input_paths else "image")
        if count:
            for label, object_count in Counter(detections.labels).most_common():
                print(f"{label}: {object_count}")
        return draw_detections(decoded.image, detections, self.settings.font)

    def _build_training_settings(self, settings: dict[str, Any], source: str, preset: str | None = None) -> Settings:
        validate_keys(settings, [*get_field_names(TrainConfig), *get_field_names(Config)], source)
        return build_settings(self._inherited_settings | settings, preset, source)

    def train(
        self, callbacks: Sequence[keras.callbacks.Callback] = (), preset: str | None = None, **settings: Any
    ) -> TrainingResult:
        """Train a new model, as train.py does. This detector does not change: open `FRCNN(result.model_path)`.

        The run starts from this detector's model if one was named, and otherwise from train.py's default.

        Args:
            settings: those of `TrainConfig` and `Config` in config.py, such as `data` and `max_minutes`.
        """
        from utils.commands.train import run_training

        if self.settings.model and not {"model", "backbone"} & settings.keys():
            if self.is_export:
                raise UserError(f"{self.model}: is an export, and training needs the checkpoint that it was made from")
            settings["model"] = self.settings.model
        return run_training(self._build_training_settings(settings, "FRCNN.train", preset), callbacks=callbacks)

    def evaluate(
        self, data: PathLike | None = None, split: str | None = None, out: PathLike | None = None, **settings: Any
    ) -> EvaluationResult:
        """Score the model on the images of `data` that it did not train on, as evaluate.py does.

        Args:
            split: train, val, trainval, test, all or a split list's name. None: test, else val, else all.
            out: a directory for the reports and plots. None: write nothing.
            settings: how to read the data: any of DATA_SETTINGS.
        """
        from utils.commands.evaluate import evaluate_model

        validate_keys(settings, DATA_SETTINGS, "FRCNN.evaluate")
        if data is not None:
            settings["data"] = os.fspath(data)
        return evaluate_model(self, build_settings(settings).train, split, None if out is None else Path(out))

    def export(
        self, format: str = "onnx", out: PathLike | None = None, int8: bool = False, images: PathLike | None = None
    ) -> Path:
        """Write the model with this detector's settings, as export.py does, and return the export's path.

        Args:
            format: onnx, savedmodel or h5.
            out: must not exist. None: a name in exports/.
            images: a directory of images for the parity check.
        """
        from utils.commands.export import export_model

        return export_model(self, format, int8, Path(out) if out else None, Path(images) if images else None).path

    def keras_models(self) -> tuple[keras.Model, keras.Model, keras.Model]:
        """Return `model_rpn, model_classifier, model_all` of `get_model`, with a copy of this detector's weights."""
        checkpoint = self.checkpoint()
        start_tensorflow()
        from nets.frcnn import get_model

        models = get_model(checkpoint.config, len(checkpoint.classes), checkpoint.weights)
        models[2].metadata = encode_model_metadata(checkpoint)
        return models

    def make_dataset(self, data: PathLike, split: str = "train", **settings: Any) -> tf.data.Dataset:
        """Return the batches of a split of `data` for `model_all.fit` and `evaluate`, with this detector's classes.

        Args:
            settings: those of `TrainConfig` for reading, batching and augmentation, such as `batch_size`.
        """
        validate_keys(settings, get_field_names(TrainConfig), "FRCNN.make_dataset")
        start_tensorflow()
        from utils.training.keras_dataset import build_tf_dataset

        all_settings = self._build_training_settings(settings | {"data": os.fspath(data)}, "FRCNN.make_dataset")
        return build_tf_dataset(all_settings, self.config, self.classes, split)
