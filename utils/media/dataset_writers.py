"""Writes results as a model-labelled VOC or YOLO dataset, for the user to correct and train on."""

import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path

import yaml
from PIL import Image

from utils.data.formats.voc import format_voc_xml
from utils.detections import Detections
from utils.errors import UserError
from utils.files import mark_as_output, write_atomically, write_bytes, write_text
from utils.images import is_portable_image, save_image
from utils.media.sources import NameAllocator, Source
from utils.media.writers import Result


class DatasetWriter(ABC):
    """Writes an undrawn copy and an annotation file for each image or frame. `write_sample` is thread-safe."""

    image_subdirectory = ""

    def __init__(self, directory: Path, sources: Sequence[Source], classes: tuple[str, ...]) -> None:
        """Raise `UserError` if `directory` is in use. Nothing is written before `create_directory`."""
        if directory.is_file() or any(not path.name.startswith(".") for path in directory.glob("*")):
            raise UserError(f"{directory}: may hold your corrections, and is never replaced. Pass another --out")
        self.directory, self.classes = directory, classes
        # Annotations are matched to images by stem, so stems must be unique regardless of suffix and directory.
        allocator = NameAllocator()
        self._stems = {source: allocator.allocate_name(Path(f"{source.name.stem}.jpg")).stem for source in sources}

    def create_directory(self) -> None:
        """Create the directory and the files that describe the whole dataset."""
        mark_as_output(self.directory)

    def write_sample(self, result: Result, get_image: Callable[[], Image.Image]) -> None:
        """Write one result. `get_image` returns its full-size image, and is called only if a file cannot be copied."""
        stem, origin = self._stems[result.source], result.source.origin
        if result.frame_index is not None:
            stem += f"-frame{result.frame_index:06d}"
        image_directory = self.directory / self.image_subdirectory
        if result.frame_index is None and isinstance(origin, Path) and is_portable_image(origin):
            image_path = image_directory / f"{stem}{origin.suffix}"
            with write_atomically(image_path) as temporary_path:
                shutil.copyfile(origin, temporary_path)
        else:  # the network's input, so that no tool shows the boxes on an image in another orientation
            image_path = save_image(get_image(), image_directory / f"{stem}.jpg")
        self._write_annotation(image_path, result.detections)

    @abstractmethod
    def _write_annotation(self, image_path: Path, detections: Detections) -> None: ...


class VocWriter(DatasetWriter):
    """LabelImg's layout: each image with its XML file beside it."""

    def _write_annotation(self, image_path: Path, detections: Detections) -> None:
        size = detections.width, detections.height
        content = format_voc_xml(image_path.name, *size, detections.boxes, detections.labels, "model-labelled")
        write_bytes(image_path.with_suffix(".xml"), content)


class YoloWriter(DatasetWriter):
    """`images/`, `labels/` with a `class x_center y_center width height` line per object, and `data.yaml`."""

    image_subdirectory = "images"

    def create_directory(self) -> None:
        super().create_directory()
        document = {"train": self.image_subdirectory, "names": dict(enumerate(self.classes))}
        text = yaml.safe_dump(document, allow_unicode=True, sort_keys=False)
        write_text(self.directory / "data.yaml", f"# model-labelled\n{text}")

    def _write_annotation(self, image_path: Path, detections: Detections) -> None:
        normalized_boxes = detections.boxes / ([detections.width, detections.height] * 2)
        lines = [
            f"{class_id} {(x1 + x2) / 2:.6f} {(y1 + y2) / 2:.6f} {x2 - x1:.6f} {y2 - y1:.6f}\n"
            for class_id, (x1, y1, x2, y2) in zip(detections.class_ids, normalized_boxes.tolist(), strict=True)
        ]
        write_text(self.directory / "labels" / f"{image_path.stem}.txt", "".join(lines))


DATASET_WRITERS: dict[str, type[VocWriter | YoloWriter]] = {"voc": VocWriter, "yolo": YoloWriter}
