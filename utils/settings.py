"""Builds the dataclasses of config.py from flags, a TOML file or keyword arguments."""

import argparse
import dataclasses
import difflib
import json
import os
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, get_type_hints

from pydantic import TypeAdapter, ValidationError

import config
from config import Config, PredictConfig, TrainConfig
from nets.architecture import ARCHITECTURES
from nets.migrations import FORMAT_KEY, migrate_config
from utils.errors import UserError
from utils.files import read_text
from utils.format_version import validate_format_version
from utils.presets import PRESETS, RELEASED_DEFAULTS

CONFIG_CLASSES = (PredictConfig, TrainConfig, Config)
ANCHOR_SETTINGS = ("anchor_box_scales", "anchor_box_ratios")


@dataclass(frozen=True)
class Settings:
    """Every setting of one command or API call."""

    predict: PredictConfig
    train: TrainConfig
    network: Config
    """For a new model: the architecture's defaults, then the preset, then the explicit values."""
    explicit: frozenset[str]
    """The fields of `network` that the user gave, or edited in config.py."""
    preset: str | None = None

    def apply_explicit(self, network: Config, names: Iterable[str] | None = None) -> Config:
        """Return a stored `network` with the explicit values, or with those of them that are among `names`."""
        selected = self.explicit if names is None else self.explicit.intersection(names)
        return replace_config(network, **{name: getattr(self.network, name) for name in selected})


def get_field_names(config_class: type) -> list[str]:
    return [field.name for field in dataclasses.fields(config_class)]


def get_setting_names() -> list[str]:
    return [name for config_class in CONFIG_CLASSES for name in get_field_names(config_class)]


def validate_keys(names: Iterable[str], valid_names: Iterable[str], source: str) -> None:
    """Raise UserError, naming `source`, for the first of `names` that is not among `valid_names`."""
    valid_names = list(valid_names)
    for name in names:
        if name not in valid_names:
            suggestions = difflib.get_close_matches(name.lower(), valid_names, 1)
            hint = f"; is it '{suggestions[0]}'?" if suggestions else ""
            raise UserError(f"{source}: there is no setting '{name}'{hint}")


def _build_config[T: (Config, PredictConfig, TrainConfig)](config_class: type[T], values: Mapping[str, Any]) -> T:
    try:
        return config_class(**{name: values[name] for name in get_field_names(config_class) if name in values})
    except ValidationError as error:
        first = error.errors()[0]
        raise UserError(f"setting {first['loc'][0]}: {first['msg']} (got {first['input']!r})") from error


def replace_config(network: Config, **changes: Any) -> Config:
    """`dataclasses.replace` with a UserError for bad values. `max_size` and `rpn_stride` follow unless given."""
    result = _build_config(Config, asdict(network) | changes)
    if result.architecture not in ARCHITECTURES:
        raise UserError(
            f"setting architecture: expected one of {', '.join(ARCHITECTURES)}, got {result.architecture!r}"
        )
    stride = ARCHITECTURES[result.architecture].stride
    if "rpn_stride" in changes and result.rpn_stride != stride:
        raise UserError(f"setting rpn_stride: expected {stride} for {result.architecture}, got {result.rpn_stride}")
    max_size = result.max_size
    if "max_size" not in changes and result.min_size > network.min_size:
        max_size = min(max(max_size, 2 * result.min_size), 4096)
    if max_size < result.min_size:
        raise UserError(f"setting max_size: expected at least min_size, {result.min_size}, got {max_size}")
    return dataclasses.replace(result, rpn_stride=stride, max_size=max_size)


def create_config(architecture: str) -> Config:
    """Return an architecture's default `Config`, whatever config.py holds."""
    network = replace_config(Config(**RELEASED_DEFAULTS), architecture=architecture)
    return replace_config(network, **ARCHITECTURES[architecture].default_settings)


def build_settings(values: Mapping[str, Any], preset: str | None = None, source: str = "settings") -> Settings:
    """Validate the `values` of flags, a TOML file or keyword arguments. config.py supplies the rest."""
    _validate_config_module()
    validate_keys(values, get_setting_names(), source)
    if preset and preset not in PRESETS:
        raise UserError(f"preset: expected one of {', '.join(PRESETS)}, got {preset!r}")
    values = {name: os.fspath(value) if isinstance(value, Path) else value for name, value in values.items()}
    defaults = asdict(_build_config(Config, {}))
    explicit = {name: value for name, value in defaults.items() if value != RELEASED_DEFAULTS.get(name)}
    explicit |= {name: values[name] for name in defaults if values.get(name) is not None}
    network = replace_config(create_config(explicit.get("architecture", "c4")), **PRESETS.get(preset or "", {}))
    return Settings(
        _build_config(PredictConfig, values),
        _build_config(TrainConfig, values),
        replace_config(network, **explicit),
        frozenset(explicit),
        preset,
    )


def _validate_config_module() -> None:
    """A line such as `confidense = 0.3` is valid Python, and would have no effect."""
    for config_class in CONFIG_CLASSES:
        attributes = (name for name in vars(config_class) if not name.startswith("_"))
        validate_keys(attributes, get_field_names(config_class), "config.py")
    for name, value in vars(config).items():
        if not name.startswith("_") and isinstance(value, int | float | str | list | tuple):
            raise UserError(f"config.py: '{name}' is outside the classes; edit a setting where it is declared")


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{path}: is not a TOML file of `name = value` lines: {error}") from error


def migrate_settings(values: dict[str, Any], path: Path) -> dict[str, Any]:
    """Return the `values` of the TOML file `path` with valid names, migrated if a run has stored its format there."""
    if FORMAT_KEY in values:
        values = dict(values)
        version = values.pop(FORMAT_KEY)
        validate_format_version(version, path)
        values = migrate_config(values, version)
    validate_keys(values, get_setting_names(), str(path))
    return values


def read_settings(path: Path) -> dict[str, Any]:
    """Return the values of a TOML file, for `build_settings`."""
    return migrate_settings(read_toml(path), path)


def _parse_ratio(text: str) -> list[str]:
    return text.replace(",", ":").split(":")


def add_flags(
    parser: argparse.ArgumentParser, config_class: Any, title: str, names: Iterable[str] | None = None
) -> None:
    """One flag for each setting. A flag that is not given leaves no value."""
    group = parser.add_argument_group(title)
    descriptions = TypeAdapter(config_class).json_schema()["properties"]
    annotations, defaults = get_type_hints(config_class), vars(config_class)
    for name in names or get_field_names(config_class):
        options: dict[str, Any] = {"metavar": name.split("_")[-1].upper()}
        if annotations[name] in (bool, bool | None):
            options = {"action": argparse.BooleanOptionalAction}
        elif name == "anchor_box_ratios":
            options = {"nargs": "+", "type": _parse_ratio, "metavar": "W:H"}
        elif isinstance(defaults[name], tuple):
            options["nargs"] = "+"
        elif name == "tile":
            options |= {"nargs": "?", "const": 800, "metavar": "PIXELS"}
        default = "" if defaults[name] in (None, ()) else f" [{json.dumps(defaults[name])}]"
        flag = "--" + name.replace("_", "-")
        group.add_argument(
            flag, default=argparse.SUPPRESS, help=f"{descriptions[name]['description']}{default}", **options
        )


def add_model_flags(parser: argparse.ArgumentParser, names: Iterable[str] | None = None) -> None:
    """For the commands that use a trained model."""
    add_flags(parser, PredictConfig, "the model", names)
    add_flags(parser, Config, "anchors, for weights that record none", ANCHOR_SETTINGS)


def parse_values(args: argparse.Namespace) -> dict[str, Any]:
    """Return the values of the `--config` file, overridden by those of the flags."""
    setting_names = get_setting_names()
    flags = {name: value for name, value in vars(args).items() if name in setting_names}
    return (read_settings(args.config) if args.config else {}) | flags


def parse_settings(args: argparse.Namespace) -> Settings:
    return build_settings(parse_values(args), getattr(args, "preset", None))
