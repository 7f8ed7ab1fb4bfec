"""Writers of small datasets, for the tests in tests/data."""

import json
import zlib

import numpy as np
from PIL import Image

from utils.data.formats.voc import format_voc_xml

WIDTH, HEIGHT = 200, 100
BOX = [10, 20, 60, 70]
OTHER_BOX = [100, 10, 180, 90]
CAT, DOG = [("cat", BOX)], [("dog", OTHER_BOX)]
YOLO_BOX = "0.175 0.45 0.25 0.5"


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, dict | list):
        content = json.dumps(content, ensure_ascii=False)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())


def write_image(path, key=None, **options):
    """The pixels depend only on `key`, which defaults to the path."""
    path.parent.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(zlib.crc32(str(key or path).encode()))
    Image.fromarray(rng.integers(0, 256, (4, 8, 3), np.uint8)).resize((WIDTH, HEIGHT)).save(path, **options)


def write_tree(root, files):
    """`files` maps relative paths to their content, or to None for an image."""
    for name, content in files.items():
        if content is None:
            write_image(root / name, name)
        else:
            write_file(root / name, content)
    return root


def format_voc(filename, objects):
    boxes, names = np.array([box for _, box in objects]), [name for name, _ in objects]
    return format_voc_xml(filename, WIDTH, HEIGHT, boxes, names).decode()


def build_coco(objects_by_file, **annotation_fields):
    names = sorted({name for objects in objects_by_file.values() for name, _ in objects})
    categories = [{"id": 7 + index, "name": name} for index, name in enumerate(names)]
    document = {"images": [], "annotations": [], "categories": categories}
    for image_id, (file_name, objects) in enumerate(objects_by_file.items()):
        document["images"].append({"id": image_id, "file_name": file_name, "width": WIDTH, "height": HEIGHT})
        for name, (x1, y1, x2, y2) in objects:
            entry = {"image_id": image_id, "category_id": 7 + names.index(name), "bbox": [x1, y1, x2 - x1, y2 - y1]}
            document["annotations"].append(entry | annotation_fields)
    return document


def format_csv(objects_by_file):
    rows = ["filename,width,height,class,xmin,ymin,xmax,ymax"]
    for file_name, objects in objects_by_file.items():
        cells = [f"{name},{','.join(map(str, box))}" for name, box in objects] or [",,,,"]
        rows += [f"{file_name},{WIDTH},{HEIGHT},{row}" for row in cells]
    return "\n".join(rows) + "\n"


def list_objects(dataset, sample):
    boxes = sample.boxes.astype(float).round(2).tolist()
    return [(dataset.classes[class_id], box) for class_id, box in zip(sample.class_ids, boxes, strict=True)]


def get_objects_by_path(dataset):
    samples = (sample for split in dataset.splits.values() for sample in split)
    return {sample.image.relative_to(dataset.root).as_posix(): list_objects(dataset, sample) for sample in samples}


def get_stems_by_split(dataset):
    return {name: sorted(sample.image.stem for sample in split) for name, split in dataset.splits.items() if split}


def is_reported(dataset, *words):
    return any(all(word in str(issue) for word in words) for issue in dataset.issues)
