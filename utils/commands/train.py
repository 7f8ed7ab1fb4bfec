"""train.py and `FRCNN.train`: start or resume a run."""

import math
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from config import TrainConfig
from utils.commands.common import format_command
from utils.data.dataset import Dataset
from utils.data.load import load_splits
from utils.data.shapes_demo import SIDE, draw_demo_data
from utils.data.splits_format1 import get_format1_training_digests
from utils.data.validation import format_counts, format_issues
from utils.devices import describe_gpu_problem, set_thread_count, start_tensorflow
from utils.errors import UserError
from utils.run_settings import read_run_settings
from utils.settings import Settings, build_settings
from utils.training.initialization import build_initial_checkpoint
from utils.training.progress import Progress
from utils.training.result import TrainingResult
from utils.training.run_directory import RunDirectory
from utils.training.state import TrainingState, read_state

if TYPE_CHECKING:
    from utils.training.distributed import DistributedContext

DEMO_VALUES = {"max_minutes": 1.0, "min_size": SIDE}
BUDGET_SETTINGS = ("max_minutes", "epochs")
SCHEDULE_SETTINGS = (*BUDGET_SETTINGS, "learning_rate", "coarse_until")
RESUMABLE_SETTINGS = ("data", "out", *SCHEDULE_SETTINGS, "cache_dir", "cache_share", "threads")
# The run has made these absolute, or its plan has adjusted them, so the command that started it may not match them.
PATH_SETTINGS = ("classes", "model")
PLANNED_SETTINGS = ("batch_size", "rpn_epochs", "unfreeze_at")


def _connect_devices(settings: TrainConfig) -> DistributedContext:
    set_thread_count(settings.threads)
    start_tensorflow()
    from utils.training.distributed import DistributedContext

    if problem := describe_gpu_problem():
        print(problem)
    return DistributedContext()


def _report_dataset(dataset: Dataset) -> None:
    print(format_counts(dataset), format_issues(dataset.issues, max_per_kind=3), sep="\n")
    if not any((~sample.difficult).any() for sample in dataset.splits["train"]):
        raise UserError(f"{dataset.root}: has no objects to train on, outside its validation and test splits")


def run_training(
    settings: Settings, callbacks: Sequence[Any] = (), start_time: float | None = None, demo: bool = False
) -> TrainingResult:
    """Train in a new run directory.

    Args:
        callbacks: Keras callbacks.
        start_time: the `time.monotonic()` that `max_minutes` counts from. None: now.
        demo: draw a dataset of shapes in the run directory, and train on that.
    """
    start_time = start_time or time.monotonic()
    dataset = None if demo else load_splits(settings.train)
    context = _connect_devices(settings.train)
    with tempfile.TemporaryDirectory() as temporary_directory:  # only the chief has a run directory
        out = settings.train.out if context.is_chief else str(Path(temporary_directory, "run"))
        run = RunDirectory.allocate(out, Path("demo" if demo else settings.train.data))
        with run.lock():
            run.check_unused()
            if dataset is None:
                settings = replace(settings, train=replace(settings.train, data=str(draw_demo_data(run.path / "data"))))
                dataset = load_splits(settings.train)
            return _start_run(dataset, settings, run, context, callbacks, start_time)


def _start_run(
    dataset: Dataset,
    settings: Settings,
    run: RunDirectory,
    context: DistributedContext,
    callbacks: Sequence[Any],
    start_time: float,
) -> TrainingResult:
    from utils.commands.training_session import run_session

    _report_dataset(dataset)
    initialization = build_initial_checkpoint(dataset, settings, context.has_gpu)
    for note in initialization.notes:
        print(note)
    train_settings = replace(settings.train, crop_size=initialization.crop_size)
    try_class_agnostic = "class_agnostic_nms" not in settings.explicit
    state = TrainingState(
        initialization.checkpoint, Progress(), {}, initialization.frozen_class_ids, try_class_agnostic
    )
    return run_session(dataset, state, train_settings, run, context, callbacks, start_time)


def resume_training(values: Mapping[str, Any], preset: str | None, start_time: float) -> TrainingResult | None:
    """Continue the run in `out`, or the latest one, with the `values` of the flags. Return None if it has finished."""
    settings = build_settings(values, preset)
    run = RunDirectory(Path(settings.train.out)) if settings.train.out else RunDirectory.find_latest()
    if not run.settings_path.exists():
        if "data" not in values:
            raise UserError(f"{run.path}: has no run to resume")
        print(f"{run.path} has nothing to resume yet, so the run starts now.")
        return run_training(settings, start_time=start_time)

    saved_values = read_run_settings(run.settings_path)
    _check_unchanged(saved_values, values, run)
    changes = {name: values[name] for name in RESUMABLE_SETTINGS if name in values}
    has_finished = run.result_path.exists()
    new_run_command = format_command("train", "--data", saved_values["data"], "--model", run.model_path)
    if has_finished and not _extends_budget(saved_values, changes):
        print(f"{run.path} has finished. To continue it, give a larger total --max-minutes or --epochs.")
        return None
    if has_finished:
        changes = dict.fromkeys(BUDGET_SETTINGS) | changes
    if run.model_path.exists() and not run.state_path.exists():
        raise UserError(
            f"{run.state_path}: is missing, so the run cannot resume. Start a new one:\n  {new_run_command}"
        )

    settings = build_settings(saved_values | changes)
    context = _connect_devices(settings.train)
    with run.lock() if context.is_chief else nullcontext():
        if not run.state_path.exists():  # it was stopped before its first step
            return _start_run(load_splits(settings.train), settings, run, context, (), start_time)
        state = read_state(run)
        _check_plan_unchanged(saved_values, values, state, run, context)
        if has_finished:
            _reopen(state.progress, settings.train, run)
        return _continue_run(state, settings.train, run, context, start_time)


def _continue_run(
    state: TrainingState, settings: TrainConfig, run: RunDirectory, context: DistributedContext, start_time: float
) -> TrainingResult:
    from utils.commands.training_session import run_session

    trained_images = state.checkpoint.trained_images
    if trained_images is None:
        trained_images = get_format1_training_digests(settings)
        state = replace(state, checkpoint=replace(state.checkpoint, trained_images=trained_images))
    dataset = load_splits(settings, trained_images)
    _report_dataset(dataset)
    if state.checkpoint.classes != dataset.classes:
        raise UserError(f"{settings.data}: its classes are no longer those of {run.path / 'classes.txt'}")
    print(f"Resuming {run.path} after step {state.progress.step}.")
    return run_session(dataset, state, settings, run, context, (), start_time)


def _check_unchanged(saved_values: Mapping[str, Any], values: Mapping[str, Any], run: RunDirectory) -> None:
    saved, requested = (
        asdict(settings.train) | asdict(settings.network)
        for settings in (build_settings(saved_values), build_settings({**saved_values, **values}))
    )
    _check_equal(saved.keys() - {*RESUMABLE_SETTINGS, *PATH_SETTINGS, *PLANNED_SETTINGS}, saved, requested, run)


def _check_plan_unchanged(
    saved_values: Mapping[str, Any],
    values: Mapping[str, Any],
    state: TrainingState,
    run: RunDirectory,
    context: DistributedContext,
) -> None:
    from utils.training.plan import resolve_plan

    saved, requested = (
        asdict(resolve_plan(settings.train, state.checkpoint.config, 1, context, state.frozen_class_ids).settings)
        for settings in (build_settings(saved_values), build_settings({**saved_values, **values}))
    )
    _check_equal(PLANNED_SETTINGS, saved, requested, run)


def _check_equal(
    names: Iterable[str], saved: Mapping[str, Any], requested: Mapping[str, Any], run: RunDirectory
) -> None:
    for name in names:
        if saved[name] != requested[name]:
            raise UserError(
                f"--resume cannot change {name}: {run.settings_path} has {saved[name]!r}, got {requested[name]!r}"
            )


def _extends_budget(saved_values: Mapping[str, Any], changes: Mapping[str, Any]) -> bool:
    return any(float(changes[name]) > (saved_values[name] or 0) for name in BUDGET_SETTINGS if changes.get(name))


def _reopen(progress: Progress, settings: TrainConfig, run: RunDirectory) -> None:
    """Move a finished run back into its schedule, at the point that it has reached of the new budget."""
    if not progress.log:
        return
    epochs, minutes = progress.log[-1]["epoch"], progress.seconds / 60
    fraction = max(epochs / (settings.epochs or math.inf), minutes / (settings.max_minutes or math.inf))
    if fraction >= 1:
        raise UserError(f"{run.path}: has had {epochs:.1f} epochs in {minutes:.1f} minutes; give a larger total")
    progress.completed_fraction, progress.annealing_step = fraction, None
    progress.validation_count = min(progress.validation_count, 1) if settings.max_minutes else progress.validation_count
