"""Brings the values stored by an older format up to date. No value here comes from the editable config.py."""

import json
from collections.abc import Mapping
from dataclasses import asdict, fields
from typing import Any

from config import Config

FORMAT_KEY = "frcnn_format"
FORMAT_VERSION = 5
UNNUMBERED_KERAS_FORMAT = 3  # from format 4, every Keras save records its number
# The fields that format 2 added, with the values that format 1's code had built in.
FORMAT_1_CONFIG = {
    "architecture": "c4",
    "pool_size": 14,
    "target_assignment": "iou_aware",
    "box_loss": "smooth_l1",
    "class_agnostic_nms": False,
    "low_support_penalty": 0.3,
    "soft_nms_sigma": 0.5,
}
# The fields that formats 4 and 5 added, with the values that earlier code had built in (its ground-truth RoIs were
# jittered). They stay fixed when a default changes, so they are separate from `RELEASED_DEFAULTS`.
IOU_AWARE_CONFIG = {
    "max_positive_weight": 4.0,
    "focal_gamma": 1.0,
    "add_gt_as_proposals": True,
    "rank_sampling": True,
    "soft_roi_labels": True,
    "class_agnostic_box_loss": 0.5,
}
# The settings of heuristics that formats 2 to 4 stored, and that no longer exist.
REMOVED_FIELDS = ("containment_penalty", "forced_anchors", "soft_objectness", "jittered_gt_boxes")
# Format 1's objectness threshold rose with the square root of a proposal's rank. This is its value at the median rank.
FORMAT_1_THRESHOLD_FACTOR = 0.7
FORMAT_1_DEFAULT_PROPOSALS = 96
FORMAT_2_DEFAULT_PROPOSALS = 300


def encode_config(config: Config) -> dict[str, Any]:
    """Return the metadata that stores `config`. A later release needs the format version to migrate it."""
    return {FORMAT_KEY: FORMAT_VERSION, "config": json.dumps(asdict(config))}


def get_format_version(metadata: Mapping[str, Any]) -> int:
    """Return the format of a checkpoint's or a Keras model's `metadata`."""
    return int(metadata.get(FORMAT_KEY, UNNUMBERED_KERAS_FORMAT))


def migrate_config(values: dict[str, Any], version: int) -> dict[str, Any]:
    """Return the `values` that format `version` stored, with the `Config` fields of the current format."""
    values = FORMAT_1_CONFIG | values if version == 1 else dict(values)
    if version <= 2 and not values.get("box_voting", True):  # which also switched Soft-NMS
        values["soft_nms_sigma"] = 0.0
    if version <= 4:
        values = IOU_AWARE_CONFIG | values
    return {name: value for name, value in values.items() if name not in REMOVED_FIELDS}


def migrate_checkpoint(
    config: dict[str, Any], calibration: dict[str, Any], version: int
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return a checkpoint's stored `config` and `calibration` in the current format."""
    config = migrate_config(config, version)
    if version == 1 and calibration["roi_cut"] is not None:
        calibration = calibration | {"roi_cut": calibration["roi_cut"] * FORMAT_1_THRESHOLD_FACTOR}
        if config["proposals"] == FORMAT_1_DEFAULT_PROPOSALS:  # the threshold now bounds the cost, so crowds get more
            config["proposals"] = FORMAT_2_DEFAULT_PROPOSALS
    return config, calibration


def build_stored_config(values: dict[str, Any]) -> Config:
    """Return the `Config` of migrated `values`. Raise ValueError if a field would take config.py's default."""
    if missing_names := [field.name for field in fields(Config) if field.name not in values]:
        raise ValueError(f"its config lacks {', '.join(missing_names)}")
    return Config(**values)
