import csv
import json
import shutil
from dataclasses import replace

import pytest
from helpers import FIXTURE_DIRECTORY, run_main

from config import TrainConfig
from frcnn import FRCNN
from utils.commands.evaluate import MODEL_FILES, evaluate_model
from utils.data.load import load_splits
from utils.errors import UserError
from utils.inference.predictor import Predictor
from utils.settings import build_settings
from utils.weights.checkpoint import read_checkpoint, write_checkpoint

FORMAT1_MODEL = FIXTURE_DIRECTORY / "format1/interrupted_run/best.h5"
OBJECT_COUNT = 12


@pytest.fixture(scope="module")
def predictor(tiny_model):
    return Predictor(build_settings({"model": str(tiny_model), "confidence": 0.5}))


@pytest.fixture
def edit_annotations(synthetic_dataset, tmp_path):
    def copy_and_replace(old_text, new_text, encoding="utf-8"):
        data = shutil.copytree(synthetic_dataset, tmp_path / "edited")
        for path in data.glob("*.xml"):
            path.write_text(path.read_text().replace(old_text, new_text), encoding)
        return data

    return copy_and_replace


def read_scores(directory):
    return json.loads((directory / "scores.json").read_text("utf-8"))


def read_csv(path):
    return list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))


def test_command_writes_every_file_and_agrees_with_the_api(predictor, tiny_model, synthetic_dataset, tmp_path, capsys):
    assert run_main("evaluate", "--model", tiny_model, "--data", synthetic_dataset, "--out", tmp_path) == 0
    scores = read_scores(tmp_path)
    assert all((tmp_path / name).stat().st_size for name in MODEL_FILES)
    assert (scores["model"], scores["data"]) == (str(tiny_model), str(synthetic_dataset))
    assert (scores["split"], scores["images"], scores["training_images_known"]) == ("all", 7, False)
    assert scores["mAP"].keys() == {"voc07", "all_point", "coco"}
    assert scores["mAP"]["all_point"] > 95
    assert scores["classes"]["circle"].keys() >= {"objects", "voc07", "all_point", "coco", "f1", "confidence"}
    stdout = capsys.readouterr().out
    assert f"precision {scores['precision']:.2f}, recall {scores['recall']:.2f}" in stdout
    assert "does not record its training images" in stdout
    result = evaluate_model(predictor, TrainConfig(data=str(synthetic_dataset)))
    assert result.to_dict() == scores
    assert repr(result) in stdout


def test_api_is_repeatable_and_has_no_side_effects(predictor, synthetic_dataset, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second = (evaluate_model(predictor, TrainConfig(data=str(synthetic_dataset))) for _ in range(2))
    assert first.to_dict() == second.to_dict()
    assert first.map == first.mean_ap["all_point"]
    assert predictor.confidence == first.confidence == 0.5
    assert not any(tmp_path.iterdir())


def test_recorded_training_images_are_excluded(predictor, synthetic_dataset, tmp_path, monkeypatch):
    config = TrainConfig(data=str(synthetic_dataset))
    samples = [sample for split in load_splits(config).splits.values() for sample in split]
    monkeypatch.setattr(predictor, "trained_images", frozenset(sample.digest for sample in samples[:4]))
    assert "3 images (4 more left out" in repr(evaluate_model(predictor, config, output_directory=tmp_path))
    assert (read_scores(tmp_path)["images"], read_scores(tmp_path)["excluded_training_images"]) == (3, 4)
    assert "7 images (4 of them were used in training" in repr(evaluate_model(predictor, config, "trainval"))


def test_run_directory_is_scored_on_its_validation_images_after_a_move(tiny_model, synthetic_dataset, tmp_path):
    splits = load_splits(TrainConfig(data=str(synthetic_dataset), seed=5, val_share=0.5)).splits
    trained_images = frozenset(sample.digest for sample in splits["train"])
    write_checkpoint(replace(read_checkpoint(tiny_model), trained_images=trained_images), tmp_path / "run/best.h5")
    data = shutil.copytree(synthetic_dataset, tmp_path / "moved")
    arguments = ["--model", tmp_path / "run", "--data", data, "--split", "val", "--confidence", 1]
    assert run_main("evaluate", *arguments, "--out", tmp_path / "out") == 0
    scored_images = {row["image"] for row in read_csv(tmp_path / "out/errors.csv")}
    assert scored_images == {str(data / sample.image.name) for sample in splits["val"]}
    result = FRCNN(tmp_path / "run").evaluate(data=data)
    assert (result.image_count, result.excluded_training_count) == (len(splits["val"]), len(splits["train"]))


def test_network_flags_reach_the_model(tiny_model, synthetic_dataset, tmp_path):
    arguments = ["--model", tiny_model, "--data", synthetic_dataset, "--out", tmp_path]
    assert run_main("evaluate", *arguments, "--proposals", 1, "--class-agnostic-nms", "--min-size", 128) == 0
    assert 0 < read_scores(tmp_path)["recall"] <= 7 / OBJECT_COUNT  # one detection in each image at most


def test_csv_lists_every_error(tiny_model, synthetic_dataset, tmp_path, capsys):
    run_main("evaluate", "--model", tiny_model, "--data", synthetic_dataset, "--confidence", 1, "--out", tmp_path)
    rows = read_csv(tmp_path / "errors.csv")
    assert [(row["type"], row["cause"]) for row in rows] == [("false negative", "low score")] * OBJECT_COUNT
    assert all(0 < float(row["score"]) <= 1 and float(row["x1"]) < float(row["x2"]) for row in rows)
    assert "false negatives: 12 in total (by cause, low score: 12)" in capsys.readouterr().out
    assert read_scores(tmp_path)["mAP"]["all_point"] > 95  # AP does not depend on the confidence


def test_mislabeled_objects_are_reported_as_wrong_class(predictor, edit_annotations):
    result = evaluate_model(predictor, TrainConfig(data=str(edit_annotations("square", "circle"))))
    errors = [(error.cause, error.true_label, error.predicted_label) for error in result.errors.false_negatives]
    assert errors.count(("wrong class", "circle", "square")) == 4
    assert "detections of square (4)" in repr(result)


def test_class_file_selects_data_classes(tiny_model, edit_annotations, tmp_path, capsys):
    data = edit_annotations("square", "方块")
    class_file = tmp_path / "names.txt"
    class_file.write_text("方块\nTriangle\n", "utf-8")
    arguments = ["--model", tiny_model, "--data", data, "--classes", class_file, "--out", tmp_path / "out"]
    assert run_main("evaluate", *arguments) == 0
    assert list(read_scores(tmp_path / "out")["classes"]) == ["triangle"]
    assert "does not detect them: 方块" in capsys.readouterr().out


def test_encoding_applies_to_the_class_file(tiny_model, synthetic_dataset, tmp_path):
    class_file = tmp_path / "names.txt"
    class_file.write_text("方块\ncircle\n", "gbk")
    arguments = ["--model", tiny_model, "--data", synthetic_dataset, "--classes", class_file, "--out", tmp_path / "out"]
    assert run_main("evaluate", *arguments) == 1
    assert run_main("evaluate", *arguments, "--encoding", "gbk") == 0
    assert list(read_scores(tmp_path / "out")["classes"]) == ["circle"]


def test_only_setting_limits_the_scored_classes(tiny_model, synthetic_dataset):
    predictor = Predictor(build_settings({"model": str(tiny_model), "only": ["square"]}))
    assert list(evaluate_model(predictor, TrainConfig(data=str(synthetic_dataset))).classes) == ["square"]


def test_data_without_model_classes_raises(predictor, edit_annotations):
    with pytest.raises(UserError, match="no objects of the classes .* It has: xcircle"):
        evaluate_model(predictor, TrainConfig(data=str(edit_annotations("<name>", "<name>x"))))


def test_models_are_compared_on_images_that_none_trained_on(tiny_model, synthetic_dataset, tmp_path, capsys):
    arguments = ["--data", synthetic_dataset, "--out", tmp_path]
    assert run_main("evaluate", "--model", tiny_model, *arguments) == 0
    assert run_main("evaluate", "--model", tiny_model, FORMAT1_MODEL, *arguments) == 0
    models = read_scores(tmp_path)["models"]
    assert [(scores["images"], scores["excluded_training_images"]) for scores in models] == [(2, 5), (2, 5)]
    assert models[1] == read_scores(tmp_path / "model2")
    row = next(row for row in read_csv(tmp_path / "comparison.csv") if row["model"] == "mAP, all-point")
    assert [row[scores["model"]] for scores in models] == [f"{scores['mAP']['all_point']:.1f}" for scores in models]
    assert "AP, circle" in capsys.readouterr().out
    assert not (tmp_path / "errors.csv").exists()  # the first command's, which no longer matches scores.json


def test_user_file_is_not_overwritten(tiny_model, synthetic_dataset, tmp_path, capsys):
    (tmp_path / "errors.csv").write_text("notes")
    assert run_main("evaluate", "--model", tiny_model, "--data", synthetic_dataset, "--out", tmp_path) == 1
    assert "errors.csv" in capsys.readouterr().err
    assert (tmp_path / "errors.csv").read_text() == "notes"
