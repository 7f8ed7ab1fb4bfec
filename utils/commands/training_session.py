"""Assembles a trainer and its callbacks, runs it, and reports. Import it after `start_tensorflow`."""

import shutil
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from config import TrainConfig
from utils.commands.common import defer_interrupt, format_command
from utils.commands.training_report import FinalReport, ProgressBarCallback
from utils.data.dataset import Dataset
from utils.data.validation import format_counts, format_issues
from utils.errors import UserError
from utils.files import FileLockedError, write_text
from utils.training.callbacks import LogCallback, StateCallback, ValidationCallback
from utils.training.distributed import DistributedContext
from utils.training.keras_callbacks import KerasCallbackAdapter
from utils.training.plan import TrainingPlan, resolve_plan
from utils.training.result import TrainingResult
from utils.training.run_directory import RunDirectory
from utils.training.state import TrainingState
from utils.training.trainer import Callback, Trainer
from utils.visualization.image_grids import draw_predictions, draw_samples
from utils.weights.checkpoint import Checkpoint

DEFAULT_CONFIDENCE = 0.5


def run_session(
    dataset: Dataset,
    state: TrainingState,
    settings: TrainConfig,
    run: RunDirectory,
    context: DistributedContext,
    keras_callbacks: Sequence[Any],
    start_time: float,
) -> TrainingResult:
    """Train from `state` to the end of the schedule. At Ctrl-C, save and raise KeyboardInterrupt."""
    samples, validation_samples, split_name = dataset.splits["train"], dataset.splits["val"], "validation"
    if not any((~sample.difficult).any() for sample in validation_samples):
        print("No objects can be held out, so validation uses the training images.")
        validation_samples, split_name = samples, "training"
    trained_images = (state.checkpoint.trained_images or frozenset()) | {sample.digest for sample in samples}
    state = replace(state, checkpoint=replace(state.checkpoint, trained_images=trained_images))
    plan = resolve_plan(settings, state.checkpoint.config, len(samples), context, state.frozen_class_ids)
    _check_workers_agree(state, plan, context)
    print(f"Training on {context}, in {plan.dtype}" + (f", into {run.path}" if context.is_chief else ""))
    if context.is_chief:
        _initialize_run_directory(run, dataset, plan.settings, state.checkpoint)

    validation = ValidationCallback(validation_samples, run, bool(keras_callbacks), state.try_class_agnostic)
    with ExitStack() as stack:
        cache_directory = Path(settings.cache_dir or run.cache_directory)
        if not context.is_chief:
            cache_directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        trainer = Trainer(samples, state, plan, context, cache_directory, start_time)
        callbacks: list[Callback] = [validation]
        if keras_callbacks:
            callbacks.append(KerasCallbackAdapter(keras_callbacks, trainer))
        if context.is_chief:
            progress_bar = ProgressBarCallback()
            stack.callback(progress_bar.close)
            callbacks += [LogCallback(run), StateCallback(run, state), progress_bar]
        try:
            trainer.train(callbacks, stack.enter_context(defer_interrupt()))
        except KeyboardInterrupt:
            stack.close()
            print(f"Stopped. To continue:\n  {format_command('train', '--resume', '--out', run.path)}")
            raise

    metrics = validation.final_metrics
    if metrics is not None:
        shutil.rmtree(run.cache_directory, ignore_errors=True)
        checkpoint = validation.final_checkpoint
        confidence = checkpoint.calibration.confidence or DEFAULT_CONFIDENCE
        with suppress(FileLockedError):
            draw_predictions(metrics.samples, metrics.detections, confidence, run.path / "predictions.jpg")
        report = FinalReport(trainer, run, checkpoint, metrics, split_name, time.monotonic() - trainer.start_time)
        write_text(run.result_path, report.format_score() + "\n")
        print(*report.format_lines(confidence), sep="\n")
    return TrainingResult(run.path, run.model_path, metrics.all_point if metrics else None, state.progress.log)


def _check_workers_agree(state: TrainingState, plan: TrainingPlan, context: DistributedContext) -> None:
    checkpoint, settings = state.checkpoint, plan.settings
    local_settings = dict.fromkeys(("out", "classes", "model", "cache_dir", "threads"))
    shared_settings = replace(settings, data="", **local_settings)  # type: ignore[arg-type]
    images = sorted(checkpoint.trained_images or ())
    if not context.is_same_on_all_workers(repr((checkpoint.config, shared_settings, images, state.progress.step))):
        raise UserError(
            "TF_CONFIG: every machine needs the same settings and training images, and to resume, state.npz"
        )


def _initialize_run_directory(
    run: RunDirectory, dataset: Dataset, settings: TrainConfig, checkpoint: Checkpoint
) -> None:
    absolute_paths: dict[str, Any] = {
        name: str(Path(path).resolve())
        for name in ("data", "classes", "model")
        if (path := getattr(settings, name)) and Path(path).exists()
    }
    run.initialize(replace(settings, out=None, **absolute_paths), checkpoint.config, checkpoint.classes)
    run.result_path.unlink(missing_ok=True)
    write_text(run.path / "data_check.txt", f"{format_counts(dataset)}\n{format_issues(dataset.issues)}\n")
    with suppress(FileLockedError):
        draw_samples(dataset, run.path / "samples.jpg")
