"""Prints a model's speed and mAP at each --min-size, on the default engine. Use an idle machine."""

import argparse
import sys
import time

from benchmarks.common import describe_cpu, parse_count, print_header, print_row
from benchmarks.samples import add_data_arguments, load_scoring_samples
from benchmarks.workloads import CPU_WARM_UP_COUNT
from frcnn import FRCNN
from utils.commands.common import run_command
from utils.evaluation.metrics import SCORING_CONFIDENCE, compute_class_metrics, compute_map
from utils.evaluation.result import AP_PROTOCOL_NAMES

DEFAULT_SCALES = (1 / 2, 2 / 3, 5 / 6, 1, 4 / 3)  # of the model's own min_size


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_data_arguments(parser)
    parser.add_argument("--model", default="c4", help="[c4]")
    parser.add_argument("--min-size", nargs="+", type=parse_count, help="[five, from 1/2 to 4/3 of the model's own]")
    args = parser.parse_args(argv)
    detector = FRCNN(args.model)
    samples, default_size = load_scoring_samples(args, [detector]), detector.config.min_size
    paths = [sample.image for sample in samples]

    print(f"{args.model} on {len(samples)} images of {args.data}; {describe_cpu()}")
    print_header("`--min-size`", "seconds an image", *(f"mAP, {name}" for name in AP_PROTOCOL_NAMES.values()))
    for min_size in args.min_size or [round(scale * default_size) for scale in DEFAULT_SCALES]:
        detector = FRCNN(args.model, min_size=min_size, confidence=SCORING_CONFIDENCE)
        detector.engine(paths)
        list(detector.detect_many(paths[:CPU_WARM_UP_COUNT]))
        start_time = time.perf_counter()
        detections = list(detector.detect_many(paths))
        seconds = (time.perf_counter() - start_time) / len(paths)
        class_metrics = compute_class_metrics(samples, detections)
        maps = (f"{compute_map(class_metrics, protocol):.1f}" for protocol in AP_PROTOCOL_NAMES)
        print_row(f"{min_size} (default)" if min_size == default_size else min_size, f"{seconds:.3f}", *maps)


if __name__ == "__main__":
    sys.exit(run_command(main))
