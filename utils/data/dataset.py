"""The dataset that every annotation format is read into."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from utils.files import compute_file_digest

UNREADABLE = "unreadable file: the image is excluded"
NO_IMAGE = "annotation without an image: excluded"


@dataclass(frozen=True, eq=False)
class Sample:
    """An image and its G objects. The (G, 4) boxes are x1, y1, x2, y2 in pixels, after the EXIF rotation."""

    image: Path
    width: int
    height: int
    boxes: np.ndarray
    class_ids: np.ndarray
    difficult: np.ndarray
    """(G,) True for objects that are neither positive nor negative, which includes the crowd regions."""
    crowd: np.ndarray | None = None
    """(G,) True for COCO's `iscrowd` regions. None if there are none."""

    @cached_property
    def digest(self) -> str:
        """The first 16 hexadecimal digits of the image file's SHA-256."""
        return compute_file_digest(self.image)[:16]


@dataclass(frozen=True)
class ValidationIssue:
    """Something in `file` that was repaired, excluded or is suspect. `kind` states the problem and the action."""

    kind: str
    file: Path
    detail: str = ""
    image: Path | None = None
    """The image that the issue concerns, if it is known."""

    def __str__(self) -> str:
        return f"{self.file}: {self.kind}" + (f" ({self.detail})" if self.detail else "")


@dataclass
class Dataset:
    """The samples of each split. `splits` always has train, val and test, which may be empty."""

    root: Path
    format: str
    classes: tuple[str, ...]
    splits: dict[str, list[Sample]]
    issues: list[ValidationIssue] = field(default_factory=list)
    has_automatic_validation: bool = False
    """Whether the val split was held out by `load_splits`, and not stated by the data."""

    def count_objects(self, split: str) -> np.ndarray:
        """Return the (K,) number of objects of each class in `split`."""
        class_ids = [sample.class_ids for sample in self.splits[split]]
        return np.bincount(np.concatenate([np.zeros(0, int), *class_ids]), minlength=len(self.classes))
