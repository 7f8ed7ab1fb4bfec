"""The detections of one image."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, overload

import numpy as np

from utils.errors import UserError

MAX_REPR_COUNT = 10
Selection = np.ndarray | slice | Sequence[int] | Sequence[bool]


@dataclass(frozen=True)
class Detection:
    """One object. `box` is x1, y1, x2, y2 in the pixels of the upright image."""

    label: str
    score: float
    box: tuple[float, float, float, float]
    class_id: int

    def to_dict(self) -> dict[str, Any]:
        """Return the object as in detections.json: `label`, `score` to 5 decimals and `box` to 2."""
        return {"label": self.label, "score": round(self.score, 5), "box": [round(value, 2) for value in self.box]}


@dataclass(frozen=True, eq=False, repr=False)
class Detections:
    """The D objects of one image, in descending order of score.

    Iteration and an integer index give `Detection`s. A slice, a mask or an index array gives `Detections`.

    Attributes:
        boxes: (D, 4) float32 x1, y1, x2, y2 in the pixels of the upright image.
        scores: (D,) float32.
        class_ids: (D,) indices into `classes`.
        classes: The model's class names.
        width: The width of the upright image.
        height: Its height.
        best_score: The highest score in the image, even if it is below the confidence threshold.
        source: The path or object that the image was read from, if the caller recorded it.
        error: Why `source` could not be read, in which case there are no objects and the size is 0x0.
    """

    boxes: np.ndarray
    scores: np.ndarray
    class_ids: np.ndarray
    classes: tuple[str, ...]
    width: int
    height: int
    best_score: float = 0.0
    source: Any = None
    error: UserError | None = None

    @classmethod
    def from_error(cls, error: UserError, classes: tuple[str, ...], source: Any = None) -> Detections:
        """Return the empty result for a `source` that could not be read."""
        boxes, scores, class_ids = np.zeros((0, 4), np.float32), np.zeros(0, np.float32), np.zeros(0, int)
        return cls(boxes, scores, class_ids, classes, 0, 0, source=source, error=error)

    @property
    def labels(self) -> list[str]:
        """The class name of each object."""
        return [self.classes[class_id] for class_id in self.class_ids]

    def __len__(self) -> int:
        return len(self.scores)

    def __iter__(self) -> Iterator[Detection]:
        for box, score, class_id in zip(
            self.boxes.tolist(), self.scores.tolist(), self.class_ids.tolist(), strict=True
        ):
            yield Detection(self.classes[class_id], score, tuple(box), class_id)

    @overload
    def __getitem__(self, index: int | np.integer) -> Detection: ...

    @overload
    def __getitem__(self, index: Selection) -> Detections: ...

    def __getitem__(self, index: int | np.integer | Selection) -> Detection | Detections:
        if isinstance(index, int | np.integer):
            return next(iter(self.select([int(index)])))
        return self.select(index)

    def __repr__(self) -> str:
        if self.error is not None:
            return f"Detections(error={str(self.error)!r})"
        objects = [f"{detection.label} {detection.score:.2f}" for detection in self[:MAX_REPR_COUNT]]
        if len(self) > MAX_REPR_COUNT:
            objects.append(f"and {len(self) - MAX_REPR_COUNT} more")
        source = f", source={str(self.source)!r}" if isinstance(self.source, str | os.PathLike) else ""
        return f"Detections([{', '.join(objects)}], size={self.width}x{self.height}{source})"

    def select(self, which: Selection) -> Detections:
        """Return the objects of a (D,) boolean mask, an index array or a slice."""
        indices = np.arange(len(self))[list(which) if isinstance(which, tuple) else which]
        if indices.ndim != 1:
            raise IndexError(f"expected a mask, an index array or a slice, got {which!r}")
        return replace(self, boxes=self.boxes[indices], scores=self.scores[indices], class_ids=self.class_ids[indices])

    def rescale(self, width: int, height: int) -> Detections:
        """Return the same objects in the image resized to `width` x `height`."""
        extent = np.array([width, height] * 2)
        boxes = np.minimum(self.boxes * extent / ([self.width, self.height] * 2), extent).astype(np.float32)
        return replace(self, boxes=boxes, width=width, height=height)

    def to_dicts(self) -> list[dict[str, Any]]:
        """Return `{"label", "score", "box"}` for each object, in plain Python types, as in detections.json."""
        return [detection.to_dict() for detection in self]
