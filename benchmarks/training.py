"""Prints training images a second on this machine's device, beside torchvision's Faster R-CNN R50-FPN.

Each row is a process of its own, with random weights, a frozen stem and frozen batch norms. It runs `--steps` batches
once, so that tracing, autotuning and feature caching are over, and is then timed on whole repetitions of them. Every
repetition decodes and augments its images again, unless their features are cached.
"""

import argparse
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.common import (
    ProcessError,
    describe_cpu,
    parse_count,
    print_header,
    print_row,
    run_job,
    run_torchvision_job,
)
from utils.commands.common import run_command
from utils.data.load import load_decodable_dataset
from utils.devices import get_cpu_count
from utils.settings import build_settings, read_settings
from utils.training.batch_sampler import BatchSampler

GPU_STEP_COUNT, CPU_STEP_COUNT = 64, 4


@dataclass(frozen=True)
class Row:
    title: str
    mode: str
    architecture: str = "fpn"
    min_size: int | None = None
    thread_count: int | None = None


BASELINE = "torchvision"
ROWS = {
    BASELINE: Row("torchvision R50-FPN, short side 600", "torchvision", min_size=600),
    "torchvision-384": Row("torchvision R50-FPN, short side 384", "torchvision", min_size=384),
    "fpn": Row("fpn", "unfrozen"),
    "c4": Row("c4", "unfrozen", "c4"),
    "fpn-frozen": Row("fpn, frozen backbone", "frozen"),
    "c4-frozen": Row("c4, frozen backbone", "frozen", "c4"),
    "input-core": Row("fpn's input pipeline alone, one thread", "input", thread_count=1),
    "input": Row("fpn's input pipeline alone", "input"),
}


def run_worker(job: dict[str, Any], args: argparse.Namespace) -> tuple[dict[str, Any], float]:
    """Return the result of `job`, and its process's peak megabytes."""
    if job["mode"] == "torchvision":
        return run_torchvision_job(job, args.torch_python, args.timeout)
    return run_job(job, "-m", "benchmarks.training_worker", timeout=args.timeout)


def build_torchvision_input(values: dict[str, Any], batch_size: int, step_count: int) -> dict[str, Any]:
    """Return the samples and their batches, which are grouped by aspect ratio as in torchvision's own recipe."""
    settings = build_settings(values).train
    dataset = load_decodable_dataset(settings)
    samples = [sample for split in dataset.splits.values() for sample in split]
    sampler = BatchSampler(np.array([(sample.height, sample.width) for sample in samples]), batch_size, settings.seed)
    return {
        "class_count": len(dataset.classes),
        "samples": [
            {"image": str(sample.image), "boxes": sample.boxes.tolist(), "class_ids": sample.class_ids.tolist()}
            for sample in samples
        ],
        "batches": [[index for _, index in sampler.get_batch(step)] for step in range(step_count)],
    }


def run_benchmark(args: argparse.Namespace) -> None:
    values = (read_settings(args.config) if args.config else {}) | {"data": str(args.data.resolve())}
    if args.batch_size:
        values["batch_size"] = args.batch_size
    plan, _ = run_worker({"mode": "plan", "settings": values, "thread_count": None}, args)
    step_count = args.steps or (GPU_STEP_COUNT if plan["has_gpu"] else CPU_STEP_COUNT)
    torchvision_input = build_torchvision_input(values, plan["batch_size"], step_count)
    names = args.rows or [name for name, row in ROWS.items() if row.mode != "frozen" or not plan["has_gpu"]]

    print(f"{describe_cpu()}. Training on {plan['device']}, in {plan['dtype']}, at a batch of {plan['batch_size']}.")
    print_header("", "images/s", "speed-up", "waiting for input", "warm-up s", "peak MB")
    baseline_rate, failed_names = None, []
    for name in sorted(names, key=lambda name: name != BASELINE):
        row = ROWS[name]
        job = plan | {
            "mode": row.mode,
            "settings": values | {"architecture": row.architecture},
            "min_size": row.min_size,
            "thread_count": row.thread_count or get_cpu_count(),
            "step_count": step_count,
            "seconds": args.seconds,
        }
        try:
            result, peak_megabytes = run_worker(job | (torchvision_input if row.mode == "torchvision" else {}), args)
        except ProcessError as error:  # the other rows are still useful
            print(error, file=sys.stderr, flush=True)
            print_row(row.title, "failed", "", "", "", "")
            failed_names.append(name)
            continue
        rate = result["image_count"] / result["seconds"]
        baseline_rate = rate if name == BASELINE else baseline_rate
        trains = row.mode != "input"
        print_row(
            row.title,
            f"{rate:.2f}",
            f"{rate / baseline_rate:.2f}x" if baseline_rate and trains else "",
            f"{result['input_seconds'] / result['seconds']:.0%}" if trains else "",
            f"{result['warm_up_seconds']:.0f}",
            f"{peak_megabytes:.0f}",
        )
    if failed_names:
        sys.exit(f"These rows failed: {', '.join(failed_names)}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="A dataset. The images of all its splits are used.")
    parser.add_argument("--rows", nargs="+", choices=ROWS, help="[all; with a GPU, all but the frozen ones]")
    parser.add_argument("--batch-size", type=parse_count, help="For every row. [train.py's default on this device]")
    parser.add_argument("--seconds", type=float, default=10, help="Time each row for at least this long. [10]")
    parser.add_argument(
        "--steps", type=parse_count, help=f"Distinct batches. [{GPU_STEP_COUNT} with a GPU, else {CPU_STEP_COUNT}]"
    )
    parser.add_argument("--timeout", type=float, default=600, help="Seconds after which a row is killed. [600]")
    parser.add_argument("--config", type=Path, help="A TOML file of settings, such as mixed_precision = false.")
    parser.add_argument("--torch-python", metavar="PATH", help="The interpreter for the torchvision rows. [this one]")
    run_benchmark(parser.parse_args(argv))


if __name__ == "__main__":
    sys.exit(run_command(main))
