"""The program's version, which pyproject.toml defines."""

import argparse
import tomllib
from typing import Any

from utils.files import ROOT, read_text

DISTRIBUTION_NAME = "faster-rcnn-keras3"


def get_version() -> str:
    """Return the version of the checkout, or else of the installed distribution."""
    project_path = ROOT / "pyproject.toml"
    if project_path.is_file():  # an editable install's metadata is not updated with the checkout
        return tomllib.loads(read_text(project_path))["project"]["version"]
    from importlib import metadata

    return metadata.version(DISTRIBUTION_NAME)


class VersionAction(argparse.Action):
    """Unlike argparse's own, reads the version only if the flag is passed."""

    def __call__(self, parser: argparse.ArgumentParser, *arguments: Any, **options: Any) -> None:
        print(f"{DISTRIBUTION_NAME} {get_version()}")
        parser.exit()


def add_version_flag(parser: argparse.ArgumentParser) -> None:
    """Add `--version` to `parser`."""
    parser.add_argument(
        "--version", action=VersionAction, nargs=0, default=argparse.SUPPRESS, help="Print the version."
    )
