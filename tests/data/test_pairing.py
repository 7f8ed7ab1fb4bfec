import time

import pytest
from dataset_files import (
    CAT,
    DOG,
    YOLO_BOX,
    build_coco,
    format_csv,
    format_voc,
    get_objects_by_path,
    is_reported,
    write_tree,
)

from utils.data.annotations import ImageAnnotation
from utils.data.file_index import FileIndex
from utils.data.image_lookup import ImageLookup
from utils.data.load import load_dataset
from utils.data.pairing import pair_images

ROW = f"0 {YOLO_BOX}"
CAT_A, CAT_B, DOG_A = format_voc("a.jpg", CAT), format_voc("b.jpg", CAT), format_voc("a.jpg", DOG)

# name: (image paths, other files, the expected objects, a file that must be reported)
CASES = {
    "missing image, other directory is labeled": (
        "day2/a.jpg",
        {"day1/a.xml": CAT_A, "day2/a.xml": DOG_A},
        {"day2/a.jpg": DOG},
        "day1/a.xml",
    ),
    "missing image, other directory is unlabeled": (
        "day1/b.jpg day2/a.jpg",
        {"day1/a.xml": CAT_A, "day1/b.xml": CAT_B},
        {"day1/b.jpg": CAT},
        "day1/a.xml",
    ),
    "missing directory, other directory is partly labeled": (
        "day2/a.jpg day2/b.jpg",
        {"day1/a.xml": CAT_A, "day2/b.xml": CAT_B},
        {"day2/b.jpg": CAT},
        "day1/a.xml",
    ),
    "missing image, other split": (
        "images/val/a.jpg images/test/b.jpg",
        {"labels/train/a.txt": ROW, "labels/test/b.txt": ROW, "classes.txt": "cat"},
        {"images/test/b.jpg": CAT},
        "train/a.txt",
    ),
    "missing image, stale filename": ("a.jpg", {"a.xml": CAT_A, "0.xml": DOG_A}, {"a.jpg": CAT}, "0.xml"),
    "missing image, mask beside it": (
        "a.png b.jpg b.png",
        {"a.xml": CAT_A, "b.xml": CAT_B},
        {"b.jpg": CAT},
        "a.xml",
    ),
    "missing image, trimap": (
        "images/b.jpg annotations/trimaps/a.png",
        {"annotations/xmls/a.xml": CAT_A, "annotations/xmls/b.xml": CAT_B},
        {"images/b.jpg": CAT},
        "a.xml",
    ),
    "trimap nearer than the image": (
        "raw/a.jpg annotations/trimaps/a.png annotations/xmls/a.png",
        {"annotations/xmls/a.xml": CAT_A},
        {"raw/a.jpg": CAT},
        "trimaps/a.png",
    ),
    "mask beside the YOLO label": (
        "images/a.png labels/a.png",
        {"labels/a.txt": ROW, "classes.txt": "cat"},
        {"images/a.png": CAT},
        "labels/a.png",
    ),
    "mask beside the YOLO image": ("a.jpg a.png", {"a.txt": ROW, "classes.txt": "cat"}, {"a.jpg": CAT}, "a.png"),
    "written suffix": ("a.jpg a.png", {"a.xml": format_voc("a.png", CAT)}, {"a.png": CAT}, "a.jpg"),
    "converted image": (
        "day1/a.png day2/a.jpg",
        {"day1/a.xml": CAT_A, "day2/a.xml": DOG_A},
        {"day1/a.png": CAT, "day2/a.jpg": DOG},
        "day1/a.xml",
    ),
    "class directory called mask": (
        "mask/a.png other/a.png",
        {"mask/a.txt": ROW, "other/a.txt": "", "classes.txt": "cat"},
        {"mask/a.png": CAT, "other/a.png": []},
        None,
    ),
    "mirrored trees": (
        "images/road/a.jpg images/road_night/a.jpg images/x/road/a.jpg",
        {"labels/road/a.txt": ROW, "labels/road_night/a.txt": "", "labels/x/road/a.txt": "", "classes.txt": "cat"},
        {"images/road/a.jpg": CAT, "images/road_night/a.jpg": [], "images/x/road/a.jpg": []},
        None,
    ),
    "trees under unknown names": (
        "frames/one/a.jpg frames/two/a.jpg",
        {"truth/one/a.xml": CAT_A, "truth/two/a.xml": DOG_A},
        {"frames/one/a.jpg": CAT, "frames/two/a.jpg": DOG},
        None,
    ),
    "trees under unknown names, missing image": (
        "frames/one/b.jpg frames/two/a.jpg",
        {"truth/one/a.xml": CAT_A, "truth/one/b.xml": CAT_B, "truth/two/a.xml": DOG_A},
        {"frames/one/b.jpg": CAT, "frames/two/a.jpg": DOG},
        "one/a.xml",
    ),
    "flat annotations, nested images": (
        "images/train/a.jpg images/val/b.jpg",
        {"Annotations/a.xml": CAT_A, "Annotations/b.xml": CAT_B},
        {"images/train/a.jpg": CAT, "images/val/b.jpg": CAT},
        None,
    ),
    "nested annotations, flat images": (
        "images/a.jpg images/b.jpg",
        {"labels/train/a.txt": ROW, "labels/val/b.txt": ROW, "classes.txt": "cat"},
        {"images/a.jpg": CAT, "images/b.jpg": CAT},
        None,
    ),
    "suffix in the annotation's name": ("a.jpg", {"a.jpg.txt": ROW, "classes.txt": "cat"}, {"a.jpg": CAT}, None),
    "renamed annotation": ("a.jpg", {"0001.xml": CAT_A}, {"a.jpg": CAT}, None),
    "COCO splits with the same names": (
        "train2017/a.jpg val2017/a.jpg val2017/b.jpg",
        {
            "annotations/instances_train2017.json": build_coco({"a.jpg": CAT, "b.jpg": CAT}),
            "annotations/instances_val2017.json": build_coco({"a.jpg": DOG}),
        },
        {"train2017/a.jpg": CAT, "val2017/a.jpg": DOG},
        "instances_train2017.json",
    ),
    "COCO splits of one directory": (
        "train/a.jpg train/b.jpg",
        {"train.json": build_coco({"a.jpg": CAT}), "val.json": build_coco({"b.jpg": DOG})},
        {"train/a.jpg": CAT, "train/b.jpg": DOG},
        None,
    ),
    "COCO path to a missing image": (
        "images/day2/a.jpg images/day1/b.jpg",
        {"truth.json": build_coco({"day1/a.jpg": DOG, "day1/b.jpg": CAT})},
        {"images/day1/b.jpg": CAT},
        "truth.json",
    ),
    "COCO path to a missing image, alone in its directory": (
        "images/day2/a.jpg images/day1/b.jpg other/c.jpg",
        {"truth.json": build_coco({"day1/a.jpg": DOG, "other/c.jpg": CAT})},
        {"other/c.jpg": CAT},
        "truth.json",
    ),
    "CSV with another machine's paths": (
        "x/one/a.jpg x/two/a.jpg",
        {"labels.csv": format_csv({"C:\\set\\one\\a.jpg": CAT, "C:\\set\\two\\a.jpg": DOG})},
        {"x/one/a.jpg": CAT, "x/two/a.jpg": DOG},
        None,
    ),
    "ambiguous image": (
        "one/a.jpg two/a.jpg one/b.jpg",
        {"xml/a.xml": CAT_A, "xml/b.xml": CAT_B},
        {"one/b.jpg": CAT},
        "xml/a.xml",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_pairing(tmp_path, name):
    images, files, expected, reported_file = CASES[name]
    dataset = load_dataset(write_tree(tmp_path, dict.fromkeys(images.split()) | files))
    assert get_objects_by_path(dataset) == expected
    assert is_reported(dataset, reported_file) if reported_file else not dataset.issues
    for image in set(images.split()) - expected.keys():
        assert any(issue.file == tmp_path / image for issue in dataset.issues)


@pytest.mark.parametrize("directories", [("images", "labels"), ("frames", "truth")])
def test_lookup_time_is_linear_in_repeated_names(tmp_path, directories):
    def measure_seconds(count):
        index = FileIndex(tmp_path)
        index.images = [tmp_path / directories[0] / str(number) / "frame.jpg" for number in range(count)]
        sources = [tmp_path / directories[1] / str(number) / "frame.txt" for number in range(count)]
        annotations = [ImageAnnotation(source, is_sidecar=True) for source in sources]
        start_time = time.process_time()
        pairing = pair_images(annotations, ImageLookup(index))
        assert list(pairing.images.values()) == index.images
        return time.process_time() - start_time

    assert measure_seconds(2000) < 30 * measure_seconds(200)  # A quadratic lookup takes 100 times as long.
