import os
import shutil
from collections import Counter
from pathlib import Path

import pytest
from helpers import FIXTURE_DIRECTORY, ROOT

from utils.devices import start_tensorflow

start_tensorflow()


def pytest_collection_modifyitems(items):
    """Start the files with the most slow tests first, so that the workers finish together."""
    slow_counts = Counter(item.path for item in items if item.get_closest_marker("slow"))
    items.sort(key=lambda item: -slow_counts[item.path])


@pytest.fixture(scope="session", autouse=True)
def environment(tmp_path_factory, worker_id):
    """One ONNX cache for all of the test workers, and the import path for their subprocesses."""
    base_directory = tmp_path_factory.getbasetemp()
    os.environ["FRCNN_CACHE"] = str((base_directory if worker_id == "master" else base_directory.parent) / "cache")
    os.environ["PYTHONPATH"] = str(ROOT)


@pytest.fixture(scope="session")
def reference_directory():
    if not os.environ.get("FRCNN_SHARED"):
        pytest.skip("set FRCNN_SHARED to the directory that holds cases/, data/ and reference/")
    return Path(os.environ["FRCNN_SHARED"]).resolve()


@pytest.fixture(scope="session")
def synthetic_dataset(tmp_path_factory):
    """Seven 128x128 images of shapes, with VOC XML."""
    return shutil.copytree(FIXTURE_DIRECTORY / "shapes", tmp_path_factory.mktemp("data") / "shapes")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A narrow network that detects every object of `synthetic_dataset`."""
    return Path(shutil.copy(FIXTURE_DIRECTORY / "format1/checkpoint.h5", tmp_path_factory.mktemp("model") / "tiny.h5"))
