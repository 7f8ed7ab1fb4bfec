"""The checkpoint: an HDF5 file of weights by layer name, with the model's classes, settings and calibration."""

import json
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from config import Config
from nets.builders.base import Role
from nets.builders.shape_inference import NORM_WEIGHTS, infer_model_shapes
from nets.migrations import FORMAT_KEY, build_stored_config, encode_config, get_format_version, migrate_checkpoint
from utils.errors import UserError
from utils.files import write_atomically
from utils.format_version import validate_format_version

UNCALIBRATED_NMS_IOU = 0.3  # as upstream
MAX_WEIGHT_BYTES = 2 << 30
TRAINED_IMAGES_KEY = "trained_images"
# Keras assigns a layer's tensors by their order in its `weight_names` attribute.
KERAS_WEIGHT_ORDER = ("kernel", "bias", *NORM_WEIGHTS)
COMPACT_SIGNIFICANT_BITS = 8
Weights = dict[str, np.ndarray]


@dataclass(frozen=True)
class Calibration:
    """What the end of training measured on validation images."""

    nms_iou: float = UNCALIBRATED_NMS_IOU
    objectness_threshold: float | None = None
    """Proposals below it are not classified."""
    ranges: dict[str, tuple[float, float]] = field(default_factory=dict)
    """Each activation's minimum and maximum, for int8."""
    confidence: float | None = None
    """The confidence with the best F1."""
    objectness_exponent: float = 0.0
    """Scores are multiplied by this power of their proposal's objectness."""


@dataclass(frozen=True)
class Checkpoint:
    """A model in memory. `weights` are float32, by names such as "conv1/kernel"."""

    config: Config
    classes: tuple[str, ...]
    weights: Weights
    calibration: Calibration = Calibration()
    trained_images: frozenset[str] | None = None
    """The `Sample.digest` of each training image. None if the file does not record them."""

    def disable_optimizations(self) -> Checkpoint:
        """Return the same model without inference optimizations: in float32, on every proposal."""
        return replace(self, calibration=replace(self.calibration, objectness_threshold=None, ranges={}))


@contextmanager
def convert_read_errors(path: Path) -> Iterator[None]:
    """Raise the errors of parsing a model file as a `UserError` that names `path`."""
    try:
        yield
    except UserError:
        raise
    except (OSError, KeyError, TypeError, ValueError, RuntimeError, zipfile.BadZipFile) as error:
        raise UserError(f"{path}: corrupt, or not a model file ({str(error).partition('\n')[0]})") from error


@contextmanager
def open_hdf5(path: Path) -> Iterator[h5py.File]:
    """Open a file for reading, under `convert_read_errors`."""
    with convert_read_errors(path), h5py.File(path, "r", locking=False) as file:
        yield file


def list_datasets(file: h5py.File, path: Path) -> dict[str, h5py.Dataset]:
    """Return every dataset of `file` by its path. Data in other files, or above the size limit, is refused."""
    datasets: dict[str, h5py.Dataset] = {}
    links: dict[str, object] = {}
    file.visititems_links(links.__setitem__)
    for name, link in links.items():
        item = file[name] if isinstance(link, h5py.HardLink) else None
        if item is None or (isinstance(item, h5py.Dataset) and (item.external or item.is_virtual)):
            raise UserError(f"{path}: {name} is a link to other data, which a model file may not have")
        if isinstance(item, h5py.Dataset):
            datasets[name] = item
    if sum(max(dataset.size * 4, dataset.nbytes) for dataset in datasets.values()) > MAX_WEIGHT_BYTES:
        raise UserError(f"{path}: holds more than the limit of {MAX_WEIGHT_BYTES >> 30} GB of weights")
    return datasets


def read_tensors(datasets: Mapping[str, h5py.Dataset]) -> Weights:
    """Read the datasets of Keras' HDF5 layout, "[model_weights/]LAYER/.../WEIGHT[:0]", as "LAYER/WEIGHT"."""
    prefix = "model_weights/" if any(name.startswith("model_weights/") for name in datasets) else ""
    weights = {}
    for name, dataset in datasets.items():
        if name.startswith(prefix):
            components = name.removeprefix(prefix).split("/")
            weights[f"{components[0]}/{components[-1].split(':')[0]}"] = dataset[()].astype(np.float32, copy=False)
    return weights


def encode_metadata(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the attributes of a checkpoint's file: the format version, and three JSON strings."""
    calibration = asdict(checkpoint.calibration)
    calibration["roi_cut"] = calibration.pop("objectness_threshold")
    values = {"classes": json.dumps(checkpoint.classes), "calibration": json.dumps(calibration)}
    return encode_config(checkpoint.config) | values


def decode_metadata(attributes: Mapping[str, Any], path: Path) -> Checkpoint:
    """The inverse of `encode_metadata`, for any format version. The result has no weights."""
    version = get_format_version(attributes)
    validate_format_version(version, path)
    config, calibration = migrate_checkpoint(
        json.loads(attributes["config"]), json.loads(attributes["calibration"]), version
    )
    calibration["objectness_threshold"] = calibration.pop("roi_cut")
    calibration["ranges"] = {name: (low, high) for name, (low, high) in calibration["ranges"].items()}
    classes = tuple(json.loads(attributes["classes"]))
    return Checkpoint(build_stored_config(config), classes, {}, Calibration(**calibration))


def is_checkpoint(path: Path) -> bool:
    """Whether `path` has the format of `write_checkpoint`."""
    if not h5py.is_hdf5(path):
        return False
    with open_hdf5(path) as file:
        return FORMAT_KEY in file.attrs


def read_checkpoint(path: Path, with_weights: bool = True) -> Checkpoint:
    """Read a file of `write_checkpoint`, of any format version. Its tensors are not validated."""
    with open_hdf5(path) as file:
        checkpoint = decode_metadata(file.attrs, path)
        datasets = list_datasets(file, path)
        if (digests := datasets.pop(TRAINED_IMAGES_KEY, None)) is not None:
            checkpoint = replace(checkpoint, trained_images=frozenset(digests.asstr()[()]))
        return replace(checkpoint, weights=read_tensors(datasets)) if with_weights else checkpoint


def write_checkpoint(checkpoint: Checkpoint, path: Path, compact: bool = False) -> None:
    """Write `checkpoint` atomically. `compact` rounds and compresses the hidden layers' kernels: a third the size."""
    names_by_layer: dict[str, list[str]] = {}
    for name in checkpoint.weights:
        names_by_layer.setdefault(name.split("/")[0], []).append(name)
    compact_names = set()
    if compact:
        layers = infer_model_shapes(checkpoint.config, len(checkpoint.classes)).layers.values()
        compact_names = {f"{layer.name}/kernel" for layer in layers if layer.role in (Role.HIDDEN, Role.RESIDUAL)}
    # Through a Python file, a full disk is an ordinary OSError and not a crash inside HDF5.
    with write_atomically(path) as temporary_path, temporary_path.open("w+b") as stream, h5py.File(stream, "w") as file:
        file.attrs.update(encode_metadata(checkpoint))
        file.attrs.update(layer_names=list(names_by_layer), backend="tensorflow", keras_version="3")
        if checkpoint.trained_images is not None:
            digests = np.array(sorted(checkpoint.trained_images), "S")
            file.create_dataset(TRAINED_IMAGES_KEY, data=digests, compression="gzip")
        for layer_name, names in names_by_layer.items():
            names.sort(key=lambda name: KERAS_WEIGHT_ORDER.index(name.split("/")[1]))
            group = file.create_group(layer_name, track_order=True)
            group.attrs["weight_names"] = [f"{name}:0" for name in names]
            for name in names:
                values = checkpoint.weights[name]
                if name in compact_names:
                    rounded = _round_mantissa(values)
                    group.create_dataset(f"{name}:0", data=rounded, chunks=values.shape, shuffle=True, compression=4)
                else:
                    group[f"{name}:0"] = values


def _round_mantissa(values: np.ndarray) -> np.ndarray:
    """Return float16 values of COMPACT_SIGNIFICANT_BITS, whose trailing zeros compress well."""
    mantissa, exponent = np.frexp(values)
    step_count = 2**COMPACT_SIGNIFICANT_BITS
    return np.ldexp(np.rint(mantissa * step_count) / step_count, exponent).astype(np.float16)
