"""Common to all commands: their parser, and errors without tracebacks."""

import argparse
import io
import os
import shlex
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from utils.commands.log_messages import show_log_messages
from utils.commands.version import add_version_flag
from utils.errors import UserError

INTERRUPTED = 130


def create_parser(description: str | None, arguments: str = "") -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, allow_abbrev=False, usage=f"%(prog)s [options] {arguments}"
    )
    parser.add_argument("--config", type=Path, metavar="FILE", help="A TOML file of settings, in place of config.py.")
    add_version_flag(parser)
    return parser


def run_command(main: Callable[[], int | None]) -> int:
    """Run a command, and return its exit code."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a console that lacks a name's characters must not end a run
            stream.reconfigure(errors="backslashreplace", line_buffering=True)
    show_log_messages()
    try:
        return main() or 0
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
    except OSError as error:
        print(f"error: {error.filename}: {error.strerror}" if error.filename else f"error: {error}", file=sys.stderr)
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return INTERRUPTED
    return 1


@contextmanager
def defer_interrupt() -> Iterator[threading.Event]:
    """The first Ctrl-C lets the step finish, so that what is saved is consistent. A second one stops at once."""
    interrupt = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield interrupt
        return

    def request_stop(signal_number: int, frame: object) -> None:
        interrupt.set()
        signal.signal(signal_number, previous_handlers[signal_number])

    signal_numbers = signal.SIGINT.value, signal.SIGTERM.value
    previous_handlers = {number: signal.signal(number, request_stop) for number in signal_numbers}
    try:
        yield interrupt
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)


def format_command(name: str, *arguments: object) -> str:
    """Return a command to suggest, in the form in which this one was started."""
    program = ["python", f"{name}.py"] if sys.argv[0].endswith(".py") else ["frcnn", name]
    words = [*program, *map(str, arguments)]
    return " ".join(f'"{word}"' if " " in word else word for word in words) if os.name == "nt" else shlex.join(words)
