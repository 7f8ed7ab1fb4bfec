"""Validation of a dataset's image files, and the text of the data report."""

from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from utils.data.dataset import UNREADABLE, Dataset, Sample, ValidationIssue
from utils.data.file_index import format_error
from utils.devices import get_cpu_count
from utils.errors import UserError
from utils.images import load_image
from utils.tables import format_table


def drop_corrupt_images(dataset: Dataset) -> Dataset:
    """Decode and hash every image on all cores, and replace the samples that fail with issues."""
    samples = list(dict.fromkeys(sample for split in dataset.splits.values() for sample in split))
    with ThreadPoolExecutor(get_cpu_count()) as executor:
        errors = dict(zip(samples, executor.map(_find_decoding_error, samples), strict=True))
    splits = {name: [sample for sample in split if not errors[sample]] for name, split in dataset.splits.items()}
    issues = [
        ValidationIssue(UNREADABLE, sample.image, error, sample.image) for sample, error in errors.items() if error
    ]
    return replace(dataset, splits=splits, issues=dataset.issues + issues)


def _find_decoding_error(sample: Sample) -> str | None:
    try:
        load_image(sample.image, short_side=1)
    except UserError as error:
        return format_error(error, sample.image)
    _ = sample.digest  # Cache the digest in this thread, while the file is in the page cache.
    return None


def format_counts(dataset: Dataset) -> str:
    """Return a table of the image and object counts of each split, and the classes that train or val lacks."""
    splits = {name: samples for name, samples in dataset.splits.items() if samples}
    counts = {name: dataset.count_objects(name) for name in dataset.splits}
    rows: list[list[object]] = [
        ["", *splits],
        ["images", *map(len, splits.values())],
        ["images with no objects", *(sum(not len(sample.boxes) for sample in split) for split in splits.values())],
        *([label, *(counts[name][index] for name in splits)] for index, label in enumerate(dataset.classes)),
    ]
    lines = [f"{dataset.root}: {dataset.format}", format_table(rows)]
    for split, consequence in (("train", "cannot be learned"), ("val", "will not be validated")):
        if missing := [name for name, count in zip(dataset.classes, counts[split], strict=True) if not count]:
            lines.append(f"No {split} objects, so these classes {consequence}: {', '.join(missing)}")
    return "\n".join(lines)


def format_issues(issues: list[ValidationIssue], max_per_kind: int | None = None) -> str:
    """Return `issues` grouped by kind, listing at most `max_per_kind` files of each kind (None: all)."""
    entries_by_kind = defaultdict(list)
    for issue in issues:
        entries_by_kind[issue.kind].append(f"    {issue.file}" + (f": {issue.detail}" if issue.detail else ""))
    lines = []
    for kind, entries in entries_by_kind.items():
        lines += [f"{len(entries)} x {kind}", *entries[:max_per_kind]]
        if max_per_kind is not None and len(entries) > max_per_kind:
            lines.append(f"    and {len(entries) - max_per_kind} more, which train.py --check lists")
    return "\n".join(lines) or "No issues found."
