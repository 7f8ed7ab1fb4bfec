import pytest
from helpers import FIXTURE_DIRECTORY

from config import Config, TrainConfig
from utils.errors import UserError
from utils.run_settings import read_run_settings, write_run_settings
from utils.settings import build_settings, read_settings


def test_format1_settings_get_the_values_that_its_code_had():
    values = read_run_settings(FIXTURE_DIRECTORY / "format1/interrupted_run/settings.toml")
    expected = {"architecture": "c4", "learning_rate": 1e-4, "mosaic": 0, "flip": True, "max_minutes": None}
    assert {name: values[name] for name in expected} == expected


def test_unnumbered_format3_settings_lose_the_containment_penalty(tmp_path):
    path, expected = tmp_path / "settings.toml", (TrainConfig(seed=3), Config(num_rois=8))
    write_run_settings(path, *expected)
    _, *lines = path.read_text().splitlines()
    path.write_text("\n".join(["containment_penalty = 0.6", *lines]))
    settings = build_settings(read_run_settings(path))
    assert (settings.train, settings.network) == expected


def test_config_flag_migrates_a_numbered_file_and_refuses_the_same_names_without_a_number(tmp_path):
    path = tmp_path / "settings.toml"
    path.write_text("frcnn_format = 4\nsoft_objectness = true\nseed = 3\n")
    values = read_settings(path)
    assert values["seed"] == 3 and "soft_objectness" not in values
    path.write_text("soft_objectness = true\nseed = 3\n")
    with pytest.raises(UserError, match="no setting 'soft_objectness'"):
        read_settings(path)


@pytest.mark.parametrize("read", [read_run_settings, read_settings])
@pytest.mark.parametrize("version", ["99", '"4"'])
def test_unknown_format_is_refused(tmp_path, read, version):
    (tmp_path / "settings.toml").write_text(f"frcnn_format = {version}\n")
    with pytest.raises(UserError, match=r"settings.toml: has format .* upgrade it"):
        read(tmp_path / "settings.toml")
