"""Reads what `model_all.save` writes, as .keras or .h5. Only JSON and arrays are read, so no code in the file runs."""

import hashlib
import io
import json
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from nets.builders.shape_inference import NORM_WEIGHTS
from utils.errors import UserError
from utils.weights.checkpoint import (
    MAX_WEIGHT_BYTES,
    Calibration,
    Checkpoint,
    Weights,
    convert_read_errors,
    decode_metadata,
    encode_metadata,
    list_datasets,
    open_hdf5,
    read_tensors,
)

ARCHIVE_CONFIG, ARCHIVE_WEIGHTS = "config.json", "model.weights.h5"
WEIGHT_NAMES_BY_COUNT = {2: ("kernel", "bias"), 4: NORM_WEIGHTS}
# A model from `get_model` records no classes or calibration.
DEFAULT_METADATA = {"classes": "[]", "calibration": json.dumps({"roi_cut": None, "ranges": {}})}


def _compute_weights_digest(weights: Weights) -> str:
    digest = hashlib.sha256()
    for name in sorted(weights):
        digest.update(np.ascontiguousarray(weights[name], np.float32).data)
    return digest.hexdigest()


def encode_model_metadata(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the value of `FasterRCNN.metadata` for a Keras model with the weights of `checkpoint`."""
    trained_images = None if checkpoint.trained_images is None else sorted(checkpoint.trained_images)
    digest = _compute_weights_digest(checkpoint.weights)
    return encode_metadata(checkpoint) | {"trained_images": trained_images, "weights_digest": digest}


def decode_model_metadata(metadata: Mapping[str, Any], weights: Weights, path: Path) -> Checkpoint:
    """The inverse of `encode_model_metadata`. If the weights have changed since, only `nms_iou` stays calibrated."""
    checkpoint = replace(decode_metadata(DEFAULT_METADATA | dict(metadata), path), weights=weights)
    if metadata.get("trained_images") is not None:
        checkpoint = replace(checkpoint, trained_images=frozenset(metadata["trained_images"]))
    if metadata.get("weights_digest") != _compute_weights_digest(weights):
        checkpoint = replace(checkpoint, calibration=Calibration(checkpoint.calibration.nms_iou))
    return checkpoint


def is_keras_save(path: Path) -> bool:
    """Whether Keras 3 wrote `path`. Upstream's files are from Keras 2, and their pixels are BGR."""
    if h5py.is_hdf5(path):
        with open_hdf5(path) as file:
            is_keras_3 = str(file.attrs.get("keras_version", "")).startswith("3")
            return (is_keras_3 and "model_config" in file.attrs) or "vars" in file
    if not zipfile.is_zipfile(path):
        return path.suffix.lower() == ".keras"
    with convert_read_errors(path), zipfile.ZipFile(path) as archive:
        return ARCHIVE_CONFIG in archive.namelist()


def _read_member(archive: zipfile.ZipFile, name: str, path: Path) -> bytes:
    if archive.getinfo(name).file_size > MAX_WEIGHT_BYTES:
        raise UserError(f"{path}: its {name} is larger than the limit of {MAX_WEIGHT_BYTES >> 30} GB")
    try:
        return archive.read(name)
    except zlib.error as error:
        raise zipfile.BadZipFile(error) from error


def _read_archive_tensors(file: h5py.File, path: Path) -> Weights:
    """A layer's variables are ".../vars/0", ".../vars/1" and so on, and "vars" has the layer's name."""
    weights = {}
    for key, dataset in list_datasets(file, path).items():
        if dataset.ndim and not key.startswith("optimizer/"):  # a metric's variables are scalars
            group, index = dataset.parent, int(key.rpartition("/")[2])
            weight_name = dict(enumerate(WEIGHT_NAMES_BY_COUNT.get(len(group), ()))).get(index, index)
            weights[f"{group.attrs['name']}/{weight_name}"] = dataset[()].astype(np.float32, copy=False)
    return weights


def _get_metadata(model_config: str | bytes, path: Path) -> dict[str, Any]:
    config = json.loads(model_config)["config"]
    if "frcnn_metadata" not in config:
        raise UserError(
            f"{path}: is a Keras file without the network's settings. Expected the result of `model_all.save(...)`. "
            "For any other, load it in Keras and use `FRCNN.from_keras(model, classes, config)`"
        )
    return json.loads(config["frcnn_metadata"])


def read_keras_save(path: Path) -> Checkpoint:
    """Read a saved `model_all`. `classes` is empty if it records none. Its tensors are not validated."""
    if h5py.is_hdf5(path):
        with open_hdf5(path) as file:
            metadata = _get_metadata(file.attrs.get("model_config", '{"config": {}}'), path)
            return decode_model_metadata(metadata, read_tensors(list_datasets(file, path)), path)
    with convert_read_errors(path), zipfile.ZipFile(path) as archive:
        metadata = _get_metadata(_read_member(archive, ARCHIVE_CONFIG, path), path)
        with h5py.File(io.BytesIO(_read_member(archive, ARCHIVE_WEIGHTS, path)), "r") as file:
            return decode_model_metadata(metadata, _read_archive_tensors(file, path), path)
