"""Figures of the anchors: on their grid, on an image with the RPN's outputs, and against a dataset's boxes."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from config import Config
from nets.geometry import get_anchor_shapes
from utils.data.anchor_fit import BoxShapes
from utils.visualization.colors import get_plot_color
from utils.visualization.plots import create_figure, get_text_properties

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from utils.inference.intermediates import Intermediates

MAX_PLOTTED_PROPOSALS = 10
MAX_LEGEND_CLASSES = 20
MAX_SCATTER_POINTS = 20_000


def draw_outline(axes: Any, box: Sequence[float] | np.ndarray, **style: Any) -> None:
    """Plot the x1, y1, x2, y2 `box` as a line with matplotlib's `style` properties."""
    x1, y1, x2, y2 = box
    axes.plot([x1, x2, x2, x1, x1], [y1, y1, y2, y2, y1], **style)


def draw_cell_anchors(
    axes: Any,
    config: Config,
    image_size: tuple[int, int],
    cell: tuple[int, int] | None = None,
    feature_shape: tuple[int, int] | None = None,
) -> None:
    """Plot the center of every cell of the feature map, and the anchors of one cell.

    Args:
        axes: The matplotlib axes, in pixels of the resized image.
        config: The anchors and the stride.
        image_size: The (height, width) of the resized image.
        cell: The (row, column) whose anchors to plot. None: the central one.
        feature_shape: The feature map's (rows, columns). None: `image_size` / `config.rpn_stride`, rounded up.
    """
    stride, scales = config.rpn_stride, config.anchor_box_scales
    row_count, column_count = feature_shape or [math.ceil(side / stride) for side in image_size]
    ys, xs = ((np.arange(count) + config.anchor_offset) * stride for count in (row_count, column_count))
    row, column = cell or (row_count // 2, column_count // 2)
    center = np.array([xs[column], ys[row]])
    point_area = min(200 / max(row_count, column_count), 6)
    axes.scatter(*np.meshgrid(xs, ys), s=point_area, linewidths=0, color="0.55")
    anchor_shapes = get_anchor_shapes(config)
    for index, shape in enumerate(anchor_shapes):
        label = f"size {scales[index]:g}" if index < len(scales) else None
        box = np.concatenate([center - shape / 2, center + shape / 2])
        draw_outline(axes, box, color=f"C{index % len(scales)}", label=label)
    axes.scatter(*center, s=12, color="red", zorder=3)
    anchor_count = row_count * column_count * len(anchor_shapes)
    title = f"{row_count} x {column_count} cells x {len(anchor_shapes)} = {anchor_count:,} anchors, stride {stride}"
    axes.set(aspect="equal", title=title)
    axes.legend(loc="upper right")


def plot_anchor_grid(config: Config) -> Figure:
    """Plot the cells of a square image of `config.min_size`, and the anchors of the central one."""
    figure, side = create_figure(8, 8), config.min_size
    axes = figure.subplots()
    draw_cell_anchors(axes, config, (side, side))
    draw_outline(axes, (0, 0, side, side), color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.set(xlabel="x, in pixels", ylabel="y")
    return figure


def plot_rpn(intermediates: Intermediates, config: Config) -> Figure:
    """Plot an image three times: with the anchors of its best cell, its objectness, and its best proposals."""
    height, width = intermediates.pixels.shape[:2]
    row_count, column_count = intermediates.features.shape[:2]
    cell_objectness = intermediates.objectness.reshape(row_count, column_count, -1).max(axis=2)
    figure = create_figure(15, min(4.7 * height / width, 9) + 0.6)
    anchor_axes, objectness_axes, proposal_axes = panels = figure.subplots(1, 3)
    for axes in panels:
        axes.imshow(intermediates.pixels, extent=(0, width, height, 0))
    best_cell = divmod(int(cell_objectness.argmax()), column_count)
    draw_cell_anchors(anchor_axes, config, (height, width), best_cell, (row_count, column_count))

    extent = (0, column_count * config.rpn_stride, row_count * config.rpn_stride, 0)
    heatmap = objectness_axes.imshow(cell_objectness, "inferno", vmin=0, vmax=1, alpha=0.75, extent=extent)
    figure.colorbar(heatmap, ax=objectness_axes, shrink=0.8)
    objectness_axes.set_title("Each cell's highest objectness")

    proposals = intermediates.proposals[:MAX_PLOTTED_PROPOSALS]
    for rank in reversed(range(len(proposals))):
        score = intermediates.proposal_scores[rank]
        draw_outline(proposal_axes, proposals[rank], color=f"C{rank}", linewidth=1 + 2 * score, label=f"{score:.2f}")
    if len(proposals):
        proposal_axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), reverse=True, title="objectness")
    proposal_axes.set_title(f"The best {len(proposals)} proposals")
    for axes in panels:
        axes.set(xlim=(0, width), ylim=(height, 0), xticks=[], yticks=[])
    return figure


def plot_box_shapes(shapes: BoxShapes, classes: Sequence[str], config: Config, fitted_config: Config) -> Figure:
    """Plot the widths and heights of a dataset's boxes, with the anchors of `config` and of `fitted_config`."""
    figure = create_figure(10, 7)
    axes: Any = figure.subplots()
    step = math.ceil(len(shapes.sizes) / MAX_SCATTER_POINTS)
    sizes, class_ids = shapes.sizes[::step], shapes.class_ids[::step]
    handles: list[Any] = []
    names = []
    counts = np.bincount(class_ids)
    for class_id in np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)].tolist():
        widths, heights = sizes[class_ids == class_id].T
        points = axes.scatter(widths, heights, s=9, alpha=0.4, linewidths=0, color=get_plot_color(class_id))
        if len(handles) < MAX_LEGEND_CLASSES:
            handles.append(points)
            names.append(classes[class_id])
    for name, anchor_config, marker, color in (
        ("anchors", config, "s", "black"),
        ("suggested", fitted_config, "*", "gold"),
    ):
        widths, heights = get_anchor_shapes(anchor_config).T
        handles.append(axes.scatter(widths, heights, s=130, marker=marker, color=color, edgecolors="black"))
        names.append(f"{name}: cover {shapes.compute_coverage(anchor_config):.0%}")
    # The names are set afterwards, because a legend omits labels that start with an underscore.
    legend = figure.legend(handles, ["."] * len(names), loc="outside right upper")
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=name, **get_text_properties(name))
    for handle in legend.legend_handles:
        if handle is not None:
            handle.set(alpha=1, sizes=[60])
    axes.set_xscale("log", base=2)
    axes.set_yscale("log", base=2)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:g}")
    axes.set(
        xlabel="width, in pixels of the resized image", ylabel="height", title="Box sizes and anchors", aspect="equal"
    )
    return figure
