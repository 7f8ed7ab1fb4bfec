import unicodedata

import numpy as np
import pytest
from dataset_files import (
    BOX,
    CAT,
    DOG,
    OTHER_BOX,
    YOLO_BOX,
    build_coco,
    format_csv,
    format_voc,
    get_objects_by_path,
    get_stems_by_split,
    is_reported,
    list_objects,
    write_file,
    write_image,
    write_tree,
)
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image

from utils.data.load import load_dataset
from utils.errors import UserError
from utils.images import load_image

CLASSES = ("cat", "dog")
EXPECTED = {
    "train": {"a 1": [("cat", BOX), ("dog", [0, 0, 200, 100])], "空": []},
    "val": {"b.2": [("dog", [5, 6, 50, 40])]},
    "test": {"c": [("cat", OTHER_BOX)]},
}
CORNERS = "<bndbox><xmin>11</xmin><ymin>21</ymin><xmax>60</xmax><ymax>70</ymax></bndbox>"
OBJECT = f"<object><name>cat</name>{CORNERS}</object>"
XML = f"<annotation><filename>a.jpg</filename><size><width>200</width><height>100</height></size>{OBJECT}</annotation>"


def write_images(directory, images):
    for stem in images:
        write_image(directory / f"{stem}.jpg")
    return {f"{stem}.jpg": objects for stem, objects in images.items()}


def write_voc_devkit(root, split, images):
    year = root / "VOCdevkit" / ("VOC2012" if split == "val" else "VOC2007")
    for name, objects in write_images(year / "JPEGImages", images).items():
        write_image(year / f"SegmentationClass/{name[:-4]}.png")
        write_file(year / f"Annotations/{name[:-4]}.xml", format_voc(name, objects))
    write_file(year / f"ImageSets/Main/{split}.txt", "\ufeff" + "\r\n\r\n".join(images))
    write_file(year / "ImageSets/Segmentation/test.txt", "a 1")


def write_voc_directories(root, split, images):
    directory = root / split.replace("val", "Valid")
    for stem, objects in images.items():
        write_image(directory / f"{stem}.JPG")
        write_file(directory / f"{stem}.XML", format_voc(f"{stem}.jpg", objects))


def write_coco(root, split, images):
    files = {f"C:\\old\\{name}": objects for name, objects in write_images(root / "images", images).items()}
    write_file(root / f"annotations/instances_{split}2017.json", build_coco(files))


def write_yolo(root, split, images):
    write_file(root / "data.yaml", "names:\n  0: cat\n  1: dog\n")
    for name, objects in write_images(root / "images" / split, images).items():
        rows = [
            f"{CLASSES.index(label)} {(x1 + x2) / 400} {(y1 + y2) / 200} {(x2 - x1) / 200} {(y2 - y1) / 100}\n"
            for label, (x1, y1, x2, y2) in objects
        ]
        if rows:
            write_file(root / f"labels/{split}/{name[:-4]}.txt", "".join(rows))


def write_yolo_with_paths(root, split, images):
    """Only data.yaml states the splits: with a stray "..", another machine's path and a list."""
    write_yolo(root, {"train": "Monday", "val": "week 2/b", "test": "later"}[split], images)
    write_file(root / "lists/held.txt", "./images/later/c.jpg\n")
    splits = "train: [../images/monday]\nvalidation: D:\\pets\\images\\week 2\ntest: lists/held.txt"
    write_file(root / "data.yaml", f"path: /content/pets\n{splits}\nnames: [cat, dog]\n")


def write_lines(root, split, images):
    write_file(root / "model_data/pet_classes.txt", "cat\ndog\n\n")
    lines = []
    for name, objects in write_images(root / "JPEGImages", images).items():
        boxes = "".join(f" {x1 + 1},{y1 + 1},{x2},{y2},{CLASSES.index(label)}" for label, (x1, y1, x2, y2) in objects)
        lines.append(f"D:\\my data\\JPEGImages/{name}{boxes}\n")
    write_file(root / f"2007_{split}.txt", "".join(lines))


def write_csv(root, split, images):
    write_file(root / f"{split}_labels.csv", format_csv(write_images(root / "images", images)))


def write_keras_frcnn(root, split, images):
    lines = []
    for name, objects in write_images(root / "images", images).items():
        cells = [f"{','.join(map(str, box))},{label}" for label, box in objects] or [",,,,"]
        lines += [f"/content/images/{name},{row}\n" for row in cells]
    write_file(root / f"{split}_annotate.txt", "".join(lines))


def write_labelme(root, split, images):
    for name, objects in write_images(root / split / "images", images).items():
        shapes = [{"label": label, "points": [box[2:], box[:2]], "shape_type": "rectangle"} for label, box in objects]
        write_file(root / split / f"json/{name[:-4]}.json", {"shapes": shapes, "imagePath": f"..\\images\\{name}"})


def write_cvat(root, split, images):
    elements = ""
    for name, objects in write_images(root / "images" / split.title(), images).items():
        boxes = "".join(
            '<box label="{}" xtl="{}" ytl="{}" xbr="{}" ybr="{}"/>'.format(label, *box) for label, box in objects
        )
        elements += f'<image name="{name}" subset="{split.title()}" width="200" height="100">{boxes}</image>'
    write_file(root / f"job{len(split)}.xml", f"<annotations><version>1.1</version>{elements}</annotations>")


def get_contents(dataset):
    return {
        split: {sample.image.stem: list_objects(dataset, sample) for sample in samples}
        for split, samples in dataset.splits.items()
    }


@pytest.mark.parametrize(
    "write_split",
    [
        write_voc_devkit,
        write_voc_directories,
        write_coco,
        write_yolo,
        write_yolo_with_paths,
        write_lines,
        write_csv,
        write_keras_frcnn,
        write_labelme,
        write_cvat,
    ],
)
def test_every_format_gives_the_same_dataset(tmp_path, write_split):
    for split, images in EXPECTED.items():
        write_split(tmp_path, split, images)
    dataset = load_dataset(tmp_path)
    assert get_contents(dataset) == EXPECTED and dataset.classes == CLASSES
    assert [issue for issue in dataset.issues if "background" not in issue.kind and issue.file.suffix != ".png"] == []


@pytest.mark.parametrize(
    ("write_split", "name"),
    [
        (write_coco, "annotations/instances_val2017.json"),
        (write_lines, "2007_train.txt"),
        (write_csv, "test_labels.csv"),
    ],
)
def test_an_annotation_file_stands_for_its_siblings(tmp_path, monkeypatch, write_split, name):
    for split, images in EXPECTED.items():
        write_split(tmp_path, split, images)
    write_file(tmp_path / "other.json", build_coco({"c.jpg": DOG}))
    monkeypatch.chdir(tmp_path)
    assert get_contents(load_dataset((tmp_path / name).relative_to(tmp_path))) == EXPECTED


def test_data_yaml_outside_the_dataset_and_conflicting_data_yamls(tmp_path):
    for split, images in EXPECTED.items():
        write_yolo_with_paths(tmp_path / "pets", split, images)
    swapped = "train: images/week 2\nval: images/Monday\ntest: gone\nnames: [cat, dog]\n"
    write_file(tmp_path / "settings/swapped.yaml", f"path: ../pets\n{swapped}")
    dataset = load_dataset(tmp_path / "settings/swapped.yaml")
    assert get_contents(dataset) == {"train": EXPECTED["val"], "val": EXPECTED["train"], "test": {}}
    assert is_reported(dataset, "test: gone") and is_reported(dataset, "c.jpg")
    write_file(tmp_path / "pets/swapped.yaml", swapped)
    with pytest.raises(UserError, match="data.yaml and .*swapped.yaml"):
        load_dataset(tmp_path / "pets")
    assert get_contents(load_dataset(tmp_path / "pets/data.yaml")) == EXPECTED


def test_formats_that_disagree_require_the_format_flag(tmp_path):
    write_tree(tmp_path, {"a.jpg": None, "a.xml": XML, "truth.json": build_coco({"a.jpg": DOG})})
    with pytest.raises(UserError, match="a.jpg.*--format voc.*--format coco"):
        load_dataset(tmp_path)
    dataset = load_dataset(tmp_path, "coco")
    assert get_objects_by_path(dataset) == {"a.jpg": DOG} and is_reported(dataset, "a.xml", "not read")


def test_formats_that_agree_load_with_the_splits_of_either(tmp_path):
    files = {"a.jpg": None, "a.xml": XML, "b.jpg": None, "b.xml": format_voc("b.jpg", CAT)}
    files |= {"train_labels.csv": format_csv({"a.jpg": [("cat", [11, 21, 60, 70])]})}
    files |= {"test_labels.csv": format_csv({"b.jpg": CAT}), "a.txt": f"0 {YOLO_BOX}", "classes.txt": "cat"}
    dataset = load_dataset(write_tree(tmp_path, files))
    assert dataset.format == "VOC XML" and get_stems_by_split(dataset) == {"train": ["a"], "test": ["b"]}
    assert is_reported(dataset, "test_labels.csv") and is_reported(dataset, "a.txt")


PART = "<part><name>head</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>5</xmax><ymax>5</ymax></bndbox></part>"
ROTATION = "<attributes><attribute><name>rotation</name><value>90.0</value></attribute></attributes>"
ROTATED_BOX = "<robndbox><cx>50</cx><cy>50</cy><w>60</w><h>20</h><angle>1.570796</angle></robndbox>"


@pytest.mark.parametrize(
    ("content", "boxes", "expected_issue"),
    [
        (XML.replace(">11<", "> 011.0\n<"), [BOX], None),
        (XML.replace(">11<", ">11,5<"), [[10.5, 20, 60, 70]], None),
        (XML.replace("<bndbox>", PART + "<bndbox>"), [BOX], None),
        (XML.replace(OBJECT, f"<objects>{OBJECT}</objects>"), [BOX], None),
        (XML.replace(">60<", ">40<").replace("<bndbox>", ROTATION + "<bndbox>"), [[0, 30, 50, 60]], None),
        (XML.replace(CORNERS, ROTATED_BOX), [[40, 20, 60, 80]], None),
        ("\ufeff" + XML, [BOX], None),
        (XML.replace(">cat<", ">tabby\xa0cat<"), [BOX], "spelled another way"),
        (XML.encode("utf-16"), [BOX], None),
        (XML.replace(OBJECT, ""), [], None),
        (XML.replace(">200<", ">0<"), [BOX], "no size"),
        (XML.replace("a.jpg", "other.png"), [BOX], "written file name"),
        (XML.replace("<xmin>11</xmin>", "<xmin>60</xmin>").replace("<xmax>60", "<xmax>11"), [BOX], "swapped"),
        (XML.replace(">70<", ">170<"), [[10, 20, 60, 100]], "past the edge"),
        (XML.replace(">60<", ">11<"), [], "no area"),
        (XML.replace(">200<", ">400<").replace(">100<", ">200<"), [[5, 10, 30, 35]], "resized"),
    ],
)
def test_voc_variants(tmp_path, content, boxes, expected_issue):
    dataset = load_dataset(write_tree(tmp_path, {"a.jpg": None, "a.xml": content}))
    assert [box for _, box in get_objects_by_path(dataset)["a.jpg"]] == boxes
    assert len(dataset.issues) == bool(expected_issue)
    assert expected_issue is None or is_reported(dataset, expected_issue, "a.xml")


@pytest.mark.parametrize(
    "content", [XML[:-20], "", XML.replace(">11<", ">nan<"), XML.replace(">11<", ">1,100<"), XML.replace(">cat<", "><")]
)
def test_unreadable_annotation_is_reported_and_not_background(tmp_path, content):
    files = {
        "a.jpg": None,
        "a.xml": XML,
        "b.jpg": None,
        "b.xml": content.replace("a.jpg", "b.jpg"),
        "train.txt": "a\nb",
    }
    dataset = load_dataset(write_tree(tmp_path, files))
    assert [(issue.file.name, issue.image.name) for issue in dataset.issues] == [("b.xml", "b.jpg")]
    assert get_stems_by_split(dataset) == {"train": ["a"]}


def test_xml_entities_read_no_other_file(tmp_path):
    doctype = f'<!DOCTYPE annotation [<!ENTITY x SYSTEM "{(tmp_path / "other").as_uri()}">]>'
    write_tree(tmp_path, {"a.jpg": None, "other": "text", "a.xml": doctype + XML.replace("cat", "cat&x;")})
    assert load_dataset(tmp_path).classes == ("cat",)


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(
    st.lists(
        st.tuples(st.integers(0, 99), st.integers(0, 49), st.integers(101, 200), st.integers(51, 100)), min_size=1
    ),
    st.text(st.characters(categories=("L", "N", "P", "S")), min_size=1),
)
@example([(0, 0, 101, 51)], "\u0f69")  # a letter that NFC decomposes
def test_written_xml_reads_back(tmp_path_factory, boxes, name):
    objects = [(name, list(box)) for box in boxes]
    root = write_tree(tmp_path_factory.mktemp("xml"), {"a.jpg": None, "a.xml": format_voc("a.jpg", objects)})
    expected = [(unicodedata.normalize("NFC", name), box) for name, box in objects]
    assert get_objects_by_path(load_dataset(root)) == {"a.jpg": expected}


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_boxes_on_the_stored_pixels_rotate_with_the_image(tmp_path, orientation):
    image, exif = Image.new("RGB", (200, 100)), Image.Exif()
    image.paste("white", BOX)
    exif[0x0112] = orientation
    image.save(tmp_path / "a.png", exif=exif)
    write_file(tmp_path / "a.xml", XML)
    expected_box = list(load_image(tmp_path / "a.png").image.getbbox())
    assert get_objects_by_path(load_dataset(tmp_path)) == {"a.png": [("cat", expected_box)]}


@pytest.mark.parametrize(("box", "info"), [(BOX, {"contributor": "Label Studio"}), ([10, 120, 60, 170], {})])
def test_upright_boxes_with_the_stored_size_stay(tmp_path, box, info):
    exif = Image.Exif()
    exif[0x0112] = 6
    write_image(tmp_path / "a.jpg", exif=exif)
    write_file(tmp_path / "result.json", build_coco({"a.jpg": [("cat", box)]}) | {"info": info})
    assert get_objects_by_path(load_dataset(tmp_path)) == {"a.jpg": [("cat", box)]}


@pytest.mark.parametrize(
    ("row", "yaml_line"),
    [
        (f"{YOLO_BOX} 0.91", ""),
        (f"{YOLO_BOX} 17", ""),
        (f"{YOLO_BOX} 0.91 1", ""),
        (f"{YOLO_BOX} 0.91 17", ""),
        (f"1 {YOLO_BOX}", ""),
        (f"{YOLO_BOX} 0.9 0.9 2 0.8 0.8 1", ""),
        (f"{YOLO_BOX} 0.9 0.9 2", ""),
        (f"{YOLO_BOX} 0.9 0.9 0.8 0.8", "kpt_shape: [2, 2]"),
        (f"{YOLO_BOX} 0.9 0.9 0.5 0.91", "kpt_shape: [1, 3]"),
        ("0.05 0.2 0.3 0.2 0.1 0.7", ""),
        ("0.05 0.2 0.3 0.2 0.3 0.7 0.05 0.7", ""),
        ("0.05 0.2 0.3 0.2 0.3 0.7 0.05 0.7 0.91", ""),
        ("0.05 0.2 0.3 0.2 0.3 0.7 0.05 0.7 0.91 4", ""),
    ],
)
def test_yolo_row_layouts(tmp_path, row, yaml_line):
    write_tree(tmp_path, {"a.jpg": None, "a.txt": f"0 {row}\n", "data.yaml": f"names: [cat]\n{yaml_line}"})
    assert get_objects_by_path(load_dataset(tmp_path)) == {"a.jpg": CAT}


@pytest.mark.parametrize(
    ("row", "message"),
    [("10 20 50 50", "normalized"), (f"{YOLO_BOX} 0.9 0.9 0.5", "kpt_shape"), (f"{YOLO_BOX} -12.5", "track id")],
)
def test_ambiguous_yolo_rows_are_refused(tmp_path, row, message):
    with pytest.raises(UserError, match=f"a.txt: line 1.*{message}"):
        load_dataset(write_tree(tmp_path, {"a.jpg": None, "a.txt": f"0 {row}\n", "classes.txt": "cat"}))


def test_coco_crowd_regions_are_difficult(tmp_path):
    document = build_coco({"a.jpg": [("cat", [5, 5, 5, 5]), *CAT, *DOG], "b.jpg": CAT})
    document["annotations"][2]["iscrowd"] = 1
    write_tree(tmp_path, {"a.jpg": None, "b.jpg": None, "truth.json": document})
    with_crowd, without_crowd = load_dataset(tmp_path).splits["train"]
    assert with_crowd.crowd.tolist() == with_crowd.difficult.tolist() == [False, True]
    assert without_crowd.crowd is None


def test_coco_rotation_gives_the_bounds_of_the_rotated_box(tmp_path):
    document = build_coco({"a.jpg": [("cat", [80, 30, 120, 70])]}, attributes={"rotation": 45})
    (sample,) = load_dataset(write_tree(tmp_path, {"a.jpg": None, "truth.json": document})).splits["train"]
    radius = 20 * 2**0.5
    np.testing.assert_allclose(sample.boxes, [[100 - radius, 50 - radius, 100 + radius, 50 + radius]], atol=1e-4)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a_detections.json", build_coco({"a.jpg": DOG}, score=0.4)),
        ("results.json", [{"image_id": 0, "category_id": 7, "bbox": [1, 2, 30, 40], "score": 0.4}]),
        ("image_info_test2017.json", {"images": [{"id": 1, "file_name": "a.jpg"}], "categories": []}),
        ("a_empty.json", build_coco({"a.jpg": []})),
        ("captions_train.json", build_coco({"a.jpg": []}) | {"annotations": [{"image_id": 0, "caption": "a cat"}]}),
        ("person_keypoints_train.json", build_coco({"a.jpg": DOG})),
        ("schema.json", {"properties": {"images": {"file_name": "string"}, "categories": {}}}),
        ("broken.json", '{"name": "x",'),
        ("a.json", {"camera": "x", "shapes": 3, "imagePath": "a.jpg"}),
        ("detections.csv", "image,label,score,x1,y1,x2,y2\na.jpg,dog,0.4,1,2,30,40\n"),
        ("a.txt", "a cat on a sofa"),
        ("a.xml", "<xmpmeta/>"),
    ],
)
def test_other_files_beside_the_ground_truth_are_reported(tmp_path, name, content):
    dataset = load_dataset(
        write_tree(tmp_path, {"a.jpg": None, "truth.json": build_coco({"a.jpg": CAT}), name: content})
    )
    assert get_objects_by_path(dataset) == {"a.jpg": CAT} and is_reported(dataset, name)


@pytest.mark.parametrize(
    "content",
    ["a: b\n---\nc: d", "key: [unclosed", b"\xff\xfe\xfa", "names: {first: x}", "names: [alice, bob]", "x: !Ref y"],
)
def test_unrelated_yaml_does_not_stop_a_load(tmp_path, content):
    write_tree(tmp_path, {"a.jpg": None, "a.txt": f"0 {YOLO_BOX}", "classes.txt": "cat", "other.yml": content})
    assert get_objects_by_path(load_dataset(tmp_path)) == {"a.jpg": CAT}


def test_yolo_predictions_lose_to_the_ground_truth(tmp_path):
    files = {"images/a.jpg": None, "predicted/a.txt": f"1 {YOLO_BOX} 0.4", "truth/a.txt": f"0 {YOLO_BOX}"}
    dataset = load_dataset(write_tree(tmp_path, files | {"data.yaml": "nc: 2\rnames: [cat, dog]\r"}))
    assert get_objects_by_path(dataset) == {"images/a.jpg": CAT} and is_reported(dataset, "predicted", "scores")


def test_labelme_shapes(tmp_path):
    shapes = [
        {"label": "cat", "points": [[10, 20], [30, 20], [20, 30]], "shape_type": "polygon", "group_id": 1},
        {"label": "cat", "points": [[50, 60], [60, 70], [40, 70]], "group_id": 1},
        {"label": "ball", "points": [[100, 50], [106, 58]], "shape_type": "circle"},
        {"label": "nose", "points": [[15, 25]], "shape_type": "point"},
    ]
    dataset = load_dataset(write_tree(tmp_path, {"a.jpg": None, "a.json": {"shapes": shapes, "imagePath": "a.jpg"}}))
    assert get_objects_by_path(dataset) == {"a.jpg": [*CAT, ("ball", [90, 40, 110, 60])]}
    assert is_reported(dataset, "point, nose")


def test_cvat_shapes_and_tracks(tmp_path):
    content = """<annotations><image name="a.jpg" width="200" height="100">
        <box label="pole" xtl="70" ytl="40" xbr="130" ybr="60" rotation="90.00"/>
        <polygon label="cat" points="10,20;60,20;30,70"/><tag label="night"/>
        <ellipse label="ball" cx="100" cy="50" rx="10" ry="5"/><polyline label="lane" points="1,2;3,4"/></image>
        <track label="cat"><box frame="0" outside="0" xtl="10" ytl="20" xbr="60" ybr="70"/>
        <box frame="1" outside="1" xtl="10" ytl="20" xbr="60" ybr="70"/></track></annotations>"""
    images = dict.fromkeys(["images/a.jpg", "images/frame_000000.PNG", "images/frame_000001.PNG"])
    dataset = load_dataset(write_tree(tmp_path, images | {"annotations.xml": content}))
    assert get_objects_by_path(dataset) == {
        "images/a.jpg": [("pole", [90, 20, 110, 80]), *CAT, ("ball", [90, 45, 110, 55])],
        "images/frame_000000.PNG": CAT,
        "images/frame_000001.PNG": [],
    }
    assert is_reported(dataset, "polyline, lane")


@pytest.mark.parametrize(
    "content",
    [
        '"image","xmin","ymin","xmax","ymax","label"\r\n"a%20b.jpg",10,20,60,70,"cat"\r\n',
        "Exported labels\n\nFilename;Class;XMin;YMin;XMax;YMax\na b.jpg;cat;10,0;20;60;70\n;;;;;\n",
        ",filename,class,xmin,xmax,ymin,ymax\n0,a b,cat,0.05,0.3,0.2,0.7\n",
        "filename,width,height,class,xmin,ymin,xmax,ymax\na b.jpg,50,50,cat,10,20,60,70\n",
        "a b.jpg, 1e1, 20, 60, 70, cat\na b.jpg,100,10,180,90,bg\n",
    ],
)
def test_csv_variants(tmp_path, content):
    dataset = load_dataset(write_tree(tmp_path, {"a b.jpg": None, "labels.csv": content}))
    assert get_objects_by_path(dataset) == {"a b.jpg": CAT}


@pytest.mark.parametrize(
    "files",
    [
        {"a.xml": XML.replace("cat", "汽车")},
        {"a.txt": f"0 {YOLO_BOX}", "classes.txt": "汽车"},
        {"a.txt": f"0 {YOLO_BOX}", "data.yaml": "names: [汽车]"},
        {"2007_train.txt": "D:\\数据\\a.jpg 11,21,60,70,0", "classes.txt": "汽车"},
        {"labels.csv": format_csv({"a.jpg": [("汽车", BOX)]})},
        {"annotate.txt": "a.jpg,10,20,60,70,汽车"},
        {"a.json": '{"shapes": [{"label": "汽车", "points": [[10, 20], [60, 70]]}], "imagePath": "a.jpg"}'},
    ],
)
def test_gbk_is_read_with_the_encoding_that_the_refusal_names(tmp_path, files):
    write_tree(tmp_path, {"a.jpg": None} | {name: content.encode("gbk") for name, content in files.items()})
    with pytest.raises(UserError, match="--encoding"):
        load_dataset(tmp_path)
    assert get_objects_by_path(load_dataset(tmp_path, encoding="gbk")) == {"a.jpg": [("汽车", BOX)]}


def test_xml_declaration_overrides_the_encoding(tmp_path):
    content = '<?xml version="1.0" encoding="GBK"?>' + XML.replace("cat", "汽车")
    write_tree(tmp_path, {"a.jpg": None, "a.xml": content.encode("gbk")})
    assert load_dataset(tmp_path).classes == load_dataset(tmp_path, encoding="cp1252").classes == ("汽车",)


@pytest.mark.parametrize(
    ("name", "content", "title"),
    [
        ("a.txt", "Car 0.00 0 -1.2 40 60 160 120 1.5 1.6 3.9 1 2 20 -1.1\n", "KITTI"),
        ("a.txt", "10 20 60 20 60 70 10 70 plane 0\n", "DOTA"),
        ("a.txt", "684,8,273,116,0,0,0,0\n", "VisDrone"),
        ("all.json", [{"image": "a.jpg", "annotations": [{"label": "cat", "coordinates": {"x": 1}}]}], "CreateML"),
    ],
)
def test_unsupported_formats_are_named(tmp_path, name, content, title):
    with pytest.raises(UserError, match=f"{name}: has the {title}"):
        load_dataset(write_tree(tmp_path, {"a.jpg": None, name: content}))
