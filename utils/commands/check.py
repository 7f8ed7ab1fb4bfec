"""`train.py --check`: report what training would read from a dataset."""

import json
from pathlib import Path

from utils.data.dataset import UNREADABLE, Dataset, Sample
from utils.data.load import load_splits
from utils.data.splits import STANDARD_SPLITS
from utils.data.validation import format_counts, format_issues
from utils.files import write_text
from utils.output_directory import OutputDirectory
from utils.settings import Settings
from utils.visualization.image_grids import draw_samples

DEFAULT_OUTPUT_DIRECTORY = Path("runs/check")


def run_check(settings: Settings) -> int:
    """Print the data report, and write samples.jpg and dataset.json. Return 1 if a file is unreadable, else 0."""
    output_directory = OutputDirectory(Path(settings.train.out or DEFAULT_OUTPUT_DIRECTORY))
    dataset = load_splits(settings.train)
    print(format_counts(dataset), format_issues(dataset.issues), sep="\n")
    json_path = output_directory.register_output("dataset.json")
    sheet_path = output_directory.register_output("samples.jpg")
    write_text(json_path, _format_dataset_json(dataset))
    draw_samples(dataset, sheet_path)
    print(f"Check the boxes in {sheet_path}. Every image and object is listed in {json_path}")
    return int(any(issue.kind == UNREADABLE for issue in dataset.issues))


def _format_dataset_json(dataset: Dataset) -> str:
    """Return a JSON array with one image on each line."""
    standard_samples = {sample for split in STANDARD_SPLITS for sample in dataset.splits[split]}
    rows = [
        json.dumps(_serialize_sample(sample, split, dataset.classes), ensure_ascii=False)
        for split, samples in dataset.splits.items()
        for sample in sorted(samples, key=lambda sample: sample.image)
        if split in STANDARD_SPLITS or sample not in standard_samples
    ]
    return "[\n" + ",\n".join(rows) + "\n]\n"


def _serialize_sample(sample: Sample, split: str, classes: tuple[str, ...]) -> dict[str, object]:
    objects = [
        {"label": classes[class_id], "box": [round(value, 3) for value in box], "difficult": difficult}
        for class_id, box, difficult in zip(
            sample.class_ids.tolist(), sample.boxes.tolist(), sample.difficult.tolist(), strict=True
        )
    ]
    return {
        "image": str(sample.image),
        "split": split,
        "width": sample.width,
        "height": sample.height,
        "objects": objects,
    }
