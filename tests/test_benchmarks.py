"""The benchmarks, on a tiny model. No test asserts a speed."""

import argparse
import ast
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from helpers import ROOT, run_main

from benchmarks import common, fine_tuning, training_ablations
from benchmarks.ablations import list_config_changes
from benchmarks.bootstrap import compute_resampled_maps, draw_resamples, format_differences
from benchmarks.samples import select_evenly
from benchmarks.tiles import build_mosaic
from config import Config
from frcnn import FRCNN
from utils.data.dataset import Sample
from utils.data.load import load_dataset
from utils.detections import Detections
from utils.evaluation.metrics import compute_class_metrics, compute_map
from utils.settings import read_settings
from utils.weights.checkpoint import read_checkpoint, write_checkpoint

TINY_CONFIG = "base_filters = 4\nmin_size = 96\nmax_size = 192\nmixed_precision = false\n"


def parse_rows(output):
    """Return the cells of every Markdown row, by its first cell."""
    rows = (line.strip("|").split("|") for line in output.splitlines() if line.startswith("| "))
    return {title.strip(): [cell.strip() for cell in cells] for title, *cells in rows}


def load_samples(data):
    return [sample for split in load_dataset(data).splits.values() for sample in split]


def test_run_python_measures_the_memory_of_the_child_and_not_of_its_parent():
    assert 200 < common.run_python("-c", "b'x' * 200_000_000").peak_megabytes < 250
    process = common.run_python("-c", "print('done')")
    assert process.peak_megabytes < 50
    assert process.stdout == "done\n"


def test_run_python_reports_failures_and_timeouts():
    with pytest.raises(common.ProcessError, match=r"the cause\nexited with status 1"):
        common.run_python("-c", "raise SystemExit('the ' + 'cause')")
    with pytest.raises(common.ProcessError, match=r"timed out after 0.2 s"):
        common.run_python("-c", "import time; time.sleep(60)", timeout=0.2)


def test_describe_cpu_names_the_instruction_sets(tmp_path, monkeypatch):
    (tmp_path / "cpuinfo").write_text("model name\t: Some CPU\nflags\t: sse2 avx2 avx_vnni\n")
    monkeypatch.setattr(common, "CPU_INFO_PATH", tmp_path / "cpuinfo")
    monkeypatch.setattr(common, "get_cpu_count", lambda: 4)
    assert common.describe_cpu() == "Some CPU, 4 cores (AVX2, VNNI, no bfloat16)"


def test_select_evenly_spreads_and_repeats():
    assert select_evenly(range(10), 4) == [0, 2, 5, 7]
    assert select_evenly("ab", 4) == ["a", "a", "b", "b"]


def test_resampled_maps_equal_the_metrics_of_repeated_images():
    rng, samples, detections = np.random.default_rng(0), [], []
    for object_count in (0, 1, 3, 4, 2, 5):
        corners = rng.uniform(0, 300, (object_count, 2))
        boxes, class_ids = np.hstack([corners, corners + 60]), rng.integers(3, size=object_count)
        samples.append(Sample(ROOT, 400, 400, boxes, class_ids, rng.random(object_count) < 0.2))
        noisy_boxes = np.tile(boxes, (2, 1)) + rng.normal(0, 8, (2 * object_count, 4))
        scores = rng.random(2 * object_count)
        detections.append(Detections(noisy_boxes, scores, np.tile(class_ids, 2), ("a", "b", "c"), 400, 400))
    resamples = draw_resamples(len(samples), 10)
    assert (resamples.sum(axis=1) == len(samples)).all() and (resamples[0] == 1).all()
    for counts, actual in zip(resamples, compute_resampled_maps(samples, detections, resamples), strict=True):
        indices = np.repeat(np.arange(len(samples)), counts)
        metrics = compute_class_metrics([samples[i] for i in indices], [detections[i] for i in indices])
        assert actual == pytest.approx([compute_map(metrics), compute_map(metrics, "coco")])


def test_the_standard_error_is_paired():
    baseline = np.array([[50.0, 30], [10, 10], [90, 50], [40, 20]])
    differences = np.array([[2.0, -1], [1, -1], [2, -1], [3, -1]])
    assert format_differences(baseline + differences, baseline) == ["+2.00 ± 1.00", "-1.00 ± 0.00"]


def test_ablations_start_from_the_map_of_evaluate_and_exclude_training_images(
    tiny_model, synthetic_dataset, tmp_path, capsys
):
    trained_images = frozenset(sample.digest for sample in load_samples(synthetic_dataset)[:4])
    model = tmp_path / "model.h5"
    write_checkpoint(replace(read_checkpoint(tiny_model), trained_images=trained_images), model)
    assert run_main("benchmarks.ablations", synthetic_dataset, "--model", model, "--resamples", 5) == 0
    output = capsys.readouterr().out
    rows = parse_rows(output)
    assert "on 3 images" in output
    expected = FRCNN(model, engine="tensorflow").evaluate(synthetic_dataset).mean_ap
    all_point, _, coco, _, roi_count = rows["the model's settings"]
    assert (float(all_point), float(coco)) == pytest.approx((expected["all_point"], expected["coco"]), abs=0.01)
    _, _, other_coco, difference, _ = rows["`box_voting` off"]
    assert other_coco != coco
    assert float(difference.split()[0]) == pytest.approx(float(other_coco) - float(coco), abs=0.02)
    (unthresholded,) = (cells for title, cells in rows.items() if "objectness_threshold" in title)
    assert int(unthresholded[-1]) > int(roi_count)
    assert "`objectness_exponent` 0.5" in rows
    assert {"`low_support_penalty` off", "`soft_nms_sigma` off"} <= rows.keys()
    assert "`class_agnostic_nms` on" in rows


def test_ablations_omit_the_support_penalty_without_box_voting():
    changes = list_config_changes(Config(box_voting=False)).values()
    assert {"box_voting": True} in changes and not any("low_support_penalty" in change for change in changes)


@pytest.mark.parametrize(("factor_count", "run_count"), [(1, 4), (2, 4), (3, 8), (6, 8), (7, 12), (9, 12)])
def test_training_design_is_balanced_and_orthogonal(factor_count, run_count):
    design = training_ablations.build_design([f"setting_{index}" for index in range(factor_count)])
    matrix = np.column_stack([np.ones(run_count), 2 * design - 1])
    np.testing.assert_array_equal(matrix.T @ matrix, run_count * np.eye(1 + factor_count))
    assert not design[0].any()


def test_target_assignment_is_off_in_one_run_of_its_own():
    design = training_ablations.build_design(["box_loss", "target_assignment"])
    assert design.tolist() == [[False, False], [True, False], [True, False], [False, False], [False, True]]


def test_training_gains_take_the_larger_standard_error():
    # On: 50 and 54. Off: 47 and 43. The pooled variance is 8, and so is that of the difference of two means of two.
    maps = np.tile(np.array([50.0, 47, 43, 54])[:, None, None], (1, 3, 2))
    maps[[0, 3], 1:, 1] += [-5, 5]  # two resamples disagree about the COCO gain
    gains, errors = training_ablations.estimate_gains(np.array([[False], [True], [True], [False]]), maps)
    np.testing.assert_allclose(gains, [[52, 52], [7, 7]])
    np.testing.assert_allclose(errors[1], np.sqrt([8, 50]))


def test_training_ablations_train_each_row_of_the_design(tiny_model, synthetic_dataset, tmp_path, monkeypatch, capsys):
    def copy_model(script, _config_flag, settings_path, _out_flag, run_directory, _resume_flag):
        values = read_settings(settings_path)
        runs.append((values["box_loss"], values["seed"]))
        checkpoint = read_checkpoint(tiny_model)
        proposals = checkpoint.config.proposals if values["box_loss"] == "giou" else 1
        run_directory.mkdir()
        config = replace(checkpoint.config, proposals=proposals)
        write_checkpoint(replace(checkpoint, config=config, trained_images=frozenset()), run_directory / "best.h5")

    runs = []
    monkeypatch.setattr(training_ablations, "run_script", copy_model)
    arguments = "--epochs", 1, "--settings", "box_loss", "--split", "trainval", "--out", tmp_path
    assert run_main("benchmarks.training_ablations", synthetic_dataset, *arguments) == 0
    assert runs == [("giou", 0), ("smooth_l1", 0), ("smooth_l1", 1), ("giou", 1)]
    rows = parse_rows(capsys.readouterr().out)
    assert float(rows["every setting on"][0]) > 90 and float(rows["`box_loss`"][0].split()[0]) > 10


def test_input_size_scores_each_size(tiny_model, synthetic_dataset, capsys):
    assert run_main("benchmarks.input_size", synthetic_dataset, "--model", tiny_model, "--min-size", 32, 128) == 0
    rows = parse_rows(capsys.readouterr().out)
    assert float(rows["128 (default)"][2]) > max(90, float(rows["32"][2]))


def test_data_without_the_models_classes_is_an_error(synthetic_dataset, capsys):
    assert run_main("benchmarks.input_size", synthetic_dataset, "--model", "c4") == 1
    assert "has no objects of the classes of" in capsys.readouterr().err


def test_mosaic_boxes_cover_the_pixels_of_their_objects(synthetic_dataset):
    samples = load_samples(synthetic_dataset)[:4]
    image, mosaic_sample = build_mosaic(samples, 2)
    last_image, last_sample = build_mosaic(samples[-1:], 1)
    assert image.size == (256, 256)
    expected = last_image.crop(tuple(last_sample.boxes[-1]))
    assert image.crop(tuple(mosaic_sample.boxes[-1])).tobytes() == expected.tobytes()


def test_tiles_find_the_small_objects_of_a_mosaic(tiny_model, synthetic_dataset, capsys):
    arguments = "--model", tiny_model, "--columns", 3, "--mosaics", 1, "--tile", 128
    assert run_main("benchmarks.tiles", synthetic_dataset, *arguments) == 0
    rows = parse_rows(capsys.readouterr().out)
    assert float(rows["128"][2]) > float(rows["none"][2])


def test_parse_entry_allows_colons_and_equals_signs_in_the_directory(tmp_path):
    (data := tmp_path / "a=b:c").mkdir()
    assert fine_tuning.parse_entry(f"my set={data}:2.5") == fine_tuning.Entry("my set", data, 2.5)


@pytest.mark.parametrize("text", ["a=.", ".:5", "a=.:0", "a=.:x", "../a=.:5", "a=no-such-directory:5"])
def test_parse_entry_refuses_malformed_text(text):
    with pytest.raises(argparse.ArgumentTypeError):
        fine_tuning.parse_entry(text)


def test_the_torchvision_worker_is_standalone():
    tree = ast.parse((ROOT / "benchmarks/torchvision_worker.py").read_text(), feature_version=(3, 12))
    modules = [node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    modules += [alias.name for node in ast.walk(tree) if isinstance(node, ast.Import) for alias in node.names]
    packages = {name.split(".")[0] for name in modules} - sys.stdlib_module_names
    assert packages == {"numpy", "PIL", "torch", "torchvision"}


@pytest.mark.slow
def test_unfrozen_training_imports_no_other_runtime(synthetic_dataset, tmp_path):
    settings = {"data": str(synthetic_dataset), "architecture": "fpn", "base_filters": 4, "min_size": 64}
    job = {"mode": "unfrozen", "settings": settings, "thread_count": 1, "step_count": 2, "seconds": 0}
    program = (
        "import sys, benchmarks.training; from benchmarks.training_worker import run_job;"
        f"print(run_job({job}, None)['image_count'], {{'onnx', 'onnxruntime', 'av', 'torch'}} & set(sys.modules))"
    )
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=300)
    assert process.stdout == "8 set()\n", process.stderr


@pytest.mark.slow
def test_training_prints_each_row_and_continues_after_a_failure(synthetic_dataset, tmp_path, capsys):
    (tmp_path / "tiny.toml").write_text(TINY_CONFIG)
    arguments = "--config", tmp_path / "tiny.toml", "--steps", 1, "--seconds", 0, "--torch-python", tmp_path / "absent"
    with pytest.raises(SystemExit, match="failed: torchvision$"):
        run_main("benchmarks.training", synthetic_dataset, *arguments, "--rows", "c4-frozen", "torchvision")
    rows = parse_rows(capsys.readouterr().out)
    assert rows["torchvision R50-FPN, short side 600"][0] == "failed"
    assert float(rows["c4, frozen backbone"][0]) > 0


@pytest.mark.slow
def test_the_torchvision_worker_trains_and_predicts(synthetic_dataset):
    pytest.importorskip("torchvision")
    from benchmarks.training import build_torchvision_input

    common_job = {"has_gpu": False, "thread_count": 1}
    job = common_job | {"mode": "training", "dtype": "float32", "min_size": 64, "seconds": 0}
    job |= build_torchvision_input({"data": synthetic_dataset}, 1, 1)
    assert common.run_torchvision_job(job, sys.executable, timeout=300)[0]["image_count"] == 1

    paths = [sample["image"] for sample in job["samples"][:2]]
    job = common_job | {"mode": "prediction", "model": "fasterrcnn_mobilenet_v3_large_fpn", "paths": paths}
    job |= {"options": {"min_size": 64}, "warm_up_count": 0}
    assert common.run_torchvision_job(job, None, timeout=300)[0]["image_count"] == 2


@pytest.mark.slow
def test_speed_measures_every_row(tiny_model, synthetic_dataset, capsys):
    sections = "--sections", "startup", "files", "video", "crowd", "evaluate"
    sizes = "--images", 2, "--files", 2, "--frames", 2
    assert run_main("benchmarks.speed", synthetic_dataset, "--models", tiny_model, *sections, *sizes) == 0
    rows = parse_rows(capsys.readouterr().out)
    assert rows.pop("") == ["tiny, seconds", "peak MB"]
    assert len(rows) == 8
    assert all(float(seconds) > 0 and float(megabytes) > 10 for seconds, megabytes in rows.values())


@pytest.mark.slow
def test_fine_tuning_reports_the_scores_of_the_run_that_it_keeps(tiny_model, synthetic_dataset, tmp_path, capsys):
    (tmp_path / "empty").mkdir()
    entries = f"empty={tmp_path / 'empty'}:5", f"shapes={synthetic_dataset}:5"
    arguments = "--model", tiny_model, "--minutes", 0.1, "--split", "trainval", "--out", tmp_path / "runs"
    assert run_main("benchmarks.fine_tuning", *entries, *arguments) == 1
    rows = parse_rows(capsys.readouterr().out)
    assert rows["empty"] == ["0.1", "failed"]
    row = dict(zip(fine_tuning.COLUMNS[1:], rows["shapes"], strict=True))
    expected = FRCNN(tmp_path / "runs/shapes-0.1min").evaluate(synthetic_dataset, "trainval")
    assert row["scored on"] == "trainval, 7 images"
    assert (row["all-point mAP"], row["F1"]) == (f"{expected.map:.1f}", f"{100 * expected.f1:.1f}")
    assert float(row["epochs"]) > 0
