"""Grids of thumbnails with their boxes, under a title and a color legend."""

import math
import textwrap
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from nets.geometry import box_centers, box_sizes
from utils.data.dataset import Dataset, Sample
from utils.detections import Detections
from utils.evaluation.error_analysis import DetectionError, ErrorAnalysis
from utils.images import load_image, save_image
from utils.visualization.boxes import draw_boxes, draw_detections
from utils.visualization.colors import Color, get_class_color
from utils.visualization.fonts import find_font_file, load_font

THUMBNAIL_SIZE = (480, 360)
COLUMN_COUNT = 4
MIN_COLUMN_COUNT = 2  # the width that a title needs
MAX_IMAGES = 12
MAX_ERRORS_PER_TYPE = 8
MAX_LEGEND_CLASSES = 60
FONT_SIZE, LINE_HEIGHT, MARGIN = 15, 21, 4
ERROR_CROP_SCALE = 6  # an error's crop is this many times as large as its box, if the image is
MIN_ERROR_CROP_SIDE = 160
GROUND_TRUTH_COLOR, FALSE_NEGATIVE_COLOR, FALSE_POSITIVE_COLOR = (255, 255, 255), (255, 190, 0), (255, 0, 200)

Legend = Sequence[tuple[str, Color]]
Cell = tuple[Image.Image, Sequence[str]]
"""A thumbnail and the lines of its caption."""


def draw_samples(dataset: Dataset, path: Path) -> Path:
    """Save a grid of the annotations as they were read: images with an issue first, then an image of each class."""
    all_samples = {sample.image: sample for split in dataset.splits.values() for sample in split}
    issue_kinds: dict[Path, str] = {}
    for issue in dataset.issues:
        if (image_path := issue.image or issue.file) in all_samples:
            issue_kinds.setdefault(image_path, issue.kind)
    with_issue = [all_samples[image_path] for image_path in issue_kinds]
    with_issue = [with_issue[index] for index in _interleave_by_key(issue_kinds.values())]

    samples = dataset.splits["train"] or list(all_samples.values())
    shuffled = [samples[index] for index in np.random.default_rng(0).permutation(len(samples))]
    sample_by_class = {class_id: sample for sample in shuffled for class_id in sample.class_ids.tolist()}
    # The last row is left to the class examples, which an issue that affects many images would otherwise displace.
    ordered = [*with_issue[: MAX_IMAGES - COLUMN_COUNT], *sample_by_class.values(), *with_issue, *shuffled]
    selected = list(dict.fromkeys(ordered))[:MAX_IMAGES]

    cells = []
    for sample in selected:
        thumbnail = _load_thumbnail(sample)
        colors = [get_class_color(class_id) for class_id in sample.class_ids.tolist()]
        draw_boxes(thumbnail, _scale_boxes(sample, thumbnail), _format_object_labels(sample, dataset.classes), colors)
        issue_lines = textwrap.wrap(issue_kinds.get(sample.image, ""), 66, max_lines=2, placeholder="...")
        cells.append((thumbnail, [sample.image.name, *issue_lines]))
    legend = _build_class_legend((sample.class_ids for sample in selected), dataset.classes)
    title = "Annotations as they were read." + (" Images with a reported issue come first." if with_issue else "")
    return _save_grid(cells, title, legend, path)


def draw_predictions(
    samples: Sequence[Sample], detections: Sequence[Detections], confidence: float, path: Path
) -> Path:
    """Save a grid of the first images, with `detections[i]` above `confidence` over the objects of `samples[i]`."""
    cells, class_ids = [], []
    for sample, candidates in zip(samples[:MAX_IMAGES], detections, strict=False):
        positives = candidates.select(candidates.scores > confidence)
        thumbnail = _load_thumbnail(sample)
        _draw_ground_truth(thumbnail, _scale_boxes(sample, thumbnail))
        caption = f"objects: {len(sample.boxes)}, detections: {len(positives)}"
        cells.append((draw_detections(thumbnail, positives), [sample.image.name, caption]))
        class_ids.append(positives.class_ids)
    legend = _build_class_legend(class_ids, detections[0].classes if detections else ())
    title = f"Detections that score above {confidence:g}, with their class and score."
    return _save_grid(cells, title, [("ground truth", GROUND_TRUTH_COLOR), *legend], path)


def draw_errors(errors: ErrorAnalysis, confidence: float, path: Path) -> Path:
    """Save a grid of the worst false negatives and false positives, from as many different images as possible."""
    cells, legend = [], []
    for error_type, typed_errors, color in (
        ("false negative", errors.false_negatives, FALSE_NEGATIVE_COLOR),
        ("false positive", errors.false_positives, FALSE_POSITIVE_COLOR),
    ):
        indices = _interleave_by_key(error.sample for error in typed_errors)[:MAX_ERRORS_PER_TYPE]
        cells += [_draw_error(typed_errors[index], error_type, color) for index in sorted(indices)]
        legend.append((f"{error_type} ({len(indices)} of {len(typed_errors)} shown)", color))
    title = f"{'The worst errors' if cells else 'No errors'} at confidence {confidence:g}."
    return _save_grid(cells, title, [*legend, ("ground truth", GROUND_TRUTH_COLOR)], path)


def _draw_error(error: DetectionError, error_type: str, color: Color) -> Cell:
    sample = error.sample
    image_size = np.array([sample.width, sample.height])
    crop_side = max(ERROR_CROP_SCALE * float(box_sizes(error.box).max()), MIN_ERROR_CROP_SIDE)
    crop_size = np.minimum(crop_side * np.array(THUMBNAIL_SIZE) / min(THUMBNAIL_SIZE), image_size)
    origin = np.clip(box_centers(error.box) - crop_size / 2, 0, image_size - crop_size)
    thumbnail = _load_thumbnail(sample, np.concatenate([origin, origin + crop_size]))
    boxes = (np.vstack([error.box, sample.boxes]) - np.tile(origin, 2)) * np.tile(thumbnail.size / crop_size, 2)

    prediction = "" if error.score is None else f"{error.predicted_label} {error.score:.2f}"
    caption = f"{error_type}: {error.cause}"
    if color == FALSE_NEGATIVE_COLOR:
        label = error.true_label or ""
        caption += f" (detected {prediction})" if prediction else ""
    else:
        label = prediction
        caption += f" (IoU {error.iou:.2f} with {error.true_label})" if error.true_label else ""
    _draw_ground_truth(thumbnail, boxes[1:])
    return draw_boxes(thumbnail, boxes[:1], [label], [color]), [sample.image.name, caption]


def _interleave_by_key(keys: Iterable[object]) -> list[int]:
    """Return the indices of each key's first occurrence, then those of each key's second, and so on."""
    counts: Counter[object] = Counter()
    occurrences = []
    for key in keys:
        occurrences.append(counts[key])
        counts[key] += 1
    return np.argsort(occurrences, kind="stable").tolist()


def _load_thumbnail(sample: Sample, crop_box: np.ndarray | None = None) -> Image.Image:
    """Return the image, or its (4,) `crop_box`, resized to fit `THUMBNAIL_SIZE`."""
    if crop_box is None:
        crop_box = np.array([0, 0, sample.width, sample.height])
    crop_size = box_sizes(crop_box)
    scale = float((THUMBNAIL_SIZE / crop_size).min())
    image = load_image(sample.image, math.ceil(scale * min(sample.width, sample.height))).image
    decoded_size = np.tile(image.size, 2)
    x1, y1, x2, y2 = np.minimum(crop_box * decoded_size / ([sample.width, sample.height] * 2), decoded_size).tolist()
    width, height = np.maximum(np.round(crop_size * scale), 1).astype(int).tolist()
    return image.resize((width, height), box=(x1, y1, x2, y2), reducing_gap=3.0)


def _scale_boxes(sample: Sample, thumbnail: Image.Image) -> np.ndarray:
    return sample.boxes * ([thumbnail.width / sample.width, thumbnail.height / sample.height] * 2)


def _draw_ground_truth(image: Image.Image, boxes: np.ndarray) -> None:
    """Draw thin outlines with a black edge, which shows on a light background."""
    image_draw = ImageDraw.Draw(image)
    for x1, y1, x2, y2 in boxes.tolist():
        image_draw.rectangle((x1 - 1, y1 - 1, x2 + 1, y2 + 1), outline="black")
        image_draw.rectangle((x1, y1, x2, y2), outline=GROUND_TRUTH_COLOR)


def _format_object_labels(sample: Sample, classes: Sequence[str]) -> list[str]:
    labels = [classes[class_id] for class_id in sample.class_ids]
    for index in np.flatnonzero(sample.difficult):
        labels[index] += " (crowd)" if sample.crowd is not None and sample.crowd[index] else " (difficult)"
    return labels


def _build_class_legend(class_ids: Iterable[np.ndarray], classes: Sequence[str]) -> Legend:
    counts = Counter(class_id for image_class_ids in class_ids for class_id in image_class_ids.tolist())
    most_common = sorted(class_id for class_id, _ in counts.most_common(MAX_LEGEND_CLASSES))
    return [(classes[class_id], get_class_color(class_id)) for class_id in most_common]


def _prepare_text(text: str) -> tuple[str, ImageFont.FreeTypeFont]:
    """Return `text` as one line without the surrogates of undecodable file names, and a font for it."""
    line = " ".join(text.encode(errors="replace").decode().split())
    return line, load_font(find_font_file(line), FONT_SIZE)


def _draw_header(title: str, legend: Legend, width: int) -> Image.Image:
    header = Image.new("RGB", (width, (len(legend) + 3) * LINE_HEIGHT), "white")
    image_draw = ImageDraw.Draw(header)
    line, font = _prepare_text(title)
    image_draw.text((MARGIN, MARGIN), line, "black", font)
    left, top = MARGIN, MARGIN + LINE_HEIGHT
    for name, color in legend:
        line, font = _prepare_text(name)
        entry_width = round(font.getlength(line)) + 2 * LINE_HEIGHT
        if left > MARGIN and left + entry_width > width:
            left, top = MARGIN, top + LINE_HEIGHT
        image_draw.rectangle((left, top + 2, left + FONT_SIZE, top + 2 + FONT_SIZE), fill=color, outline="black")
        image_draw.text((left + LINE_HEIGHT, top), line, "black", font)
        left += entry_width
    return header.crop((0, 0, width, top + LINE_HEIGHT + MARGIN))


def _save_grid(cells: Sequence[Cell], title: str, legend: Legend, path: Path) -> Path:
    caption_height = MARGIN + LINE_HEIGHT * max((len(caption) for _, caption in cells), default=0)
    cell_width = THUMBNAIL_SIZE[0] + 2 * MARGIN
    cell_height = caption_height + max((thumbnail.height for thumbnail, _ in cells), default=0) + MARGIN
    width = cell_width * max(min(len(cells), COLUMN_COUNT), MIN_COLUMN_COUNT)
    header = _draw_header(title, legend, width)
    grid = Image.new("RGB", (width, header.height + cell_height * math.ceil(len(cells) / COLUMN_COUNT)), "white")
    grid.paste(header)
    for index, (thumbnail, caption) in enumerate(cells):
        cell = Image.new("RGB", (cell_width - MARGIN, cell_height), "white")  # clips a long caption
        cell.paste(thumbnail, (MARGIN, caption_height))
        for line_index, text in enumerate(caption, -len(caption)):
            line, font = _prepare_text(text)
            ImageDraw.Draw(cell).text((MARGIN, caption_height + line_index * LINE_HEIGHT), line, "black", font)
        row, column = divmod(index, COLUMN_COUNT)
        grid.paste(cell, (column * cell_width, header.height + row * cell_height))
    return save_image(grid, path)
