"""predict.py and the API with a real network. tests/media covers inputs and outputs with a fake one."""

import csv
import json
import subprocess
import sys
import tomllib
from dataclasses import replace

import numpy as np
import pytest
from helpers import ROOT, compute_match_rate, read_rows, run_main, run_process
from PIL import Image
from pycocotools.coco import COCO

from frcnn import FRCNN
from utils.data.load import load_dataset
from utils.weights.checkpoint import read_checkpoint, write_checkpoint


@pytest.fixture
def run_predict(tiny_model, synthetic_dataset):
    FRCNN(tiny_model).engine(sorted(synthetic_dataset.glob("*.jpg")))
    return lambda *arguments: run_main("predict", *arguments, "--model", tiny_model)


def test_predict_handles_irregular_names_and_corrupt_images(run_predict, synthetic_dataset, tmp_path, capsys):
    image = Image.open(synthetic_dataset / "shapes_000.jpg")
    names = ("a.jpg", "a.png", "A.JPG", "sub directory/猫 v1.2.bmp", "no suffix")
    (tmp_path / "sub directory").mkdir()
    for name in (*names, ".hidden.png"):
        image.save(tmp_path / name, "PNG")
    Image.new("RGB", (1, 1)).save(tmp_path / "dot.png")
    Image.new("RGB", (6000, 12)).save(tmp_path / "strip.png")
    (tmp_path / "notes.txt").write_text("not an image")
    (tmp_path / "truncated.jpg").write_bytes((synthetic_dataset / "shapes_000.jpg").read_bytes()[:900])
    for _ in range(2):  # the second run must not read the outputs of the first
        assert run_predict(tmp_path, "--out", tmp_path / "out") == 1
        rows = {row["image"].removeprefix(f"{tmp_path}/"): row for row in read_rows(tmp_path / "out")}
        assert set(rows) == {*names, "dot.png", "strip.png"}
    captured = capsys.readouterr()
    assert "truncated.jpg" in captured.err and "7 images, 1 error" in captured.out
    assert rows["a.jpg"]["detections"] == rows["no suffix"]["detections"] != []
    assert (rows["strip.png"]["width"], rows["strip.png"]["height"]) == (6000, 12)
    drawn_paths = [path for path in (tmp_path / "out").rglob("*") if path.suffix.lower() in (".jpg", ".png")]
    assert len({str(path).lower() for path in drawn_paths}) == 7


def test_api_accepts_paths_images_arrays_and_bytes(tiny_model, synthetic_dataset):
    detector, path = FRCNN(tiny_model), synthetic_dataset / "shapes_001.jpg"
    image = Image.open(path)
    expected = detector.detect(str(path))
    assert len(expected) and expected.labels == [detector.classes[index] for index in expected.class_ids]
    for actual in (detector.detect(image), *detector.detect_many([np.asarray(image), path, path.read_bytes()])):
        np.testing.assert_array_equal(actual.boxes, expected.boxes)
    assert compute_match_rate(expected.boxes * 5, detector.detect(image.resize((640, 640))).boxes, 0.8) == 1
    assert detector.detect_image(image).tobytes() != image.tobytes() == Image.open(path).tobytes()
    assert set(FRCNN(tiny_model, only=expected.labels[:1]).detect(path).labels) == set(expected.labels[:1])


def test_special_class_names_stay_text_in_every_format(tiny_model, synthetic_dataset, tmp_path):
    names, output_directory = ("=1+1", "../a/b", "<x>$猫$"), tmp_path / "out"
    write_checkpoint(replace(read_checkpoint(tiny_model), classes=names), tmp_path / "special.h5")
    model_flags = ("--model", tmp_path / "special.h5", "--engine", "tensorflow")
    output_flags = ("--out", output_directory, "--crop", "--save", "csv", "coco", "voc", "yolo")
    assert run_main("predict", synthetic_dataset, *model_flags, *output_flags) == 0
    objects = [entry for row in read_rows(output_directory) for entry in row["detections"]]
    labels = [entry["label"] for entry in objects]
    assert set(labels) == set(names)
    csv_rows = csv.DictReader((output_directory / "detections.csv").read_text("utf-8-sig").splitlines())
    assert [row["label"] for row in csv_rows] == [label.replace("=", "'=") for label in labels]
    coco = COCO(output_directory / "coco.json")
    assert [coco.cats[annotation["category_id"]]["name"] for annotation in coco.anns.values()] == labels
    assert len(list((output_directory / "crops").glob("*/*.jpg"))) == len(objects)
    for dataset_format, tolerance in (("voc", 0.51), ("yolo", 0.01)):
        dataset = load_dataset(output_directory / dataset_format)
        assert set(dataset.classes) == set(names) and not dataset.issues
        boxes = np.concatenate([sample.boxes for sample in dataset.splits["train"]])
        np.testing.assert_allclose(boxes, [entry["box"] for entry in objects], atol=tolerance)

    assert run_main("evaluate", "--data", output_directory / "voc", "--out", tmp_path / "scores", *model_flags) == 0
    assert json.loads((tmp_path / "scores/scores.json").read_text("utf-8"))["mAP"]["all_point"] == 100


def test_summary_prints_multiply_adds(capsys):
    assert run_main("predict", "--summary") == 0
    assert "0.81 G" in capsys.readouterr().out  # stage 5 on one RoI, computed by hand for a stride on the 3x3


def test_error_has_no_traceback():
    result = run_process("predict", "absent")
    assert (result.returncode, result.stderr) == (1, "error: absent: no such file or directory\n")


@pytest.mark.parametrize("command", ["predict", "cli"])
def test_version_flag(command):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    assert run_process(command, "--version").stdout == f"{project['name']} {project['version']}\n"


@pytest.mark.usefixtures("run_predict")  # for the cached ONNX model
def test_help_check_and_onnx_prediction_do_not_import_tensorflow(tiny_model, synthetic_dataset, tmp_path):
    commands = [
        ["predict", synthetic_dataset, "--model", tiny_model, "--engine", "onnx", "--out", tmp_path / "a"],
        ["train", "--check", "--data", synthetic_dataset, "--out", tmp_path / "b"],
        ["train", "--help"],
    ]
    for name, *arguments in commands:
        command = [sys.executable, "-X", "importtime", ROOT / f"{name}.py", *arguments]
        result = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120)
        assert "pydantic" in result.stderr and "tensorflow" not in result.stderr
