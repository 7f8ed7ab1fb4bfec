"""The position of a run in its schedule."""

from dataclasses import dataclass, field


@dataclass
class Progress:
    """All that a resumed run needs, besides the weights and the optimizer's state."""

    rpn_step: int = 0
    rpn_completed_fraction: float = 0.0
    """Of the RPN-only phase, which comes first."""
    step: int = 0
    completed_fraction: float = 0.0
    seconds: float = 0.0
    start_seconds: float | None = None
    """The `seconds` at which the first joint step began."""
    unfreeze_step: int | None = None
    annealing_step: int | None = None
    validation_count: int = 0
    validation_image_count: int = 0
    best_score: float = -1.0
    plateau_count: int = 0
    log: list[dict[str, float]] = field(default_factory=list)
    timings: dict[str, float] = field(default_factory=dict)
    """Seconds by activity."""
