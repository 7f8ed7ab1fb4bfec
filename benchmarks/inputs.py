"""Makes the inputs of benchmarks.speed from a dataset's images."""

import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from benchmarks.samples import select_evenly
from utils.data.dataset import Sample
from utils.data.formats.voc import format_voc_xml
from utils.data.load import load_dataset

VIDEO_SIZE, VIDEO_FRAME_RATE = (1280, 720), 24


class InputFactory:
    """Every input is a new directory or file in `temporary_directory`."""

    def __init__(self, data: Path, temporary_directory: Path) -> None:
        dataset = load_dataset(data)
        self.classes, self.temporary_directory = dataset.classes, temporary_directory
        self.samples = [sample for split in dataset.splits.values() for sample in split]

    def create_directory(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.temporary_directory))

    def copy_images(self, count: int, samples: Sequence[Sample] | None = None) -> Path:
        """Return a directory of `count` images and their VOC XML, spread evenly over `samples` or the dataset."""
        directory = self.create_directory()
        for index, sample in enumerate(select_evenly(samples or self.samples, count)):
            path, labels = directory / f"{index:05}.jpg", [self.classes[class_id] for class_id in sample.class_ids]
            shutil.copyfile(sample.image, path)
            annotation = format_voc_xml(path.name, sample.width, sample.height, sample.boxes, labels)
            path.with_suffix(".xml").write_bytes(annotation)
        return directory

    def copy_crowded_images(self, count: int) -> Path:
        """Return a directory of the `count` images with the most objects."""
        return self.copy_images(count, sorted(self.samples, key=lambda sample: -len(sample.boxes))[:count])

    def resize_images(self, count: int, size: tuple[int, int]) -> Path:
        """Return a directory of `count` JPEG files of (width, height) `size`."""
        directory = self.create_directory()
        for index, sample in enumerate(select_evenly(self.samples, count)):
            with Image.open(sample.image) as image:
                image.convert("RGB").resize(size).save(directory / f"{index:05}.jpg", quality=92)
        return directory

    def encode_video(self, frame_count: int) -> Path:
        """Return an H.264 file in which each frame is another image."""
        import av

        path = self.create_directory() / "video.mp4"
        with av.open(path, "w") as container:
            stream = container.add_stream("libx264", VIDEO_FRAME_RATE, {"preset": "ultrafast"})
            stream.cctx.width, stream.cctx.height = VIDEO_SIZE
            for sample in select_evenly(self.samples, frame_count):
                with Image.open(sample.image) as image:
                    frame = av.VideoFrame.from_image(image.convert("RGB").resize(VIDEO_SIZE))
                container.mux(stream.encode(frame))
            container.mux(stream.encode())
        return path
