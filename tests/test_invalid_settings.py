import pytest

import config
import train
from config import Config, PredictConfig, TrainConfig
from utils.errors import UserError
from utils.run_settings import write_run_settings
from utils.settings import build_settings, parse_settings, read_settings


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("confidence", 1.5),
        ("confidence", float("nan")),
        ("rpn_stride", 8),
        ("anchor_box_scales", []),
        ("anchor_box_ratios", [0.5, 1]),
        ("max_size", 100),
        ("optimizer", "lion"),
    ],
)
def test_invalid_value_raises(name, value):
    with pytest.raises(UserError, match=name):
        build_settings({name: value})


def test_misspelled_name_raises(tmp_path, monkeypatch):
    (tmp_path / "my.toml").write_text("\ufeffnum_roi = 16\r\n", "utf-8")
    with pytest.raises(UserError, match="my.toml.*'num_roi'"):
        read_settings(tmp_path / "my.toml")
    monkeypatch.setattr(config, "epochs", 3, raising=False)
    with pytest.raises(UserError, match="'epochs' is outside"):
        build_settings({})
    monkeypatch.setattr(PredictConfig, "nms_io", 0.4, raising=False)
    with pytest.raises(UserError, match="config.py.*'nms_io'"):
        build_settings({})


def test_flag_overrides_file(tmp_path):
    write_run_settings(tmp_path / "my.toml", TrainConfig(seed=3, epochs=7), Config(num_rois=8))
    arguments = ["--config", str(tmp_path / "my.toml"), "--seed", "5", "--anchor-box-ratios", "1:3"]
    settings = parse_settings(train.parse_arguments(arguments))
    assert settings.train == TrainConfig(seed=5, epochs=7)
    assert settings.network == Config(num_rois=8, anchor_box_ratios=((1, 3),))
