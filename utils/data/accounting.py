"""Accounts for the files that give no sample: each is a background image or is reported."""

import re
from pathlib import Path

from utils.data.annotations import ImageAnnotation
from utils.data.dataset import NO_IMAGE, UNREADABLE
from utils.data.file_index import FileIndex
from utils.data.paths import get_image_stem, normalize_file_name
from utils.data.readers import Reading
from utils.data.split_lists import SplitLists

_ANNOTATION_SUFFIXES = (".xml", ".json", ".txt", ".csv", ".tsv")
_DOCUMENTATION_NAME = re.compile(r"readme|licen[cs]e|copying|requirements", re.IGNORECASE)


def report_unpaired_annotations(reading: Reading, index: FileIndex) -> None:
    """Report each annotation that has no image, or several."""
    for annotation, match in reading.pairing.rejected.items():
        details = [] if annotation.is_sidecar else [str(annotation.written_path)]
        kind = NO_IMAGE
        if match and match.alternative:
            kind = UNREADABLE
            details.append(f"its image could be {match.image} or {match.alternative}; rename one")
        elif match:
            details.append(f"{match.image} has the same stem, but is not its image")
        if annotation.error:
            kind = UNREADABLE
            details.append(annotation.error)
        index.report(kind, annotation.source, ": ".join(details))


def find_background_images(reading: Reading, lists: SplitLists, index: FileIndex) -> dict[ImageAnnotation, Path]:
    """Return an empty annotation for each image that YOLO's convention or a VOC split list makes background.

    An image is not background if an annotation might be its own, or if nothing in its split is annotated.
    """
    if reading.format not in ("yolo", "voc"):
        return {}
    annotated_images = set(reading.pairing.images.values())
    annotated_names = {(image.parent, image.stem) for image in annotated_images}
    annotated_directories = {image.parent for image in annotated_images}
    annotated_splits = {split for image in annotated_images for split in lists.splits_by_image.get(image, ())}
    unpaired_stems = {
        normalize_file_name(get_image_stem(Path(annotation.source.stem))) for annotation in reading.pairing.rejected
    }
    backgrounds = {}
    for image in index.images:
        if (image.parent, image.stem) in annotated_names or normalize_file_name(image.stem) in unpaired_stems:
            continue
        is_listed = not annotated_splits.isdisjoint(lists.splits_by_image.get(image, ()))
        is_conventional = reading.format == "yolo" and image.parent in annotated_directories
        if (is_listed or is_conventional) and image not in lists.images_with_objects:
            note = "image with no annotation file: used as background", ""
            backgrounds[ImageAnnotation(image, is_sidecar=True, notes=[note])] = image
    return backgrounds


def report_unused_files(index: FileIndex) -> None:
    """Report each image and each possible annotation file that was neither used nor reported."""
    for image in index.images:
        if image not in index.accounted_files:
            index.report("image with no annotation: excluded", image, image=image)
    for path in index.get_files(*_ANNOTATION_SUFFIXES):
        if path not in index.accounted_files and not _DOCUMENTATION_NAME.match(path.name):
            index.report("file that is not part of the annotations in use: not read", path)
