"""Draw the anchors: on their own, on an image, or against the boxes of a dataset."""

import argparse
import sys
from pathlib import Path

from config import Config, TrainConfig
from utils.commands import common
from utils.presets import PRESETS
from utils.settings import ANCHOR_SETTINGS, add_flags, parse_settings


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = common.create_parser(__doc__)
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "--image", type=Path, metavar="FILE", help="Show a model's anchors, objectness and proposals on this image."
    )
    source.add_argument(
        "--data", dest="data_path", type=Path, metavar="DIR", help="Plot a dataset's box sizes, and suggest anchors."
    )
    parser.add_argument(
        "--model",
        default=argparse.SUPPRESS,
        help="Use the anchors of c4, fpn, a checkpoint or a run directory. [c4 for --image, else those of config.py]",
    )
    parser.add_argument("--preset", choices=PRESETS, help="Use an upstream project's anchors, or the paper's.")
    parser.add_argument(
        "--out", dest="output_path", type=Path, default=Path("anchors.png"), metavar="FILE", help="[anchors.png]"
    )
    add_flags(parser, TrainConfig, "the data", ("format", "classes", "encoding"))
    add_flags(parser, Config, "the anchors", (*ANCHOR_SETTINGS, "min_size"))
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> int:
    args = parse_arguments(argv)
    from utils.commands.anchors import visualize_anchors  # after parsing, so that --help is instant

    visualize_anchors(parse_settings(args), args.image, args.data_path, args.output_path)
    return 0


if __name__ == "__main__":
    sys.exit(common.run_command(main))
