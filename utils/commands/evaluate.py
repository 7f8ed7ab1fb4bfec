"""Evaluates models on a dataset: the implementation of evaluate.py and of `FRCNN.evaluate`."""

import json
import sys
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from tqdm.auto import tqdm

from config import TrainConfig
from utils.data.dataset import Sample
from utils.data.validation import format_issues
from utils.detections import Detections
from utils.errors import UserError
from utils.evaluation.error_analysis import analyze_errors
from utils.evaluation.image_selection import (
    ImageSelection,
    is_selection_incomplete,
    map_class_ids,
    relabel_sample,
    select_images,
)
from utils.evaluation.metrics import SCORING_CONFIDENCE, compute_class_metrics, compute_operating_point
from utils.evaluation.result import EvaluationResult, build_comparison_rows, format_comparison
from utils.evaluation.training_images import TrainingImages, recover_training_images
from utils.inference.predictor import Predictor, map_in_parallel
from utils.output_directory import OutputDirectory
from utils.settings import Settings
from utils.tables import format_csv
from utils.visualization.image_grids import draw_errors
from utils.visualization.plots import plot_confusion, plot_precision_recall

SCORES_FILE, ERRORS_FILE, COMPARISON_FILE = "scores.json", "errors.csv", "comparison.csv"
CURVES_FILE, CONFUSION_FILE, ERROR_GRID_FILE = "precision_recall.png", "confusion.png", "mistakes.jpg"
MODEL_FILES = (SCORES_FILE, ERRORS_FILE, CURVES_FILE, CONFUSION_FILE, ERROR_GRID_FILE)
MODEL_DIRECTORY_PREFIX = "model"
MAX_LISTED_CLASSES = 20


def evaluate_model(
    predictor: Predictor, train_config: TrainConfig, split: str | None = None, output_directory: Path | None = None
) -> EvaluationResult:
    """Score a model on the images of `train_config.data` that it did not train on.

    Args:
        predictor: The model. Precision, recall and the errors are those at its confidence.
        train_config: The data settings. Its `classes` selects the classes to score.
        split: train, val, trainval, test, all or a split list's name. None: test, else the data's own val, else all.
            Only train and trainval include the training images.
        output_directory: Where to write `MODEL_FILES`. None: write nothing.
    """
    output = None if output_directory is None else _open_output_directory(output_directory, model_count=1)
    selection, (training_images,) = _select_common_images([predictor], train_config, split)
    result = _score_model(predictor, selection, training_images)
    if output is not None:
        _write_results([result], output)
    return result


def run_evaluation(settings: Settings, models: Sequence[str], split: str | None, output_directory: Path) -> int:
    """Score each of `models` (none: the model of `settings`) on the same images, and print and write the results.

    Returns:
        The exit code: 1 if an image of the split could not be read, else 0.
    """
    all_settings = [replace(settings, predict=replace(settings.predict, model=model)) for model in models] or [settings]
    output = _open_output_directory(output_directory, len(all_settings))
    predictors = [Predictor(model_settings, other_classes_ok=True) for model_settings in all_settings]
    selection, all_training_images = _select_common_images(predictors, settings.train, split)
    results = []
    for training_images in all_training_images:
        predictor = predictors.pop(0)  # so that only one model's engine is in memory
        print(f"Running {predictor.model} on {predictor.engine(sample.image for sample in selection.samples)}")
        results.append(_score_model(predictor, selection, training_images))

    print(results[0] if len(results) == 1 else format_comparison(results))
    _write_results(results, output)
    print(f"The scores, curves, confusion matrix, list of errors and worst errors are in {output_directory}")
    return int(is_selection_incomplete(selection, settings.train))


def _select_common_images(
    predictors: Sequence[Predictor], train_config: TrainConfig, split: str | None
) -> tuple[ImageSelection, list[TrainingImages]]:
    """Select the images that none of the models trained on, and check that each model has something to score."""
    all_training_images = [
        recover_training_images(predictor.model, train_config)
        if predictor.trained_images is None
        else TrainingImages(predictor.trained_images)
        for predictor in predictors
    ]
    trained_digests = frozenset(digest for images in all_training_images for digest in images.digests or ())
    selection = select_images(train_config, split, trained_digests)
    if selection.dataset.issues:
        print(format_issues(selection.dataset.issues, max_per_kind=3), file=sys.stderr)

    data_class_ids = np.concatenate([sample.class_ids[~sample.difficult] for sample in selection.samples])
    for predictor in predictors:
        if not (_map_data_classes(predictor, selection)[data_class_ids] >= 0).any():
            data_classes = [selection.dataset.classes[class_id] for class_id in np.unique(data_class_ids)]
            raise UserError(
                f"{selection.dataset.root}: {selection.split} has no objects of the classes of {predictor.model} "
                f"({_format_names(predictor.settings.only or predictor.classes)}). "
                f"It has: {_format_names(data_classes) or 'no objects'}. See --model"
            )
    return selection, all_training_images


def _map_data_classes(predictor: Predictor, selection: ImageSelection) -> np.ndarray:
    """Return the model's id for each class of the data, or -1 if the predictor never reports that class."""
    class_id_map = map_class_ids(selection.dataset.classes, predictor.classes)
    if predictor.settings.only:
        class_id_map[~np.isin(class_id_map, [predictor.classes.index(name) for name in predictor.settings.only])] = -1
    return class_id_map


def _score_model(predictor: Predictor, selection: ImageSelection, training_images: TrainingImages) -> EvaluationResult:
    dataset, confidence = selection.dataset, predictor.confidence
    class_id_map = _map_data_classes(predictor, selection)
    samples = [relabel_sample(sample, class_id_map) for sample in selection.samples]
    is_labeled = np.any([dataset.count_objects(split) for split in dataset.splits], axis=0)
    labeled_class_ids = set(class_id_map[is_labeled].tolist()) - {-1}

    detections = _detect_samples(predictor, samples)
    class_metrics = compute_class_metrics(samples, detections, labeled_class_ids)

    notes = [training_images.note] if training_images.note else []
    data_class_ids = np.unique(np.concatenate([sample.class_ids for sample in selection.samples]))
    if unknown_classes := [dataset.classes[class_id] for class_id in data_class_ids if class_id_map[class_id] < 0]:
        notes.append(f"Not scored, because {predictor.model} does not detect them: {_format_names(unknown_classes)}")
    unlabeled_counts = Counter(
        image_detections.classes[class_id]
        for image_detections in detections
        for class_id in image_detections.class_ids[image_detections.scores > confidence].tolist()
        if class_id not in labeled_class_ids
    )
    if unlabeled_counts:
        counts = _format_names([f"{name} ({count})" for name, count in unlabeled_counts.most_common()])
        notes.append(f"Not scored, because the data never labels them: {predictor.model}'s detections of {counts}")

    return EvaluationResult(
        model=str(predictor.model),
        data=str(dataset.root),
        split=selection.split,
        image_count=len(samples),
        excluded_training_count=selection.excluded_training_count,
        included_training_count=selection.count_images(training_images.digests or frozenset()),
        training_images_known=training_images.digests is not None,
        class_names=predictor.classes,
        class_metrics=class_metrics,
        operating_point=compute_operating_point(class_metrics, confidence),
        errors=analyze_errors(samples, detections, confidence, labeled_class_ids),
        notes=tuple(notes),
    )


def _detect_samples(predictor: Predictor, samples: Sequence[Sample]) -> list[Detections]:
    """Detect down to `SCORING_CONFIDENCE`, since AP needs the whole precision-recall curve."""
    confidence = min(predictor.confidence, SCORING_CONFIDENCE)
    predictor.engine(sample.image for sample in samples)  # a new int8 model is checked on the first images

    def detect_sample(sample: Sample) -> Detections:
        return predictor.detect_decoded(predictor.load(sample.image), confidence=confidence)

    return list(tqdm(map_in_parallel(detect_sample, samples), total=len(samples), unit="image", leave=False))


def _format_names(names: Collection[str]) -> str:
    omitted_count = len(names) - MAX_LISTED_CLASSES
    return ", ".join(list(names)[:MAX_LISTED_CLASSES]) + (f" and {omitted_count} more" if omitted_count > 0 else "")


def _get_model_directories(model_count: int) -> list[Path]:
    """Return the directory of each model's files, relative to the output directory."""
    if model_count == 1:
        return [Path()]
    return [Path(f"{MODEL_DIRECTORY_PREFIX}{number}") for number in range(1, model_count + 1)]


def _open_output_directory(path: Path, model_count: int) -> OutputDirectory:
    """Refuse to overwrite a user's file now, and not after the models have run."""
    output = OutputDirectory(path)
    for directory in _get_model_directories(model_count):
        for name in MODEL_FILES:
            output.check(directory / name)
    if model_count > 1:
        output.check(SCORES_FILE)
        output.check(COMPARISON_FILE)
    return output


def _write_results(results: Sequence[EvaluationResult], output: OutputDirectory) -> None:
    def write_json(name: Path | str, content: object) -> None:
        with output.write_file(name) as path:
            path.write_bytes(json.dumps(content, indent=1, ensure_ascii=False).encode("utf-8", "backslashreplace"))

    def write_csv(name: Path | str, rows: Sequence[Sequence[object]]) -> None:
        with output.write_file(name) as path:  # Excel needs the byte order mark to read UTF-8
            path.write_bytes(format_csv(rows).encode("utf-8-sig", "backslashreplace"))

    for result, directory in zip(results, _get_model_directories(len(results)), strict=True):
        write_json(directory / SCORES_FILE, result.to_dict())
        write_csv(directory / ERRORS_FILE, result.build_error_rows())
        with output.write_file(directory / CURVES_FILE) as path:
            plot_precision_recall(result.class_metrics, result.class_names, result.confidence, path)
        with output.write_file(directory / CONFUSION_FILE) as path:
            plot_confusion(result.errors.confusion, result.class_names, result.confidence, path)
        with output.write_file(directory / ERROR_GRID_FILE) as path:
            draw_errors(result.errors, result.confidence, path)
    if len(results) > 1:
        write_json(SCORES_FILE, {"models": [result.to_dict() for result in results]})
        write_csv(COMPARISON_FILE, build_comparison_rows(results))
    output.remove_stale_outputs(_is_evaluation_output)
    for locked_path, fallback_path in output.fallback_paths.items():
        print(f"{locked_path} is open in another program, so its new content is in {fallback_path}", file=sys.stderr)


def _is_evaluation_output(relative_path: Path) -> bool:
    if relative_path.parent != Path() and not str(relative_path.parent).removeprefix(MODEL_DIRECTORY_PREFIX).isdigit():
        return False
    return relative_path.name in (*MODEL_FILES, COMPARISON_FILE)
