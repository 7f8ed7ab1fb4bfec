"""What follows from a run's progress: the phase, the learning rate, and when to validate or stop."""

import math
from dataclasses import dataclass

from utils.training.plan import TrainingPlan
from utils.training.progress import Progress

MIN_WARM_UP_STEPS, WARM_UP_STEPS_PER_IMAGE = 30, 8  # a larger batch has a higher peak, and warms up for longer
ANNEALING_FRACTION = 0.3  # with no limit, the learning rate decays for this fraction of the steps taken until then
RPN_TIME_FRACTION = 0.2
MIN_GAIN = 0.2  # mAP points
STEP_DECAY_FRACTIONS = (0.7, 0.9)
# Under a time limit, a short run validates up to a few times, and a long one at a longer interval.
SHORT_RUN_VALIDATION_MINUTES, LONG_RUN_VALIDATION_MINUTES = 2, 15
MAX_COSTLY_SHORT_RUN_VALIDATIONS, MAX_SHORT_RUN_VALIDATIONS, MAX_VALIDATIONS = 1, 4, 20


@dataclass(frozen=True)
class Phase:
    """A span of steps that run the same graph."""

    frozen: bool
    rpn_only: bool = False
    coarse: bool = False


class Schedule:
    """With a limit, the schedule spans it. With none, the learning rate decays once validation plateaus."""

    def __init__(self, plan: TrainingPlan, steps_per_epoch: float, progress: Progress) -> None:
        self.plan, self.settings, self.steps_per_epoch, self.progress = plan, plan.settings, steps_per_epoch, progress
        self.has_budget = bool(self.settings.max_minutes or self.settings.epochs)
        self.warm_up_steps = max(MIN_WARM_UP_STEPS, WARM_UP_STEPS_PER_IMAGE * plan.batch_size)
        if plan.unfreeze_at == 0:
            progress.unfreeze_step = 0
        if not plan.rpn_epochs:
            progress.rpn_completed_fraction = 1.0

    @property
    def epoch(self) -> float:
        return self.progress.step / self.steps_per_epoch

    def get_phase(self) -> Phase | None:
        """Return the phase of the next step, or None when the schedule has ended."""
        progress = self.progress
        if progress.rpn_completed_fraction < 1:
            return Phase(frozen=True, rpn_only=True)
        if progress.completed_fraction >= 1:
            return None
        coarse = self.has_budget and progress.completed_fraction < self.plan.coarse_until
        return Phase(frozen=progress.unfreeze_step is None, coarse=coarse)

    def get_learning_rate(self) -> float:
        progress = self.progress
        if progress.rpn_completed_fraction < 1:
            warm_up = min((progress.rpn_step + 1) / self.warm_up_steps, 1.0)
            return self.plan.learning_rate * warm_up * (1 - progress.rpn_completed_fraction)
        fraction = progress.completed_fraction
        warm_up = max((progress.step + 1) / self.warm_up_steps, fraction * 10)
        if progress.unfreeze_step:
            warm_up = min(warm_up, (progress.step - progress.unfreeze_step + 1) / MIN_WARM_UP_STEPS)
        if self.settings.lr_schedule == "step":
            decay = 0.1 ** sum(fraction >= boundary for boundary in STEP_DECAY_FRACTIONS)
        else:
            decay = 0.01 + 0.99 * (1 + math.cos(math.pi * fraction)) / 2
        return self.plan.learning_rate * min(warm_up, 1.0) * decay

    def advance(self, finalization_seconds: float) -> None:
        """Recompute the completed fractions. `finalization_seconds` is the time that the run needs after its steps."""
        settings, progress = self.settings, self.progress
        max_seconds = 60 * (settings.max_minutes or math.inf)
        if progress.rpn_completed_fraction < 1:
            step_fraction = progress.rpn_step / (self.plan.rpn_epochs * self.steps_per_epoch)
            time_fraction = progress.seconds / (RPN_TIME_FRACTION * max_seconds)
            progress.rpn_completed_fraction = min(max(step_fraction, time_fraction), 1.0)
            return
        fractions = [0.0]
        if settings.epochs:
            fractions.append(progress.step / math.ceil(settings.epochs * self.steps_per_epoch))
        if settings.max_minutes and progress.start_seconds is not None:
            available_seconds = max_seconds - finalization_seconds - progress.start_seconds
            fractions.append(
                (progress.seconds - progress.start_seconds) / available_seconds if available_seconds > 0 else 1
            )
        if progress.annealing_step and not self.has_budget:
            annealing_steps = math.ceil(ANNEALING_FRACTION * progress.annealing_step)
            fractions.append((progress.step - progress.annealing_step) / annealing_steps)
        # A longer estimate of the finalization must not move a run back into an earlier phase.
        progress.completed_fraction = min(max(progress.completed_fraction, *fractions), 1.0)
        if (
            self.has_budget
            and progress.unfreeze_step is None
            and self.plan.unfreeze_at <= progress.completed_fraction < 1
        ):
            progress.unfreeze_step = progress.step

    def _count_timed_validations(self) -> int:
        """Return how many validations a time limit has scheduled so far, at equal fractions of it. 0 without one."""
        minutes = self.settings.max_minutes or 0
        max_count = MAX_COSTLY_SHORT_RUN_VALIDATIONS if self.plan.has_costly_head else MAX_SHORT_RUN_VALIDATIONS
        short_run_count = min(math.ceil(minutes / SHORT_RUN_VALIDATION_MINUTES), max_count)
        total_count = min(max(round(minutes / LONG_RUN_VALIDATION_MINUTES), short_run_count), MAX_VALIDATIONS)
        return int(self.progress.completed_fraction * total_count)

    def is_validation_due(self, min_steps: float) -> bool:
        """Each epoch, but at most every `min_steps`; under a time limit, at equal fractions of it."""
        validation_index = self.progress.validation_count + 1
        if self.settings.max_minutes:
            return self._count_timed_validations() >= validation_index
        return self.progress.step >= validation_index * max(self.steps_per_epoch, min_steps)

    def record_validation(self, score: float) -> None:
        progress = self.progress
        # One validation stands for all that are overdue, as they are after `--resume` has extended a finished run.
        progress.validation_count = max(progress.validation_count + 1, self._count_timed_validations())
        progress.plateau_count = 0 if score > progress.best_score + MIN_GAIN else progress.plateau_count + 1
        progress.best_score = max(progress.best_score, score)
        if self.has_budget or progress.annealing_step or progress.plateau_count < self.settings.patience:
            return
        progress.plateau_count = 0
        if progress.unfreeze_step is None and self.plan.unfreeze_at < 1:
            progress.unfreeze_step = progress.step
        else:
            progress.annealing_step = progress.step
