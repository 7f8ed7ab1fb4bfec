"""Upstream's weights files give the outputs that upstream's code computed from them."""

import subprocess
import sys

import h5py
import numpy as np
import pytest
import tensorflow as tf
from helpers import compute_match_rate, read_rows, run_main

from frcnn import FRCNN, UserError
from nets.bbox import BBoxUtility
from nets.detector import Detector
from nets.geometry import box_iou
from utils.images import load_image
from utils.inference.intermediates import compute_intermediates
from utils.settings import build_settings
from utils.weights.load import load_checkpoint


@pytest.fixture(scope="module", params=["keras", "torch"])
def upstream(request, reference_directory, tmp_path_factory):
    if request.param == "torch":
        pytest.importorskip("torch")
    path = tmp_path_factory.mktemp("upstream") / {"keras": "voc.h5", "torch": "voc.pth"}[request.param]
    subprocess.run([sys.executable, reference_directory / "reference/make_weights.py", request.param, path], check=True)
    return (
        path,
        np.load(reference_directory / f"reference/{request.param}_expected.npz"),
        reference_directory / "reference/image.png",
    )


def assert_same_detections(expected, boxes, scores, class_ids):
    is_match = box_iou(expected["boxes"], np.float32(boxes)) > 0.95
    is_match &= expected["class_ids"][:, None] == np.array(class_ids)
    is_match &= np.abs(expected["scores"][:, None] - np.array(scores)) < 0.01
    assert is_match.any(axis=1).mean() >= 0.95 and is_match.any(axis=0).mean() >= 0.95


def test_intermediates_match_reference(upstream):
    path, expected, image = upstream
    model = load_checkpoint(path, build_settings({}))
    intermediates = compute_intermediates(model, load_image(image))
    np.testing.assert_allclose(intermediates.features[..., ::64], expected["features"], rtol=1e-3, atol=1e-3)
    for name in ("anchors", "objectness", "rpn_deltas"):
        np.testing.assert_allclose(getattr(intermediates, name), expected[name], rtol=1e-3, atol=1e-3)
    assert intermediates.proposals.shape == expected["proposals"].shape
    assert compute_match_rate(expected["proposals"], intermediates.proposals, 0.99) >= 0.95
    size = tf.constant([600, 750])
    probs, deltas = Detector(model.weights, model.config, 20).classify(
        tf.constant(intermediates.features[None]), tf.constant(expected["proposals"][:64]), size
    )
    np.testing.assert_allclose(probs, expected["class_probs"][:64], atol=2e-3)
    np.testing.assert_allclose(deltas, expected["class_deltas"][:64], atol=2e-3)
    final = BBoxUtility(model.config).nms_for_out(
        intermediates.proposals, intermediates.class_probs, intermediates.class_deltas, size, 0.5, 0.3
    )
    assert_same_detections(expected, *(tensor.numpy() for tensor in final))


def test_keras_models_match_reference(upstream):
    path, expected, image = upstream
    detector = FRCNN(path)
    model_rpn, model_classifier, _ = detector.keras_models()
    objectness, deltas, features = model_rpn(
        np.asarray(load_image(image).image)[None] - np.float32(detector.config.pixel_mean)
    )
    np.testing.assert_allclose(objectness[0, :, 0], expected["objectness"], atol=1e-3)
    np.testing.assert_allclose(deltas[0], expected["rpn_deltas"], atol=1e-3)
    probs, _ = model_classifier([features.numpy(), expected["proposals"][None, :32] / np.float32([750, 600, 750, 600])])
    np.testing.assert_allclose(probs[0], expected["class_probs"][:32], atol=2e-3)


def test_predict_matches_reference(upstream, tmp_path):
    path, expected, image = upstream
    assert run_main("predict", image, "--model", path, "--out", tmp_path) == 0
    detections, classes = read_rows(tmp_path)[0]["detections"], FRCNN().classes
    columns = ([detection[key] for detection in detections] for key in ("box", "score"))
    assert_same_detections(expected, *columns, [classes.index(detection["label"]) for detection in detections])


def test_count_mismatches_raise(upstream, tmp_path):
    (tmp_path / "classes.txt").write_text("cat\ndog\n")
    with pytest.raises(UserError, match="has 20 classes.*names 2"):
        FRCNN(upstream[0], classes=tmp_path / "classes.txt")
    with pytest.raises(UserError, match="has 9 anchors.*make 6"):
        FRCNN(upstream[0], anchor_box_scales=(64, 128))


def test_training_starts_from_upstream_weights(upstream, synthetic_dataset, tmp_path):
    flags = "--epochs", 0.2, "--rpn-epochs", 0, "--coarse-until", 0, "--optimizer", "adam", "--learning-rate", 1e-6
    flags += "--min-size", 64, "--num-rois", 4, "--proposals", 4, "--out", tmp_path / "run"
    assert run_main("train", "--data", synthetic_dataset, "--model", upstream[0], *flags) == 0
    before, after = (
        load_checkpoint(upstream[0], build_settings({})),
        load_checkpoint(tmp_path / "run/best.h5", build_settings({})),
    )
    assert after.classes == ("circle", "square", "triangle") and after.config.roi_pooling == before.config.roi_pooling
    assert np.array_equal(after.weights["conv1/kernel"], before.weights["conv1/kernel"])
    assert 0 < np.abs(after.weights["res5a_branch2a/kernel"] - before.weights["res5a_branch2a/kernel"]).max() < 1e-4


@pytest.mark.parametrize(
    ("layer", "message"), [("block1_conv1", "backbone only"), ("stem", "does not hold"), ("conv1", "backbone only")]
)
def test_other_keras_files_raise(tmp_path, layer, message):
    with h5py.File(tmp_path / "other.h5", "w") as file:
        file[f"{layer}/{layer}/kernel:0"] = np.zeros((3, 3, 3, 64))
    with pytest.raises(UserError, match=message):
        FRCNN(tmp_path / "other.h5")


@pytest.mark.parametrize(
    ("name", "side", "message"), [("features.0", 3, "backbone only"), ("conv1", 7, "backbone only")]
)
def test_other_torch_files_raise(tmp_path, name, side, message):
    torch = pytest.importorskip("torch")
    torch.save({f"{name}.weight": torch.zeros(64, 3, side, side)}, tmp_path / "other.pth")
    with pytest.raises(UserError, match=message):
        FRCNN(tmp_path / "other.pth")


def test_pth_runs_no_code(tmp_path):
    torch = pytest.importorskip("torch")

    class CreatesFile:
        def __reduce__(self):
            return open, (str(tmp_path / "created"), "w")

    torch.save({"weight": CreatesFile()}, tmp_path / "pickled.pth")
    with pytest.raises(UserError, match="pickled.pth"):
        FRCNN(tmp_path / "pickled.pth")
    assert not (tmp_path / "created").exists()
