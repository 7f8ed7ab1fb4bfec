"""Plots of training and evaluation. Figures are created without pyplot, so they need no display."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from utils.evaluation.metrics import ClassMetrics, compute_operating_point, find_best_operating_point
from utils.files import write_atomically
from utils.visualization.colors import get_plot_color
from utils.visualization.fonts import find_font_file

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_PLOTTED_CLASSES = 60
MAX_CURVE_COLUMNS = 5


def create_figure(width: float, height: float, fit_layout: bool = True) -> Figure:
    """Return an empty figure of `width` x `height` inches. `fit_layout` selects the constrained layout."""
    from matplotlib.figure import Figure  # imported on demand: it takes half a second

    return Figure((width, height), layout="constrained" if fit_layout else None)


def save_figure(figure: Figure, path: Path) -> Path:
    """Write `figure` atomically, in the format of the suffix of `path`."""
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path, dpi=100)
    return path


def get_text_properties(text: str, size: float = 10) -> dict[str, Any]:
    """Return the matplotlib properties for a user's `text`: a font with its characters, and no parsing of `$`."""
    return {"font": Path(find_font_file(text)), "size": size, "parse_math": False}


def plot_training(log: Sequence[Mapping[str, float]], path: Path) -> Path:
    """Save the curves of a run. Each row of `log` has `epoch`, and any of `loss`, `val_loss` and `val_map`."""

    def get_series(column: str) -> tuple[list[float], list[float]]:
        rows = [row for row in log if row.get(column) is not None]
        return [row["epoch"] for row in rows], [row[column] for row in rows]

    figure = create_figure(10, 4, fit_layout=False)  # the constrained layout takes longer than the drawing
    figure.subplots_adjust(left=0.07, bottom=0.13, right=0.98, top=0.92)
    loss_axes, map_axes = figure.subplots(1, 2, sharex=True)
    loss_axes.plot(*get_series("loss"), ".-", markersize=3, label="training")
    if (validation_loss := get_series("val_loss"))[0]:
        loss_axes.plot(*validation_loss, "o-", label="validation")
    loss_axes.set(title="Loss", xlabel="epoch", ylim=(0, None))
    loss_axes.legend()
    map_axes.plot(*get_series("val_map"), "o-", color="C1", clip_on=False)
    map_axes.set(title="Validation mAP (all-point)", xlabel="epoch", ylim=(0, 100))
    map_axes.grid(alpha=0.3)
    return save_figure(figure, path)


def plot_precision_recall(
    class_metrics: Mapping[int, ClassMetrics], classes: Sequence[str], confidence: float, path: Path
) -> Path:
    """Save a curve for each of the most frequent classes, with markers at `confidence` and at its best F1."""
    class_ids = [class_id for class_id, metrics in class_metrics.items() if metrics.object_count]
    class_ids.sort(key=lambda class_id: -class_metrics[class_id].object_count)
    class_ids = sorted(class_ids[:MAX_PLOTTED_CLASSES])
    column_count = min(len(class_ids), MAX_CURVE_COLUMNS)
    row_count = math.ceil(len(class_ids) / column_count)
    width, height = 2.6 * column_count + 1, 2.3 * row_count + 1.1
    figure = create_figure(width, height, fit_layout=False)
    figure.subplots_adjust(0.8 / width, 0.7 / height, 1 - 0.2 / width, 1 - 0.7 / height, 0.25, 0.4)
    for panel_number, class_id in enumerate(class_ids, 1):
        axes, metrics = figure.add_subplot(row_count, column_count, panel_number), class_metrics[class_id]
        recall, precision = metrics.curve.recall, metrics.curve.precision
        if len(recall):  # start at recall 0, as the area does
            axes.plot(np.append(0, recall), np.append(precision[0], precision), color=get_plot_color(class_id))
        best = find_best_operating_point({class_id: metrics}, exact=True)
        current = compute_operating_point({class_id: metrics}, confidence)
        axes.plot(best.recall, best.precision, "ko", markersize=4, clip_on=False, label="best F1")
        label = f"confidence {confidence:g}"
        axes.plot(current.recall, current.precision, "ks", markersize=8, fillstyle="none", clip_on=False, label=label)
        axes.set(xlim=(0, 1.02), ylim=(0, 1.02), xticks=(0, 0.5, 1), yticks=(0, 0.5, 1))
        title = f"{classes[class_id]}: AP {100 * metrics.all_point:.1f}"
        axes.set_title(title, y=1.0, **get_text_properties(classes[class_id]))
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="upper center", ncols=2, frameon=False)
    figure.supxlabel("recall")
    figure.supylabel("precision")
    return save_figure(figure, path)


def plot_confusion(confusion: np.ndarray, classes: Sequence[str], confidence: float, path: Path) -> Path:
    """Save the (K + 1, K + 1) `confusion` counts of the most frequent classes, shaded by fraction of the row."""
    totals = (confusion.sum(axis=0) + confusion.sum(axis=1))[:-1]
    class_ids = sorted(np.argsort(-totals, kind="stable")[: min(np.count_nonzero(totals), MAX_PLOTTED_CLASSES)])
    indices, names = [*class_ids, len(classes)], [classes[class_id] for class_id in class_ids]
    counts = confusion[np.ix_(indices, indices)]
    fractions = counts / np.maximum(confusion.sum(axis=1)[indices, None], 1)
    side = 3.5 + 0.35 * len(indices)
    figure = create_figure(side + 1, side)
    axes = figure.subplots()
    heatmap = axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1)
    figure.colorbar(heatmap, shrink=min(3 / side, 0.7), label="fraction of the row")
    for row, column in zip(*np.nonzero(counts), strict=True):
        color = "white" if fractions[row, column] > 0.6 else "black"
        axes.text(column, row, counts[row, column], ha="center", va="center", size=8, color=color, in_layout=False)
    axes.set_xticks(range(len(indices)), [*names, "(not detected)"], rotation=90)
    axes.set_yticks(range(len(indices)), [*names, "(background)"])
    for label in (*axes.get_xticklabels(), *axes.get_yticklabels()):
        label.set(**get_text_properties(label.get_text()))
    axes.set(xlabel="predicted class", ylabel="true class", title=f"Counts at confidence {confidence:g}")
    return save_figure(figure, path)
