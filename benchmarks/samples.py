"""Selects the labeled images that an accuracy benchmark scores."""

import argparse
import sys
from collections.abc import Sequence

import numpy as np

from benchmarks.common import parse_count
from config import TrainConfig
from utils.data.dataset import Sample
from utils.errors import UserError
from utils.evaluation.image_selection import map_class_ids, relabel_sample, select_images
from utils.evaluation.training_images import recover_training_images
from utils.inference.predictor import Predictor
from utils.settings import add_flags, build_settings

DATA_SETTINGS = ("format", "classes", "encoding", "val_share", "merge_val", "seed")


def add_data_arguments(parser: argparse.ArgumentParser, default_split: str | None = None) -> None:
    """Add the arguments that `load_scoring_samples` reads."""
    parser.add_argument("data", help="A dataset.")
    default_description = default_split or "test, else the data's own val, else all"
    parser.add_argument("--split", default=default_split, help=f"As for evaluate.py. [{default_description}]")
    parser.add_argument("--max-images", type=parse_count, help="Score this many, spread evenly over the split. [all]")
    add_flags(parser, TrainConfig, "the data", DATA_SETTINGS)


def get_data_values(args: argparse.Namespace) -> dict[str, object]:
    """Return the data settings that were given."""
    return {name: value for name, value in vars(args).items() if name in ("data", *DATA_SETTINGS)}


def select_evenly[T](items: Sequence[T], count: int) -> list[T]:
    """Return `count` items at equal intervals. If there are fewer, they repeat."""
    return [items[index * len(items) // count] for index in range(count)]


def load_scoring_samples(args: argparse.Namespace, predictors: Sequence[Predictor]) -> list[Sample]:
    """Return the images of the split that none of `predictors` trained on, with the class ids of the first."""
    train_config = build_settings(get_data_values(args)).train
    trained_digests: frozenset[str] = frozenset()
    for predictor in predictors:
        digests = predictor.trained_images
        if digests is None:
            recovered = recover_training_images(predictor.model, train_config)
            digests = recovered.digests or frozenset()
            print(recovered.note, file=sys.stderr)
        trained_digests |= digests
    selection = select_images(train_config, args.split, trained_digests)
    class_id_map = map_class_ids(selection.dataset.classes, predictors[0].classes)
    image_count = min(args.max_images or len(selection.samples), len(selection.samples))
    samples = [relabel_sample(sample, class_id_map) for sample in select_evenly(selection.samples, image_count)]
    if all(np.all(sample.difficult) for sample in samples):
        raise UserError(f"{args.data}: {selection.split} has no objects of the classes of {predictors[0].model}")
    return samples
