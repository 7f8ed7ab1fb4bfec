"""A directory of results. Only files that this program wrote, and that are unchanged, are replaced or deleted."""

import itertools
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from utils.errors import UserError
from utils.files import (
    FileLockedError,
    convert_write_errors,
    remove_stale_temporary_files,
    replace_file,
    reserve_temporary_path,
    set_write_listener,
    write_text,
)
from utils.output_marker import (
    OUTPUT_MARKER,
    append_to_marker,
    compute_fingerprint,
    format_marker,
    is_unchanged,
    read_marker,
)

FALLBACK_INFIX = re.compile(r"\.new\d+(?=\.\w+$)")
MAX_OBSOLETE_MARKER_LINES = 1000


class OutputDirectory:
    """Hands out the paths of result files, and records each file in the directory's marker. Thread-safe.

    Attributes:
        path: The directory, which the first write creates.
        fallback_paths: Each path that `write_file` could not replace, and the path that it wrote instead.
    """

    def __init__(self, path: Path, inputs: Iterable[Path] = ()) -> None:
        """`inputs` are files that are never replaced or deleted, even if an earlier command wrote them."""
        if path.exists() and not path.is_dir():
            raise UserError(f"--out: expected a directory, got the file {path}")
        self.path = path
        self.fallback_paths: dict[Path, Path] = {}
        self._input_paths = {input_path.resolve() for input_path in inputs}
        self._fingerprints = read_marker(path)
        self._written_names: set[str] = set()
        self._lock = threading.Lock()
        remove_stale_temporary_files(path, recursive=False)

    def check(self, name: Path | str) -> Path:
        """Return the path of the output `name`, or raise `UserError` if writing it would destroy a user's file."""
        path = self.path / name
        if not os.path.lexists(path):
            return path
        if path.resolve() in self._input_paths:
            raise UserError(f"{path}: is an input, and would be overwritten. Pass another --out")
        fingerprints = self._fingerprints.get(Path(name).as_posix())
        if fingerprints is None or (fingerprints and not is_unchanged(path, fingerprints)):
            raise UserError(
                f"{path}: was not written by this program or has been edited since, and would be overwritten. "
                "Move it, or pass another --out"
            )
        return path

    def register_output(self, name: Path | str) -> Path:
        """Return `check(name)`. The file enters the marker when `write_atomically` completes it."""
        path = self.check(name)
        self.path.mkdir(parents=True, exist_ok=True)
        set_write_listener(path, partial(self._record_output, Path(name).as_posix()))
        return path

    @contextmanager
    def write_file(self, name: Path | str) -> Iterator[Path]:
        """`write_atomically` for the output `name`, except that a locked file does not lose the new content.

        If `detections.csv` is open in another program, it goes to `detections.new1.csv`; see `fallback_paths`.
        """
        path = self.check(name)
        with convert_write_errors(path), reserve_temporary_path(path.parent, path.suffix) as temporary_path:
            yield temporary_path
            try:
                replace_file(temporary_path, self.register_output(name))
            except FileLockedError:
                names = (Path(name).with_stem(f"{path.stem}.new{number}") for number in itertools.count(1))
                fallback_path = self.register_output(next(name for name in names if not (self.path / name).exists()))
                replace_file(temporary_path, fallback_path)
                self.fallback_paths[path] = fallback_path

    def remove_stale_outputs(self, is_superseded: Callable[[Path], bool]) -> int:
        """Delete the earlier, unchanged outputs whose relative path `is_superseded`, and return their number."""
        removed_count = 0
        for name in self._fingerprints.keys() - self._written_names:
            path = self.path / name
            if not is_superseded(Path(FALLBACK_INFIX.sub("", name))) or path.resolve() in self._input_paths:
                continue
            if is_unchanged(path, self._fingerprints[name]):
                with suppress(OSError):  # the file is locked, or a parent directory is not empty
                    path.unlink()
                    removed_count += 1
                    for parent in Path(name).parents[:-1]:
                        (self.path / parent).rmdir()
        self._compact_marker()
        return removed_count

    def _record_output(self, name: str, temporary_path: Path) -> None:
        # Recorded before the rename, so that the marker matches the old and the new file at any time of a kill.
        fingerprint = compute_fingerprint(temporary_path)
        with self._lock:
            append_to_marker(self.path, name, fingerprint)
            self._fingerprints.setdefault(name, []).append(fingerprint)
            self._written_names.add(name)

    def _compact_marker(self) -> None:
        if sum(map(len, self._fingerprints.values())) - len(self._written_names) <= MAX_OBSOLETE_MARKER_LINES:
            return
        entries = {}
        for name, fingerprints in read_marker(self.path).items():
            current = next((value for value in reversed(fingerprints) if value.matches(self.path / name)), None)
            if current or not fingerprints:
                entries[name] = [current] if current else []
        write_text(self.path / OUTPUT_MARKER, format_marker(entries))
