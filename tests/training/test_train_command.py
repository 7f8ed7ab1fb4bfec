"""Whole runs of train.py. Each one traces for many seconds, so other files test the logic directly."""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf
from helpers import ROOT, TINY_FLAGS, build_random_checkpoint, read_log, run_main

from config import TrainConfig
from nets.builders.base import ParameterGroup
from nets.builders.shape_inference import infer_model_shapes
from nets.detector import Detector
from nets.geometry import box_iou
from utils.commands import training_session
from utils.data.load import load_splits
from utils.images import load_image
from utils.training.run_directory import RunDirectory
from utils.training.schedule import Schedule
from utils.training.state import read_state
from utils.training.validation import Validator
from utils.weights.checkpoint import read_checkpoint, write_checkpoint

SINGLE_PHASE_FLAGS = ("--rpn-epochs", 0, "--coarse-until", 0, "--unfreeze-at", 1, "--no-mixed-precision")


@pytest.fixture(scope="module")
def predicted_image_counts():
    """The number of images in each call of `Validator.predict_raw` by `converged_run`."""
    return []


@pytest.fixture(scope="module")
def converged_run(synthetic_dataset, tmp_path_factory, predicted_image_counts):
    """The one run from random weights."""
    path = tmp_path_factory.mktemp("converged") / "run"
    flags = "--architecture", "vgg16", "--epochs", 200, "--learning-rate", 5e-4, "--coarse-until", 0
    flags += "--scale-jitter", 0.1, "--mosaic", 0, "--no-class-agnostic-nms", "--optimizer", "adam"
    with mock.patch.object(Validator, "predict_raw", autospec=True, side_effect=Validator.predict_raw) as predict_raw:
        assert run_main("train", "--data", synthetic_dataset, "--out", path, *TINY_FLAGS, *flags) == 0
    predicted_image_counts += [len(call.args[1]) for call in predict_raw.call_args_list]
    return RunDirectory(path)


@pytest.fixture
def finished_run(converged_run, tmp_path):
    return RunDirectory(shutil.copytree(converged_run.path, tmp_path / "finished"))


@pytest.fixture
def sessions(monkeypatch):
    """Replaces `run_session`, and holds the arguments of each call."""
    calls = []
    monkeypatch.setattr(training_session, "run_session", lambda *args: calls.append(args))
    return calls


def test_random_network_overfits_its_training_images(converged_run, dataset):
    # The last weights: best.h5 is selected on two validation images, which is noise.
    checkpoint, log = read_state(converged_run).checkpoint, read_log(converged_run.path)
    assert float(log[-1]["loss"]) < float(log[0]["loss"]) / 3
    detector = Detector(checkpoint.weights, checkpoint.config, 3)
    samples = [sample for sample in dataset.splits["train"] if sample.digest in checkpoint.trained_images]
    assert 4 <= len(samples) < 7
    for sample in samples:
        detections = detector.detect(tf.constant(np.asarray(load_image(sample.image).image)), 0.5, 0.3)
        same_class = sample.class_ids[:, None] == detections["class_ids"].numpy()
        iou = box_iou(sample.boxes, detections["boxes"].numpy()) * same_class
        assert iou.shape[0] == iou.shape[1] and (iou.max(axis=1) > 0.7).all()


def test_finished_run_has_its_files_and_calibration(converged_run):
    expected = {"settings.toml", "classes.txt", "best.h5", "state.npz", "log.csv", "curves.png", "predictions.jpg"}
    assert expected <= {path.name for path in converged_run.path.iterdir()}
    assert not converged_run.cache_directory.exists() and "mAP" in converged_run.result_path.read_text()
    checkpoint = read_checkpoint(converged_run.model_path)
    calibration, layers = checkpoint.calibration, infer_model_shapes(checkpoint.config, 3).layers
    assert 0 < calibration.confidence < 1 and 0 < calibration.objectness_threshold < 1
    assert {name for name, layer in layers.items() if not layer.is_output} <= calibration.ranges.keys()


def test_finished_run_is_never_overwritten(finished_run, synthetic_dataset, capsys):
    model_bytes = finished_run.model_path.read_bytes()
    assert run_main("train", "--data", synthetic_dataset, "--out", finished_run.path) == 1
    assert "never overwritten" in capsys.readouterr().err
    for flags in ((), ("--epochs", 200), ("--epochs", 3)):
        assert run_main("train", "--resume", "--out", finished_run.path, *flags) == 0
        assert "has finished" in capsys.readouterr().out
    assert finished_run.model_path.read_bytes() == model_bytes


def test_finished_run_continues_for_more_epochs_with_a_locked_log(finished_run, monkeypatch, capsys):
    original_replace, log_text = Path.replace, (finished_run.path / "log.csv").read_text()

    def replace_unless_locked(source, target):
        if Path(target).name in ("log.csv", "curves.png"):
            raise PermissionError  # as on Windows, while another program has the file open
        return original_replace(source, target)

    monkeypatch.setattr(Path, "replace", replace_unless_locked)
    previous_step = read_state(finished_run).progress.step
    assert run_main("train", "--resume", "--out", finished_run.path, "--epochs", 210) == 0
    progress = read_state(finished_run).progress
    assert progress.step == progress.log[-1]["step"] == previous_step * 210 // 200
    assert finished_run.result_path.exists() and (finished_run.path / "log.csv").read_text() == log_text
    assert re.search(r"210\.0 epochs.*--resume.*evaluate", capsys.readouterr().out, re.DOTALL)


def test_calibration_reuses_the_predictions_of_the_last_validation(converged_run, predicted_image_counts):
    assert predicted_image_counts[-2:] == [2, 0]
    assert "on 2 validation images" in converged_run.result_path.read_text()


def test_finished_run_continues_for_more_minutes(finished_run, sessions, capsys):
    minutes = read_state(finished_run).progress.seconds / 60
    assert run_main("train", "--resume", "--out", finished_run.path, "--max-minutes", minutes / 2) == 1
    assert "give a larger total" in capsys.readouterr().err
    assert run_main("train", "--resume", "--out", finished_run.path, "--max-minutes", 4 * minutes) == 0
    ((_, state, settings, *_),) = sessions
    assert state.progress.completed_fraction == pytest.approx(0.25) and settings.epochs is None


def test_resume_changes_coarse_until(finished_run, sessions):
    assert run_main("train", "--resume", "--out", finished_run.path, "--epochs", 210, "--coarse-until", 0.125) == 0
    ((_, _, settings, *_),) = sessions
    assert settings.coarse_until == 0.125


def test_resume_after_deleting_images_never_validates_on_trained_ones(
    finished_run, synthetic_dataset, tmp_path, sessions
):
    data = shutil.copytree(synthetic_dataset, tmp_path / "data")
    trained_images = read_checkpoint(finished_run.model_path).trained_images
    deleted_path = load_splits(TrainConfig(data=str(data))).splits["val"][0].image
    deleted_path.unlink()
    deleted_path.with_suffix(".xml").unlink()
    assert trained_images & {sample.digest for sample in load_splits(TrainConfig(data=str(data))).splits["val"]}
    assert run_main("train", "--resume", "--out", finished_run.path, "--data", data, "--epochs", 210) == 0
    ((dataset, *_),) = sessions
    assert trained_images.isdisjoint(sample.digest for sample in dataset.splits["val"])


def test_resume_keeps_an_explicit_class_agnostic_nms(finished_run, sessions):
    assert run_main("train", "--resume", "--out", finished_run.path, "--epochs", 210) == 0
    ((_, state, *_),) = sessions
    assert state.try_class_agnostic is False


def test_resume_without_state_refuses_and_keeps_the_model(format1_run, synthetic_dataset, capsys):
    model_bytes = format1_run.model_path.read_bytes()
    format1_run.state_path.unlink()
    assert run_main("train", "--resume", "--out", format1_run.path, "--data", synthetic_dataset) == 1
    assert "state.npz: is missing" in capsys.readouterr().err
    assert format1_run.model_path.read_bytes() == model_bytes


def test_live_run_cannot_be_resumed(format1_run, synthetic_dataset, capsys):
    with format1_run.lock():
        assert run_main("train", "--resume", "--out", format1_run.path, "--data", synthetic_dataset) == 1
    assert "another process is training in it" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "value"), [("min_size", 160), ("optimizer", "sgd"), ("batch_size", 8), ("unfreeze_at", 0.5)]
)
def test_resume_refuses_a_changed_setting(format1_run, synthetic_dataset, sessions, capsys, name, value):
    flags = "--data", synthetic_dataset, "--" + name.replace("_", "-"), value
    assert run_main("train", "--resume", "--out", format1_run.path, *flags) == 1
    assert f"--resume cannot change {name}" in capsys.readouterr().err


def test_resume_accepts_the_original_flags_that_the_plan_adjusted(format1_run, synthetic_dataset, sessions):
    flags = "--data", synthetic_dataset, "--batch-size", 2, "--rpn-epochs", 2, *TINY_FLAGS  # a random backbone has none
    assert run_main("train", "--resume", "--out", format1_run.path, *flags) == 0
    assert len(sessions) == 1


def test_format1_run_resumes(format1_run, synthetic_dataset):
    previous_log = read_log(format1_run.path)
    assert run_main("train", "--resume", "--out", format1_run.path, "--data", synthetic_dataset) == 0
    state, log = read_state(format1_run), read_log(format1_run.path)
    assert state.progress.step == state.optimizer_state["rpn/step_count"] == 100
    assert log[: len(previous_log)] == previous_log and float(log[-1]["loss"]) < float(log[0]["loss"])
    assert len(read_checkpoint(format1_run.model_path).trained_images) == 5


@pytest.mark.slow
def test_a_costly_head_is_timed_before_its_first_step_and_validates_once(synthetic_dataset, tmp_path):
    flags = "--architecture", "c4", "--max-minutes", 10, "--epochs", 4, *SINGLE_PHASE_FLAGS
    calls = mock.Mock()
    with (
        mock.patch.object(Validator, "predict_raw", autospec=True, side_effect=Validator.predict_raw) as predict_raw,
        mock.patch.object(Schedule, "advance", autospec=True, side_effect=Schedule.advance) as advance,
    ):
        calls.attach_mock(predict_raw, "predict_raw")
        calls.attach_mock(advance, "advance")
        assert run_main("train", "--data", synthetic_dataset, "--out", tmp_path / "run", *TINY_FLAGS, *flags) == 0
    names = [name for name, *_ in calls.mock_calls]
    assert names == ["predict_raw"] * 2 + ["advance"] * advance.call_count + ["predict_raw"] * 2
    assert len({call.args[1] for call in advance.call_args_list}) == 1  # the finalization estimate never jumps


@pytest.mark.slow
def test_all_phases_train_the_expected_groups(synthetic_dataset, tmp_path):
    source = build_random_checkpoint(("circle", "square", "triangle"), architecture="vgg16")
    write_checkpoint(source, tmp_path / "source.h5")
    flags = "--epochs", 4, "--rpn-epochs", 1, "--unfreeze-at", 0.5, "--optimizer", "sgd", "--lr-schedule", "step"
    flags += "--target-assignment", "paper", "--mixed-precision", "--model", tmp_path / "source.h5"
    assert run_main("train", "--data", synthetic_dataset, "--out", tmp_path / "run", *flags) == 0
    state = read_state(RunDirectory(tmp_path / "run"))
    for name, layer in infer_model_shapes(source.config, 3).layers.items():
        is_unchanged = np.array_equal(source.weights[f"{name}/kernel"], state.checkpoint.weights[f"{name}/kernel"])
        assert is_unchanged == (layer.group is ParameterGroup.STEM), name
    progress, slots = state.progress, state.optimizer_state
    assert slots["rpn/step_count"] == progress.rpn_step + progress.step > progress.step
    assert slots["backbone/step_count"] == progress.step - progress.unfreeze_step < progress.step


@pytest.mark.slow
def test_interrupted_and_killed_run_equals_an_unbroken_one(synthetic_dataset, tmp_path):
    write_checkpoint(build_random_checkpoint(architecture="vgg16"), tmp_path / "initial.h5")
    flags = "--data", synthetic_dataset, "--model", tmp_path / "initial.h5", "--epochs", 30, *SINGLE_PHASE_FLAGS
    flags += "--batch-size", 2
    command = [sys.executable, ROOT / "tests/deterministic_train.py", *map(str, flags)]
    baseline_run, resumed_run = RunDirectory(tmp_path / "baseline"), RunDirectory(tmp_path / "resumed")
    baseline_process = subprocess.Popen([*command, "--out", baseline_run.path])
    try:
        for signal_at_step, exit_code in (("SIGINT 12", 130), ("SIGKILL 55", -signal.SIGKILL), ("none -1", 0)):
            environment = os.environ | {"SIGNAL_AT_STEP": signal_at_step}
            result = subprocess.run([*command, "--out", resumed_run.path, "--resume"], env=environment, timeout=600)
            assert result.returncode == exit_code
            assert read_state(resumed_run).progress.step > 12 and resumed_run.model_path.exists()
        assert baseline_process.wait(600) == 0
    finally:
        baseline_process.kill()
    resumed, baseline = read_state(resumed_run), read_state(baseline_run)
    assert resumed.progress.step == baseline.progress.step == resumed.optimizer_state["rpn/step_count"] > 55
    learning_rates = {row["step"]: row["learning_rate"] for row in resumed.progress.log}
    assert all(learning_rates[row["step"]] == row["learning_rate"] for row in baseline.progress.log)
    for name, values in baseline.checkpoint.weights.items():
        np.testing.assert_allclose(resumed.checkpoint.weights[name], values, atol=1e-6, err_msg=name)


@pytest.mark.slow
def test_non_finite_loss_names_the_images_and_keeps_finite_weights(synthetic_dataset, tmp_path, capsys):
    flags = "--architecture", "vgg16", "--optimizer", "sgd", "--learning-rate", 1e12, "--epochs", 20
    assert run_main("train", "--data", synthetic_dataset, "--out", tmp_path / "run", *TINY_FLAGS, *flags) == 1
    assert re.search(r"not finite.*shapes_00\d.jpg", capsys.readouterr().err)
    assert all(np.isfinite(values).all() for values in read_checkpoint(tmp_path / "run/best.h5").weights.values())


@pytest.mark.slow
def test_run_without_a_limit_ends_after_a_plateau(synthetic_dataset, tmp_path):
    flags = "--architecture", "vgg16", "--patience", 1, "--learning-rate", 1e-12, *SINGLE_PHASE_FLAGS
    assert run_main("train", "--data", synthetic_dataset, "--out", tmp_path / "run", *TINY_FLAGS, *flags) == 0
    progress = read_state(RunDirectory(tmp_path / "run")).progress
    validation_steps = [row["step"] for row in progress.log if "val_map" in row]
    assert validation_steps[1] == progress.annealing_step < progress.step == validation_steps[-1]
