import json

import numpy as np
import pytest
from dataset_files import BOX, CAT, format_voc, write_file, write_tree
from helpers import FIXTURE_DIRECTORY, run_main

from config import Config
from utils.data.anchor_fit import BoxShapes
from utils.data.load import load_dataset


def read_dataset_json(directory):
    return json.loads((directory / "dataset.json").read_text("utf-8"))


def test_check_writes_what_training_gets_and_fails_on_a_corrupt_image(tmp_path, capsys):
    data, output_directory = tmp_path / "data", tmp_path / "out"
    for name in ("train/a", "train/b", "val/c"):
        write_tree(data, {f"{name}.jpg": None, f"{name}.xml": format_voc(f"{name[-1]}.jpg", CAT)})
    write_file(data / "train/b.jpg", (data / "train/b.jpg").read_bytes()[:700])
    for _ in range(2):
        assert run_main("train", "--check", "--data", data, "--out", output_directory) == 1
        assert "b.jpg" in capsys.readouterr().out
    objects = [{"label": "cat", "box": BOX, "difficult": False}]
    assert read_dataset_json(output_directory) == [
        {"image": str(data / name), "split": split, "width": 200, "height": 100, "objects": objects}
        for name, split in (("train/a.jpg", "train"), ("val/c.jpg", "val"))
    ]
    assert (output_directory / "samples.jpg").exists()


def test_check_does_not_overwrite_a_users_dataset_json(tmp_path):
    write_file(tmp_path / "dataset.json", "[]")
    assert run_main("train", "--check", "--data", FIXTURE_DIRECTORY / "shapes", "--out", tmp_path) == 1
    assert read_dataset_json(tmp_path) == []


def check_reference_case(directory, expected, output_directory, capsys):
    arguments = ["--data", directory / expected.get("data", ""), "--out", output_directory]
    if "classes" in expected:
        arguments += ["--classes", directory / expected["classes"]]
    exit_code = run_main("train", "--check", *arguments)
    report = "".join(capsys.readouterr())
    if "refusal" in expected:
        assert exit_code and all(word in report for word in expected["refusal"])
        return
    assert exit_code == 0
    assert all(text in report for text in expected.get("reports", ()))
    assert not any(text in report for text in expected.get("never_reports", ()))
    rows = {row["image"].removeprefix(f"{directory}/"): row for row in read_dataset_json(output_directory)}
    assert {name for name, row in rows.items() if row["objects"]} == expected["images"].keys()
    for name, objects in expected["images"].items():
        assert [entry["label"] for entry in rows[name]["objects"]] == [label for label, *_ in objects]
        actual_boxes = [entry["box"] for entry in rows[name]["objects"]]
        np.testing.assert_allclose(actual_boxes, [box for _, *box in objects], atol=1.5)
    for split, names in expected.get("splits", {}).items():
        assert [name for name, row in rows.items() if row["split"] == split] == names


def test_reference_cases(reference_directory, tmp_path, capsys, subtests):
    root = reference_directory / "cases/datasets"
    for name, expected in json.loads((root / "expected.json").read_text("utf-8")).items():
        with subtests.test(name):
            check_reference_case(root / name, expected, tmp_path / name, capsys)


@pytest.mark.parametrize(("name", "split_sizes"), [("bccd", [205, 87, 72]), ("raccoon", [160, 0, 40])])
def test_real_datasets(reference_directory, name, split_sizes):
    dataset = load_dataset(reference_directory / "data" / name)
    assert [len(split) for split in dataset.splits.values()] == split_sizes
    expected_stems = {"BloodImage_00338", "BloodImage_00343"} if name == "bccd" else set()
    assert {issue.image.stem for issue in dataset.issues} == expected_stems


def test_fitted_anchors_cover_bccd(reference_directory):
    shapes = BoxShapes.from_samples(load_dataset(reference_directory / "data/bccd").splits["train"], Config())
    assert shapes.is_badly_covered(Config()) and shapes.compute_coverage(shapes.fit_anchors(Config())) > 0.97
