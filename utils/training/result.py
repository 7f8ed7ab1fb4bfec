"""What a finished run returns."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class TrainingResult:
    run_directory: Path
    model_path: Path
    validation_map: float | None
    """All-point mAP at IoU 0.5, in percent. None on a machine that is not the chief."""
    history: list[dict[str, float]] = field(repr=False)
    """The rows of log.csv."""
