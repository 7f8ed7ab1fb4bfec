"""Prints what each training heuristic adds to the validation mAP of a fine-tuned model.

    python -m benchmarks.training_ablations data/aquarium --epochs 2 --out runs/ablations

The runs form a Plackett-Burman design: each setting is changed in half of them, independently of every other. So every
run measures every effect. To test a new heuristic, add its setting to ON_AND_OFF_VALUES.
The runs have a fixed number of epochs, so the machine need not be idle. The same command resumes them.
"""

import argparse
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import tomli_w

from benchmarks.bootstrap import compute_resampled_maps, draw_resamples
from benchmarks.common import allocate_output_directory, print_header, print_row, run_script
from benchmarks.samples import add_data_arguments, get_data_values, load_scoring_samples
from config import Config
from frcnn import FRCNN
from utils.commands.common import run_command
from utils.evaluation.metrics import SCORING_CONFIDENCE
from utils.files import write_text
from utils.settings import add_flags

ON_AND_OFF_VALUES: dict[str, tuple[object, object]] = {
    "target_assignment": ("iou_aware", "paper"),
    "max_positive_weight": (4.0, 1.0),
    "focal_gamma": (1.0, 0.0),
    "add_gt_as_proposals": (True, False),
    "rank_sampling": (True, False),
    "soft_roi_labels": (True, False),
    "class_agnostic_box_loss": (0.5, 0.0),
    "box_loss": ("giou", "smooth_l1"),
}
PALEY_PRIMES = (3, 7, 11, 19)
RESAMPLE_COUNT = 50
# Each run calibrates these on its own, which would add noise.
POSTPROCESSING = {"nms_iou": 0.5, "objectness_threshold": 0.02, "objectness_exponent": 0.0, "class_agnostic_nms": False}


def build_design(names: Sequence[str]) -> np.ndarray:
    """Return (runs, settings): whether each of `names` is off in each run. All are on in the first.

    `target_assignment` disables the heuristics of iou_aware, so it is off in one extra run only.
    """
    factor_indices = [index for index, name in enumerate(names) if name != "target_assignment"]
    prime = next(prime for prime in PALEY_PRIMES if prime > len(factor_indices))  # a spare column measures the noise
    generator = np.isin(np.arange(prime), np.arange(prime) ** 2 % prime)
    design = np.zeros((prime + 1, len(names)), bool)
    for shift, index in enumerate(factor_indices):
        design[1:, index] = np.roll(generator, shift)
    if "target_assignment" in names:
        design = np.vstack([design, np.equal(names, "target_assignment")])
    return design


def train_model(values: Mapping[str, object], run_directory: Path) -> FRCNN:
    """Start or finish the run of the settings in `values`, and return its model."""
    settings_path = run_directory.with_suffix(".toml")
    write_text(settings_path, tomli_w.dumps(values))
    run_script("train", "--config", settings_path, "--out", run_directory, "--resume")
    return FRCNN(run_directory, confidence=SCORING_CONFIDENCE, **POSTPROCESSING)


def measure_runs(args: argparse.Namespace, design: np.ndarray, output_directory: Path) -> np.ndarray:
    """Return (runs, 1 + RESAMPLE_COUNT, 2): the result of `compute_resampled_maps` for each row of `design`."""
    common_values = get_data_values(args) | {"cache_dir": str(output_directory / "cache")}
    common_values |= {name: value for name in ("epochs", "model", "min_size") if (value := getattr(args, name, None))}
    detectors = []
    for index, row in enumerate(design):
        print(f"Run {index + 1} of {len(design)}", file=sys.stderr)
        values = {name: ON_AND_OFF_VALUES[name][int(is_off)] for name, is_off in zip(args.settings, row, strict=True)}
        # One seed gives the runs the same order of images. Only a repeated row needs another.
        values["seed"] = int(getattr(args, "seed", 0)) + int((design[:index] == row).all(axis=1).sum())
        detectors.append(train_model(common_values | values, output_directory / f"run-{index + 1}"))
    samples = load_scoring_samples(args, detectors)
    resamples, maps = draw_resamples(len(samples), RESAMPLE_COUNT), []
    while detectors:  # releases each model's engine
        detections = list(detectors.pop(0).detect_many(sample.image for sample in samples))
        maps.append(compute_resampled_maps(samples, detections, resamples))
        print(f"Run {len(maps)}: mAP {maps[-1][0, 0]:.2f} / {maps[-1][0, 1]:.2f}", file=sys.stderr)
    return np.array(maps)


def estimate_gains(design: np.ndarray, maps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Fit `maps` by least squares. Return two (1 + settings, 2) arrays: the coefficients and their standard errors.

    The first coefficient is the mAP with every setting on, and the others are what each setting adds to it. An error
    is the larger of two estimates: from the residuals of the fit, and from the resamples of the images.
    """
    matrix = np.column_stack([np.ones(len(design)), -1.0 * design])
    estimator = np.linalg.pinv(matrix)
    coefficients = np.tensordot(estimator, maps, 1)
    residuals = maps[:, 0] - matrix @ coefficients[:, 0]
    variance = np.sum(residuals**2, axis=0) / (matrix.shape[0] - matrix.shape[1])
    run_errors = np.sqrt(np.outer(np.sum(estimator**2, axis=1), variance))
    return coefficients[:, 0], np.maximum(run_errors, np.nanstd(coefficients[:, 1:], axis=1, ddof=1))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_data_arguments(parser, default_split="val")
    add_flags(parser, Config, "the network", ["min_size"])
    names = list(ON_AND_OFF_VALUES)
    parser.add_argument("--epochs", type=float, required=True, help="The length of each run.")
    parser.add_argument("--settings", nargs="+", choices=names, default=names, help="The rows. [all]")
    parser.add_argument("--model", help="The initial model. [train.py's default]")
    parser.add_argument("--out", type=Path, help="For the run directories. [a new directory in runs/]")
    args = parser.parse_args(argv)
    args.settings = list(dict.fromkeys(args.settings))
    design = build_design(args.settings)
    maps = measure_runs(args, design, allocate_output_directory(args.out, "ablations").resolve())
    gains, errors = estimate_gains(design, maps)
    print(f"{len(design)} runs of {args.epochs:g} epochs on {args.data}, scored on {args.split}")
    print_header("", "all-point mAP", "COCO mAP")
    print_row("every setting on", *(f"{value:.2f}" for value in gains[0]))
    for name, row, row_errors in zip(args.settings, gains[1:], errors[1:], strict=True):
        print_row(f"`{name}`", *(f"{gain:+.2f} ± {error:.2f}" for gain, error in zip(row, row_errors, strict=True)))


if __name__ == "__main__":
    sys.exit(run_command(main))
