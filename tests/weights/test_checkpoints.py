import json
import shutil
from dataclasses import asdict, replace

import h5py
import numpy as np
import pytest
from helpers import FIXTURE_DIRECTORY, build_random_checkpoint

from frcnn import FRCNN, UserError
from nets.frcnn import get_model, get_named_variables
from nets.migrations import FORMAT_1_CONFIG, FORMAT_VERSION, IOU_AWARE_CONFIG, migrate_config
from utils.runtime.engine import ModelInfo
from utils.settings import build_settings, create_config
from utils.weights.checkpoint import Calibration, read_checkpoint, write_checkpoint
from utils.weights.load import BUNDLED_MODELS, load_checkpoint, resolve_model_path

SETTINGS = build_settings({})


@pytest.fixture
def saved(tmp_path):
    calibration = Calibration(0.4, 0.25, {"conv1": (0.0, 2.5)}, 0.35)
    checkpoint = replace(build_random_checkpoint(classes=("猫", "=1+1")), calibration=calibration)
    write_checkpoint(checkpoint, tmp_path / "model.h5")
    return checkpoint, tmp_path / "model.h5"


def assert_same_weights(actual, expected):
    assert actual.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_array_equal(actual[name], values, err_msg=name)


@pytest.mark.parametrize("trained_images", [None, frozenset(), frozenset({"0123456789abcdef", "f" * 16})])
def test_round_trip(saved, trained_images):
    expected = replace(saved[0], trained_images=trained_images)
    write_checkpoint(expected, saved[1])
    actual = load_checkpoint(saved[1], SETTINGS)
    assert replace(actual, weights={}) == replace(expected, weights={})
    assert_same_weights(actual.weights, expected.weights)
    assert FRCNN(saved[1]).trained_images == trained_images


def test_trained_images_take_about_ten_bytes_each(saved):
    checkpoint, path = saved
    base_size, rng = path.stat().st_size, np.random.default_rng(0)
    write_checkpoint(replace(checkpoint, trained_images=frozenset(rng.bytes(8).hex() for _ in range(16_000))), path)
    assert path.stat().st_size - base_size < 16_000 * 11


@pytest.mark.parametrize("architecture", ["c4", "fpn", "vgg16"])
def test_compact_rounds_only_hidden_kernels(tmp_path, architecture):
    expected = build_random_checkpoint(architecture=architecture)
    write_checkpoint(expected, tmp_path / "compact.h5", compact=True)
    actual = read_checkpoint(tmp_path / "compact.h5").weights
    rounded_names = {name for name, values in expected.weights.items() if not np.array_equal(values, actual[name])}
    assert "rpn_conv1/kernel" in rounded_names and ("fc1/kernel" in rounded_names) == (architecture != "c4")
    assert not rounded_names & {"conv1/kernel", "block1_conv1/kernel", "rpn_out_class/kernel", "rpn_conv1/bias"}
    for name in rounded_names:
        np.testing.assert_allclose(actual[name], expected.weights[name], rtol=2**-8, atol=1e-7)


@pytest.mark.parametrize("name", ["bundled", "format1", "written"])
def test_load_weights_by_name(saved, tiny_model, name):
    path = {"bundled": BUNDLED_MODELS["c4"], "format1": tiny_model, "written": saved[1]}[name]
    checkpoint = read_checkpoint(path)
    model_all = get_model(checkpoint.config, len(checkpoint.classes))[2]
    model_all.load_weights(path, by_name=True)
    assert_same_weights(get_named_variables(model_all), checkpoint.weights)


def test_plain_keras_model_loads_a_written_checkpoint(saved, tmp_path):
    checkpoint = saved[0]
    write_checkpoint(replace(checkpoint, weights=dict(sorted(checkpoint.weights.items()))), tmp_path / "sorted.h5")
    model_rpn = get_model(checkpoint.config, 2)[0]
    model_rpn.load_weights(tmp_path / "sorted.h5", by_name=True)
    variables = get_named_variables(model_rpn)
    assert_same_weights(variables, {name: checkpoint.weights[name] for name in variables})


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda file: file.pop("res3a_branch1"), "lacks res3a_branch1/kernel"),
        (lambda file: file.create_dataset("extra/extra/kernel:0", data=[1.0]), "unexpected tensors extra/kernel"),
        (lambda file: file.__setitem__("far", h5py.ExternalLink("other.h5", "/")), "far is a link"),
        (lambda file: file.create_dataset("x/y", (4,), "f", external=[("other", 0, 16)]), "x/y is a link"),
        (lambda file: file.create_dataset("x/y", (10**6, 10**6), "f", chunks=(8, 8)), "limit"),
        (lambda file: file.attrs.modify("frcnn_format", 99), "format 99"),
        (lambda file: file["conv1/conv1/bias:0"].__setitem__(0, np.nan), "not finite in conv1/bias"),
        (lambda file: file.attrs.modify("config", file.attrs["config"].replace('"c4"', '"mine"')), "'mine'"),
        (lambda file: file.attrs.modify("config", file.attrs["config"].replace('"pool_size": 14,', "")), "pool_size"),
    ],
)
def test_invalid_checkpoint_raises(saved, corrupt, message):
    with h5py.File(saved[1], "a") as file:
        corrupt(file)
    with pytest.raises(UserError, match=message):
        load_checkpoint(saved[1], SETTINGS)


def test_truncated_checkpoint_raises(saved):
    saved[1].write_bytes(saved[1].read_bytes()[:5000])
    with pytest.raises(UserError, match="model.h5: corrupt"):
        FRCNN(saved[1])


@pytest.mark.parametrize(
    ("proposals", "roi_cut", "expected"), [(96, 0.5, (300, 0.35)), (96, None, (96, None)), (24, 0.5, (24, 0.35))]
)
def test_format_1_migration(tiny_model, tmp_path, proposals, roi_cut, expected):
    path = shutil.copy(tiny_model, tmp_path / "old.h5")
    with h5py.File(path, "a") as file:
        assert file.attrs["frcnn_format"] == 1
        file.attrs["config"] = json.dumps(json.loads(file.attrs["config"]) | {"proposals": proposals})
        file.attrs["calibration"] = json.dumps(json.loads(file.attrs["calibration"]) | {"roi_cut": roi_cut})
    checkpoint = load_checkpoint(path, build_settings({"pool_size": 7, "architecture": "fpn"}))
    assert (checkpoint.config.proposals, checkpoint.calibration.objectness_threshold) == expected
    assert (checkpoint.config.architecture, checkpoint.config.pool_size) == ("c4", 14)
    assert checkpoint.trained_images is None and checkpoint.calibration.confidence is None


def test_format_1_export_metadata_is_migrated(tmp_path):
    later_names = FORMAT_1_CONFIG.keys() | IOU_AWARE_CONFIG.keys()
    config = {name: value for name, value in asdict(create_config("c4")).items() if name not in later_names}
    text = json.dumps({"config": config, "classes": ["a"], "nms_iou": 0.4, "precision": "int8"})
    assert ModelInfo.from_json(text, tmp_path) == ModelInfo(create_config("c4"), ("a",), 0.4, "int8", 0.5)
    assert migrate_config(config, FORMAT_VERSION) == config


@pytest.mark.parametrize(("box_voting", "expected"), [(True, 0.4), (False, 0)])
def test_format_2_box_voting_also_switched_soft_nms(saved, box_voting, expected):
    changes = {"box_voting": box_voting, "soft_nms_sigma": 0.4, "containment_penalty": 0.2}
    with h5py.File(saved[1], "a") as file:
        file.attrs.update(frcnn_format=2, config=json.dumps(json.loads(file.attrs["config"]) | changes))
    assert FRCNN(saved[1]).config.soft_nms_sigma == expected


def test_format_3_gets_the_training_constants_that_were_built_in(saved):
    with h5py.File(saved[1], "a") as file:
        config = {
            name: value for name, value in json.loads(file.attrs["config"]).items() if name not in IOU_AWARE_CONFIG
        }
        file.attrs.update(frcnn_format=3, config=json.dumps(config))
    config = load_checkpoint(saved[1], build_settings({"focal_gamma": 0, "class_agnostic_box_loss": 0})).config
    assert (config.focal_gamma, config.class_agnostic_box_loss) == (1, 0.5)


def test_format_4_loses_the_settings_of_removed_heuristics(saved):
    with h5py.File(saved[1], "a") as file:
        config = json.loads(file.attrs["config"]) | {"forced_anchors": 5, "soft_objectness": True}
        file.attrs.update(frcnn_format=4, config=json.dumps(config))
    assert FRCNN(saved[1]).config == saved[0].config


def test_soft_nms_without_box_voting_round_trips(saved):
    checkpoint, path = saved
    write_checkpoint(replace(checkpoint, config=replace(checkpoint.config, box_voting=False, soft_nms_sigma=0.4)), path)
    assert FRCNN(path).config.soft_nms_sigma == 0.4


def test_resolve_model_path(tmp_path):
    run_directory = FIXTURE_DIRECTORY / "format1/interrupted_run"
    assert resolve_model_path(None) == resolve_model_path("c4") == BUNDLED_MODELS["c4"]
    assert resolve_model_path(str(run_directory)) == FRCNN(run_directory).model == run_directory / "best.h5"
    with pytest.raises(UserError, match="run directory with a best.h5"):
        resolve_model_path(str(tmp_path))
    with pytest.raises(UserError, match="fpm: no such model file.*c4 and fpn"):
        resolve_model_path("fpm")
