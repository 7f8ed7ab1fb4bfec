"""Times prediction with each model, beside torchvision's, and prints a Markdown table. Use an idle machine.

Each cell is a process of its own, and gives its seconds and its peak memory. Commands include their start-up.
torchvision's models have random weights: R50-FPN runs at c4's 600 pixels and 300 proposals, and MobileNetV3 at its
defaults.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.common import (
    ProcessError,
    describe_cpu,
    parse_count,
    print_header,
    print_row,
    run_python,
    run_script,
    run_torchvision_job,
)
from benchmarks.inputs import InputFactory
from benchmarks.workloads import count_warm_up_items
from utils.commands.common import run_command
from utils.devices import get_cpu_count, get_gpu_names, has_gpu
from utils.weights.load import BUNDLED_MODELS, resolve_model_path

LARGE_SIZE, TILED_SIZE = (6000, 4000), (2400, 1600)
CROWDED_IMAGE_COUNT, GRAPH_IMAGE_COUNT, ANNOTATION_COUNT = 10, 3, 5000
TORCHVISION_OPTIONS: dict[str, dict[str, int]] = {
    "fasterrcnn_resnet50_fpn": {"min_size": 600, "rpn_post_nms_top_n_test": 300},  # as c4
    "fasterrcnn_mobilenet_v3_large_fpn": {},
}
API_PROGRAM = "import sys; from frcnn import FRCNN; FRCNN(sys.argv[1]).detect(sys.argv[2])"


@dataclass(frozen=True)
class Measurement:
    seconds: float
    peak_megabytes: float


Row = tuple[str, Callable[[str], Measurement]]
"""A title, and the function that measures it for a model."""


class SpeedBenchmark:
    """Each `list_*_rows` method is a section. All processes share an ONNX cache that starts empty."""

    def __init__(self, inputs: InputFactory, args: argparse.Namespace) -> None:
        self.inputs, self.args = inputs, args
        self.environment = self.create_cache_environment()
        self.images, self.image = inputs.copy_images(args.images), inputs.copy_images(1) / "00000.jpg"

    def create_cache_environment(self) -> dict[str, str]:
        return {"FRCNN_CACHE": str(self.inputs.create_directory())}

    def time_workload(self, name: str, directory: Path, model: str | None, **settings: Any) -> Measurement:
        settings_json = json.dumps(settings | ({"model": model} if model else {}))
        process = run_python("-m", "benchmarks.workloads", name, directory, settings_json, environment=self.environment)
        return Measurement(float(process.stdout.splitlines()[-1]), process.peak_megabytes)

    def time_torchvision(self, model: str) -> Measurement:
        paths = sorted(map(str, self.images.glob("*.jpg")))
        job = {
            "mode": "prediction",
            "model": model,
            "options": TORCHVISION_OPTIONS[model],
            "paths": paths,
            "warm_up_count": count_warm_up_items(len(paths)),
            "has_gpu": has_gpu(),
            "thread_count": get_cpu_count(),
        }
        result, peak_megabytes = run_torchvision_job(job, self.args.torch_python)
        return Measurement(result["seconds"] / result["image_count"], peak_megabytes)

    def time_command(
        self, name: str, arguments: list[object], model: str, item_count: int = 1, empty_cache: bool = False
    ) -> Measurement:
        environment = self.create_cache_environment() if empty_cache else self.environment
        output_directory = self.inputs.create_directory()
        process = run_script(name, *arguments, "--model", model, "--out", output_directory, environment=environment)
        return Measurement(process.seconds / item_count, process.peak_megabytes)

    def time_api_program(self, model: str) -> Measurement:
        process = run_python("-c", API_PROGRAM, model, self.image, environment=self.environment)
        return Measurement(process.seconds, process.peak_megabytes)

    def list_engine_rows(self) -> Iterator[Row]:
        time_detect_many = partial(self.time_workload, "detect_many", self.images)
        yield "default engine, `detect_many`, an image", time_detect_many
        yield "default engine, `detect`, an image", partial(self.time_workload, "detect", self.images)
        other_engine = "onnx" if has_gpu() else "tensorflow"
        yield f'`engine="{other_engine}"`, `detect_many`, an image', partial(time_detect_many, engine=other_engine)

    def list_startup_rows(self) -> Iterator[Row]:
        time_predict = partial(self.time_command, "predict", [self.image])
        yield "`predict.py` on one image, with an empty cache", partial(time_predict, empty_cache=True)
        yield "`predict.py` on one image", time_predict
        yield "a program that imports `FRCNN` and detects in one image", self.time_api_program
        yield "`predict.py --help`", partial(self.time_command, "predict", ["--help"])

    def list_file_rows(self) -> Iterator[Row]:
        count = self.args.files
        measure = partial(self.time_command, "predict", [self.inputs.copy_images(count)], item_count=count)
        yield f"`predict.py` on {count:,} files, with drawing, an image", measure

    def list_video_rows(self) -> Iterator[Row]:
        count = self.args.frames
        measure = partial(self.time_command, "predict", [self.inputs.encode_video(count)], item_count=count)
        yield f"`predict.py` on {count} frames of 720p video, with encoding, a frame", measure

    def list_crowd_rows(self) -> Iterator[Row]:
        measure = partial(self.time_workload, "detect_many", self.inputs.copy_crowded_images(CROWDED_IMAGE_COUNT))
        yield f"the {CROWDED_IMAGE_COUNT} most crowded images, `detect_many`, an image", measure

    def list_large_image_rows(self) -> Iterator[Row]:
        count = self.args.large_images
        directory = self.inputs.resize_images(count, LARGE_SIZE)
        yield "24 megapixels, `detect_many`, an image", partial(self.time_workload, "detect_many", directory)
        measure = partial(self.time_command, "predict", [directory], item_count=count)
        yield f"24 megapixels, `predict.py` on {count}, with drawing, an image", measure

    def list_tile_rows(self) -> Iterator[Row]:
        measure = partial(self.time_command, "predict", [self.inputs.resize_images(1, TILED_SIZE), "--tile"])
        yield f"`predict.py --tile` on one image of {TILED_SIZE[0]}x{TILED_SIZE[1]}", measure

    def list_evaluation_rows(self) -> Iterator[Row]:
        measure = partial(self.time_command, "evaluate", ["--data", self.images, "--split", "trainval"])
        yield f"`evaluate.py` on {self.args.images} images", measure

    def list_graph_rows(self) -> Iterator[Row]:
        directory = self.inputs.copy_images(GRAPH_IMAGE_COUNT)
        settings: dict[str, Any] = {"engine": "tensorflow", "exact": True, "warm_up_count": GRAPH_IMAGE_COUNT}
        yield "the Keras models, all proposals, an image", partial(self.time_workload, "keras_models", directory)
        yield "the fused graph, all proposals, an image", partial(self.time_workload, "detect", directory, **settings)

    def list_io_rows(self) -> Iterator[Row]:
        yield "drawing and saving, an image", partial(self.time_workload, "drawing", self.images)
        directory = self.inputs.copy_images(ANNOTATION_COUNT)

        def time_annotations(_model: str) -> Measurement:
            measurement = self.time_workload("annotations", directory, None)
            return Measurement(measurement.seconds * ANNOTATION_COUNT, measurement.peak_megabytes)

        yield f"reading {ANNOTATION_COUNT:,} annotations", time_annotations


SECTIONS = {
    "engines": SpeedBenchmark.list_engine_rows,
    "startup": SpeedBenchmark.list_startup_rows,
    "files": SpeedBenchmark.list_file_rows,
    "video": SpeedBenchmark.list_video_rows,
    "crowd": SpeedBenchmark.list_crowd_rows,
    "large": SpeedBenchmark.list_large_image_rows,
    "tiles": SpeedBenchmark.list_tile_rows,
    "evaluate": SpeedBenchmark.list_evaluation_rows,
    "graph": SpeedBenchmark.list_graph_rows,
    "io": SpeedBenchmark.list_io_rows,
}
ALL_SECTIONS = ["torchvision", *SECTIONS]
OPTIONAL_SECTIONS = ("graph", "io")


def measure_cells(measure: Callable[[str], Measurement], model: str) -> list[str]:
    """Return the seconds and the peak megabytes. A failure is reported, because the other rows are still useful."""
    try:
        measurement = measure(model)
    except ProcessError as error:
        print(error, file=sys.stderr)
        return ["failed", ""]
    return [f"{measurement.seconds:.4f}", f"{measurement.peak_megabytes:.0f}"]


def print_tables(benchmark: SpeedBenchmark, sections: list[str], models: list[str]) -> bool:
    """Return whether every measurement succeeded."""
    all_cells = []
    if "torchvision" in sections:
        print_header("torchvision", "seconds an image", "peak MB")
        for name in TORCHVISION_OPTIONS:
            cells = measure_cells(benchmark.time_torchvision, name)
            print_row(f"`{name}`", *cells)
            all_cells += cells
    if own_sections := [name for name in sections if name in SECTIONS]:
        for model in models:  # fills the cache
            benchmark.time_command("predict", [benchmark.image], model)
        print_header("", *(title for model in models for title in (f"{Path(model).stem}, seconds", "peak MB")))
        for section in own_sections:
            for title, measure in SECTIONS[section](benchmark):
                cells = [cell for model in models for cell in measure_cells(measure, model)]
                print_row(title, *cells)
                all_cells += cells
    return "failed" not in all_cells


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="A dataset with the models' classes, such as VOC2007.")
    parser.add_argument("--models", nargs="+", default=list(BUNDLED_MODELS), help="[c4 fpn]")
    parser.add_argument(
        "--sections",
        nargs="+",
        choices=ALL_SECTIONS,
        default=[name for name in ALL_SECTIONS if name not in OPTIONAL_SECTIONS],
        help=f"[all but {' and '.join(OPTIONAL_SECTIONS)}]",
    )
    parser.add_argument("--images", type=parse_count, default=24, help="For each engine, and evaluate.py. [24]")
    parser.add_argument("--files", type=parse_count, default=150, help="For the section of that name. [150]")
    parser.add_argument("--frames", type=parse_count, default=36, help="The video's length. [36]")
    parser.add_argument("--large-images", type=parse_count, default=4, help="Of 24 megapixels. [4]")
    parser.add_argument("--torch-python", metavar="PATH", help="The interpreter for the torchvision rows. [this one]")
    args = parser.parse_args(argv)
    for model in args.models:
        resolve_model_path(model)
    with tempfile.TemporaryDirectory() as directory:
        benchmark = SpeedBenchmark(InputFactory(args.data, Path(directory)), args)
        print(describe_cpu(), *(get_gpu_names() if has_gpu() else ()), sep=", ")
        return 0 if print_tables(benchmark, args.sections, args.models) else 1


if __name__ == "__main__":
    sys.exit(run_command(main))
