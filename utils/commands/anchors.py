"""Draws the anchor figures: the implementation of visualize_anchors.py."""

from pathlib import Path
from typing import TYPE_CHECKING

from config import Config, TrainConfig
from utils.data.anchor_fit import COVERING_IOU, BoxShapes, format_anchor_flags
from utils.data.classes import read_optional_classes
from utils.data.load import load_dataset
from utils.devices import start_tensorflow
from utils.errors import UserError
from utils.images import load_image
from utils.inference.predictor import Predictor
from utils.output_directory import OutputDirectory
from utils.settings import Settings
from utils.visualization.anchors import plot_anchor_grid, plot_box_shapes, plot_rpn
from utils.visualization.plots import save_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FIGURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".svg", ".pdf")


def visualize_anchors(settings: Settings, image_path: Path | None, data_path: Path | None, output_path: Path) -> None:
    """Save a figure of the anchors on `image_path`, against the boxes of `data_path`, or on their own.

    The anchors are those of `settings.predict.model` if it is set, or else of `settings.network`.
    An `output_path` without a suffix is a directory, which gets anchors.png.
    """
    if not output_path.suffix:
        output_path /= "anchors.png"
    if output_path.suffix.lower() not in FIGURE_SUFFIXES:
        raise UserError(f"--out must end in one of {', '.join(FIGURE_SUFFIXES)}, got {output_path}")
    output = OutputDirectory(output_path.parent, [image_path] if image_path else [])
    output.check(output_path.name)
    if image_path:
        figure = _plot_on_image(image_path, settings)
    else:
        config = Predictor(settings, other_classes_ok=True).config if settings.predict.model else settings.network
        figure = _plot_against_dataset(data_path, settings.train, config) if data_path else plot_anchor_grid(config)
    print(f"Wrote {save_figure(figure, output.register_output(output_path.name))}")


def _plot_on_image(image_path: Path, settings: Settings) -> Figure:
    image, checkpoint = load_image(image_path), Predictor(settings).checkpoint()
    start_tensorflow()
    from utils.inference.intermediates import compute_intermediates

    return plot_rpn(compute_intermediates(checkpoint, image), checkpoint.config)


def _plot_against_dataset(data_path: Path, train_config: TrainConfig, config: Config) -> Figure:
    classes = read_optional_classes(train_config.classes, train_config.encoding)
    dataset = load_dataset(data_path, train_config.format, classes, train_config.encoding)
    trainval = dataset.splits["train"] + dataset.splits["val"]
    shapes = BoxShapes.from_samples(trainval or dataset.splits["test"], config)
    box_count = len(shapes.sizes)
    if not box_count:
        raise UserError(f"{data_path}: has no objects")
    fitted_config = shapes.fit_anchors(config)
    print(f"The anchors cover {shapes.compute_coverage(config):.0%} of {box_count} boxes, at IoU {COVERING_IOU}.")
    print(f"These would cover {shapes.compute_coverage(fitted_config):.0%}:\n  {format_anchor_flags(fitted_config)}")
    if shapes.is_badly_covered(config):
        print("The coverage of all boxes, or of one class, is so low that train.py would fit its own anchors.")
    return plot_box_shapes(shapes, dataset.classes, config, fitted_config)
