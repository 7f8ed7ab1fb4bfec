import json
import subprocess
import sys
from dataclasses import asdict

import pytest
from helpers import ROOT

import train
from config import Config
from nets.architecture import ARCHITECTURES
from utils.errors import UserError
from utils.presets import PRESETS, RELEASED_DEFAULTS
from utils.run_settings import write_run_settings
from utils.settings import build_settings, create_config, parse_settings, read_settings

# Prints what a run would start from. The working directory's config.py comes first on the import path.
PRINT_INITIAL_SETTINGS = """
import json, sys
from dataclasses import asdict
import train
from utils.data.load import load_splits
from utils.settings import parse_settings
from utils.training.initialization import build_initial_checkpoint
from utils.weights.checkpoint import read_checkpoint
settings = parse_settings(train.parse_arguments(sys.argv[1:]))
checkpoint = build_initial_checkpoint(load_splits(settings.train), settings, False).checkpoint
stored = read_checkpoint(settings.train.model).config
print(json.dumps([asdict(settings.train), asdict(checkpoint.config), asdict(stored)]))
"""


def parse_flags(*arguments):
    return parse_settings(train.parse_arguments([str(argument) for argument in arguments]))


def run_with_edited_config(directory, edits, *arguments):
    text = (ROOT / "config.py").read_text("utf-8")
    for old, new in edits.items():
        assert text.count(old) == 1
        text = text.replace(old, new)
    (directory / "config.py").write_text(text, "utf-8")
    command = [sys.executable, "-c", PRINT_INITIAL_SETTINGS, *map(str, arguments)]
    return subprocess.run(command, cwd=directory, capture_output=True, text=True, timeout=120)


def test_released_defaults_equal_config_py():
    assert asdict(Config()) == RELEASED_DEFAULTS
    assert build_settings({}).explicit == frozenset()


def test_edits_to_config_py_reach_a_run_but_not_a_checkpoint(tmp_path, tiny_model, synthetic_dataset):
    edits = {
        "rpn_nms_iou: UnitInterval = ": "rpn_nms_iou: UnitInterval = 0.83  # ",
        "low_support_penalty: UnitInterval = ": "low_support_penalty: UnitInterval = 0.11  # ",
        "soft_nms_sigma: Annotated[float, Field(ge=0)] = ": "soft_nms_sigma: float = 0.22  # ",
        "flip: bool = False": "flip: bool = True",
    }
    flags = "--data", synthetic_dataset, "--model", tiny_model, "--soft-nms-sigma", 0.33
    result = run_with_edited_config(tmp_path, edits, *flags)
    assert result.returncode == 0, result.stderr
    train_settings, network, stored = json.loads(result.stdout)
    assert train_settings["flip"] is True
    assert (network["rpn_nms_iou"], network["low_support_penalty"], network["soft_nms_sigma"]) == (0.83, 0.11, 0.33)
    assert (network["min_size"], network["base_filters"]) == (128, 4)  # not edited, so they are the checkpoint's
    assert (stored["rpn_nms_iou"], stored["low_support_penalty"]) == (0.6, 0.3)


def test_misspelled_line_in_config_py_raises(tmp_path):
    result = run_with_edited_config(
        tmp_path, {"    exact: bool = False": "    exact: bool = False\n    confidense = 0.3"}
    )
    assert "config.py: there is no setting 'confidense'; is it 'confidence'?" in result.stderr


def test_flags_override_the_file_which_overrides_the_preset(tmp_path):
    (tmp_path / "settings.toml").write_bytes(b"\xef\xbb\xbfproposals = 11\r\nnum_rois = 12\r\n")
    settings = parse_flags("--preset", "keras", "--config", tmp_path / "settings.toml", "--num-rois", 13)
    assert (settings.network.proposals, settings.network.num_rois) == (11, 13)
    assert settings.network.roi_pooling == PRESETS["keras"]["roi_pooling"]
    assert settings.explicit == {"proposals", "num_rois"}


def test_value_equal_to_the_default_is_still_explicit():
    settings = build_settings({"min_size": Config().min_size})
    assert settings.apply_explicit(create_config("fpn")).min_size == Config().min_size


def test_flip_is_off_by_default():
    assert parse_flags().train.flip is False and parse_flags("--flip").train.flip is True


@pytest.mark.parametrize("preset", PRESETS)
def test_presets_use_the_paper_assignment(preset):
    assert build_settings({}, preset).network.target_assignment == "paper"


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_settings_round_trip_through_toml(architecture, tmp_path):
    settings = parse_flags("--architecture", architecture, "--anchor-box-ratios", "1:2", "3,1", "--data", "鸟 类")
    assert settings.network.rpn_stride == ARCHITECTURES[architecture].stride
    assert settings.network.anchor_box_ratios == ((1, 2), (3, 1))
    write_run_settings(tmp_path / "settings.toml", settings.train, settings.network)
    loaded = build_settings(read_settings(tmp_path / "settings.toml"))
    assert (loaded.train, loaded.network) == (settings.train, settings.network)


def test_max_size_follows_min_size_unless_given():
    assert build_settings({"min_size": 1000}).network.max_size == 2000
    assert build_settings({"min_size": 1000, "max_size": 1100}).network.max_size == 1100


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"epoch": 3}, "no setting 'epoch'; is it 'epochs'"),
        ({"batch_size": 0}, "batch_size.*got 0"),
        ({"learning_rate": float("nan")}, "learning_rate.*got nan"),
        ({"architecture": "yolo"}, "architecture: expected one of c4.*got 'yolo'"),
        ({"architecture": "fpn", "rpn_stride": 16}, "rpn_stride: expected 8 for fpn, got 16"),
        ({"min_size": 500, "max_size": 400}, "max_size: expected at least min_size, 500, got 400"),
    ],
)
def test_invalid_setting_raises(values, message):
    with pytest.raises(UserError, match=message):
        build_settings(values)
