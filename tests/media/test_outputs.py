import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import read_rows, run_main
from PIL import Image

from utils.data.load import load_dataset

BOX = [16, 32, 48, 64]


@pytest.fixture
def image_directory(tmp_path):
    """Two images with the same stem and one red box each, and a background image."""
    image, directory = Image.new("RGB", (96, 80), "gray"), tmp_path / "images"
    (directory / "nested").mkdir(parents=True)
    image.save(directory / "empty.jpg")
    image.paste("red", BOX)
    image.save(directory / "a.png")
    exif = Image.Exif()
    exif[0x0112] = 6
    image.rotate(90, expand=True).save(directory / "nested/A.tif", exif=exif)
    return directory


def list_files(directory):
    return {path.relative_to(directory).as_posix() for path in directory.rglob("[!.]*") if path.is_file()}


def test_second_run_removes_contradicting_results(run_predict, image_directory, output_directory):
    assert run_predict(image_directory, "--crop", "--save", "csv", "coco") == 0
    crop_path, _ = sorted(output_directory.glob("crops/**/*.jpg"))
    crop_path.write_text("edited by the user")
    assert run_predict(image_directory / "a.png", "--no-draw", "--confidence", 0.95) == 0
    edited_name = crop_path.relative_to(output_directory).as_posix()
    assert list_files(output_directory) == {"detections.json", "empty.jpg", "nested/A.tif.jpg", edited_name}


def test_crop_that_is_an_input_is_not_removed(run_predict, image_directory, output_directory):
    assert run_predict(image_directory, "--crop") == 0
    crop_path = next(output_directory.glob("crops/*/*.jpg"))
    assert run_predict(crop_path) == 0 and crop_path.exists()


def test_inputs_and_user_files_are_never_overwritten(run_predict, image_directory, output_directory, capsys):
    assert run_predict(image_directory) == 0
    shutil.copy(image_directory / "a.png", output_directory)
    assert run_predict(output_directory / "a.png") == 1 and "is an input" in capsys.readouterr().err
    assert run_predict(image_directory) == 1 and "not written by this program" in capsys.readouterr().err
    assert (output_directory / "a.png").read_bytes() == (image_directory / "a.png").read_bytes()


def test_locked_file_loses_no_result(run_predict, image_directory, output_directory, monkeypatch, capsys):
    assert run_predict(image_directory / "empty.jpg", "--save", "csv") == 0
    replace = Path.replace

    def replace_unless_locked(path, target):
        if target.name == "detections.csv":
            raise PermissionError(13, "Access is denied")
        return replace(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace_unless_locked)
        assert run_predict(image_directory, "--save", "csv") == 1
    assert "detections.new1.csv" in capsys.readouterr().err and len(read_rows(output_directory)) == 3
    assert len((output_directory / "detections.new1.csv").read_text("utf-8").splitlines()) == 3
    assert run_predict(image_directory, "--save", "csv") == 0
    assert [path.name for path in output_directory.glob("*.csv")] == ["detections.csv"]


def test_unwritable_drawn_copy_keeps_the_detections(run_predict, image_directory, output_directory, capsys):
    output_directory.mkdir()
    (output_directory / "nested").write_text("a file in place of a directory")
    assert run_predict(image_directory) == 1
    assert "A.tif.jpg: cannot be written" in capsys.readouterr().err and len(read_rows(output_directory)) == 3


def test_stale_temporary_files_are_removed(run_predict, image_directory, output_directory):
    (output_directory / "crops").mkdir(parents=True)
    (output_directory / "crops/.partial-0123456789ab.jpg").touch()
    assert run_predict(image_directory) == 0 and not list(output_directory.rglob(".partial-*"))


@pytest.mark.parametrize("dataset_format", ["voc", "yolo"])
def test_saved_dataset_reads_back(run_predict, image_directory, output_directory, tmp_path, dataset_format):
    assert run_predict(image_directory, "--save", dataset_format) == 0
    dataset = load_dataset(output_directory / dataset_format)
    samples = [sample for sample in dataset.splits["train"] if len(sample.boxes)]
    assert len(dataset.splits["train"]) == 3 and not dataset.issues
    np.testing.assert_allclose([sample.boxes for sample in samples], [[BOX]] * 2, atol=0.01)
    assert [dataset.classes[sample.class_ids[0]] for sample in samples] == ["red: 猫"] * 2
    assert run_main("train", "--check", "--data", output_directory / dataset_format, "--out", tmp_path / "check") == 0
    assert run_predict(image_directory, "--save", dataset_format) == 1  # the user may have corrected the labels
    assert run_predict(tmp_path) == 0 and len(read_rows(output_directory)) == 3


def test_every_unprocessed_file_and_page_is_reported(run_predict, image_directory, output_directory, capsys):
    page = Image.new("RGB", (64, 64))
    page.save(image_directory / "pages.tif", save_all=True, append_images=[page])
    page.save(image_directory / "IMG_1.HEIC")
    for name in ("raw.CR3", "clip.mp4", "a.xml"):
        (image_directory / name).write_text("x")
    assert run_predict(image_directory) == 0
    warnings = capsys.readouterr().err
    assert "pages.tif: has several pages" in warnings and "1 .mp4, 1 .cr3" in warnings and ".xml" not in warnings
    assert "IMG_1.HEIC" in json.dumps(read_rows(output_directory))


def test_empty_result_suggests_a_confidence(run_predict, image_directory, output_directory, capsys):
    assert run_predict(image_directory, "--confidence", 1, "--no-draw") == 0
    assert [row["detections"] for row in read_rows(output_directory)] == [[]] * 3
    suggested = capsys.readouterr().out.split("--confidence ")[1].split()[0]
    assert run_predict(image_directory, "--confidence", suggested) == 0
    assert any(row["detections"] for row in read_rows(output_directory))
