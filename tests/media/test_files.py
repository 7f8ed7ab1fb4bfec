import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from utils.errors import UserError
from utils.files import (
    FileLockedError,
    compute_file_digest,
    iterate_files,
    read_lines,
    read_text,
    remove_stale_temporary_files,
    write_atomically,
    write_text,
)
from utils.output_directory import OutputDirectory
from utils.output_marker import OUTPUT_MARKER
from utils.tables import format_csv, format_table

BLOCKED_WRITER = """
import sys
from pathlib import Path
from utils.files import write_atomically
with write_atomically(Path(sys.argv[1])) as path:
    path.write_text("incomplete")
    print(flush=True)
    sys.stdin.read()
"""


def write_output(directory, name, text="result"):
    write_text(OutputDirectory(directory).register_output(name), text)


@pytest.mark.parametrize(("stored", "given"), [("utf-8-sig", "utf-8"), ("gbk", "GBK"), ("utf-16", "utf-16")])
def test_read_lines_in_an_encoding(tmp_path, stored, given):
    (tmp_path / "a.txt").write_bytes("猫 \r\n\r\n狗".encode(stored))
    assert read_lines(tmp_path / "a.txt", given) == ["猫", "狗"]


@pytest.mark.parametrize(("encoding", "message"), [("utf-8", "a.txt.*--encoding"), ("gkb", "'gkb'"), ("hex", "'hex'")])
def test_wrong_encoding_raises(tmp_path, encoding, message):
    (tmp_path / "a.txt").write_bytes("狗".encode("gbk"))
    with pytest.raises(UserError, match=message):
        read_text(tmp_path / "a.txt", encoding)


def test_file_digest(tmp_path):
    write_text(tmp_path / "a", "abc")
    assert compute_file_digest(tmp_path / "a") == hashlib.sha256(b"abc").hexdigest()


def test_failed_write_keeps_the_old_file(tmp_path):
    write_text(tmp_path / "a.txt", "old")
    with pytest.raises(UserError, match="a.txt.*No space"), write_atomically(tmp_path / "a.txt") as path:
        path.write_text("new")
        raise OSError(28, "")
    assert os.listdir(tmp_path) == ["a.txt"] and read_text(tmp_path / "a.txt") == "old"


def test_locked_target_raises(tmp_path, monkeypatch):
    def refuse(path, target):
        raise PermissionError(13, "Access is denied")

    monkeypatch.setattr(Path, "replace", refuse)
    with pytest.raises(FileLockedError, match="log.csv.*open in another program"):
        write_text(tmp_path / "log.csv", "new")
    assert os.listdir(tmp_path) == []


def test_temporary_files_are_removed_only_after_their_process_dies(tmp_path):
    (tmp_path / ".partial-notes.txt").touch()
    command = [sys.executable, "-c", BLOCKED_WRITER, tmp_path / "nested/a.txt"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        remove_stale_temporary_files(tmp_path)
        assert [path.read_text() for path in tmp_path.glob("nested/.partial-*.txt")] == ["incomplete"]
        process.kill()
    with write_atomically(tmp_path / "b.txt") as own_path:
        own_path.touch()
        remove_stale_temporary_files(tmp_path)
    assert sorted(path.name for path in tmp_path.rglob("*")) == [".partial-notes.txt", "b.txt", "nested"]


@pytest.mark.parametrize("user_text", ["the user's own", "RESULT"])
def test_user_file_with_the_name_of_an_output_is_protected(tmp_path, user_text):
    write_output(tmp_path, "a.txt")
    assert list(iterate_files(tmp_path)) == []
    (tmp_path / "a.txt").write_text(user_text)
    os.utime(tmp_path / "a.txt", (1, 1))
    with pytest.raises(UserError, match="not written by this program"):
        write_output(tmp_path, "a.txt")
    assert OutputDirectory(tmp_path).remove_stale_outputs(lambda name: True) == 0
    assert [path.read_text() for path in iterate_files(tmp_path)] == [user_text]


def test_registered_but_unwritten_name_is_not_owned(tmp_path):
    OutputDirectory(tmp_path).register_output("a.txt").write_text("the user's own")
    with pytest.raises(UserError, match="not written by this program"):
        write_output(tmp_path, "a.txt")


def test_copied_output_directory_is_still_owned(tmp_path):
    write_output(tmp_path / "a", "x.txt")
    shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=shutil.copyfile)
    os.utime(tmp_path / "b/x.txt", (1, 1))
    write_output(tmp_path / "b", "x.txt", "new")
    assert read_text(tmp_path / "b/x.txt") == "new"


@pytest.mark.parametrize(
    "line", [b'"', b'"a\\"', b'"b.jpg"\t[1, ', b"\xff\0\0", b"7\n", b'"../outside"\n', b'"b"\t3\n']
)
def test_invalid_marker_line_is_skipped(tmp_path, line):
    write_output(tmp_path, "a.txt")
    with (tmp_path / OUTPUT_MARKER).open("ab") as marker:
        marker.write(line)
    for name in ("c.txt", "a.txt", "c.txt"):
        write_output(tmp_path, name)
    assert list(iterate_files(tmp_path)) == []


def test_output_without_fingerprint_is_replaced_but_not_deleted(tmp_path):
    (tmp_path / OUTPUT_MARKER).write_text('"a.txt"\n')
    (tmp_path / "a.txt").write_text("old")
    assert OutputDirectory(tmp_path).remove_stale_outputs(lambda name: True) == 0
    write_output(tmp_path, "a.txt")
    assert read_text(tmp_path / "a.txt") == "result"


def test_marker_does_not_grow_without_bound(tmp_path, monkeypatch):
    monkeypatch.setattr("utils.output_directory.MAX_OBSOLETE_MARKER_LINES", 3)
    for index in range(12):
        write_output(tmp_path, "a.txt", str(index))
        OutputDirectory(tmp_path).remove_stale_outputs(lambda name: False)
        assert len(read_lines(tmp_path / OUTPUT_MARKER)) <= 4


def test_tables():
    assert format_table([["猫", 1], ["dog", 200]]) == "猫     1\ndog  200"
    assert format_csv([["=1+1", -1, "a,b"]]) == '\'=1+1,-1,"a,b"\r\n'
