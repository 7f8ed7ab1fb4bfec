"""The check that a stored file's format is one that this release can migrate."""

from pathlib import Path

from nets.migrations import FORMAT_VERSION
from utils.errors import UserError


def validate_format_version(version: object, path: Path) -> None:
    if version not in range(1, FORMAT_VERSION + 1):
        raise UserError(f"{path}: has format {version!r}, and this release reads 1 to {FORMAT_VERSION}; upgrade it")
