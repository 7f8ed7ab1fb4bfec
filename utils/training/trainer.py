"""The training loop."""

import math
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import count
from pathlib import Path

import numpy as np
import tensorflow as tf

from nets.builders.shape_inference import infer_model_shapes
from utils.data.dataset import Sample
from utils.devices import release_memory
from utils.errors import UserError
from utils.training.calibration import measure_backbone_ranges
from utils.training.data_loader import Collator, DataLoader, compute_class_weights, prefetch
from utils.training.distributed import DistributedContext
from utils.training.feature_cache import FeatureCache
from utils.training.plan import TrainingPlan
from utils.training.schedule import Phase, Schedule
from utils.training.state import TrainingState
from utils.training.train_step import TrainStep
from utils.weights.checkpoint import Checkpoint

LOG_INTERVAL = 20  # steps
CLOCK_SYNC_INTERVAL = 5  # steps, between machines


class Callback:
    """The trainer calls each hook on every callback: `on_train_end` in reverse order, and the others in order."""

    def on_phase_begin(self, trainer: Trainer, phase: Phase) -> None: ...

    def on_step_begin(self, trainer: Trainer) -> None: ...

    def on_step_end(self, trainer: Trainer, losses: dict[str, tf.Tensor]) -> None:
        """The `losses` are still on the device, and reading them waits for it."""

    def on_train_end(self, trainer: Trainer) -> None:
        """Not called after an interrupt."""

    def get_finalization_seconds(self) -> float:
        """Return the time that `on_train_end` will need, which a time limit must leave."""
        return 0.0


class Trainer:
    """Runs the schedule's phases from `state`. Logging, validation and saving are callbacks.

    Args:
        cache_directory: for a frozen backbone's features.
        start_time: the `time.monotonic()` at which the command began, which `max_minutes` counts from.
    """

    def __init__(
        self,
        samples: Sequence[Sample],
        state: TrainingState,
        plan: TrainingPlan,
        context: DistributedContext,
        cache_directory: Path,
        start_time: float,
    ) -> None:
        self.samples, self.plan, self.context, self.cache_directory = samples, plan, context, cache_directory
        self.initial_checkpoint, self.progress = state.checkpoint, state.progress
        self.train_step = TrainStep(state.checkpoint, plan, context)
        self.train_step.optimizer.set_state(state.optimizer_state)
        self.schedule = Schedule(plan, len(samples) / plan.batch_size, state.progress)
        self.start_time = start_time - state.progress.seconds
        self.is_interrupted = False
        self.has_final_weights = False  # set by a callback that has chosen the weights for best.h5
        self.recent_losses: dict[str, float] = {}
        self._pending_losses: list[tuple[dict[str, tf.Tensor], int]] = []

    @contextmanager
    def measure_time(self, activity: str) -> Iterator[None]:
        """Add the block's duration to `progress.timings`."""
        start_time, timings = time.monotonic(), self.progress.timings
        yield
        timings[activity] = timings.get(activity, 0.0) + time.monotonic() - start_time

    @cached_property
    def feature_cache(self) -> FeatureCache:
        checkpoint = replace(self.initial_checkpoint, weights=self.train_step.get_weights())
        backbone_layers = infer_model_shapes(checkpoint.config, 1).parts["backbone"].layers
        if not backbone_layers.keys() <= checkpoint.calibration.ranges.keys():
            calibration = replace(checkpoint.calibration, ranges=measure_backbone_ranges(checkpoint, self.samples))
            checkpoint = self.initial_checkpoint = replace(checkpoint, calibration=calibration)
        return FeatureCache(self.cache_directory, self.plan.settings.cache_share, checkpoint)

    def build_loader(self, frozen: bool, coarse: bool = False) -> DataLoader:
        config, plan = self.initial_checkpoint.config, self.plan
        cache = self.feature_cache if frozen and plan.int8_features else None
        collator = Collator(config, compute_class_weights(self.samples, len(self.initial_checkpoint.classes)), cache)
        view_count = plan.cached_views if cache else None
        return DataLoader(
            self.samples, plan.build_augmentation(config, frozen, coarse), collator, plan.batch_size, view_count
        )

    def train(self, callbacks: Sequence[Callback], interrupt: threading.Event) -> None:
        """Run to the end of the schedule. Once `interrupt` is set, finish the step and raise KeyboardInterrupt."""
        while phase := self.schedule.get_phase():
            self._run_phase(phase, callbacks, interrupt)
        for callback in reversed(callbacks):
            callback.on_train_end(self)

    def _run_phase(self, phase: Phase, callbacks: Sequence[Callback], interrupt: threading.Event) -> None:
        progress, context = self.progress, self.context
        self.phase, self.loader = phase, self.build_loader(phase.frozen, phase.coarse)
        for callback in callbacks:
            callback.on_phase_begin(self, phase)
        step_function = self.train_step.build_function(phase, self.loader.collator.get_spec())
        first_step = progress.rpn_step if phase.rpn_only else progress.step

        def load_batches(step: int) -> list:
            return self.loader.load_batches(step, context.local_replica_ids, context.replica_count)

        with prefetch(load_batches, count(first_step)) as batches:
            for step in count(first_step):
                for callback in callbacks:
                    callback.on_step_begin(self)
                self.learning_rate = self.schedule.get_learning_rate()
                with self.measure_time("waiting for input"):
                    batch = next(batches)
                with self.measure_time("tracing" if step == first_step else "steps"):
                    losses = step_function(batch, self.learning_rate)
                    self.train_step.optimizer.finish_step()
                self._pending_losses.append((losses, step))
                if phase.rpn_only:
                    progress.rpn_step += 1
                else:
                    progress.step += 1
                self._advance(step == first_step or step % CLOCK_SYNC_INTERVAL == 0, callbacks, interrupt)
                if (step + 1) % LOG_INTERVAL == 0 or self.is_interrupted or self.schedule.get_phase() != phase:
                    self.log_losses()
                for callback in callbacks:
                    callback.on_step_end(self, losses)
                if self.is_interrupted:
                    raise KeyboardInterrupt
                if self.schedule.get_phase() != phase:
                    return

    def _advance(self, is_sync_step: bool, callbacks: Sequence[Callback], interrupt: threading.Event) -> None:
        progress = self.progress
        if is_sync_step or self.context.worker_count == 1:
            finalization_seconds = sum(callback.get_finalization_seconds() for callback in callbacks)
            clock = time.monotonic() - self.start_time, finalization_seconds, interrupt.is_set()
            progress.seconds, self._finalization_seconds, is_interrupted = self.context.broadcast_from_chief(*clock)
            self.is_interrupted = bool(is_interrupted)
        if progress.start_seconds is None and not self.phase.rpn_only:
            progress.start_seconds = progress.seconds
        self.schedule.advance(self._finalization_seconds)

    def log_losses(self) -> None:
        """Wait for the steps since the last call, check their losses, and append the means to `progress.log`."""
        pending, self._pending_losses = self._pending_losses, []
        if not pending:
            return
        values = tf.stack([list(losses.values()) for losses, _ in pending]).numpy()
        for step_values, (_, step) in zip(values, pending, strict=True):
            if not np.isfinite(step_values).all():
                images = ", ".join(str(self.samples[index].image) for _, index in self.loader.sampler.get_batch(step))
                raise UserError(f"the loss is not finite at step {step + 1}, on {images}. Try a lower --learning-rate")
        self.recent_losses = dict(zip(pending[0][0], values.mean(axis=0).tolist(), strict=True))
        if not self.phase.rpn_only:
            log_row = {
                "step": self.progress.step,
                "epoch": self.schedule.epoch,
                "minutes": self.progress.seconds / 60,
                "learning_rate": self.learning_rate,
                "frozen": int(self.phase.frozen),
                "loss": math.fsum(self.recent_losses.values()),
            }
            self.progress.log.append(log_row | self.recent_losses)
        release_memory()

    def snapshot_checkpoint(self) -> Checkpoint:
        """Return the current weights, with the initial checkpoint's calibration."""
        weights = self.train_step.get_weights()
        if not all(np.isfinite(values).all() for values in weights.values()):
            self.log_losses()  # which names the images, if the losses show it
            raise UserError(f"the weights are not finite at step {self.progress.step}. Try a lower --learning-rate")
        return replace(self.initial_checkpoint, weights=weights)
