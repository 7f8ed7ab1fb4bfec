"""A run's settings.toml: the one writer, and the one reader, which migrates every released format."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import tomli_w

from config import Config, TrainConfig
from nets.migrations import FORMAT_KEY, FORMAT_VERSION
from utils.files import write_text
from utils.settings import get_field_names, migrate_settings, read_toml

SETTINGS_FILE_NAME = "settings.toml"
# What format 1 did where there now is a setting.
FORMAT_1_SETTINGS = {"encoding": "utf-8", "weight_decay": 0.0, "mosaic": 0.0}
FORMAT_1_LEARNING_RATES = {"adam": 1e-4, "sgd": 2e-3}


def find_run_settings(model_path: Path) -> Path | None:
    """Return the settings.toml of the run whose best.h5 is `model_path`, or None for any other model."""
    path = model_path.with_name(SETTINGS_FILE_NAME)
    return path if model_path.name == "best.h5" and path.is_file() else None


def write_run_settings(path: Path, settings: TrainConfig, config: Config) -> None:
    values = {name: value for name, value in (asdict(settings) | asdict(config)).items() if value is not None}
    write_text(path, tomli_w.dumps({FORMAT_KEY: FORMAT_VERSION} | values))


def read_run_settings(path: Path) -> dict[str, Any]:
    """Return a value for every setting of a run, for `build_settings`. None of them comes from config.py."""
    values = read_toml(path)
    # Older files have no format number. Format 3's migration leaves the values of format 4 as they are.
    version = values.setdefault(FORMAT_KEY, 3 if "architecture" in values else 1)
    values = migrate_settings(values, path)
    if version == 1:
        learning_rate = FORMAT_1_LEARNING_RATES[values.get("optimizer", "adam")]
        values = FORMAT_1_SETTINGS | {"learning_rate": learning_rate} | values
    return dict.fromkeys(get_field_names(TrainConfig)) | values  # TOML has no None
