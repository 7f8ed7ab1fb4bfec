"""Fine-tunes on each dataset with default settings, scores the result, and prints a Markdown row. Use an idle machine.

    python -m benchmarks.fine_tuning bccd=data/bccd:10 raccoon=data/raccoon:5

The wall time and the peak memory are those of train.py, start-up included. F1 is at the model's default confidence.
"""

import argparse
import csv
import json
import re
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.common import ProcessError, allocate_output_directory, describe_cpu, print_header, print_row, run_script
from utils.commands.common import run_command
from utils.files import read_text, write_text

COLUMNS = ("dataset", "minutes", "wall time, s", "peak MB", "epochs", "scored on", "all-point mAP", "F1", "confidence")


@dataclass(frozen=True)
class Entry:
    name: str
    data: Path
    minutes: float


def parse_entry(text: str) -> Entry:
    """The argparse type of NAME=DIR:MINUTES. NAME becomes part of a directory's name."""
    match = re.fullmatch(r"(\w[\w .-]*)=(.+):(\d*\.?\d+)", text)
    if not match or not float(match[3]):
        raise argparse.ArgumentTypeError(f"expected NAME=DIR:MINUTES, such as bccd=data/bccd:10, got {text!r}")
    data = Path(match[2]).expanduser()
    if not data.exists():
        raise argparse.ArgumentTypeError(f"{data}: no such file or directory")
    return Entry(match[1], data, float(match[3]))


def measure_entry(entry: Entry, model: str | None, split: str | None, output_directory: Path) -> list[str]:
    """Train and evaluate, keep what both printed beside the run directory, and return the cells after "minutes"."""
    run_name = f"{entry.name}-{entry.minutes:g}min"
    run_directory, log_path = output_directory / run_name, output_directory / f"{run_name}.log"
    model_flags, split_flags = ["--model", model] if model else [], ["--split", split] if split else []
    training = run_script(
        "train", "--data", entry.data, "--out", run_directory, "--max-minutes", entry.minutes, *model_flags
    )
    write_text(log_path, training.stdout)
    scores_directory = run_directory / "evaluation"
    evaluation = run_script(
        "evaluate", "--data", entry.data, "--model", run_directory, "--out", scores_directory, *split_flags
    )
    write_text(log_path, training.stdout + evaluation.stdout)
    scores = json.loads(read_text(scores_directory / "scores.json"))
    *_, last_log_row = csv.DictReader(read_text(run_directory / "log.csv").splitlines())
    return [
        f"{training.seconds:.0f}",
        f"{training.peak_megabytes:.0f}",
        f"{float(last_log_row['epoch']):.1f}",
        f"{scores['split']}, {scores['images']} images",
        f"{scores['mAP']['all_point']:.1f}",
        f"{100 * scores['f1']:.1f}",
        f"{scores['confidence']:g}",
    ]


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("entries", nargs="+", type=parse_entry, metavar="NAME=DIR:MINUTES")
    parser.add_argument("--model", help="The initial model. [train.py's default]")
    parser.add_argument("--minutes", type=float, help="Replaces the MINUTES of every entry.")
    parser.add_argument("--split", help="The split to score. [evaluate.py's default]")
    parser.add_argument("--out", type=Path, help="For the run directories. [a new directory in runs/]")
    args = parser.parse_args(argv)
    output_directory = allocate_output_directory(args.out, "fine-tuning")
    print(f"From {args.model or 'the default model'}, on {describe_cpu()}. The runs are in {output_directory}")
    print_header(*COLUMNS)
    exit_code = 0
    for entry in args.entries:
        entry = entry if args.minutes is None else replace(entry, minutes=args.minutes)
        try:
            cells = measure_entry(entry, args.model, args.split, output_directory)
        except ProcessError as error:  # the other rows are still useful
            print(error, file=sys.stderr)
            cells, exit_code = ["failed"], 1
        print_row(entry.name, f"{entry.minutes:g}", *cells)
    return exit_code


if __name__ == "__main__":
    sys.exit(run_command(main))
