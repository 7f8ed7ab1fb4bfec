import numpy as np
import pytest
from helpers import run_main
from PIL import Image

from utils.detections import Detections
from utils.images import load_image


class FakePredictor:
    """Detects the bounding box of the red pixels with score 0.9, so that the expected boxes are known exactly."""

    classes = ("no", "red: 猫")

    def __init__(self, settings):
        self.settings, self.confidence = settings.predict, settings.predict.confidence or 0.5

    def load(self, source):
        return load_image(source)

    def detect_decoded(self, decoded):
        pixels = np.asarray(decoded.image)
        box = Image.fromarray((pixels[..., 0] > 128) & (pixels[..., 1] < 100)).getbbox()
        boxes = np.float32([box] if box and self.confidence < 0.9 else []).reshape(-1, 4)
        scores, class_ids = np.full(len(boxes), 0.9, np.float32), np.ones(len(boxes), int)
        return Detections(boxes, scores, class_ids, self.classes, decoded.width, decoded.height, 0.9)


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def run_predict(monkeypatch, output_directory):
    """Runs predict.py with `FakePredictor`, and returns its exit code."""
    monkeypatch.setattr("utils.commands.predict.Predictor", FakePredictor)
    monkeypatch.setattr("utils.commands.predict.PredictJob._start_engine", lambda job, sources: None)
    return lambda *arguments: run_main("predict", *arguments, "--out", output_directory)
