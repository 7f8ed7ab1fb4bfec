"""Atomic writes, text reads and directory traversal, shared by every reader and writer."""

import hashlib
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from utils.errors import UserError
from utils.output_marker import OUTPUT_MARKER, format_marker, is_unchanged, read_marker

ROOT = Path(__file__).resolve().parent.parent
DEFAULT_CHECKPOINT_PATH = ROOT / "model_data" / "voc_resnet50.h5"
SAMPLE_IMAGE_DIRECTORY = ROOT / "img"
MAX_TEXT_BYTES = 1 << 30
TEMPORARY_NAME = re.compile(r"\.partial-(?P<token>[0-9a-f]+)(\..*)?")

_write_listeners: dict[Path, Callable[[Path], None]] = {}


class FileLockedError(UserError):
    """The system refused to replace a file, as Windows does while another program holds it open."""


def _get_lock_path(directory: Path, token: str) -> Path:
    return directory / f".partial-{token}.owner"


def _remove_path(path: Path) -> None:
    """Delete a temporary file or directory. A failure leaves it to `remove_stale_temporary_files`."""
    with suppress(OSError):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()


@contextmanager
def reserve_temporary_path(directory: Path, suffix: str = "") -> Iterator[Path]:
    """Yield an unused `.partial-*` path in `directory`, and on exit delete the file or directory created there.

    A lock on a sibling file marks the path as in use. The system releases it when the process dies.
    """
    directory.mkdir(parents=True, exist_ok=True)
    token = uuid.uuid4().hex[:12]
    path, lock_path = directory / f".partial-{token}{suffix}", _get_lock_path(directory, token)
    try:
        with FileLock(lock_path, timeout=10):
            try:
                yield path
            finally:
                _remove_path(path)
    finally:
        _remove_path(lock_path)


def remove_stale_temporary_files(directory: Path, recursive: bool = True) -> None:
    """Delete the `.partial-*` paths that killed commands left in `directory`, but none of a live process."""
    for parent, directory_names, file_names in directory.walk():
        for name in [*directory_names, *file_names]:
            if match := TEMPORARY_NAME.fullmatch(name):
                lock_path = _get_lock_path(parent, match["token"])
                with suppress(OSError):  # including filelock.Timeout, which means that the owner is alive
                    with FileLock(lock_path, blocking=False):
                        if name != lock_path.name:
                            _remove_path(parent / name)
                    _remove_path(lock_path)
        directory_names[:] = [name for name in directory_names if recursive and not name.startswith(".")]


def set_write_listener(path: Path, listener: Callable[[Path], None]) -> None:
    """Call `listener` with the complete temporary file, each time that one is about to replace `path`."""
    _write_listeners[path.absolute()] = listener


def replace_file(temporary_path: Path, path: Path) -> None:
    """Rename `temporary_path` to `path`. Raise `FileLockedError` if the existing `path` cannot be replaced."""
    if listener := _write_listeners.get(path.absolute()):
        listener(temporary_path)
    try:
        temporary_path.replace(path)
    except PermissionError as error:
        raise FileLockedError(
            f"{path}: cannot be replaced, because it is open in another program or write-protected. Close it there"
        ) from error


@contextmanager
def convert_write_errors(path: Path) -> Iterator[None]:
    """Raise an `OSError` of the block as a `UserError` that names `path`."""
    try:
        yield
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else str(error)
        raise UserError(f"{path}: cannot be written: {reason}") from error


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to, which replaces `path` only if the block completes.

    Raises:
        FileLockedError: Another program holds `path` open. It keeps its old content.
        UserError: Any other write error.
    """
    with convert_write_errors(path), reserve_temporary_path(path.parent, path.suffix) as temporary_path:
        yield temporary_path
        replace_file(temporary_path, path)


def write_bytes(path: Path, content: bytes) -> None:
    """Write `content` to `path` atomically."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, in UTF-8."""
    write_bytes(path, text.encode("utf-8", "backslashreplace"))


def read_bytes(path: Path, limit: int = MAX_TEXT_BYTES) -> bytes:
    """Return the content of a regular file of at most `limit` bytes."""
    if not path.is_file():
        raise UserError(f"{path}: no such file")
    if (size := path.stat().st_size) > limit:
        raise UserError(f"{path}: has {size >> 20} MB, which is larger than the limit of {limit >> 20} MB")
    return path.read_bytes()


def read_text(path: Path, encoding: str = "utf-8") -> str:
    """Return the text of a file in `encoding`, without its byte order mark."""
    content = read_bytes(path)
    try:
        return content.decode(encoding).removeprefix("\ufeff")
    except LookupError as error:
        raise UserError(f"--encoding: expected a text encoding such as utf-8 or gbk, got {encoding!r}") from error
    except UnicodeError as error:
        raise UserError(
            f"{path}: is not {encoding.upper()} text. Pass its encoding with --encoding, such as gbk, cp1252 or utf-16"
        ) from error


def read_lines(path: Path, encoding: str = "utf-8") -> list[str]:
    """Return the non-blank lines of a text file, stripped of surrounding whitespace."""
    return [line.strip() for line in read_text(path, encoding).splitlines() if line.strip()]


def compute_file_digest(path: Path) -> str:
    """Return the hexadecimal SHA-256 of a file's content."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_registered_outputs(directory: Path) -> set[Path]:
    """Return the paths that the marker of `directory` lists, and that still hold what this program wrote."""
    entries = {directory / name: fingerprints for name, fingerprints in read_marker(directory).items()}
    return {path for path, fingerprints in entries.items() if not fingerprints or is_unchanged(path, fingerprints)}


def mark_as_output(directory: Path) -> None:
    """Create `directory` and mark all of it as generated, so that `iterate_files` does not enter it from above."""
    write_text(directory / OUTPUT_MARKER, format_marker({".": []}))


def iterate_files(directory: Path) -> Iterator[Path]:
    """Yield the files below `directory` in sorted order, except hidden files and this program's outputs."""
    visited_directories: set[str] = set()
    generated_paths: set[Path] = set()
    for parent_name, directory_names, file_names in os.walk(directory, followlinks=True):
        parent, real_path = Path(parent_name), os.path.realpath(parent_name)
        if OUTPUT_MARKER in file_names:
            generated_paths |= read_registered_outputs(parent)
        if real_path in visited_directories or (parent in generated_paths and parent != directory):
            directory_names.clear()
            continue
        visited_directories.add(real_path)
        directory_names[:] = sorted(name for name in directory_names if not name.startswith(".") and name != "__MACOSX")
        paths = (parent / name for name in sorted(file_names) if not name.startswith("."))
        yield from (path for path in paths if path not in generated_paths)
