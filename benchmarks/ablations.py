"""Prints what each post-processing heuristic adds to a model's mAP.

The network runs once for each image, in float32, and its outputs are scored again with one setting changed at a time.
The standard errors come from a paired bootstrap over the images. They do not include the variation between runs.
"""

import argparse
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from benchmarks.bootstrap import compute_resampled_maps, draw_resamples, format_differences
from benchmarks.common import parse_count, print_header, print_row
from benchmarks.samples import add_data_arguments, load_scoring_samples
from config import Config
from frcnn import FRCNN
from utils.commands.common import run_command
from utils.data.dataset import Sample
from utils.detections import Detections
from utils.devices import start_tensorflow
from utils.settings import create_config
from utils.weights.checkpoint import Checkpoint


@dataclass(frozen=True)
class Variant:
    title: str
    detections: Sequence[Detections]
    mean_roi_count: float


def list_config_changes(config: Config) -> dict[str, dict[str, float | bool]]:
    """Return the changes to `config`, by title: each heuristic off, or on if the model has it off."""
    defaults = create_config("c4")  # for the values of the settings that `config` has at 0
    changes: dict[str, dict[str, float | bool]] = {}
    for name in ("soft_nms_sigma", "low_support_penalty") if config.box_voting else ("soft_nms_sigma",):
        value = 0.0 if getattr(config, name) else getattr(defaults, name)
        changes[f"`{name}` {value or 'off'}"] = {name: value}
    for name in ("box_voting", "every_class", "class_agnostic_nms"):
        changes[f"`{name}` {'off' if getattr(config, name) else 'on'}"] = {name: not getattr(config, name)}
    return changes


def iterate_postprocessing_variants(
    checkpoint: Checkpoint, samples: Sequence[Sample], ablate_objectness: bool
) -> Iterator[Variant]:
    """Yield the model as it is, and then with each change."""
    start_tensorflow()
    from nets.detector import Detector, count_rois_to_classify
    from utils.training.data_loader import Collator
    from utils.training.validation import Scorer, Validator

    config, classes, calibration = checkpoint.config, checkpoint.classes, checkpoint.calibration
    model_threshold = calibration.objectness_threshold
    detector = Detector(checkpoint.weights, config, len(classes), None if ablate_objectness else model_threshold)
    predictions = Validator(detector, Collator(config, np.ones(len(classes), np.float32))).predict_raw(samples)

    def score_variant(
        title: str, variant_config: Config, threshold: float, exponent: float = calibration.objectness_exponent
    ) -> Variant:
        metrics = Scorer(variant_config, classes).score(predictions, calibration.nms_iou, threshold, exponent)
        objectness = (item.roi_outputs.objectness for item in predictions)
        counts = [min(int(count_rois_to_classify(values, threshold)), len(values)) for values in objectness]
        return Variant(title, metrics.detections, float(np.mean(counts)))

    threshold = model_threshold or 0.0
    yield score_variant("the model's settings", config, threshold)
    for title, changes in list_config_changes(config).items():
        yield score_variant(title, replace(config, **changes), threshold)  # type: ignore[arg-type]
    other_exponent = 0.0 if calibration.objectness_exponent else 0.5
    yield score_variant(f"`objectness_exponent` {other_exponent or 'off'}", config, threshold, other_exponent)
    if ablate_objectness and threshold:
        yield score_variant(f"`objectness_threshold` off, from {threshold:.3f}", config, 0.0)


def print_variants(samples: Sequence[Sample], variants: Iterable[Variant], resample_count: int) -> None:
    """Print a row for each variant, with its differences from the first."""
    resamples, baseline_maps = draw_resamples(len(samples), resample_count), None
    print_header("", "all-point mAP", "difference", "COCO mAP", "difference", "RoIs an image")
    for variant in variants:
        maps = compute_resampled_maps(samples, variant.detections, resamples)
        differences = ["", ""] if baseline_maps is None else format_differences(maps, baseline_maps)
        baseline_maps = maps if baseline_maps is None else baseline_maps
        roi_count = f"{variant.mean_roi_count:.0f}"
        print_row(variant.title, f"{maps[0, 0]:.2f}", differences[0], f"{maps[0, 1]:.2f}", differences[1], roi_count)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_data_arguments(parser)
    parser.add_argument("--model", default="c4", help="The model whose post-processing is changed. [c4]")
    parser.add_argument(
        "--keep-objectness-threshold",
        action="store_true",
        help="Omit that row, which has every proposal classified. c4 is then several times faster.",
    )
    parser.add_argument("--resamples", type=parse_count, default=200, help="For the bootstrap. [200]")
    args = parser.parse_args(argv)
    detector = FRCNN(args.model)
    samples = load_scoring_samples(args, [detector])
    print(f"{args.model} on {len(samples)} images of {args.data}")
    variants = iterate_postprocessing_variants(detector.checkpoint(), samples, not args.keep_objectness_threshold)
    print_variants(samples, variants, args.resamples)


if __name__ == "__main__":
    sys.exit(run_command(main))
