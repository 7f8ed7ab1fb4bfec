import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import tensorflow as tf
from helpers import FIXTURE_DIRECTORY, ROOT, build_random_checkpoint, run_main
from PIL import Image

from frcnn import FRCNN, UserError
from utils.export.parity import compute_score_divergence
from utils.weights.checkpoint import read_checkpoint, write_checkpoint

EXPORT_OPTIONS = {"m.onnx": ["onnx"], "q.onnx": ["onnx", "--int8"], "saved": ["savedmodel"], "small.h5": ["h5"]}
TRAINED_IMAGES = frozenset({"0123456789abcdef"})


@pytest.fixture(scope="module")
def export_directory(tiny_model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("exports")
    write_checkpoint(replace(read_checkpoint(tiny_model), trained_images=TRAINED_IMAGES), directory / "source.h5")
    for name, options in EXPORT_OPTIONS.items():
        arguments = "--model", directory / "source.h5", "--confidence", 0.45, "--out", directory / name
        assert run_main("export", *arguments, "--format", *options) == 0
    return directory


@pytest.mark.parametrize("name", EXPORT_OPTIONS)
def test_export_predicts_like_its_source(export_directory, image_paths, exact_detections, synthetic_dataset, name):
    detector = FRCNN(export_directory / name)
    assert (detector.confidence, detector.trained_images) == (0.45, TRAINED_IMAGES)
    assert compute_score_divergence(exact_detections, list(detector.detect_many(image_paths, confidence=0.05))) < 0.1
    assert len(detector.detect(image_paths[0], confidence=1)) == 0
    assert detector.evaluate(synthetic_dataset).map > 90


@pytest.mark.parametrize(("name", "runtime"), [("m.onnx", "onnxruntime"), ("saved", "tensorflow")])
def test_documented_consumer(export_directory, image_paths, exact_detections, name, runtime):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/deployment.md").read_text("utf-8"), re.DOTALL)
    code = next(block for block in blocks if f"import {runtime}" in block)
    code = re.sub(r'"exports/.*?"', repr(name), code).replace("img/cat.jpg", "image.jpg")
    Image.open(image_paths[1]).resize((300, 290)).save(export_directory / "image.jpg")  # the export has to resize it
    environment = os.environ | {"PYTHONPATH": "", "ORT_DISABLE_TELEMETRY": "1"}
    options = {"cwd": export_directory, "env": environment, "capture_output": True, "text": True, "timeout": 120}
    result = subprocess.run([sys.executable, "-c", code], check=True, **options)
    expected = exact_detections[1][exact_detections[1].scores > 0.45]
    assert [line.split()[0] for line in result.stdout.splitlines()] == expected.labels


def test_batch_signature(export_directory, image_paths):
    model = tf.saved_model.load(str(export_directory / "saved"))
    assert set(model.signatures) == {"serving_default", "serving_batch"}
    blank = tf.io.encode_png(tf.zeros((40, 60, 1), tf.uint8)).numpy()
    encoded_images = [image_paths[3].read_bytes(), blank, image_paths[1].read_bytes()]
    outputs = model.signatures["serving_batch"](image_bytes=tf.constant(encoded_images))
    assert {values.shape[0] for values in outputs.values()} == {3} and len(set(outputs["count"].numpy())) > 1
    for index, count in enumerate(outputs["count"].numpy()):
        expected = model.serve(tf.io.decode_image(encoded_images[index], channels=3))
        for name in ("boxes", "scores", "class_ids", "labels"):
            np.testing.assert_array_equal(outputs[name][index, :count], expected[name])
        assert set(outputs["labels"][index, count:].numpy()) <= {b""}


@pytest.mark.parametrize(
    "setting",
    [
        {"min_size": 96},
        {"proposals": 5},
        {"class_agnostic_nms": True},
        {"exact": True},
        {"engine": "tensorflow"},
        {"objectness_exponent": 1},
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_export_refuses_settings_that_it_cannot_apply(export_directory, setting):
    with pytest.raises(UserError, match=f"setting {next(iter(setting))}: .*m.onnx"):
        FRCNN(export_directory / "m.onnx", **setting)


@pytest.mark.parametrize(("architecture", "export_format"), [("fpn", "onnx"), ("fpn", "savedmodel"), ("vgg16", "onnx")])
def test_other_architectures_export_with_overrides(tmp_path, architecture, export_format):
    write_checkpoint(build_random_checkpoint(architecture=architecture), tmp_path / "model.h5")
    overrides = {"min_size": 96, "objectness_threshold": 0.1, "objectness_exponent": 0.5}
    detector = FRCNN(tmp_path / "model.h5", proposals=20, **overrides)
    path = detector.export(export_format, tmp_path / f"exported.{export_format}")
    assert FRCNN(path, **overrides).config == detector.config and detector.config.proposals == 20


def test_export_of_a_format1_run_checks_parity_on_its_data(synthetic_dataset, tmp_path, capsys):
    run_directory = shutil.copytree(FIXTURE_DIRECTORY / "format1/interrupted_run", tmp_path / "run")
    settings_path = run_directory / "settings.toml"
    settings_path.write_text(settings_path.read_text().replace("/data/shapes", synthetic_dataset.as_posix()))
    assert run_main("export", "--model", run_directory, "--format", "h5", "--out", tmp_path / "m.h5") == 0
    assert "On 6 images" in capsys.readouterr().out  # img/ has 3


def test_existing_output_is_kept(tiny_model, tmp_path):
    (tmp_path / "m.onnx").write_text("mine")
    with pytest.raises(UserError, match="exists already"):
        FRCNN(tiny_model).export(out=tmp_path / "m.onnx")
    with pytest.raises(UserError, match="m.onnx: (corrupt|was not written)"):
        FRCNN(tmp_path / "m.onnx")
    assert (tmp_path / "m.onnx").read_text() == "mine"


def test_export_that_fails_parity_is_deleted(tiny_model, image_paths, tmp_path, monkeypatch, capsys):
    def write_scaled(checkpoint, path, compact):
        weights = {name: values * 0.7 for name, values in checkpoint.weights.items()}
        write_checkpoint(replace(checkpoint, weights=weights), path)

    monkeypatch.setattr("utils.commands.export.write_checkpoint", write_scaled)
    arguments = "--model", tiny_model, "--photos", image_paths[0].parent, "--out", tmp_path / "m.h5"
    assert run_main("export", *arguments, "--format", "h5") == 1
    assert "score divergence" in capsys.readouterr().err and not list(tmp_path.iterdir())
