"""Score models on labeled images that they did not train on: AP, precision and recall, and every error."""

import argparse
import sys
from pathlib import Path

from config import TrainConfig
from utils.commands import common
from utils.settings import add_flags, add_model_flags, parse_settings

MODEL_SETTINGS = (
    "confidence",
    "nms_iou",
    "class_agnostic_nms",
    "min_size",
    "proposals",
    "objectness_threshold",
    "objectness_exponent",
    "engine",
    "exact",
    "threads",
    "tile",
)


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = common.create_parser(__doc__)
    parser.add_argument(
        "--model",
        dest="models",
        nargs="+",
        action="extend",
        default=[],
        metavar="MODEL",
        help="c4, fpn, a checkpoint, a run directory, upstream weights or an export. Several are compared. [c4]",
    )
    parser.add_argument(
        "--split",
        metavar="NAME",
        help="train, val, trainval, test, all or a split list's name. Only train and trainval include the model's "
        "training images. [test, else the data's own val, else all]",
    )
    parser.add_argument(
        "--out", dest="output_directory", type=Path, default=Path("map_out"), metavar="DIR", help="[map_out]"
    )
    add_flags(parser, TrainConfig, "the data", ("data", "format", "classes", "encoding"))
    add_model_flags(parser, MODEL_SETTINGS)
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> int:
    args = parse_arguments(argv)
    from utils.commands.evaluate import run_evaluation  # after parsing, so that --help is instant

    return run_evaluation(parse_settings(args), args.models, args.split, args.output_directory)


if __name__ == "__main__":
    sys.exit(common.run_command(main))
