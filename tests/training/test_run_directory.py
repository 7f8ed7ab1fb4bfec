import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from helpers import read_log

from utils.errors import UserError
from utils.training.run_directory import RunDirectory


def test_concurrent_allocations_give_different_directories(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with ThreadPoolExecutor(8) as pool:
        paths = list(pool.map(lambda _: RunDirectory.allocate(None, Path("birds")).path, range(32)))
    assert set(paths) == {Path(f"runs/birds-{number}") for number in range(1, 33)}


def test_find_latest_returns_the_most_recently_modified_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match="no run to resume"):
        RunDirectory.find_latest()
    for name, modification_time in (("a", 2e9), ("b", 1e9)):
        Path("runs", name).mkdir(parents=True)
        Path("runs", name, "settings.toml").touch()
        os.utime(Path("runs", name), (modification_time, modification_time))
    assert RunDirectory.find_latest().path == Path("runs/a")


def test_lock_is_exclusive_until_released(format1_run):
    with format1_run.lock(), pytest.raises(UserError, match="another process"), RunDirectory(format1_run.path).lock():
        pass
    with RunDirectory(format1_run.path).lock():
        assert format1_run.state_path.exists()


def test_failed_start_leaves_no_directory(tmp_path):
    with pytest.raises(UserError), RunDirectory(tmp_path / "run").lock():
        raise UserError("invalid data")
    assert not list(tmp_path.iterdir())


def test_directory_with_a_users_file_is_refused(tmp_path):
    (tmp_path / "samples.jpg").write_text("not written by train.py --check")
    with pytest.raises(UserError, match="never overwritten"):
        RunDirectory(tmp_path).check_unused()


def test_log_is_complete_again_after_a_lock(tmp_path, monkeypatch):
    def refuse_replace(source, target):
        raise PermissionError

    run, rows = RunDirectory(tmp_path), [{"step": step, "loss": 0.5} for step in (20, 40, 60)]
    run.write_log(rows[:1])
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", refuse_replace)
        run.write_log(rows[:2])
    assert len(read_log(tmp_path)) == 1
    run.write_log(rows)
    assert [row["step"] for row in read_log(tmp_path)] == ["20", "40", "60"]
