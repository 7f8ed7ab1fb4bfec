"""Write a model as one self-contained file or directory: pixels of any size in, detections out."""

import argparse
import sys
from pathlib import Path

from utils.commands import common
from utils.settings import add_model_flags, parse_settings

MODEL_SETTINGS = (
    "model",
    "classes",
    "encoding",
    "confidence",
    "nms_iou",
    "class_agnostic_nms",
    "min_size",
    "proposals",
    "objectness_threshold",
    "objectness_exponent",
    "exact",
    "threads",
)


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    """Parse `argv`, or the process's arguments for None."""
    parser = common.create_parser(__doc__, "--format FORMAT")
    parser.add_argument(
        "--format",
        dest="export_format",
        required=True,
        choices=("savedmodel", "onnx", "h5"),
        help="h5 is a checkpoint at a third of the size.",
    )
    parser.add_argument("--int8", action="store_true", help="Quantize an ONNX export, as predict.py does on a CPU.")
    parser.add_argument("--out", dest="output_path", type=Path, metavar="PATH", help="[a name in exports/]")
    parser.add_argument(
        "--photos",
        dest="image_directory",
        type=Path,
        metavar="DIR",
        help="The images of the parity check. [the run's data, else img]",
    )
    add_model_flags(parser, MODEL_SETTINGS)
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> int:
    """Run the command, and return its exit code."""
    args = parse_arguments(argv)
    from utils.commands.export import run_export  # after parsing, so that --help does not wait for it

    return run_export(parse_settings(args), args.export_format, args.int8, args.output_path, args.image_directory)


if __name__ == "__main__":
    sys.exit(common.run_command(main))
