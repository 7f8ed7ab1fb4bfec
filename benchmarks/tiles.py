"""Shows what --tile gains: labeled images are pasted into large mosaics, which are scored with and without it."""

import argparse
import sys
import time
from collections.abc import Sequence
from itertools import batched
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.common import describe_cpu, parse_count, print_header, print_row
from benchmarks.samples import add_data_arguments, load_scoring_samples
from frcnn import FRCNN
from utils.commands.common import run_command
from utils.data.dataset import Sample
from utils.evaluation.metrics import SCORING_CONFIDENCE, compute_class_metrics, compute_map
from utils.images import load_image


def build_mosaic(samples: Sequence[Sample], column_count: int) -> tuple[Image.Image, Sample]:
    """Paste the images at their own sizes into a grid of square cells, and return it with its ground truth."""
    cell_size = max(max(sample.width, sample.height) for sample in samples)
    canvas, boxes = Image.new("RGB", (cell_size * column_count, cell_size * column_count), "gray"), []
    for index, sample in enumerate(samples):
        row, column = divmod(index, column_count)
        corner = column * cell_size, row * cell_size
        canvas.paste(load_image(sample.image).image, corner)
        boxes.append(sample.boxes + np.tile(corner, 2))
    class_ids = np.concatenate([sample.class_ids for sample in samples])
    difficult = np.concatenate([sample.difficult for sample in samples])
    return canvas, Sample(Path(), *canvas.size, np.concatenate(boxes), class_ids, difficult)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_data_arguments(parser)
    parser.add_argument("--model", default="c4", help="[c4]")
    parser.add_argument("--mosaics", type=parse_count, default=2, help="Unless --max-images is given. [2]")
    parser.add_argument("--columns", type=parse_count, default=6, help="Images along each side of a mosaic. [6]")
    parser.add_argument("--tile", type=parse_count, default=800, help="[800]")
    args = parser.parse_args(argv)
    args.max_images = args.max_images or args.mosaics * args.columns**2
    samples = load_scoring_samples(args, [FRCNN(args.model)])
    groups = batched(samples, args.columns**2, strict=False)
    images, mosaic_samples = zip(*(build_mosaic(group, args.columns) for group in groups), strict=True)

    print(f"{args.model} on {len(images)} mosaics of {images[0].width} pixels a side; {describe_cpu()}")
    print_header("`--tile`", "seconds a mosaic", "mAP, 11-point", "mAP, all-point")
    for tile in (None, args.tile):
        detector = FRCNN(args.model, confidence=SCORING_CONFIDENCE, tile=tile)
        detector.engine(sample.image for sample in samples)
        start_time = time.perf_counter()
        detections = list(detector.detect_many(images))
        seconds = (time.perf_counter() - start_time) / len(images)
        class_metrics = compute_class_metrics(mosaic_samples, detections)
        maps = (f"{compute_map(class_metrics, protocol):.1f}" for protocol in ("voc07", "all_point"))
        print_row(tile or "none", f"{seconds:.2f}", *maps)


if __name__ == "__main__":
    sys.exit(run_command(main))
