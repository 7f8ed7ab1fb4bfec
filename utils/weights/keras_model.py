"""Converts a Keras `model_all` in memory to a `Checkpoint`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import keras
import numpy as np

from config import Config
from nets.frcnn import FasterRCNN, get_model, get_named_variables
from nets.migrations import encode_config
from utils.errors import UserError
from utils.weights.checkpoint import Checkpoint, Weights
from utils.weights.keras_formats import decode_model_metadata
from utils.weights.load import count_classes, validate_tensors

SOURCE = "model_all"
PROBE_SIZE = 64
PROBE_TOLERANCE = 0.02  # relative; allows for mixed precision


def convert_keras_model(model_all: keras.Model, classes: Sequence[str] | None, config: Config | None) -> Checkpoint:
    """Return the weights and metadata of `model_all`. `classes` and `config` replace those that it records."""
    if not isinstance(model_all, keras.Model):
        raise UserError(f"{SOURCE}: expected a keras.Model, got {type(model_all).__name__}")
    metadata = model_all.metadata if isinstance(model_all, FasterRCNN) else {}
    if config is not None:
        metadata |= encode_config(config)
    if "config" not in metadata:
        raise UserError(f"{model_all.name}: is not the model_all of `get_model`, so pass its `Config` as config")
    variables = get_named_variables(model_all)
    weights: Weights = {name: np.asarray(variable.numpy(), np.float32) for name, variable in variables.items()}
    checkpoint = decode_model_metadata(metadata, weights, Path(SOURCE))
    checkpoint = replace(checkpoint, classes=checkpoint.classes if classes is None else tuple(classes))
    class_count = count_classes(weights)
    if class_count and len(checkpoint.classes) != class_count:
        raise UserError(f"classes: expected the model's {class_count} class names, got {len(checkpoint.classes)}")
    validate_tensors(checkpoint, SOURCE)
    _validate_outputs(model_all, checkpoint)
    return checkpoint


def _validate_outputs(model_all: keras.Model, checkpoint: Checkpoint) -> None:
    """The engines build the network from its `Config`, so they would ignore a changed layer that has no weights."""
    images = np.random.default_rng(0).normal(0, 50, (1, PROBE_SIZE, PROBE_SIZE, 3)).astype(np.float32)
    inputs = [images, np.array([[[0.1, 0.2, 0.9, 0.7]]], np.float32)]
    expected_outputs = get_model(checkpoint.config, len(checkpoint.classes), checkpoint.weights)[2](inputs)
    outputs = [np.asarray(output, np.float32) for output in keras.tree.flatten(model_all(inputs))]
    if len(outputs) != len(expected_outputs) or not all(
        actual.shape == expected.shape
        and np.linalg.norm(actual - expected) <= PROBE_TOLERANCE * np.linalg.norm(expected)
        for actual, expected in zip(outputs, expected_outputs, strict=True)
    ):
        raise UserError(
            f"{SOURCE}: its outputs differ from those of the {checkpoint.config.architecture} network with the same "
            "weights. To change the layers, add an architecture to nets.architecture.ARCHITECTURES"
        )
