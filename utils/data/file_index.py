"""The files below a dataset's root, which of them were read, and the issues found so far."""

import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from utils.data.dataset import ValidationIssue
from utils.data.paths import normalize_file_name
from utils.errors import UserError
from utils.files import iterate_files, read_bytes, read_text
from utils.images import IMAGE_SUFFIXES

MAX_FILES = 5_000_000
PROBE_BYTES = 1 << 16


class FileIndex:
    """Lists the files below `root` once. Text files are read in `encoding`."""

    def __init__(self, root: Path, encoding: str = "utf-8") -> None:
        self.root = root
        self.encoding = encoding
        self.issues: list[ValidationIssue] = []
        self.accounted_files: set[Path] = set()
        """The files that were used or reported."""
        self._files_by_suffix: dict[str, list[Path]] = defaultdict(list)
        for file_count, path in enumerate(iterate_files(root)):
            if file_count == MAX_FILES:
                raise UserError(f"{root}: has more than the limit of {MAX_FILES:,} files")
            self._files_by_suffix[path.suffix.lower()].append(path)
        self.images = self.get_files(*sorted(IMAGE_SUFFIXES))
        self._image_stems = {normalize_file_name(image.stem) for image in self.images}

    def get_files(self, *suffixes: str) -> list[Path]:
        """Return the files that have one of the lowercase `suffixes`, in any letter case."""
        return [path for suffix in suffixes for path in self._files_by_suffix.get(suffix, [])]

    def has_image(self, stem: str) -> bool:
        """Return whether any directory has an image with this stem."""
        return normalize_file_name(stem) in self._image_stems

    def report(self, kind: str, file: Path, detail: str = "", image: Path | None = None) -> None:
        """Record a `ValidationIssue`."""
        self.issues.append(ValidationIssue(kind, file, detail, image))
        self.accounted_files.add(file)

    def iterate_lines(self, path: Path) -> Iterator[tuple[int, str]]:
        """Yield the line number and the stripped text of each line that is not blank or a # comment."""
        for line_number, line in enumerate(read_text(path, self.encoding).splitlines(), 1):
            text = line.strip()
            if text and not text.startswith("#"):
                yield line_number, text


def read_probe(path: Path, byte_count: int = PROBE_BYTES) -> bytes:
    """Return the start of a file, for recognizing its format by ASCII text. An unreadable file gives no bytes.

    Byte order marks and NUL bytes are removed, so that a UTF-16 file reaches its reader and gets that one's error.
    Every line ends in LF.
    """
    try:
        with path.open("rb") as file:
            content = file.read(byte_count)
    except OSError:
        return b""
    content = content.replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe")
    return content.replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def read_json(path: Path, encoding: str) -> Any:
    """Parse a JSON file."""
    try:
        # Given bytes, `json` also reads the UTF-16 and UTF-32 that its standard allows.
        return json.loads(read_bytes(path) if encoding == "utf-8" else read_text(path, encoding))
    except UnicodeError as error:
        raise UserError(f"{path}: is not UTF-8 text. Pass its encoding with --encoding, such as gbk") from error
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path}: is not valid JSON: {error}") from error


def format_error(error: Exception, path: Path) -> str:
    """Return the message of `error` without its leading `path`, which an issue shows separately."""
    return str(error).removeprefix(f"{path}: ")
