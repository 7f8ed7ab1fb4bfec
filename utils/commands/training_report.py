"""What train.py prints while it trains, and when it ends."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tqdm.auto import tqdm

from utils.commands.common import format_command
from utils.evaluation.metrics import compute_operating_point
from utils.training.run_directory import RunDirectory
from utils.training.schedule import Phase
from utils.training.trainer import Callback, Trainer
from utils.training.validation import ValidationMetrics
from utils.weights.checkpoint import Checkpoint

if TYPE_CHECKING:
    import tensorflow as tf

CONVERGED_MAP_GAIN = 1.0  # points, between the last two validations
MIN_CONVERGED_EPOCHS = 10
WEAK_CLASS_AP, WEAK_CLASS_MARGIN = 50, 15  # a class is weak below the first, or by the second below the mean


class ProgressBarCallback(Callback):
    def __init__(self) -> None:
        self.bar: tqdm | None = None
        self.previous_phase: Phase | None = None

    def on_phase_begin(self, trainer: Trainer, phase: Phase) -> None:
        previous, self.previous_phase = self.previous_phase, phase
        if previous and previous.frozen and not phase.frozen:
            tqdm.write("Unfreezing the backbone.")
        if previous and not previous.rpn_only:
            return
        self.close()
        has_end = phase.rpn_only or trainer.schedule.has_budget
        self.bar = tqdm(
            total=1,
            initial=self._get_fraction(trainer),
            bar_format="{percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}" if has_end else "{elapsed}{postfix}",
            smoothing=0,
            miniters=0,
            mininterval=0.2 if sys.stderr.isatty() or "ipykernel" in sys.modules else 10,
        )

    @staticmethod
    def _get_fraction(trainer: Trainer) -> float:
        return (
            trainer.progress.rpn_completed_fraction if trainer.phase.rpn_only else trainer.progress.completed_fraction
        )

    def on_step_end(self, trainer: Trainer, losses: dict[str, tf.Tensor]) -> None:
        assert self.bar is not None
        parts = ["RPN only" if trainer.phase.rpn_only else f"epoch {trainer.schedule.epoch:.1f}"]
        if trainer.recent_losses:
            parts.append("losses: " + " ".join(f"{name} {loss:.2f}" for name, loss in trainer.recent_losses.items()))
        parts += [f"val mAP {row['val_map']:.1f}" for row in trainer.progress.log if "val_map" in row][-1:]
        self.bar.set_postfix_str(", ".join(parts), refresh=False)
        self.bar.update(self._get_fraction(trainer) - self.bar.n)

    def on_train_end(self, trainer: Trainer) -> None:
        self.close()

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()


@dataclass(frozen=True)
class FinalReport:
    """`split_name` says what the `metrics` were measured on: "validation" or "training"."""

    trainer: Trainer
    run: RunDirectory
    checkpoint: Checkpoint
    metrics: ValidationMetrics
    split_name: str
    total_seconds: float

    def format_score(self) -> str:
        image_count = len(self.metrics.samples)
        return f"mAP {self.metrics.all_point:.1f} (all-point, IoU 0.5) on {image_count} {self.split_name} images"

    def has_converged(self) -> bool:
        schedule = self.trainer.schedule
        scores = [row["val_map"] for row in self.trainer.progress.log if "val_map" in row]
        has_plateaued = len(scores) > 1 and scores[-1] - scores[-2] < CONVERGED_MAP_GAIN
        return not schedule.has_budget or (has_plateaued and schedule.epoch >= MIN_CONVERGED_EPOCHS)

    def format_timings(self) -> str:
        timings = dict(self.trainer.progress.timings)
        timings["start-up and other"] = max(self.total_seconds - sum(timings.values()), 0.0)
        ordered = sorted(timings.items(), key=lambda item: -item[1])
        return f"Time: {self.total_seconds:.0f} s (" + ", ".join(f"{name} {value:.0f}" for name, value in ordered) + ")"

    def format_lines(self, confidence: float) -> list[str]:
        trainer, metrics, run = self.trainer, self.metrics, self.run
        point = compute_operating_point(metrics.class_metrics, confidence)
        lines = [
            self.format_timings(),
            f"{self.format_score()}. At its confidence of {confidence:g}, precision is {point.precision:.2f} and "
            f"recall is {point.recall:.2f}.",
        ]
        if self.checkpoint.config.class_agnostic_nms:
            lines.append("It uses class-agnostic NMS, so an object gets one label.")
        weak_threshold = max(WEAK_CLASS_AP, metrics.all_point - WEAK_CLASS_MARGIN)
        weak_classes = [
            f"{self.checkpoint.classes[class_id]} (AP {100 * item.all_point:.0f} on {item.object_count} objects)"
            for class_id, item in sorted(metrics.class_metrics.items(), key=lambda pair: pair[1].all_point)
            if item.object_count and 100 * item.all_point < weak_threshold
        ]
        if weak_classes:
            lines.append(f"Weak classes, which need more time or more labeled images: {', '.join(weak_classes[:8])}")
        extent = f"{trainer.schedule.epoch:.1f} epochs ({trainer.progress.step} steps)"
        if self.has_converged():
            lines.append(f"The run converged after {extent}. To continue it anyway:")
        else:
            lines.append(f"The run was cut short after {extent}, before validation stopped improving. To continue it:")
        more_minutes = max(round(3 * self.total_seconds / 60), 5)
        data = Path(trainer.plan.settings.data)
        return [
            *lines,
            f"  {format_command('train', '--resume', '--out', run.path, '--max-minutes', more_minutes)}",
            "To score the model and see its errors, and to use it:",
            f"  {format_command('evaluate', '--data', data, '--model', run.model_path)}",
            f"  {format_command('predict', metrics.samples[0].image.parent, '--model', run.model_path)}",
        ]
