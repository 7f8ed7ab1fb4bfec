import pytest

from frcnn import FRCNN


@pytest.fixture(scope="session")
def image_paths(synthetic_dataset):
    return sorted(synthetic_dataset.glob("*.jpg"))


@pytest.fixture(scope="session")
def exact_detections(tiny_model, image_paths):
    """TensorFlow's float32 detections on every proposal, above a confidence of 0.05."""
    return list(FRCNN(tiny_model, engine="tensorflow", exact=True, confidence=0.05).detect_many(image_paths))
