"""state.npz: everything that `--resume` needs, in one file, so that a kill cannot separate its parts."""

import json
import zipfile
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from nets.builders.base import BACKBONE_GROUPS, ParameterGroup
from nets.builders.shape_inference import infer_model_shapes
from utils.errors import UserError
from utils.files import write_atomically
from utils.run_settings import read_run_settings
from utils.settings import Settings, build_settings
from utils.training.progress import Progress
from utils.training.run_directory import RunDirectory
from utils.weights.checkpoint import Calibration, Checkpoint, Weights

STATE_VERSION = 2
OPTIMIZER_PREFIX = "optimizer:"
FORMAT_1_PROGRESS_NAMES = {
    "rpn_share": "rpn_completed_fraction",
    "share": "completed_fraction",
    "validations": "validation_count",
    "validation_images": "validation_image_count",
    "stalls": "plateau_count",
    "annealing_from": "annealing_step",
    "clock_start": "start_seconds",
}


@dataclass(frozen=True)
class TrainingState:
    checkpoint: Checkpoint
    progress: Progress
    optimizer_state: dict[str, np.ndarray]
    frozen_class_ids: tuple[int, ...] = ()
    try_class_agnostic: bool = True
    """False if the user set `class_agnostic_nms`, which calibration must then keep."""


def write_state(state: TrainingState, path: Path) -> None:
    checkpoint = state.checkpoint
    header = {
        "version": STATE_VERSION,
        "classes": checkpoint.classes,
        "calibration": asdict(checkpoint.calibration),
        "trained_images": sorted(checkpoint.trained_images or ()),
        "frozen_class_ids": state.frozen_class_ids,
        "try_class_agnostic": state.try_class_agnostic,
        "progress": asdict(state.progress),
    }
    arrays = checkpoint.weights | {OPTIMIZER_PREFIX + name: values for name, values in state.optimizer_state.items()}
    with write_atomically(path) as temporary_path:
        np.savez(temporary_path, allow_pickle=False, header=np.array(json.dumps(header)), **arrays)


def read_state(run: RunDirectory) -> TrainingState:
    """Read a run's state.npz of any released format. `trained_images` is None for format 1."""
    settings = build_settings(read_run_settings(run.settings_path))
    try:
        with np.load(run.state_path) as file:
            arrays = {name: file[name] for name in file}
        header = json.loads(str(arrays.pop("header")))
        if header["version"] > STATE_VERSION:
            raise ValueError(f"it has format {header['version']}, and this release reads up to {STATE_VERSION}")
        weights = {name: values for name, values in arrays.items() if "/" in name and ":" not in name}
        checkpoint = Checkpoint(settings.network, tuple(header["classes"]), weights)
        if header["version"] == 1:
            return _migrate_format_1(checkpoint, header["progress"], arrays, settings)
        checkpoint = replace(
            checkpoint,
            calibration=Calibration(**header["calibration"]),
            trained_images=frozenset(header["trained_images"]),
        )
        optimizer_state = {name.removeprefix(OPTIMIZER_PREFIX): arrays[name] for name in arrays.keys() - weights.keys()}
        return TrainingState(
            checkpoint,
            Progress(**header["progress"]),
            optimizer_state,
            tuple(header["frozen_class_ids"]),
            header.get("try_class_agnostic", True),
        )
    except (zipfile.BadZipFile, ValueError, KeyError, EOFError, TypeError) as error:
        raise UserError(
            f"{run.state_path}: cannot be read ({error}). Start a new run from --model {run.model_path}"
        ) from error


def _migrate_format_1(
    checkpoint: Checkpoint, fields: dict[str, Any], arrays: Weights, settings: Settings
) -> TrainingState:
    """Format 1 lists a Keras optimizer's variables: its step count, its learning rate, then each weight's slots."""
    frozen = fields.pop("frozen")
    progress = Progress(**{FORMAT_1_PROGRESS_NAMES.get(name, name): value for name, value in fields.items()})
    progress.unfreeze_step = None if frozen else 0

    groups = set(ParameterGroup)
    if settings.train.unfreeze_at == 1:
        groups -= BACKBONE_GROUPS
    elif settings.train.backbone != "random":
        groups.remove(ParameterGroup.STEM)
    layers = infer_model_shapes(checkpoint.config, len(checkpoint.classes)).layers
    trained_layers = {name for name, layer in layers.items() if layer.group in groups}
    slots = ("momentum", "velocity") if settings.train.optimizer == "adam" else ("momentum",)
    names = [f"{name}/{slot}" for name in checkpoint.weights if name.split("/")[0] in trained_layers for slot in slots]
    optimizer_state = {name: arrays[f"optimizer_{index}"] for index, name in enumerate(names, 2)}
    for group in groups - (BACKBONE_GROUPS if frozen else set()):
        optimizer_state[f"{group}/step_count"] = arrays["optimizer_0"].astype(np.float32)
    return TrainingState(checkpoint, progress, optimizer_state)
