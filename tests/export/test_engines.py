"""The engines, the ONNX cache and the settings of `Predictor`."""

import logging
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from helpers import ROOT, build_random_checkpoint
from PIL import Image

from frcnn import FRCNN, UserError
from nets.geometry import get_resized_size
from utils.detections import Detections
from utils.export import onnx_cache
from utils.export.parity import ParityReference, compute_score_divergence
from utils.images import load_image
from utils.runtime.batch_runner import _Request, get_padded_size
from utils.runtime.tensorflow_engine import create_tensorflow_engine
from utils.settings import create_config
from utils.weights.checkpoint import read_checkpoint, write_checkpoint
from utils.weights.load import BUNDLED_MODELS


@pytest.fixture
def cache_directory(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("FRCNN_CACHE", str(tmp_path / "cache"))
    caplog.set_level(logging.INFO, "frcnn")
    return tmp_path / "cache"


def write_recalibrated(source, path, **changes):
    checkpoint = read_checkpoint(source)
    write_checkpoint(replace(checkpoint, calibration=replace(checkpoint.calibration, **changes)), path)
    return path


def test_score_divergence_by_hand():
    first = Detections(np.float32([[0, 0, 9, 9]]), np.float32([0.9]), np.array([0]), ("a", "b"), 10, 10)
    other_class = replace(first, class_ids=np.array([1]))
    assert compute_score_divergence([first], [first]) == 0
    assert compute_score_divergence([first], [other_class]) == pytest.approx(2 * 1.7 / (1.8 + 1.7 + 1))


def test_default_engine_is_int8(tiny_model, image_paths, exact_detections):
    detector = FRCNN(tiny_model, confidence=0.05)
    assert detector.engine(image_paths).info.precision == "int8"
    assert compute_score_divergence(exact_detections, list(detector.detect_many(image_paths))) < 0.1


def test_a_first_use_at_another_size_does_not_disable_int8(tiny_model, image_paths, cache_directory):
    info = FRCNN(tiny_model, min_size=32).engine(image_paths).info
    assert (info.precision, info.config.min_size) == ("int8", 32)


def test_every_engine_rescores_by_objectness(tiny_model, image_paths, tmp_path):
    checkpoint, path = read_checkpoint(tiny_model), tmp_path / "unsaturated.h5"
    checkpoint.weights["rpn_out_class/bias"] -= 8  # its objectness is otherwise 0.999 or more
    write_checkpoint(checkpoint, path)
    onnx_detector = FRCNN(path, confidence=0.05, exact=True, objectness_exponent=1)
    expected, image = onnx_detector.detect(image_paths[0]), onnx_detector.load(image_paths[0])
    assert 0 < expected.scores.sum() < 0.9 * FRCNN(path, exact=True).detect(image_paths[0], 0.05).scores.sum()
    for batched in (False, True):
        actual = create_tensorflow_engine(onnx_detector.checkpoint(), batched=batched).detect(image, 0.05)
        np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-3)


def test_objectness_settings_replace_the_calibration(tiny_model, image_paths, tmp_path):
    def get_scores(model, **settings):
        detections = FRCNN(model, confidence=0.05, **settings).detect_many(image_paths)
        return np.concatenate([item.scores for item in detections]).tolist()

    values = {"objectness_exponent": 4.0, "objectness_threshold": 0.9}
    expected = get_scores(write_recalibrated(tiny_model, tmp_path / "recalibrated.h5", **values))
    assert get_scores(tiny_model) != expected  # which also fills the cache
    assert get_scores(tiny_model, **values) == expected
    info = FRCNN(tiny_model, exact=True, objectness_threshold=0.9).engine().info
    assert (info.precision, info.objectness_threshold) == ("float32", 0.9)


def test_exact_classifies_every_proposal_in_float32(tiny_model, image_paths, exact_detections):
    detector = FRCNN(tiny_model, confidence=0.05, exact=True)
    assert (detector.engine().info.precision, detector.engine().info.objectness_threshold) == ("float32", None)
    assert compute_score_divergence(exact_detections, list(detector.detect_many(image_paths))) < 0.001


def test_int8_needs_no_range_for_the_rewritten_convolution(tiny_model, image_paths, tmp_path):
    ranges = read_checkpoint(tiny_model).calibration.ranges
    ranges = {name: bounds for name, bounds in ranges.items() if not name.endswith(("_map", "_crops"))}
    path = write_recalibrated(tiny_model, tmp_path / "model.h5", ranges=ranges, objectness_threshold=None)
    assert FRCNN(path, proposals=64).engine(image_paths).info.precision == "int8"


def test_inaccurate_int8_falls_back_to_float32(tiny_model, image_paths, tmp_path, cache_directory, caplog):
    path = write_recalibrated(tiny_model, tmp_path / "model.h5")
    assert FRCNN(path).engine(image_paths).info.precision == "int8"
    ranges = {name: (low / 30, high / 30) for name, (low, high) in read_checkpoint(path).calibration.ranges.items()}
    write_recalibrated(tiny_model, path, ranges=ranges)
    assert FRCNN(path).engine(image_paths).info.precision == "float32"
    assert "float32 instead of int8: score divergence" in caplog.text
    caplog.clear()
    assert FRCNN(path).engine().info.precision == "float32" and not caplog.text


def test_detect_many_checks_parity_on_its_first_six_images(tiny_model, image_paths, cache_directory, monkeypatch):
    image_counts = []
    monkeypatch.setattr(ParityReference, "check_parity", lambda self, engine: image_counts.append(len(self.images)))
    results = FRCNN(tiny_model).detect_many(path for path in 2 * image_paths)
    assert [result.source for result in results] == 2 * image_paths
    assert image_counts == [6]


def test_corrupt_cache_entry_is_rebuilt(tiny_model, image_paths, cache_directory, caplog):
    expected = FRCNN(tiny_model).detect(image_paths[1]).to_dicts()
    (path,) = cache_directory.glob("*.onnx")
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    assert FRCNN(tiny_model).detect(image_paths[1]).to_dicts() == expected
    assert "checksum does not match" in caplog.text and path.read_bytes() != content


def test_unwritable_cache_only_warns(tiny_model, image_paths, cache_directory, caplog):
    cache_directory.write_text("a file")
    assert FRCNN(tiny_model).detect(image_paths[1]).labels == ["square"]
    assert "Set FRCNN_CACHE" in caplog.text


@pytest.mark.parametrize("name", ["nets/voting.py", "nets/builders/folding.py", "utils/export/quantization.py"])
def test_cache_key_covers_the_code(tiny_model, cache_directory, monkeypatch, name):
    checkpoint, compute_digest = read_checkpoint(tiny_model), onnx_cache.compute_file_digest
    arguments = tiny_model, checkpoint.config, checkpoint.classes, {}
    onnx_cache.OnnxCacheEntry(*arguments).write(b"model")
    assert onnx_cache.OnnxCacheEntry(*arguments).read() == b"model"
    monkeypatch.setattr(onnx_cache, "compute_file_digest", lambda path: compute_digest(path) * (path != ROOT / name))
    assert onnx_cache.OnnxCacheEntry(*arguments).read() is None


def test_overrides(tiny_model, image_paths, cache_directory):
    image, default = image_paths[3], FRCNN(tiny_model)
    expected, smaller = default.detect(image, confidence=0.01), FRCNN(tiny_model, min_size=96)
    assert smaller.detect(image, confidence=0.01).to_dicts() != expected.to_dicts()
    assert (smaller.engine().info.config.min_size, smaller.config.max_size) == (96, 900)
    assert len(list(cache_directory.glob("*.onnx"))) == 1
    assert len(default.detect(image)) > 1 and len(FRCNN(tiny_model, proposals=1).detect(image)) == 1
    class_agnostic = FRCNN(tiny_model, class_agnostic_nms=True).detect(image, confidence=0)
    assert len(class_agnostic) < len(default.detect(image, confidence=0))


def test_confidence_resolution(tiny_model, tmp_path):
    path = write_recalibrated(tiny_model, tmp_path / "model.h5", confidence=0.35)
    assert [FRCNN(tiny_model).confidence, FRCNN(path).confidence, FRCNN(path, confidence=0).confidence] == [
        0.5,
        0.35,
        0,
    ]
    with pytest.raises(UserError, match="confidence: expected a number from 0 to 1, got 50"):
        FRCNN(path).detect(Image.new("RGB", (8, 8)), confidence=50)


@pytest.mark.parametrize("architecture", ["c4", "fpn", "vgg16"])
def test_summary_total_is_the_sum_of_the_weights(tmp_path, architecture):
    checkpoint = build_random_checkpoint(architecture=architecture)
    write_checkpoint(checkpoint, tmp_path / "model.h5")
    summary = FRCNN(tmp_path / "model.h5").summary()
    assert f"{sum(values.size for values in checkpoint.weights.values()):,}" in summary
    assert summary.startswith(f"{architecture} at 128x170") and ("neck" in summary) == (architecture == "fpn")


def test_padded_sizes_are_few():
    config, rng = create_config("c4"), np.random.default_rng(0)
    sizes = [get_resized_size(height, width, config) for height, width in rng.integers(1, 4000, (2000, 2))]
    padded_sizes = [get_padded_size(size, config) for size in sizes]
    assert len(set(padded_sizes)) == 7 and (np.array(padded_sizes) >= sizes).all()


def test_batched_engine_matches_single_images(tiny_model, image_paths, exact_detections):
    checkpoint = read_checkpoint(tiny_model).disable_optimizations()
    engine = create_tensorflow_engine(
        replace(checkpoint, config=replace(checkpoint.config, max_size=224)), batched=True
    )
    images = [load_image(path) for path in image_paths]
    with ThreadPoolExecutor(len(images)) as pool:
        actual = list(pool.map(lambda image: engine.detect(image, 0.05), images))
    assert compute_score_divergence(exact_detections, actual) < 0.001

    # Three queued images of different sizes run as one batch of four, with the results of a batch of one.
    pixels = [np.asarray(image.image.resize((140 + 7 * index, 128))) for index, image in enumerate(images[1:4])]
    queued = [_Request(values, (128, 160)) for values in pixels[1:]]
    engine.run._pending += queued
    assert engine.detect_pixels(pixels[0], 0.5).labels == ["square"]
    for request in queued:
        for batched, single in zip(request.result.result(0), engine.run._run_batch([request])[0], strict=True):
            np.testing.assert_allclose(batched, single, atol=1e-2)


@pytest.mark.parametrize("name", BUNDLED_MODELS)
def test_bundled_model_starts_without_tensorflow_and_passes_parity(name, cache_directory):
    if not BUNDLED_MODELS[name].exists():
        pytest.skip(f"{BUNDLED_MODELS[name].name} is not in this checkout")
    code = f"import sys; sys.modules['tensorflow'] = None; import frcnn; print(frcnn.FRCNN({name!r}, engine='onnx')"
    code += ".detect('img/cat.jpg').labels[0])"
    result = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert result.stdout.strip() == "cat", result.stderr
    assert BUNDLED_MODELS[name].stat().st_size < 50e6
    detector = FRCNN(name, engine="onnx")
    assert detector.engine().info.precision == "int8"
    assert ParityReference(create_tensorflow_engine(detector.checkpoint()), ()).check_parity(detector.engine()) < 0.1


def test_crowd_is_not_capped(reference_directory):
    assert FRCNN().detect(reference_directory / "cases/media/48_cars.jpg").labels.count("car") >= 45
