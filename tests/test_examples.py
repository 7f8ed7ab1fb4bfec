"""Runs every program in examples/."""

import http.client
import json
import re
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
from helpers import ROOT

from frcnn import FRCNN
from nets.architecture import ARCHITECTURES

EXAMPLE_DIRECTORY = ROOT / "examples"
TIMEOUT = 120


@pytest.fixture
def run_example(monkeypatch, tmp_path):
    """A function that runs a script in this process, in `tmp_path`, and returns its globals."""
    monkeypatch.chdir(tmp_path)

    def run_script(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        return runpy.run_path(str(EXAMPLE_DIRECTORY / name), run_name="__main__")

    return run_script


def compute_weight_distance(first_model, second_model):
    first, second = (FRCNN(model).checkpoint().weights for model in (first_model, second_model))
    return sum(np.square(first[name] - second[name]).sum() for name in first)


@pytest.mark.slow
def test_fit_trains_a_model_for_other_classes(run_example, tiny_model, synthetic_dataset, tmp_path):
    (data := tmp_path / "data").mkdir()
    for image in synthetic_dataset.glob("*.jpg"):
        annotation = image.with_suffix(".xml").read_text()
        (data / f"{image.stem}.xml").write_text(re.sub(r"<name>.*?</name>", "<name>shape</name>", annotation))
        image.copy_into(data)
    history = run_example("fit.py", data, "--model", tiny_model, "--epochs", 2)["model_all"].history.history
    assert history["val_classifier_cls"][1] < history["val_classifier_cls"][0]
    fitted, initial = FRCNN("fitted.keras").checkpoint(), FRCNN(tiny_model).checkpoint()
    assert fitted.classes == ("shape",)
    assert 0 < np.abs(fitted.weights["rpn_conv1/kernel"] - initial.weights["rpn_conv1/kernel"]).max() < 0.01


@pytest.mark.slow
def test_the_extra_loss_keeps_the_weights_near_their_initial_values(run_example, tiny_model, synthetic_dataset):
    for weight in (0, 1e5):
        arguments = "--model", tiny_model, "--epochs", 4, "--distance-weight", weight, "--out", f"{weight}.keras"
        run_example("custom_loop.py", synthetic_dataset, *arguments)
    regularized, unregularized = (compute_weight_distance(tiny_model, f"{weight}.keras") for weight in (1e5, 0))
    assert 0 < regularized < unregularized / 2


@pytest.mark.slow
def test_resnet18_trains_from_pretrained_weights_and_exports(run_example, synthetic_dataset):
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    try:
        run_example("resnet18.py", synthetic_dataset, "--epochs", 0.5, "--min-size", 128, "--out", "run")
        weights = FRCNN("run").checkpoint().weights
    finally:
        ARCHITECTURES.pop("resnet18", None)
    downloaded_path = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors", local_files_only=True)
    expected = load_file(downloaded_path)["layer4.1.conv2.weight"]
    np.testing.assert_allclose(weights["res5b_branch2b/kernel"], expected.transpose(2, 3, 1, 0), atol=1e-3)
    assert len(FRCNN("run/resnet18.onnx").detect(synthetic_dataset / "shapes_000.jpg", confidence=0.01)) > 0


@pytest.fixture(scope="module")
def export_path(tiny_model, synthetic_dataset, tmp_path_factory):
    return FRCNN(tiny_model).export("onnx", tmp_path_factory.mktemp("export") / "tiny.onnx", images=synthetic_dataset)


@pytest.fixture(scope="module")
def server_port(export_path):
    command = [sys.executable, EXAMPLE_DIRECTORY / "serve.py", "--model", export_path, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process, ThreadPoolExecutor(1) as pool:
        try:
            first_line = pool.submit(process.stdout.readline).result(TIMEOUT)
            yield int(re.search(r"http://127\.0\.0\.1:(\d+)/detect", first_line)[1])
        finally:
            process.kill()


def send_request(port, body, path="/detect", headers=None):
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=TIMEOUT)) as connection:
        connection.request("POST", path, body, headers or {})
        response = connection.getresponse()
        return response.status, json.load(response)


def test_the_service_answers_concurrent_requests(server_port, export_path, synthetic_dataset):
    paths, detector = sorted(synthetic_dataset.glob("*.jpg")), FRCNN(export_path)
    with ThreadPoolExecutor(3) as pool:
        responses = list(pool.map(lambda path: send_request(server_port, path.read_bytes()), paths))
    for path, (status, content) in zip(paths, responses, strict=True):
        expected = detector.detect(path)
        assert status == 200 and len(expected) > 0
        assert [item["label"] for item in content["detections"]] == expected.labels
        np.testing.assert_allclose([item["box"] for item in content["detections"]], expected.boxes, atol=0.1)


@pytest.mark.parametrize(
    ("body", "path", "headers", "expected_status"),
    [
        (b"not an image", "/detect", {}, 400),
        (b"", "/detect", {}, 400),
        (b"", "/other", {}, 404),
        (b"", "/detect", {"Content-Length": "-1"}, 411),
        (b"", "/detect", {"Content-Length": "32000001"}, 413),
    ],
)
def test_the_service_refuses_bad_requests(server_port, body, path, headers, expected_status):
    status, content = send_request(server_port, body, path, headers)
    assert status == expected_status
    assert content["error"]


@pytest.mark.slow
def test_the_notebook_runs_from_data_to_export(tiny_model, synthetic_dataset, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for cell in json.loads((EXAMPLE_DIRECTORY / "data_to_export.ipynb").read_text())["cells"]:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), namespace)
        if "parameters" in cell["metadata"].get("tags", ()):
            namespace |= {"data": synthetic_dataset, "model": tiny_model, "training_settings": {"epochs": 1}}
    assert namespace["metrics"].excluded_training_count > 0
    assert namespace["metrics"].map > 50
    expected = namespace["detector"].detect(namespace["image_path"])
    assert namespace["detections"].labels == expected.labels != []
