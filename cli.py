"""The `frcnn` command of the installed package."""

import argparse
import sys

import evaluate
import export
import predict
import train
import visualize_anchors
from utils.commands import common
from utils.commands.version import add_version_flag

COMMANDS = {"predict": predict, "train": train, "evaluate": evaluate, "export": export, "anchors": visualize_anchors}


def main() -> int:
    """Run the subcommand that the first argument names, and return its exit code."""
    listing = "\n".join(f"  {name:<10}{module.__doc__}" for name, module in COMMANDS.items())
    parser = argparse.ArgumentParser("frcnn", epilog=listing, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=COMMANDS, help="Each has its own --help.")
    add_version_flag(parser)
    name = parser.parse_args(sys.argv[1:2]).command
    sys.argv[:2] = [f"frcnn {name}"]
    return common.run_command(COMMANDS[name].main)


if __name__ == "__main__":
    sys.exit(main())
