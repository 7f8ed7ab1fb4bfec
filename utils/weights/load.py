"""Opens any weights file as a `Checkpoint`, and validates its tensors against the network."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np

from config import Config
from nets.architecture import ARCHITECTURES
from nets.builders.shape_inference import infer_model_shapes
from nets.geometry import get_anchor_shapes
from utils.errors import UserError
from utils.files import DEFAULT_CHECKPOINT_PATH, ROOT, read_lines
from utils.presets import PRESETS
from utils.settings import ANCHOR_SETTINGS, Settings, create_config, replace_config
from utils.weights.checkpoint import Checkpoint, Weights, is_checkpoint, read_checkpoint
from utils.weights.keras_formats import is_keras_save, read_keras_save
from utils.weights.legacy_formats import UpstreamWeights, read_upstream_keras, read_upstream_torch

BUNDLED_MODELS = {"c4": DEFAULT_CHECKPOINT_PATH, "fpn": ROOT / "model_data" / "voc_resnet50_fpn.h5"}
VOC_CLASSES_PATH = ROOT / "model_data" / "voc_classes.txt"
TORCH_MAGIC = (b"PK\x03\x04", b"\x80\x02")  # a zip, or the pickle of PyTorch before 1.6
MAX_LISTED_TENSORS = 4


def resolve_model_path(model: str | os.PathLike[str] | None, default: str = "c4") -> Path:
    """Return the path that the `model` setting names: a bundled model, a run directory's best.h5, or itself.

    The only directory that it returns is a SavedModel. Raise UserError if there is no such model.
    """
    name = os.fspath(model or default)
    path = BUNDLED_MODELS.get(name, Path(name))
    if path.is_dir() and not (path / "saved_model.pb").exists():
        if not (path / "best.h5").is_file():
            raise UserError(f"{path}: expected a run directory with a best.h5, or a SavedModel")
        return path / "best.h5"
    if not path.exists():
        raise UserError(f"{path}: no such model file. The bundled models are {' and '.join(BUNDLED_MODELS)}")
    return path


def load_checkpoint(
    path: Path, settings: Settings, classes: Sequence[str] | None = None, allow_unnamed: bool = False
) -> Checkpoint:
    """Read a checkpoint, a Keras save of our model or upstream weights, and validate every tensor.

    Args:
        settings: its explicit anchors apply to upstream weights, which record none.
        classes: the class names of weights that record none. The default for 20 classes is VOC's.
        allow_unnamed: give empty names to classes that `classes` does not name, instead of raising.
    """
    if not path.is_file():
        raise UserError(f"{path}: " + ("is a directory; expected a weights file" if path.is_dir() else "no such file"))
    if is_checkpoint(path):
        checkpoint = read_checkpoint(path)
    elif is_keras_save(path):
        checkpoint = read_keras_save(path)
        if not checkpoint.classes:  # a model from `get_model`
            checkpoint = replace(checkpoint, classes=_resolve_classes(checkpoint.weights, classes, path, allow_unnamed))
    else:
        upstream = _read_upstream(path)
        config = replace_config(
            create_config(upstream.architecture), **PRESETS[upstream.preset], base_filters=upstream.base_filters
        )
        config = settings.apply_explicit(config, ANCHOR_SETTINGS)
        _validate_anchor_count(upstream.weights, config, path)
        classes = _resolve_classes(upstream.weights, classes, path, allow_unnamed)
        checkpoint = Checkpoint(config, classes, upstream.weights)
    validate_tensors(checkpoint, str(path))
    return checkpoint


def _read_upstream(path: Path) -> UpstreamWeights:
    if h5py.is_hdf5(path):
        return read_upstream_keras(path)
    with path.open("rb") as file:
        if file.read(4).startswith(TORCH_MAGIC):
            return read_upstream_torch(path)
    raise UserError(f"{path}: is not a checkpoint, a Keras save, or an upstream .h5 or .pth")


def _validate_anchor_count(weights: Weights, config: Config, path: Path) -> None:
    stored_count, configured_count = (
        np.size(weights.get("rpn_out_regress/bias", ())) // 4,
        len(get_anchor_shapes(config)),
    )
    if stored_count and stored_count != configured_count:
        raise UserError(
            f"{path}: has {stored_count} anchors per location, and the settings make {configured_count}. "
            "Pass the --anchor-box-scales and --anchor-box-ratios that it was trained with"
        )


def count_classes(weights: Weights) -> int:
    """Return the number of classes of the classifier, whose name holds its number of outputs; 0 if there is none."""
    return next((bias.size - 1 for name, bias in weights.items() if name == f"dense_class_{bias.size}/bias"), 0)


def _resolve_classes(
    weights: Weights, classes: Sequence[str] | None, path: Path, allow_unnamed: bool
) -> tuple[str, ...]:
    count = count_classes(weights)
    if count < 1:
        raise UserError(f"{path}: lacks the tensors of dense_class")
    voc_classes = tuple(read_lines(VOC_CLASSES_PATH))
    if classes and len(classes) == count:
        return tuple(classes)
    if count == len(voc_classes) and (allow_unnamed or not classes):
        return voc_classes
    if allow_unnamed:
        return ("",) * count
    if classes:
        raise UserError(f"{path}: has {count} classes, and the class file names {len(classes)}")
    raise UserError(
        f"{path}: has {count} classes, not VOC's {len(voc_classes)}, and no names for them. Pass --classes FILE"
    )


def validate_architecture(config: Config, source: str) -> None:
    """Raise UserError, naming `source`, if `config.architecture` is not registered in this process."""
    if config.architecture not in ARCHITECTURES:
        raise UserError(
            f"{source}: has the architecture {config.architecture!r}; expected one of {', '.join(ARCHITECTURES)}. "
            "Add it to nets.architecture.ARCHITECTURES first"
        )


def validate_tensors(checkpoint: Checkpoint, source: str) -> None:
    """Raise UserError, naming `source`, for tensors that are missing, unexpected, of the wrong shape or not finite."""
    validate_architecture(checkpoint.config, source)
    shapes, weights = infer_model_shapes(checkpoint.config, len(checkpoint.classes)).weight_shapes, checkpoint.weights
    names_by_problem = {
        "lacks": [name for name in shapes if name not in weights],
        "has the unexpected tensors": [name for name in weights if name not in shapes],
        "has the wrong shape for": [
            f"{name} (expected {shape}, got {weights[name].shape})"
            for name, shape in shapes.items()
            if name in weights and weights[name].shape != shape
        ],
        "has values that are not finite in": [name for name in weights if not np.isfinite(weights[name]).all()],
    }
    for problem, names in names_by_problem.items():
        if names:
            remainder = f" and {len(names) - MAX_LISTED_TENSORS} more" if len(names) > MAX_LISTED_TENSORS else ""
            raise UserError(f"{source}: {problem} {', '.join(names[:MAX_LISTED_TENSORS])}{remainder}")
