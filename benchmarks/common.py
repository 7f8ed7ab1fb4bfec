"""What the benchmarks share: measured subprocesses, the CPU's description and Markdown rows."""

import argparse
import json
import os
import platform
import re
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from utils.devices import CPU_INFO_PATH, get_cpu_count
from utils.errors import UserError
from utils.files import ROOT

CPU_FEATURES = {"AVX2": {"avx2"}, "VNNI": {"avx512_vnni", "avx_vnni"}, "bfloat16": {"avx512_bf16"}}
LAUNCHER_PATH = ROOT / "benchmarks" / "launcher.py"
TORCHVISION_WORKER_PATH = ROOT / "benchmarks" / "torchvision_worker.py"


class ProcessError(UserError):
    """A measured process failed or timed out. The message ends with its stderr."""


@dataclass(frozen=True)
class ProcessResult:
    seconds: float
    peak_megabytes: float
    """The resident memory of the process, or of its largest child."""
    stdout: str


def run_python(
    *arguments: object,
    interpreter: str = sys.executable,
    environment: Mapping[str, str] | None = None,
    timeout: float | None = None,
) -> ProcessResult:
    """Run `interpreter` with the checkout on its import path, and `environment` added to this process's.

    Raises:
        ProcessError: The exit status is not 0, or the process was killed after `timeout` seconds.
    """
    command = [interpreter, *map(str, arguments)]
    import_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    variables = {**os.environ, "PYTHONPATH": import_path, **(environment or {})}
    with tempfile.TemporaryDirectory() as directory:
        report_path = Path(directory, "report.json")
        launcher = [sys.executable, "-I", str(LAUNCHER_PATH), str(report_path), str(timeout or 0)]
        process = subprocess.run([*launcher, *command], env=variables, capture_output=True, text=True, errors="replace")
        if process.returncode:
            raise ProcessError(f"{shlex.join(command)} failed:\n{process.stderr}")
        return ProcessResult(**json.loads(report_path.read_text()), stdout=process.stdout)


def run_script(name: str, *arguments: object, environment: Mapping[str, str] | None = None) -> ProcessResult:
    """`run_python` for one of the project's commands, such as "train"."""
    return run_python(ROOT / f"{name}.py", *arguments, environment=environment)


def run_job(job: Mapping[str, Any], *arguments: object, **options: Any) -> tuple[dict[str, Any], float]:
    """`run_python` with the path of `job`, as JSON, after `arguments`. Return its JSON result and peak megabytes."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "job.json")
        path.write_text(json.dumps(job))
        process = run_python(*arguments, path, **options)
    return json.loads(process.stdout.splitlines()[-1]), process.peak_megabytes


def run_torchvision_job(
    job: Mapping[str, Any], interpreter: str | None, timeout: float | None = None
) -> tuple[dict[str, Any], float]:
    """`run_job` in torchvision's worker. Another `interpreter` ignores (-E) this one's PYTHONPATH and PYTHONHOME."""
    flags = ("-P", "-E") if interpreter else ("-P",)
    return run_job(job, *flags, TORCHVISION_WORKER_PATH, interpreter=interpreter or sys.executable, timeout=timeout)


def allocate_output_directory(path: Path | None, prefix: str) -> Path:
    """Create and return `path`, or for None a directory in runs/ that is named after `prefix` and the time."""
    path = path or Path("runs", f"{prefix}-{time.strftime('%Y%m%d-%H%M%S')}")
    path.mkdir(parents=True, exist_ok=True)
    return path


def parse_count(text: str) -> int:
    """The argparse type of an integer above 0."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected an integer above 0, got {text!r}")
    return int(text)


def describe_cpu() -> str:
    """Return the CPU's name, its usable cores, and on Linux the instruction sets that affect the speed."""
    cpu_info = CPU_INFO_PATH.read_text() if CPU_INFO_PATH.exists() else ""
    name_match = re.search(r"model name\s*: (.*)", cpu_info)
    name = name_match[1] if name_match else platform.processor() or platform.machine()
    flags = set(cpu_info.split())
    features = [feature if flags & names else f"no {feature}" for feature, names in CPU_FEATURES.items()]
    return f"{name}, {get_cpu_count()} cores" + (f" ({', '.join(features)})" if "sse2" in flags else "")


def print_row(*cells: object) -> None:
    print("| " + " | ".join(str(cell).replace("|", r"\|") for cell in cells) + " |", flush=True)


def print_header(*titles: str) -> None:
    """Start a Markdown table whose columns after the first are right-aligned."""
    print()
    print_row(*titles)
    print("|---|" + "--:|" * (len(titles) - 1), flush=True)
