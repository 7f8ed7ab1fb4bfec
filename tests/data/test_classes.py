import pytest
from dataset_files import BOX, CAT, YOLO_BOX, format_voc, get_objects_by_path, is_reported, write_tree

from utils.data.classes import read_classes
from utils.data.load import load_dataset
from utils.errors import UserError

YOLO = {"a.jpg": None, "a.txt": f"0 {YOLO_BOX}\n1 {YOLO_BOX}"}
LINES = {"a.jpg": None, "2007_train.txt": "a.jpg 11,21,60,70,0 11,21,60,70,1"}
NOTES = {"categories": [{"id": 1, "name": "dog"}, {"id": 0, "name": "cat"}]}


def get_labels(dataset):
    return [name for name, _ in get_objects_by_path(dataset)["a.jpg"]]


@pytest.mark.parametrize("files", [YOLO, LINES])
@pytest.mark.parametrize(
    "class_file",
    [{"classes.txt": "cat\ndog"}, {"data.yaml": "names: [cat, dog]"}, {"notes.json": NOTES}, {"pet.names": "cat\ndog"}],
)
def test_classes_select_and_order_without_renaming(tmp_path, files, class_file):
    write_tree(tmp_path, files | class_file)
    reordered = load_dataset(tmp_path, classes=["dog", "cat"])
    assert reordered.classes == ("dog", "cat") and get_labels(reordered) == ["cat", "dog"]
    assert get_labels(load_dataset(tmp_path, classes=["dog"])) == ["dog"]


def test_classes_file_inside_the_dataset_selects(tmp_path):
    write_tree(tmp_path, YOLO | {"classes.txt": "cat\ndog", "my_classes.txt": "dog\ncat"})
    assert get_labels(load_dataset(tmp_path, classes=read_classes(tmp_path / "my_classes.txt"))) == ["cat", "dog"]


@pytest.mark.parametrize("files", [YOLO, LINES | {"model_data/voc_classes.txt": "bird\ncat\ndog"}])
def test_classes_name_the_ids_of_a_dataset_without_names(tmp_path, files):
    assert get_labels(load_dataset(write_tree(tmp_path, files), classes=["dog", "cat"])) == ["dog", "cat"]


def test_classes_that_select_nothing_are_refused(tmp_path):
    with pytest.raises(UserError, match="--classes selects.*classes.txt"):
        load_dataset(write_tree(tmp_path, YOLO | {"classes.txt": "cat\ndog"}), classes=["chat", "chien"])


def test_classes_choose_between_class_files_that_disagree(tmp_path):
    write_tree(tmp_path, YOLO | {"classes.txt": "dog\ncat", "notes.json": NOTES})
    with pytest.raises(UserError, match="classes.txt.*notes.json.*--classes"):
        load_dataset(tmp_path)
    assert get_labels(load_dataset(tmp_path, classes=read_classes(tmp_path / "notes.json"))) == ["cat", "dog"]


def test_each_merged_export_uses_its_own_class_file(tmp_path):
    files = {"one/a.jpg": None, "one/a.txt": f"0 {YOLO_BOX}", "one/classes.txt": "cat\ndog"}
    files |= {"two/a.jpg": None, "two/a.txt": f"1 {YOLO_BOX}", "two/classes.txt": "dog\ncat"}
    assert get_objects_by_path(load_dataset(write_tree(tmp_path, files))) == {"one/a.jpg": CAT, "two/a.jpg": CAT}


def test_blank_line_in_a_class_file_is_refused_only_if_it_shifts_an_id(tmp_path):
    assert get_labels(load_dataset(write_tree(tmp_path, YOLO | {"classes.txt": "cat\ndog\n\nbird"}))) == ["cat", "dog"]
    with pytest.raises(UserError, match="classes.txt: line 2 is blank"):
        load_dataset(write_tree(tmp_path, {"classes.txt": "cat\n\ndog\nbird"}))


def test_class_id_outside_the_class_file_excludes_the_image(tmp_path):
    files = YOLO | {"b.jpg": None, "b.txt": f"0 {YOLO_BOX}", "classes.txt": "cat"}
    dataset = load_dataset(write_tree(tmp_path, files))
    assert get_objects_by_path(dataset) == {"b.jpg": CAT} and is_reported(dataset, "a.txt", "from 0 to 0")


def test_names_that_differ_by_case_merge_only_on_request(tmp_path):
    write_tree(tmp_path, {"a.jpg": None, "a.xml": format_voc("a.jpg", [*CAT, ("Cat", BOX)])})
    dataset = load_dataset(tmp_path)
    assert dataset.classes == ("Cat", "cat") and is_reported(dataset, "differ only by case")
    assert get_labels(load_dataset(tmp_path, classes=["cat"])) == ["cat", "cat"]
