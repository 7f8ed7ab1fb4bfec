"""Paths as annotation files write them, and the split names that they contain."""

import os
import re
import unicodedata
from functools import lru_cache
from pathlib import Path, PureWindowsPath

from utils.images import IMAGE_SUFFIXES

SPLIT_WORDS = {
    "train": "train",
    "training": "train",
    "trainval": "trainval",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}
# Words that state what kind of file a directory holds, and not which part of the dataset.
IMAGE_WORDS = {"image", "images", "img", "imgs", "jpegimages", "pngimages", "jpg", "jpgs", "photos", "pictures"}
ANNOTATION_WORDS = {"annotation", "annotations", "ann", "anno", "annos", "annot", "annots", "anns", "label", "labels"}
FORMAT_WORDS = {"xml", "xmls", "txt", "txts", "json", "jsons", "csv", "voc", "coco", "yolo", "instances"}
LIST_DIRECTORY_NAMES = {"imagesets", "main", "splits", "lists"}
ROLE_WORDS = IMAGE_WORDS | ANNOTATION_WORDS | FORMAT_WORDS | LIST_DIRECTORY_NAMES | {"data"}


def normalize_file_name(name: str) -> str:
    """Return `name` without the differences between file systems: letter case and Unicode normalization."""
    return unicodedata.normalize("NFC", name).casefold()


def parse_path(text: str) -> Path:
    """Parse a path from an annotation file, which may have been written on Windows."""
    return Path(PureWindowsPath(text.strip().strip('"')).as_posix())


def split_words(name: str) -> list[str]:
    """Return the lowercase words of a file name: `instances_val2017` has `instances` and `val`."""
    return re.findall(r"[^\W\d_]+", normalize_file_name(name))


def get_path_key(path: Path) -> str:
    """Return a key that is equal for two spellings of one path."""
    return normalize_file_name(os.path.abspath(path))


def get_image_stem(path: Path) -> str:
    """Return the name of `path` without its suffix if that is an image's: the stem of `frame.1` is `frame.1`."""
    return path.stem if path.suffix.lower() in IMAGE_SUFFIXES else path.name


@lru_cache(maxsize=1 << 16)
def strip_role_words(name: str) -> str:
    """Return what identifies a file or directory name: `train_images` and `Training-labels` both give `train`."""
    tokens = re.findall(r"[^\W\d_]+|\d+", normalize_file_name(name))
    return " ".join(SPLIT_WORDS.get(token, token) for token in tokens if token not in ROLE_WORDS)


def find_split_word(name: str) -> str | None:
    """Return the one split that the words of `name` mention: val for `instances_val2017` and for `2007_val`."""
    splits = {SPLIT_WORDS[word] for word in split_words(name) if word in SPLIT_WORDS}
    if splits == {"train", "val"}:
        return "trainval"
    return splits.pop() if len(splits) == 1 else None
