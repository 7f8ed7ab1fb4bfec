"""Augmentation: scale jitter with cropping, horizontal flip, color jitter and mosaics.

A view depends only on the seed, the image's index and the view's number, so it can be cached and a run can resume.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageOps

from config import Config
from nets.geometry import MIN_SIDE, box_areas, box_centers, box_sizes, get_resized_size
from utils.data.dataset import Sample
from utils.images import load_image

MIN_VISIBLE_FRACTION = 0.3  # an object with less of its area in the view is ignored
MOSAIC_SCALE = 0.7
MOSAIC_CENTER_RANGE = (0.3, 0.7)
LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114])
MID_GRAY = 115


@dataclass(frozen=True)
class Placement:
    """The box `source` of a sample's image, resized onto the integer box `target` of a view."""

    sample: Sample
    source: tuple[float, float, float, float]
    target: tuple[int, int, int, int]
    flip: bool = False

    @property
    def scales(self) -> np.ndarray:
        return box_sizes(np.array(self.target)) / box_sizes(np.array(self.source))

    def render(self) -> Image.Image:
        sample, (left, top, right, bottom) = self.sample, self.target
        image = load_image(sample.image, round(min(sample.width, sample.height) * self.scales.max())).image
        extent = np.tile(image.size, 2)
        box = (np.array(self.source) * extent / ([sample.width, sample.height] * 2)).clip(0, extent)
        image = image.resize((right - left, bottom - top), Image.Resampling.BICUBIC, tuple(box), reducing_gap=3.0)
        return ImageOps.mirror(image) if self.flip else image

    def transform_objects(self) -> dict[str, np.ndarray]:
        sample, target = self.sample, np.array(self.target)
        boxes = (sample.boxes - np.tile(self.source[:2], 2)) * np.tile(self.scales, 2) + np.tile(target[:2], 2)
        if self.flip:
            boxes[:, [0, 2]] = target[0] + target[2] - boxes[:, [2, 0]]
        clipped = boxes.clip(np.tile(target[:2], 2), np.tile(target[2:], 2))
        visible_fraction = box_areas(clipped) / box_areas(boxes)
        objects = {
            "boxes": clipped.astype(np.float32),
            "class_ids": sample.class_ids.astype(np.int64),
            "is_ignored": sample.difficult | (visible_fraction < MIN_VISIBLE_FRACTION),
            "is_crowd": np.zeros(len(boxes), bool) if sample.crowd is None else sample.crowd,
        }
        return {name: values[visible_fraction > 0] for name, values in objects.items()}


@dataclass(frozen=True)
class View:
    """One training or validation input of (height, width) `size`."""

    size: tuple[int, int]
    placements: tuple[Placement, ...]
    color_gains: tuple[float, ...] = ()
    """Brightness, contrast and saturation."""

    @property
    def cache_key(self) -> str:
        placements = [(item.sample.digest, item.source, item.target, item.flip) for item in self.placements]
        return repr((self.size, placements, self.color_gains))

    def render(self, fill: tuple[int, ...]) -> np.ndarray:
        """Return the (H, W, 3) uint8 pixels. `fill` is the color between the images of a mosaic."""
        canvas = Image.new("RGB", self.size[::-1], fill)
        for placement in self.placements:
            canvas.paste(placement.render(), placement.target[:2])
        if self.color_gains:
            brightness, contrast, saturation = self.color_gains
            matrix = brightness * contrast * (saturation * np.eye(3) + (1 - saturation) * LUMA_WEIGHTS)
            offsets = np.full((3, 1), brightness * (1 - contrast) * MID_GRAY)
            canvas = canvas.convert("RGB", tuple(np.hstack([matrix, offsets]).ravel()))
        return np.asarray(canvas)

    def transform_objects(self) -> dict[str, np.ndarray]:
        """Return the `boxes`, `class_ids`, `is_ignored` and `is_crowd` of the objects that are in the view."""
        objects = [placement.transform_objects() for placement in self.placements]
        return {name: np.concatenate([item[name] for item in objects]) for name in objects[0]}


def get_input_size(sample: Sample, config: Config) -> tuple[int, int]:
    """Return the (height, width) at which prediction sees the sample's image."""
    height, width = get_resized_size(sample.height, sample.width, config)
    return int(height), int(width)


def get_plain_view(sample: Sample, config: Config) -> View:
    height, width = get_input_size(sample, config)
    return View((height, width), (Placement(sample, (0, 0, sample.width, sample.height), (0, 0, width, height)),))


@dataclass(frozen=True)
class Augmentation:
    """The fields after `config` are the settings of the same names in `TrainConfig`."""

    config: Config
    seed: int = 0
    flip: bool = False
    scale_jitter: float = 0.0
    colour_jitter: float = 0.0
    mosaic: float = 0.0
    crop_size: int | None = None

    def get_canvas_size(self, sample: Sample) -> tuple[int, int]:
        """Return the (height, width) that no view of `sample` exceeds."""
        height, width = get_input_size(sample, self.config)
        return min(height, self.crop_size or height), min(width, self.crop_size or width)

    def sample_view(self, samples: Sequence[Sample], index: int, view_number: int) -> View:
        """Return a view of `samples[index]`. View 0 has no jitter, and with `flip` the odd views are mirrored."""
        rng = np.random.default_rng([self.seed, index, view_number])
        sample = samples[index]
        height, width = self.get_canvas_size(sample)
        if view_number == 0:
            return View((height, width), (self._place(sample, np.ones(2), (0, 0, width, height), False, rng),))

        def sample_scales() -> np.ndarray:
            scale, aspect = self.scale_jitter * rng.uniform(-1, 1, 2)
            return (1 + scale) * np.exp(np.array([aspect, -aspect]) / 8)

        flip = self.flip and view_number % 2 == 1
        color_gains = tuple((1 + self.colour_jitter * rng.uniform(-1, 1, 3)).tolist()) if self.colour_jitter else ()
        if rng.random() >= self.mosaic:
            placement = self._place(sample, sample_scales(), (0, 0, width, height), flip, rng)
            return View(
                (max(placement.target[3], MIN_SIDE), max(placement.target[2], MIN_SIDE)), (placement,), color_gains
            )
        x, y = (rng.uniform(*MOSAIC_CENTER_RANGE, 2) * (width, height)).astype(int).tolist()
        regions = (0, 0, x, y), (x, 0, width, y), (0, y, x, height), (x, y, width, height)
        indices = rng.permutation([index, *rng.integers(len(samples), size=3)])
        placements = (
            self._place(samples[other_index], MOSAIC_SCALE * sample_scales(), region, flip, rng)
            for other_index, region in zip(indices, regions, strict=True)
        )
        return View((height, width), tuple(placements), color_gains)

    def _place(
        self,
        sample: Sample,
        scales: np.ndarray,
        region: tuple[int, int, int, int],
        flip: bool,
        rng: np.random.Generator,
    ) -> Placement:
        """Put the scaled image at the top left of `region`. If it is larger, crop it around a random object."""
        image_size = np.array([sample.width, sample.height])
        scaled_size = np.maximum(np.rint(np.array(get_input_size(sample, self.config)[::-1]) * scales), 1)
        target_size = np.minimum(scaled_size, box_sizes(np.array(region))).astype(int)
        window = target_size / scaled_size * image_size
        center = rng.choice(box_centers(sample.boxes)) if len(sample.boxes) else rng.uniform(0, image_size)
        corner = (center - window * rng.uniform(0.1, 0.9, 2)).clip(0, image_size - window)
        left, top, right, bottom = np.concatenate([corner, corner + window]).tolist()
        target = region[0], region[1], region[0] + int(target_size[0]), region[1] + int(target_size[1])
        return Placement(sample, (left, top, right, bottom), target, flip)
