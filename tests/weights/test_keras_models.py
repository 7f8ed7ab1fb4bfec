"""`model_all` is saved, opened again, changed and fitted."""

import json
import zipfile
from dataclasses import asdict, replace

import keras
import numpy as np
import pytest
from helpers import build_random_checkpoint

from frcnn import FRCNN, UserError
from nets.frcnn import LOSS_NAMES, get_model
from nets.migrations import FORMAT_VERSION, IOU_AWARE_CONFIG
from utils.settings import build_settings
from utils.weights.checkpoint import Calibration, write_checkpoint
from utils.weights.load import load_checkpoint

SETTINGS = build_settings({})


@pytest.fixture(scope="module")
def detector(tiny_model):
    return FRCNN(tiny_model)


@pytest.fixture(scope="module")
def model_all(detector):
    return detector.keras_models()[2]


def assert_same_checkpoint(actual, expected):
    assert replace(actual, weights={}) == replace(expected, weights={})
    assert all(np.array_equal(actual.weights[name], values) for name, values in expected.weights.items())


@pytest.mark.parametrize("name", ["all.keras", "all.h5"])
def test_saved_model_all_reopens(detector, model_all, synthetic_dataset, tmp_path, name):
    model_all.save(tmp_path / name)
    reopened, image = FRCNN(tmp_path / name), synthetic_dataset / "shapes_003.jpg"
    assert_same_checkpoint(reopened.checkpoint(), detector.checkpoint())
    assert reopened.detect(image).to_dicts() == detector.detect(image).to_dicts() != []


@pytest.mark.parametrize(("architecture", "name"), [("fpn", "all.keras"), ("vgg16", "all.h5")])
def test_saved_get_model_needs_class_names(tmp_path, architecture, name):
    expected = build_random_checkpoint(architecture=architecture)
    get_model(expected.config, 2, expected.weights)[2].save(tmp_path / name)
    assert_same_checkpoint(load_checkpoint(tmp_path / name, SETTINGS, ["a", "b"]), expected)
    loaded = keras.saving.load_model(tmp_path / name)
    assert_same_checkpoint(FRCNN.from_keras(loaded, ["a", "b"]).checkpoint(), expected)
    with pytest.raises(UserError, match="has 2 classes.*--classes"):
        FRCNN(tmp_path / name)


def test_saved_get_model_records_its_format_and_an_unnumbered_one_is_migrated(tmp_path):
    expected = build_random_checkpoint(architecture="vgg16")
    model_all = get_model(expected.config, 2, expected.weights)[2]
    assert model_all.metadata["frcnn_format"] == FORMAT_VERSION
    config = {name: value for name, value in asdict(expected.config).items() if name not in IOU_AWARE_CONFIG}
    model_all.metadata = {"config": json.dumps(config | {"containment_penalty": 0.6})}
    model_all.save(tmp_path / "old.keras")
    assert_same_checkpoint(load_checkpoint(tmp_path / "old.keras", SETTINGS, ["a", "b"]), expected)


@pytest.mark.parametrize("name", ["plain.h5", "plain.keras", "plain.weights.h5"])
def test_keras_file_without_settings_raises(model_all, tmp_path, name):
    plain = keras.Model(model_all.inputs, model_all.outputs)
    (plain.save_weights if "weights" in name else plain.save)(tmp_path / name)
    with pytest.raises(UserError, match=f"{name}: is a Keras file without the network's settings"):
        FRCNN(tmp_path / name)


def test_layers_in_a_keras_file_are_not_deserialized(detector, model_all, tmp_path):
    model_all.save(tmp_path / "all.keras")
    with zipfile.ZipFile(tmp_path / "all.keras") as source, zipfile.ZipFile(tmp_path / "edited.keras", "w") as edited:
        config = json.loads(source.read("config.json"))
        config["config"]["layers"] = [{"module": "no_such_module", "class_name": "Layer", "config": {}}]
        edited.writestr("config.json", json.dumps(config))
        edited.writestr("model.weights.h5", source.read("model.weights.h5"))
    assert FRCNN(tmp_path / "edited.keras").classes == detector.classes
    (tmp_path / "all.keras").write_bytes((tmp_path / "all.keras").read_bytes()[:9000])
    with pytest.raises(UserError, match="all.keras: corrupt"):
        FRCNN(tmp_path / "all.keras")


def test_from_keras_validates_the_model(detector, model_all):
    renamed = FRCNN.from_keras(model_all, ["x", "y", "z"], confidence=0.2)
    assert (renamed.classes, renamed.confidence) == (("x", "y", "z"), 0.2)
    path = renamed.model
    del renamed
    assert not path.exists()
    with pytest.raises(UserError, match="expected the model's 3 class names, got 1"):
        FRCNN.from_keras(model_all, ["x"])
    changed = keras.Model(model_all.inputs, [output * 2 for output in model_all.outputs])
    with pytest.raises(UserError, match="pass its `Config`"):
        FRCNN.from_keras(changed, detector.classes)
    with pytest.raises(UserError, match="outputs differ"):
        FRCNN.from_keras(changed, detector.classes, detector.config)


def test_fit_and_evaluate(synthetic_dataset, tmp_path):
    checkpoint = build_random_checkpoint(("circle", "square", "triangle"), architecture="vgg16")  # the fewest layers
    write_checkpoint(replace(checkpoint, calibration=Calibration(0.4, 0.2, confidence=0.3)), tmp_path / "initial.h5")
    detector = FRCNN(tmp_path / "initial.h5")
    model_all = detector.keras_models()[2]
    for layer in model_all.layers:
        layer.trainable = layer.name in ("rpn_out_class", "dense_class_4")
    batches = detector.make_dataset(synthetic_dataset).take(1).cache()
    model_all.compile(keras.optimizers.Adam(5e-2))
    assert model_all.jit_compile is False
    history = model_all.fit(batches, epochs=8, shuffle=False, verbose=0).history
    assert history.keys() == set(LOSS_NAMES) and history["classifier_cls"][-1] < 0.7 * history["classifier_cls"][0]
    losses = model_all.evaluate(batches, verbose=0, return_dict=True)
    assert losses["loss"] == pytest.approx(sum(losses[name] for name in LOSS_NAMES[1:]), 1e-4)

    model_all.save(tmp_path / "fitted.keras")
    fitted, initial = FRCNN(tmp_path / "fitted.keras").checkpoint(), detector.checkpoint()
    assert_same_checkpoint(FRCNN.from_keras(model_all).checkpoint(), fitted)
    changed_layers = {
        name.split("/")[0]
        for name, values in fitted.weights.items()
        if not np.array_equal(values, initial.weights[name])
    }
    assert changed_layers == {"rpn_out_class", "dense_class_4"}
    assert fitted.calibration == Calibration(initial.calibration.nms_iou)
