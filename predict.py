"""Detect objects in images, directories, videos or a camera stream."""

import argparse
import sys
from pathlib import Path

from utils.commands import common
from utils.settings import add_model_flags, parse_settings


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    """Parse `argv`, or the process's arguments for None."""
    parser = common.create_parser(__doc__, "[SOURCE ...]")
    parser.add_argument(
        "sources", nargs="*", metavar="SOURCE", help="An image, directory, video or camera index. [img]"
    )
    parser.add_argument(
        "--out",
        dest="output_directory",
        type=Path,
        default=Path("img_out"),
        metavar="DIR",
        help="For the results. [img_out]",
    )
    parser.add_argument("--no-draw", action="store_true", help="Write no drawn copies.")
    parser.add_argument("--crop", action="store_true", help="Save each object as an image, in a directory per class.")
    parser.add_argument(
        "--save",
        nargs="+",
        action="extend",
        default=[],
        choices=("csv", "coco", "voc", "yolo"),
        help="Result formats to write besides detections.json.",
    )
    parser.add_argument("--frame-stride", type=int, default=1, metavar="N", help="Process every Nth video frame. [1]")
    parser.add_argument("--summary", action="store_true", help="Only print the model's parameters and multiply-adds.")
    add_model_flags(parser)
    return parser.parse_intermixed_args(argv)


def main(argv: list[str] | None = None) -> int:
    """Run the command, and return its exit code."""
    args = parse_arguments(argv)
    # Imported after parsing, so that --help does not wait for them.
    from utils.commands.predict import OutputOptions, print_model_summary, run_predict

    settings = parse_settings(args)
    if args.summary:
        print_model_summary(settings)
        return 0
    options = OutputOptions(
        args.output_directory, args.save, draw=not args.no_draw, crop=args.crop, frame_stride=args.frame_stride
    )
    return run_predict(settings, args.sources, options)


if __name__ == "__main__":
    sys.exit(common.run_command(main))
