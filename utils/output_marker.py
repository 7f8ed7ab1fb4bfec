"""The `.frcnn-output` marker: an append-only list of the files that this program wrote in a directory.

A line is a relative path as a JSON string, then a tab and the file's fingerprint as a JSON list. A line without a
fingerprint, such as `"."` for the whole directory, matches whatever is at that path.
"""

import json
import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path, PurePath
from typing import NamedTuple

OUTPUT_MARKER = ".frcnn-output"
CHUNK_BYTES = 1 << 20


class Fingerprint(NamedTuple):
    """Distinguishes an output from a user's file of the same name, and from a copy that the user has edited."""

    size: int
    mtime_ns: int
    crc32: int

    def matches(self, path: Path) -> bool:
        """Return whether `path` is this file. Its content is read only if its modification time has changed."""
        try:
            status = path.stat()
            return status.st_size == self.size and (
                status.st_mtime_ns == self.mtime_ns or compute_fingerprint(path).crc32 == self.crc32
            )
        except OSError:
            return False


def compute_fingerprint(path: Path) -> Fingerprint:
    """Return the fingerprint of a file, which a rename preserves."""
    crc32 = 0
    with path.open("rb") as file:
        while chunk := file.read(CHUNK_BYTES):
            crc32 = zlib.crc32(chunk, crc32)
    status = path.stat()
    return Fingerprint(status.st_size, status.st_mtime_ns, crc32)


def is_unchanged(path: Path, fingerprints: Iterable[Fingerprint]) -> bool:
    """Return whether `path` holds one of the versions in `fingerprints`, which are in the order of writing."""
    return any(fingerprint.matches(path) for fingerprint in reversed(list(fingerprints)))


def format_marker(entries: Mapping[str, list[Fingerprint]]) -> str:
    """Return the marker's lines for `entries`, which maps relative POSIX paths to their fingerprints."""
    lines = []
    for name, fingerprints in entries.items():
        suffixes = [f"\t{json.dumps(fingerprint)}" for fingerprint in fingerprints]
        lines += [f"{json.dumps(name)}{suffix}\n" for suffix in suffixes or [""]]
    return "".join(lines)


def append_to_marker(directory: Path, name: str, fingerprint: Fingerprint) -> None:
    """Add one line to the marker of `directory`, in a single write."""
    with (directory / OUTPUT_MARKER).open("a+b") as marker:
        marker.seek(max(marker.tell() - 1, 0))
        separator = b"" if marker.read(1) in (b"", b"\n") else b"\n"  # a killed process may have truncated a line
        marker.write(separator + format_marker({name: [fingerprint]}).encode("ascii"))


def read_marker(directory: Path) -> dict[str, list[Fingerprint]]:
    """Return the fingerprints of each name in the marker of `directory`. Invalid lines and fields are skipped."""
    marker_path = directory / OUTPUT_MARKER
    entries: dict[str, list[Fingerprint]] = {}
    for line in marker_path.read_bytes().splitlines() if marker_path.is_file() else ():
        name_field, _, fingerprint_field = line.partition(b"\t")
        with suppress(ValueError, TypeError):
            path = PurePath(json.loads(name_field))
            if path.anchor or ".." in path.parts:
                continue
            fingerprints = entries.setdefault(path.as_posix(), [])
            fingerprints.append(Fingerprint(*json.loads(fingerprint_field)))
    return entries
