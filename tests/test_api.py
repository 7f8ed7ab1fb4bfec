"""The methods of `FRCNN`."""

import io
import shutil
from collections import Counter

import pytest
from PIL import Image

from frcnn import FRCNN, UserError


@pytest.fixture(scope="module")
def detector(tiny_model):
    return FRCNN(tiny_model)


@pytest.fixture(scope="module")
def image_path(synthetic_dataset):
    return synthetic_dataset / "shapes_003.jpg"


def test_detect_takes_bytes_files_and_a_confidence(detector, image_path):
    expected = detector.detect(image_path)
    assert expected.source == image_path and len(expected) > 1
    for source in (image_path.read_bytes(), io.BytesIO(image_path.read_bytes()), Image.open(image_path)):
        assert detector.detect(source).to_dicts() == expected.to_dicts()
    assert detector.detect(image_path, confidence=expected.scores[1]).to_dicts() == expected.to_dicts()[:1]
    assert len(detector.detect(image_path)) == len(expected)


def test_detect_many_searches_a_directory_and_skips_errors(detector, image_path, tmp_path):
    (tmp_path / "sub").mkdir()
    paths = [tmp_path / "a.jpg", tmp_path / "b.jpg", tmp_path / "sub/c.JPG"]
    for path in paths:
        shutil.copy(image_path, path)
    paths[1].write_text("not an image")
    (tmp_path / "notes.txt").write_text("ignored")
    results = list(detector.detect_many(str(tmp_path), skip_errors=True))
    assert [result.source for result in results] == paths
    assert [result.error is None for result in results] == [True, False, True]
    assert results[2].to_dicts() == detector.detect(image_path).to_dicts()
    with pytest.raises(UserError, match="b.jpg"):
        list(detector.detect_many(tmp_path))
    assert [result.source for result in detector.detect_many(str(paths[0]))] == paths[:1]
    with pytest.raises(UserError, match="no such file or directory"):
        detector.detect_many(tmp_path / "missing")
    with pytest.raises(UserError, match="iterable of images, got bytes"):
        detector.detect_many(image_path.read_bytes())


def test_detect_image_crops_and_counts(detector, image_path, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    counts = Counter(detector.detect(image_path).labels)
    assert detector.detect_image(image_path).size == (128, 128) and not list(tmp_path.iterdir())
    for _ in range(2):
        capsys.readouterr()
        detector.detect_image(Image.open(image_path), crop=True, count=True)
        assert Counter(path.parent.name for path in (tmp_path / "img_crop").rglob("*.jpg")) == counts
        assert set(capsys.readouterr().out.splitlines()) == {f"{label}: {count}" for label, count in counts.items()}


def test_train_starts_from_a_named_model_only(detector, monkeypatch):
    monkeypatch.setattr("utils.commands.train.run_training", lambda settings, callbacks: settings)
    assert FRCNN().train(data="birds").train.model is None
    assert FRCNN("c4").train(data="birds").train.model == "c4"
    settings = detector.train(preset="paper", data="birds", num_rois=8)
    assert (settings.train.model, settings.preset, settings.network.num_rois) == (str(detector.model), "paper", 8)
    with pytest.raises(UserError, match="'max_minute'; is it 'max_minutes'"):
        detector.train(max_minute=1)
    with pytest.raises(UserError, match="'confidense'; is it 'confidence'"):
        FRCNN(confidense=0.3)


def test_train_then_evaluate(detector, synthetic_dataset, tmp_path):
    run = detector.train(data=synthetic_dataset, out=tmp_path / "run", epochs=1, rpn_epochs=0, learning_rate=1e-6)
    trained = FRCNN(run.model_path)
    assert run.history and FRCNN(tmp_path / "run").model == trained.model
    result = trained.evaluate(data=synthetic_dataset, split="train", out=tmp_path / "scores")
    assert result.map > 90 and result.included_training_count == len(trained.trained_images)
    assert (tmp_path / "scores/scores.json").exists()
