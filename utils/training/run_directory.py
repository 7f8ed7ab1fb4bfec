"""The files of a run."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from config import Config, TrainConfig
from utils.errors import UserError
from utils.files import (
    OUTPUT_MARKER,
    FileLockedError,
    mark_as_output,
    read_registered_outputs,
    remove_stale_temporary_files,
    write_text,
)
from utils.run_settings import SETTINGS_FILE_NAME, write_run_settings
from utils.tables import format_csv

RUNS_DIRECTORY = Path("runs")
LOSS_NAMES = ("rpn_cls", "rpn_regr", "classifier_cls", "classifier_regr")
LOG_COLUMNS = ("step", "epoch", "minutes", "learning_rate", "frozen", "loss", *LOSS_NAMES, "val_loss", "val_map")
CHECK_FILES = ("samples.jpg", "dataset.json")


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.settings_path, self.state_path = path / SETTINGS_FILE_NAME, path / "state.npz"
        self.model_path, self.result_path = path / "best.h5", path / "result.txt"
        self.cache_directory, self.lock_path = path / "cache", path / ".lock"

    @staticmethod
    def allocate(out: str | None, data: Path) -> RunDirectory:
        """Return `out`, or create the next free directory in runs/. Only one process can create each."""
        if out is not None:
            return RunDirectory(Path(out))
        for number in itertools.count(1):
            path = RUNS_DIRECTORY / f"{data.resolve().stem}-{number}"
            RUNS_DIRECTORY.mkdir(exist_ok=True)
            with suppress(FileExistsError):
                path.mkdir()
                break
        return RunDirectory(path)

    @staticmethod
    def find_latest() -> RunDirectory:
        paths = sorted(RUNS_DIRECTORY.glob(f"*/{SETTINGS_FILE_NAME}"), key=lambda path: path.parent.stat().st_mtime)
        if not paths:
            raise UserError(f"{RUNS_DIRECTORY}: has no run to resume; name one with --out")
        return RunDirectory(paths[-1].parent)

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Hold the directory for this process. The system releases the lock if the process dies."""
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"{self.path}: is a file, and --out needs a directory")
        lock = FileLock(self.lock_path, blocking=False)
        try:
            lock.acquire()
        except Timeout as error:
            raise UserError(f"{self.path}: another process is training in it") from error
        try:
            yield
        finally:
            lock.release()
            if set(self.path.iterdir()) <= {self.lock_path}:  # the run failed before it wrote anything
                self.lock_path.unlink(missing_ok=True)
                self.path.rmdir()

    def check_unused(self) -> None:
        """Raise UserError unless the directory holds at most what `train.py --check` writes."""
        remove_stale_temporary_files(self.path)
        check_paths = read_registered_outputs(self.path) & {self.path / name for name in CHECK_FILES}
        if set(self.path.iterdir()) - check_paths - {self.path / OUTPUT_MARKER, self.lock_path}:
            raise UserError(f"{self.path}: is in use, and a run is never overwritten. Give another --out, or --resume")

    def initialize(self, settings: TrainConfig, config: Config, classes: Sequence[str]) -> None:
        mark_as_output(self.path)
        write_run_settings(self.settings_path, settings, config)
        write_text(self.path / "classes.txt", "".join(f"{name}\n" for name in classes))
        remove_stale_temporary_files(self.path)

    def write_log(self, rows: list[dict[str, float]]) -> None:
        """Write log.csv, unless a spreadsheet holds it open. Each write has every row, and so does state.npz."""
        table = [[round(row[column], 8) if column in row else "" for column in LOG_COLUMNS] for row in rows]
        with suppress(FileLockedError):
            write_text(self.path / "log.csv", format_csv([LOG_COLUMNS, *table]))
