import shutil

import pytest
from helpers import FIXTURE_DIRECTORY

from utils.data.load import load_dataset
from utils.training.run_directory import RunDirectory


@pytest.fixture(scope="session")
def dataset(synthetic_dataset):
    """`synthetic_dataset` as a `Dataset`, with all seven images in its train split."""
    return load_dataset(synthetic_dataset)


@pytest.fixture
def format1_run(tmp_path):
    """A copy of the stored run, which was interrupted after step 51 of 100."""
    return RunDirectory(shutil.copytree(FIXTURE_DIRECTORY / "format1/interrupted_run", tmp_path / "format1"))
