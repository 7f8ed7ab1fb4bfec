"""Train a detector on your own labeled images. Settings that you do not give come from config.py."""

import argparse
import sys
import time

from config import Config, TrainConfig
from utils.commands import common
from utils.errors import UserError
from utils.presets import PRESETS
from utils.settings import add_flags, build_settings, parse_settings, parse_values


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = common.create_parser(__doc__)
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--check", action="store_true", help="Only check the data, and draw a grid of samples.")
    mode.add_argument("--demo", action="store_true", help="Train for a minute on drawn shapes.")
    mode.add_argument("--resume", action="store_true", help="Continue the run in --out, or the latest in runs/.")
    parser.add_argument("--preset", choices=PRESETS, help="Use the design and training of an upstream or the paper.")
    add_flags(parser, TrainConfig, "training")
    add_flags(parser, Config, "the network")
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> int:
    start_time, args = time.monotonic(), parse_arguments(argv)
    if args.check:
        from utils.commands.check import run_check  # after parsing, so that --help is instant

        return run_check(parse_settings(args))
    from utils.commands.train import DEMO_VALUES, resume_training, run_training

    values = parse_values(args)
    if args.resume:
        resume_training(values, args.preset, start_time)
    elif args.demo and "data" in values:
        raise UserError("--demo draws its own data; leave out --data")
    else:
        settings = build_settings(DEMO_VALUES | values if args.demo else values, args.preset)
        run_training(settings, start_time=start_time, demo=args.demo)
    return 0


if __name__ == "__main__":
    sys.exit(common.run_command(main))
