"""The callbacks that write a run directory: validation with the best checkpoint, the log, and the state."""

import math
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import tensorflow as tf

from nets.frcnn import assign_weights
from utils.data.dataset import Sample
from utils.files import FileLockedError
from utils.training.calibration import calibrate_thresholds, measure_activation_ranges
from utils.training.run_directory import RunDirectory
from utils.training.schedule import Phase
from utils.training.state import TrainingState, write_state
from utils.training.trainer import Callback, Trainer
from utils.training.validation import RawPredictions, Scorer, ValidationMetrics, Validator
from utils.visualization.plots import plot_training
from utils.weights.checkpoint import Calibration, Checkpoint, read_checkpoint, write_checkpoint

MAX_PERIODIC_IMAGES, MIN_PERIODIC_IMAGES = 200, 16
MAX_FINAL_IMAGES, MIN_FINAL_IMAGES = 1000, 24
MAX_RANGE_IMAGES, MIN_RANGE_IMAGES = 24, 8
TIMING_IMAGE_COUNT = 3
MIN_VALIDATION_INTERVAL = 50  # steps
VALIDATION_OBJECTNESS_THRESHOLD = 0.02
# Fractions of `max_minutes`.
PERIODIC_TIME_FRACTION, FINAL_TIME_FRACTION, RANGE_TIME_FRACTION, SAVING_TIME_FRACTION = 0.005, 0.05, 0.003, 0.005
FIXED_FINALIZATION_SECONDS = 15  # tracing, saving and drawing
FINALIZATION_FACTOR = 2  # on the time of the predictions, for the validation loss, the ranges and the scoring
MAX_SAVING_INTERVAL = 120  # seconds


def _strip_calibration(checkpoint: Checkpoint) -> Checkpoint:
    """The initial model's thresholds and ranges do not hold for weights that have trained since."""
    return replace(checkpoint, calibration=Calibration(objectness_threshold=VALIDATION_OBJECTNESS_THRESHOLD))


class ValidationCallback(Callback):
    """Validates periodically on the chief, keeps the best weights in best.h5, and calibrates them at the end.

    Args:
        every_epoch: validate at the end of every epoch, whatever the schedule says.
        try_class_agnostic: let calibration turn on `class_agnostic_nms`.
    """

    def __init__(
        self, samples: Sequence[Sample], run: RunDirectory, every_epoch: bool, try_class_agnostic: bool
    ) -> None:
        self.samples = [samples[index] for index in np.random.default_rng(0).permutation(len(samples))]
        self.run, self.every_epoch, self.try_class_agnostic = run, every_epoch, try_class_agnostic
        self.final_metrics: ValidationMetrics | None = None
        self.validator: Validator | None = None
        self.is_latest_best = False
        self.final_predictions: list[RawPredictions] = []  # of the first `samples`, by the weights to calibrate
        self.seconds_per_image, self.is_timed = 0.5, False

    def on_phase_begin(self, trainer: Trainer, phase: Phase) -> None:
        self.max_seconds = 60 * (trainer.plan.settings.max_minutes or math.inf)
        if self.validator is None or phase.frozen != self.frozen:
            self._build_validator(trainer, phase.frozen)
        # A costly head validates first at the end of a short run, so the time to leave for that is measured here.
        is_time_limited = trainer.plan.settings.max_minutes and trainer.context.is_chief
        if is_time_limited and trainer.plan.has_costly_head and not phase.rpn_only and not self.is_timed:
            with trainer.measure_time("validation"):
                self._predict_timed(self.samples[:TIMING_IMAGE_COUNT], math.inf)

    def _build_validator(self, trainer: Trainer, frozen: bool) -> Validator:
        detector = trainer.train_step.build_detector(frozen, objectness_threshold=VALIDATION_OBJECTNESS_THRESHOLD)
        batch_size = trainer.plan.batch_size // trainer.context.replica_count if trainer.context.has_gpu else 1
        self.validator, self.frozen = Validator(detector, trainer.build_loader(frozen).collator, batch_size), frozen
        labeled_class_ids = np.unique(np.concatenate([sample.class_ids for sample in trainer.samples])).tolist()
        self.scorer = Scorer(detector.config, trainer.train_step.classes, labeled_class_ids)
        return self.validator

    def get_finalization_seconds(self) -> float:
        """The last validation and the calibration predict each image once between them."""
        bounds = np.minimum([MIN_FINAL_IMAGES, MAX_FINAL_IMAGES], len(self.samples)) * self.seconds_per_image
        prediction_seconds = np.clip((PERIODIC_TIME_FRACTION + FINAL_TIME_FRACTION) * self.max_seconds, *bounds)
        return FIXED_FINALIZATION_SECONDS + float(prediction_seconds) + RANGE_TIME_FRACTION * self.max_seconds

    def _predict_timed(self, samples: Sequence[Sample], timeout: float) -> list[RawPredictions]:
        """`predict_raw`. The first call also measures `seconds_per_image`."""
        assert self.validator is not None
        if not self.is_timed:
            self.validator.predict_raw(samples[:1])  # traces the graph, outside the timing
        start_time = time.monotonic()
        predictions = self.validator.predict_raw(samples, timeout, MIN_PERIODIC_IMAGES)
        if not self.is_timed:
            self.seconds_per_image = FINALIZATION_FACTOR * (time.monotonic() - start_time) / len(predictions)
            self.is_timed = True
        return predictions

    def on_step_end(self, trainer: Trainer, losses: dict[str, tf.Tensor]) -> None:
        schedule, progress = trainer.schedule, trainer.progress
        if trainer.phase.rpn_only or (trainer.is_interrupted and schedule.get_phase()):
            return
        if self.every_epoch:
            is_due = int(schedule.epoch) > int((progress.step - 1) / schedule.steps_per_epoch)
        else:
            image_count = min(len(self.samples), MAX_PERIODIC_IMAGES)
            is_due = schedule.is_validation_due(max(MIN_VALIDATION_INTERVAL, 4 * image_count / trainer.plan.batch_size))
        if is_due or schedule.get_phase() is None:
            trainer.log_losses()
            with trainer.measure_time("validation"):
                score = self._validate(trainer) if trainer.context.is_chief else 0.0
            schedule.record_validation(trainer.context.broadcast_from_chief(score)[0])

    def _validate(self, trainer: Trainer) -> float:
        assert self.validator is not None
        progress, image_count = trainer.progress, trainer.progress.validation_image_count
        loss = self.validator.compute_loss(self.samples)
        # The first validation finds how many images there is time for, and the later ones use the same.
        timeout = math.inf if image_count else PERIODIC_TIME_FRACTION * self.max_seconds
        predictions = self._predict_timed(self.samples[: image_count or MAX_PERIODIC_IMAGES], timeout)
        metrics = self.scorer.score(predictions)
        progress.validation_image_count = len(predictions)
        progress.log[-1] |= {"val_loss": loss, "val_map": metrics.all_point}
        # Later weights have seen more images, so they win unless they are worse by more than the sampling noise.
        noise = 50 / math.sqrt(max(metrics.object_count, 1))
        self.is_latest_best = metrics.selection_metric >= progress.best_score - noise
        if self.is_latest_best:
            write_checkpoint(_strip_calibration(trainer.snapshot_checkpoint()), self.run.model_path)
            # `every_epoch` is for Keras callbacks, which may still change the weights.
            if trainer.schedule.get_phase() is None and not self.every_epoch:
                self.final_predictions = predictions
        return metrics.selection_metric

    def on_train_end(self, trainer: Trainer) -> None:
        if trainer.context.is_chief:
            with trainer.measure_time("validation"):
                self._calibrate(trainer)

    def _calibrate(self, trainer: Trainer) -> None:
        self.max_seconds = 60 * (trainer.plan.settings.max_minutes or math.inf)
        validator = self.validator or self._build_validator(trainer, trainer.progress.unfreeze_step is None)
        if not (self.is_latest_best or trainer.has_final_weights):
            assign_weights(trainer.train_step.model_all, read_checkpoint(self.run.model_path).weights)
        checkpoint = trainer.snapshot_checkpoint()
        timeout, reused_count = FINAL_TIME_FRACTION * self.max_seconds, len(self.final_predictions)
        predictions = self.final_predictions + validator.predict_raw(
            self.samples[reused_count:MAX_FINAL_IMAGES], timeout, MIN_FINAL_IMAGES - reused_count
        )
        if trainer.plan.frozen_class_ids:  # the initial thresholds suit the frozen classes, and no activation changed
            calibration = checkpoint.calibration
            threshold, exponent = calibration.objectness_threshold or 0.0, calibration.objectness_exponent
            metrics = self.scorer.score(predictions, calibration.nms_iou, threshold, exponent)
        else:
            checkpoint, metrics = calibrate_thresholds(checkpoint, predictions, self.scorer, self.try_class_agnostic)
        if not trainer.plan.frozen_class_ids or checkpoint.calibration.objectness_threshold is None:
            checkpoint = self._measure_ranges(checkpoint, validator)
        write_checkpoint(checkpoint, self.run.model_path)
        self.final_metrics, self.final_checkpoint = metrics, checkpoint

    def _measure_ranges(self, checkpoint: Checkpoint, validator: Validator) -> Checkpoint:
        """A backbone that ran in int8 keeps its ranges: the heads have learned the features that those give."""
        single_image_validator = Validator(validator.detector, validator.collator)
        batches = single_image_validator.iterate_batches(
            self.samples[:MAX_RANGE_IMAGES], RANGE_TIME_FRACTION * self.max_seconds, MIN_RANGE_IMAGES
        )
        with tf.device("/CPU:0"):
            tensors = (tf.nest.map_structure(tf.constant, batch) for _, batch in batches)
            ranges = measure_activation_ranges(checkpoint, single_image_validator.predict_batch, tensors)
        calibration = replace(checkpoint.calibration, ranges=checkpoint.calibration.ranges | ranges)
        return replace(checkpoint, calibration=calibration)


class LogCallback(Callback):
    """Writes log.csv for each new row, and curves.png for each validation."""

    def __init__(self, run: RunDirectory) -> None:
        self.run, self.row_count = run, 0

    def on_step_end(self, trainer: Trainer, losses: dict[str, tf.Tensor]) -> None:
        log = trainer.progress.log
        if len(log) == self.row_count:
            return
        self.row_count = len(log)
        with trainer.measure_time("saving"):
            self.run.write_log(log)
            if "val_map" in log[-1]:
                with suppress(FileLockedError):
                    plot_training(log, self.run.path / "curves.png")


class StateCallback(Callback):
    """Writes state.npz after the first step, periodically, at an interrupt and at the end."""

    def __init__(self, run: RunDirectory, initial_state: TrainingState) -> None:
        self.run, self.initial_state, self.next_save_seconds = run, initial_state, 0.0

    def on_step_end(self, trainer: Trainer, losses: dict[str, tf.Tensor]) -> None:
        progress = trainer.progress
        if trainer.schedule.get_phase() and not trainer.is_interrupted and progress.seconds < self.next_save_seconds:
            return
        start_time = time.monotonic()
        with trainer.measure_time("saving"):
            checkpoint, optimizer_state = trainer.snapshot_checkpoint(), trainer.train_step.optimizer.get_state()
            state = replace(
                self.initial_state, checkpoint=checkpoint, progress=progress, optimizer_state=optimizer_state
            )
            write_state(state, self.run.state_path)
            if not progress.validation_count:
                write_checkpoint(_strip_calibration(checkpoint), self.run.model_path)
        interval = min((time.monotonic() - start_time) / SAVING_TIME_FRACTION, MAX_SAVING_INTERVAL)
        self.next_save_seconds = progress.seconds + interval
