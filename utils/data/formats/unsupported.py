"""Recognizes annotation formats that have no reader, so that a refusal can name them."""

import re
from pathlib import Path

from utils.data.file_index import FileIndex, read_probe

_NUMBER = rb"-?\d[\d.]*"
_TEXT_PATTERNS = {
    "KITTI": re.compile(rb"^[A-Za-z][\w-]*(?: +%b){14}" % _NUMBER, re.MULTILINE),
    "DOTA": re.compile(rb"^(?:%b +){8}[A-Za-z]|^imagesource:" % _NUMBER, re.MULTILINE),
    "VisDrone or MOT": re.compile(rb"^(?:%b,){7,9}%b,?\s*$" % (_NUMBER, _NUMBER), re.MULTILINE),
}
_JSON_KEYS = {
    "CreateML": (b'"annotations"', b'"coordinates"', b'"label"'),
    "Label Studio JSON": (b'"rectanglelabels"',),
    "VoTT JSON": (b'"regions"', b'"boundingBox"'),
    "VGG Image Annotator": (b'"shape_attributes"',),
    "Supervisely": (b'"classTitle"', b'"exterior"'),
}


def find_unsupported_text_format(probe: bytes) -> str | None:
    """Return the name of the unsupported format that the start of a text file has."""
    return next((name for name, pattern in _TEXT_PATTERNS.items() if pattern.search(probe)), None)


def find_unsupported_format(index: FileIndex) -> tuple[str, Path] | None:
    """Return the name and the first file of an unsupported format in `index`."""
    for path in index.get_files(".txt"):
        if name := find_unsupported_text_format(read_probe(path, 1024)):
            return name, path
    for path in index.get_files(".json", ".vott"):
        probe = read_probe(path)
        for name, keys in _JSON_KEYS.items():
            if all(key in probe for key in keys):
                return name, path
    return next((("TFRecord", path) for path in index.get_files(".record", ".tfrecord")), None)
