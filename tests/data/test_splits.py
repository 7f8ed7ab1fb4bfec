import shutil
from pathlib import Path

import numpy as np
import pytest
from dataset_files import (
    BOX,
    CAT,
    YOLO_BOX,
    build_coco,
    format_voc,
    get_stems_by_split,
    is_reported,
    write_file,
    write_tree,
)

from config import TrainConfig
from utils.data.dataset import Dataset, Sample
from utils.data.holdout import hold_out_validation
from utils.data.load import load_dataset, load_splits
from utils.data.splits_format1 import get_format1_training_digests


def write_voc(root, *names, label="cat"):
    for name in names:
        write_tree(root, {f"{name}.jpg": None, f"{name}.xml": format_voc(f"{Path(name).name}.jpg", [(label, BOX)])})


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("blood-test/a other/b", {"train": ["a", "b"]}),
        ("blood-test/a train-station/b test_tubes/c", {"train": ["a", "b", "c"]}),
        ("blood-test/train/a blood-test/valid/b", {"train": ["a"], "val": ["b"]}),
        ("pets_train/a pets_test/b", {"train": ["a"], "test": ["b"]}),
        ("train/a hard_test/b", {"train": ["a"], "test": ["b"]}),
        ("images/a test_images/b obj_Validation_data/c", {"train": ["a"], "val": ["c"], "test": ["b"]}),
        ("train/car/a test/train/b test/car/c", {"train": ["a"], "test": ["b", "c"]}),
    ],
)
def test_directory_names(tmp_path, names, expected):
    write_voc(tmp_path, *names.split())
    assert get_stems_by_split(load_dataset(tmp_path)) == expected


def test_file_name_with_an_incidental_split_word(tmp_path):
    dataset = load_dataset(write_tree(tmp_path, {"a.jpg": None, "blood-test.json": build_coco({"a.jpg": CAT})}))
    assert get_stems_by_split(dataset) == {"train": ["a"]} and is_reported(dataset, "blood-test.json")


@pytest.mark.parametrize(
    ("lists", "expected"),
    [
        ({"default": "a\nb\nc"}, {"train": ["a", "b", "c"]}),
        ({"default": "a", "Validation": "b", "Test": "c"}, {"train": ["a"], "val": ["b"], "test": ["c"]}),
        ({"batch1": "a\nb", "Test": "c"}, {"train": ["a", "b"], "test": ["c"], "batch1": ["a", "b"]}),
        ({"train": "a", "minival": "b"}, {"train": ["a"], "minival": ["b"]}),
        ({"trainval": "a\nb", "val": "b", "train_test": "a 1"}, {"train": ["a"], "val": ["b"]}),
        ({"cat_train": "a.jpg 1\nb.jpg -1", "train_val": "c.jpg  1"}, {"train": ["a", "b"], "val": ["c"]}),
        ({"train": "a.jpg a.xml\n# comment\nb,1", "test": "b\nc"}, {"train": ["a"], "test": ["b", "c"]}),
    ],
)
def test_image_set_lists(tmp_path, lists, expected):
    write_voc(tmp_path, "a", "b", "c")
    write_tree(tmp_path, {f"ImageSets/Main/{name}.txt": content for name, content in lists.items()})
    assert get_stems_by_split(load_dataset(tmp_path)) == expected


def test_oxford_pets_images_without_boxes_are_not_background(tmp_path):
    files = dict.fromkeys(["images/a.jpg", "images/b.jpg", "images/c.jpg", "annotations/trimaps/a.png"])
    files |= {"annotations/xmls/a.xml": format_voc("a.jpg", CAT)}
    files |= {"annotations/trainval.txt": "a 1 1 1\nb 1 1 1", "annotations/test.txt": "c 1 1 1"}
    dataset = load_dataset(write_tree(tmp_path, files))
    assert get_stems_by_split(dataset) == {"train": ["a"]}
    assert is_reported(dataset, "b.jpg", "excluded") and is_reported(dataset, "c.jpg", "excluded")


def test_a_list_applies_only_to_its_own_year(tmp_path):
    write_voc(tmp_path, "VOC2007/a", "VOC2012/b", "VOC2012/c")
    write_tree(tmp_path, {"VOC2007/ImageSets/Main/test.txt": "a\nb", "VOC2012/ImageSets/Main/trainval.txt": "b"})
    dataset = load_dataset(tmp_path)
    assert get_stems_by_split(dataset) == {"train": ["b"], "test": ["a"]} and is_reported(dataset, "c.jpg", "no split")


def test_cvat_yolo_export(tmp_path):
    files = {"obj.names": "cat", "obj.data": "classes = 1", "train.txt": "data/obj_train_data/0.jpg"}
    files |= {"Validation.txt": "data/obj_Validation_data/0.jpg\ndata/obj_Validation_data/1.jpg"}
    for stem in ("obj_train_data/0", "obj_Validation_data/0", "obj_Validation_data/1"):
        files |= {f"{stem}.jpg": None, f"{stem}.txt": f"0 {YOLO_BOX}"}
    dataset = load_dataset(write_tree(tmp_path, files))
    assert get_stems_by_split(dataset) == {"train": ["0"], "val": ["0", "1"]} and not dataset.issues


def test_identical_images_stay_in_test(tmp_path):
    write_voc(tmp_path, "train/a", "train/b", "test/c")
    shutil.copy(tmp_path / "train/b.jpg", tmp_path / "test/c.jpg")
    dataset = load_dataset(tmp_path)
    assert get_stems_by_split(dataset) == {"train": ["a"], "test": ["c"]} and is_reported(dataset, "in two splits")


def build_pool(class_ids_by_digest):
    samples = []
    for digest, class_id in class_ids_by_digest.items():
        sample = Sample(Path(f"{digest}.jpg"), 200, 100, np.array([BOX]), np.array([class_id]), np.array([False]))
        vars(sample)["digest"] = str(digest)
        samples.append(sample)
    return Dataset(Path(), "", ("a", "b", "c"), {"train": samples, "val": [], "test": []})


def get_held_out(class_ids_by_digest, seed=0, trained_digests=frozenset()):
    dataset = hold_out_validation(build_pool(class_ids_by_digest), 0.1, seed, trained_digests)
    assert len(dataset.splits["train"]) + len(dataset.splits["val"]) == len(class_ids_by_digest)
    return {sample.digest for sample in dataset.splits["val"]}


@pytest.mark.parametrize("seed", range(5))
def test_holdout_of_an_image_does_not_depend_on_the_others(seed):
    held_out = get_held_out(dict.fromkeys(range(1000), 0), seed)
    assert 70 < len(held_out) < 130 and held_out != get_held_out(dict.fromkeys(range(1000), 0), seed + 1)
    changed = get_held_out(dict.fromkeys(range(1500, 199, -1), 0), seed)
    common = set(map(str, range(200, 1000)))
    assert changed & common == held_out & common


@pytest.mark.parametrize("seed", range(5))
def test_holdout_has_every_class_with_two_images(seed):
    dataset = hold_out_validation(build_pool(dict(enumerate([1, 1, 2] + [0] * 37))), 0.1, seed)
    assert dataset.count_objects("val")[0] > 0 and dataset.count_objects("val")[1:].tolist() == [1, 0]


@pytest.mark.parametrize(("image_count", "expected"), [(1, 0), (2, 1), (5, 1), (8000, 500)])
def test_holdout_size_limits(image_count, expected):
    assert len(get_held_out(dict.fromkeys(range(image_count), 0))) == expected


def test_holdout_excludes_trained_images_whatever_the_seed():
    pool = {index: index % 3 for index in range(120)}
    held_out = get_held_out(pool)
    trained_digests = frozenset(map(str, pool)) - held_out
    assert get_held_out(pool, 0, trained_digests) == get_held_out(pool, 1, trained_digests) == held_out
    assert get_held_out(pool, 0, frozenset(map(str, pool))) == set()


def test_load_splits_is_stable_under_renames_and_corruption(tmp_path):
    write_voc(tmp_path, *map(str, range(40)))
    settings = TrainConfig(data=str(tmp_path))
    before = load_splits(settings)
    corrupt, duplicate = before.splits["train"][-1].image, before.splits["val"][0].image
    write_file(corrupt, corrupt.read_bytes()[:700])
    for suffix in (".jpg", ".xml"):
        shutil.copy(duplicate.with_suffix(suffix), tmp_path / f"copy{suffix}")
    for path in list(tmp_path.iterdir()):
        path.rename(path.with_name(f"x{path.stem[::-1]}{path.suffix}"))
    after = load_splits(settings)
    assert after.has_automatic_validation and is_reported(after, "unreadable")
    assert {sample.digest for sample in after.splits["val"]} == {sample.digest for sample in before.splits["val"]}
    assert len(after.splits["val"]) == len(before.splits["val"]) + 1


def test_stated_validation_split_is_kept_unless_merged(tmp_path):
    write_voc(tmp_path, "train/a", "val/b", "val/c", "val/d")
    stated = load_splits(TrainConfig(data=str(tmp_path)))
    merged = load_splits(TrainConfig(data=str(tmp_path), merge_val=True))
    assert len(stated.splits["val"]) == 3 and not stated.has_automatic_validation
    assert len(merged.splits["val"]) == 1 and merged.has_automatic_validation


def get_format1_untrained_stems(**settings):
    trained_digests = get_format1_training_digests(TrainConfig(**settings))
    splits = load_dataset(Path(settings["data"])).splits
    samples = splits["train"] + splits["val"]
    return sorted(sample.image.stem for sample in samples if sample.digest not in trained_digests)


# The expected stems are the validation splits that version 1.3.0 gives.
@pytest.mark.parametrize(("seed", "expected"), [(0, [2, 4]), (1, [1, 5]), (2, [5, 6]), (3, [5, 6])])
def test_format1_holdout(synthetic_dataset, seed, expected):
    assert get_format1_untrained_stems(data=str(synthetic_dataset), seed=seed) == [f"shapes_{n:03}" for n in expected]


def test_format1_holdout_of_real_datasets(reference_directory):
    raccoon, bccd = str(reference_directory / "data/raccoon"), str(reference_directory / "data/bccd")
    expected = [4, 6, 9, 12, 17, 77, 82, 108, 118, 121, 123, 147, 151, 155, 171, 180]
    assert get_format1_untrained_stems(data=raccoon, seed=1) == sorted(f"raccoon-{number}" for number in expected)
    expected = [5, 38, 43, 49, 90, 94, 134, 140, 210, 218, 221, 274, 332, 384, 403]
    stems = get_format1_untrained_stems(data=bccd, merge_val=True, val_share=0.05)
    assert stems == [f"BloodImage_{number:05}" for number in expected]
    assert len(get_format1_untrained_stems(data=bccd)) == 87
