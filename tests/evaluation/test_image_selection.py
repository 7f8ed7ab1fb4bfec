import shutil

import pytest
from helpers import FIXTURE_DIRECTORY

from config import TrainConfig
from utils.data.load import load_splits
from utils.data.shapes_demo import draw_demo_data
from utils.errors import UserError
from utils.evaluation.image_selection import is_selection_incomplete, map_class_ids, select_images
from utils.evaluation.training_images import recover_training_images


@pytest.fixture(scope="module")
def unsplit_data(tmp_path_factory):
    directory = tmp_path_factory.mktemp("data") / "unsplit"
    draw_demo_data(directory, image_count=40, side=96)
    return directory


@pytest.fixture
def split_data(synthetic_dataset, tmp_path):
    """Images 0 to 2 in train/, 3 and 4 in val/, and 5 and 6 in test/."""
    for index, split in enumerate(["train"] * 3 + ["val"] * 2 + ["test"] * 2):
        (tmp_path / "data" / split).mkdir(parents=True, exist_ok=True)
        for path in synthetic_dataset.glob(f"shapes_00{index}.*"):
            shutil.copy(path, tmp_path / "data" / split)
    return tmp_path / "data"


@pytest.fixture
def format1_model(tmp_path):
    """The checkpoint of a format 1 run, whose dataset is no longer where its settings.toml says."""
    settings_path = shutil.copytree(FIXTURE_DIRECTORY / "format1/interrupted_run", tmp_path / "run") / "settings.toml"
    settings_path.write_text(settings_path.read_text().replace("/data/shapes", (tmp_path / "old/shapes").as_posix()))
    return settings_path.with_name("best.h5")


def get_digests(samples):
    return frozenset(sample.digest for sample in samples)


@pytest.mark.parametrize("split", [None, "val", "Validation", "all"])
@pytest.mark.parametrize(("seed", "val_share"), [(0, 0.1), (1, 0.1), (7, 0.5)])
def test_unsplit_data_gives_the_validation_images_of_the_run(unsplit_data, split, seed, val_share):
    run_splits = load_splits(TrainConfig(data=str(unsplit_data), seed=seed, val_share=val_share)).splits
    selection = select_images(TrainConfig(data=str(unsplit_data)), split, get_digests(run_splits["train"]))
    assert get_digests(selection.samples) == get_digests(run_splits["val"])
    assert selection.excluded_training_count == (len(run_splits["train"]) if split in (None, "all") else 0)


def test_training_splits_keep_the_training_images(unsplit_data):
    trained = get_digests(load_splits(TrainConfig(data=str(unsplit_data), seed=3, val_share=0.4)).splits["train"])
    config = TrainConfig(data=str(unsplit_data))
    assert get_digests(select_images(config, "train", trained).samples) == trained
    selection = select_images(config, "trainval", trained)
    assert (len(selection.samples), selection.count_images(trained)) == (40, len(trained))


def test_unrelated_model_is_scored_on_all_unsplit_images(unsplit_data):
    selection = select_images(TrainConfig(data=str(unsplit_data)), None, frozenset({"0" * 16}))
    assert (selection.split, len(selection.samples), selection.excluded_training_count) == ("all", 40, 0)


def test_renamed_training_image_in_test_split_is_excluded(split_data):
    config = TrainConfig(data=str(split_data))
    trained = get_digests(load_splits(config).splits["test"][:1])
    selection = select_images(config, None, trained)
    assert (selection.split, len(selection.samples), selection.excluded_training_count) == ("test", 1, 1)
    assert not get_digests(selection.samples) & trained


@pytest.mark.parametrize("split", [None, "val"])
def test_only_training_images_raises(unsplit_data, split):
    config = TrainConfig(data=str(unsplit_data))
    trained = get_digests(select_images(config, "all", frozenset()).samples)
    with pytest.raises(UserError, match=r"all 40 images .* used in training.*--split trainval"):
        select_images(config, split, trained)


def test_unknown_split_raises(split_data):
    with pytest.raises(UserError, match="no split 'extra'. It has: train, val, test"):
        select_images(TrainConfig(data=str(split_data)), "extra", frozenset())


def test_corrupt_image_makes_only_its_own_split_incomplete(split_data):
    image_path = split_data / "train/shapes_001.jpg"
    image_path.write_bytes(image_path.read_bytes()[:900])
    config = TrainConfig(data=str(split_data))
    for split, expected in {"test": False, "val": False, "train": True, "trainval": True, "all": True}.items():
        assert is_selection_incomplete(select_images(config, split, frozenset()), config) == expected


def test_class_names_match_regardless_of_case_and_spaces():
    assert map_class_ids(("Dining Table", "cow", "Cat"), ("Cat", "cat", "diningtable")).tolist() == [2, -1, 0]


def test_format1_run_with_moved_data_is_recovered(format1_model, synthetic_dataset):
    config = TrainConfig(data=str(synthetic_dataset))
    training_images = recover_training_images(format1_model, config)
    selection = select_images(config, "val", training_images.digests)
    # The run's own data_check.txt lists two validation images, with one circle, one square and two triangles.
    assert len(selection.samples) == 2
    assert sorted(class_id for sample in selection.samples for class_id in sample.class_ids) == [0, 1, 2, 2]
    assert "may include" not in training_images.note


def test_format1_run_is_not_applied_to_another_dataset(format1_model, unsplit_data):
    training_images = recover_training_images(format1_model, TrainConfig(data=str(unsplit_data)))
    assert training_images.digests is None
    assert "no longer exists" in training_images.note


def test_format1_run_with_changed_data_is_reported(format1_model, synthetic_dataset, tmp_path):
    data = shutil.copytree(synthetic_dataset, tmp_path / "shapes", ignore=shutil.ignore_patterns("shapes_00[01].*"))
    assert "may include training images" in recover_training_images(format1_model, TrainConfig(data=str(data))).note


def test_format1_run_with_corrupt_settings_is_reported(format1_model, synthetic_dataset):
    format1_model.with_name("settings.toml").write_text("seed = ")
    training_images = recover_training_images(format1_model, TrainConfig(data=str(synthetic_dataset)))
    assert training_images.digests is None
    assert "settings.toml" in training_images.note
