"""Recovers the training images of a checkpoint that does not record them, from its format 1 run directory."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from config import TrainConfig
from utils.data.splits_format1 import get_format1_training_digests
from utils.errors import UserError
from utils.files import read_text
from utils.run_settings import find_run_settings, read_run_settings
from utils.settings import build_settings

_SPLIT_SETTINGS = ("data", "format", "seed", "val_share", "merge_val")


@dataclass(frozen=True)
class TrainingImages:
    """The digests of a model's training images, or None if they are unknown, and a caveat for the user."""

    digests: frozenset[str] | None
    note: str | None = None


def recover_training_images(model_path: Path, train_config: TrainConfig) -> TrainingImages:
    """Repeat the split of the run that wrote `model_path`, if its settings.toml is in the same directory.

    If that run's dataset has moved, `train_config.data` replaces it when its name or its image count matches.
    """
    unknown_note = f"{model_path} does not record its training images, so any that are in this data may be scored too"
    settings_path = find_run_settings(model_path)
    if settings_path is None:
        return TrainingImages(None, f"{unknown_note}.")
    try:
        run_config = _read_run_config(settings_path, train_config.encoding)
        run_data = Path(run_config.data)
        if not run_data.exists():
            run_config = replace(run_config, data=train_config.data, format=train_config.format or run_config.format)
        digests = get_format1_training_digests(run_config)
        recorded_count = _read_training_image_count(model_path.with_name("data_check.txt"))
    except UserError as error:
        return TrainingImages(None, f"{unknown_note}. Its run's split could not be repeated: {error}")

    has_changed = recorded_count not in (None, len(digests))
    if has_changed and not run_data.exists() and run_data.name != Path(train_config.data).resolve().name:
        return TrainingImages(None, f"{unknown_note}. Its run's data, {run_data}, no longer exists.")
    note = (
        f"The training images of {model_path} were recomputed from its {settings_path.name}, "
        f"which is exact only if {run_config.data} has not changed since the run."
    )
    if has_changed:
        note += f" They number {len(digests)}, not the run's {recorded_count}: the scores may include training images."
    return TrainingImages(digests, note)


def _read_run_config(settings_path: Path, encoding: str) -> TrainConfig:
    stored_values = read_run_settings(settings_path)
    values = {name: stored_values[name] for name in _SPLIT_SETTINGS}
    # The class selection affects the split. The run's copy of it is in UTF-8, so it suits only that encoding.
    classes = stored_values["classes"]
    if classes and (encoding == "utf-8" or not Path(classes).is_file()):
        run_copy = settings_path.with_name("classes.txt")
        classes = str(run_copy) if run_copy.is_file() else classes
    return build_settings({"classes": classes, "encoding": encoding} | values).train


def _read_training_image_count(report_path: Path) -> int | None:
    """Return the train column of the `images` row of a format 1 data report."""
    match = re.search(r"^images +(\d+)", read_text(report_path), re.MULTILINE) if report_path.is_file() else None
    return int(match[1]) if match else None
