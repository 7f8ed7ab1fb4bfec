from itertools import groupby

import pytest
from helpers import build_plan

from utils.settings import create_config
from utils.training.progress import Progress
from utils.training.schedule import ANNEALING_FRACTION, Phase, Schedule


def build_schedule(progress=None, **settings):
    plan = build_plan(**{"learning_rate": 1.0, "rpn_epochs": 0, "coarse_until": 0, "unfreeze_at": 1} | settings)
    return Schedule(plan, 50, progress or Progress())


def simulate_steps(schedule, finalization_seconds=0):
    """Run to the end at one second a step, and return each step's phase and learning rate."""
    progress, phases, learning_rates = schedule.progress, [], []
    while phase := schedule.get_phase():
        assert len(phases) < 10_000
        phases.append(phase)
        learning_rates.append(schedule.get_learning_rate())
        progress.rpn_step += phase.rpn_only
        progress.step += not phase.rpn_only
        progress.seconds += 1
        schedule.advance(finalization_seconds)
    return phases, learning_rates


def test_time_limit_holds_the_whole_schedule():
    schedule = build_schedule(Progress(seconds=10, start_seconds=10), max_minutes=2, coarse_until=0.5)
    phases, learning_rates = simulate_steps(schedule, finalization_seconds=20)
    assert schedule.progress.seconds == 100
    assert learning_rates[0] < 0.1 and max(learning_rates) > 0.9 and learning_rates[-1] < 0.05
    assert [phase.coarse for phase in phases] == [True] * 45 + [False] * 45


def test_epoch_limit_runs_each_phase_once():
    phases, learning_rates = simulate_steps(build_schedule(epochs=8, rpn_epochs=1, coarse_until=0.25, unfreeze_at=0.5))
    assert [(phase, len(list(steps))) for phase, steps in groupby(phases)] == [
        (Phase(frozen=True, rpn_only=True), 50),
        (Phase(frozen=True, coarse=True), 100),
        (Phase(frozen=True), 100),
        (Phase(frozen=False), 200),
    ]
    assert learning_rates[250] < learning_rates[249] / 5  # unfreezing warms up again


def test_step_decay_divides_by_ten_twice():
    _, learning_rates = simulate_steps(build_schedule(epochs=10, lr_schedule="step"))
    assert [rate for rate, _ in groupby(learning_rates[100:])] == pytest.approx([1, 0.1, 0.01])


def test_time_limit_shorter_than_the_start_up_ends_after_one_step():
    schedule = build_schedule(Progress(seconds=30, start_seconds=30), max_minutes=0.1)
    assert len(simulate_steps(schedule, finalization_seconds=10)[0]) == 1


@pytest.mark.parametrize(("architecture", "expected_percentages"), [("fpn", [25, 50, 75, 100]), ("c4", [100])])
def test_a_costly_head_validates_less_often_in_a_short_run(architecture, expected_percentages):
    schedule, percentages = build_schedule(config=create_config(architecture), max_minutes=10), []
    for percentage in range(101):
        schedule.progress.completed_fraction = percentage / 100
        if schedule.is_validation_due(min_steps=1):
            schedule.record_validation(0.0)
            percentages.append(percentage)
    assert percentages == expected_percentages


def test_overdue_validations_run_once():
    schedule = build_schedule(Progress(completed_fraction=0.5, validation_count=1), max_minutes=200)
    assert schedule.is_validation_due(min_steps=1)
    schedule.record_validation(0.0)
    assert not schedule.is_validation_due(min_steps=1)


def test_longer_finalization_estimate_never_rewinds():
    schedule = build_schedule(Progress(seconds=50, start_seconds=0), max_minutes=2)
    schedule.advance(20)
    schedule.advance(0)
    assert schedule.progress.completed_fraction == 0.5


def test_without_a_limit_plateaus_unfreeze_and_then_anneal():
    progress = Progress(step=100)
    schedule = build_schedule(progress, patience=2, unfreeze_at=0.3)
    for score in (10, 20, 20, 30, 29):
        schedule.record_validation(score)
    assert schedule.get_phase().frozen
    schedule.record_validation(30)
    assert not schedule.get_phase().frozen
    progress.step = 400
    schedule.advance(0)
    assert schedule.get_learning_rate() == pytest.approx(1)
    for score in (30, 30):
        schedule.record_validation(score)
    _, learning_rates = simulate_steps(schedule)
    assert len(learning_rates) == pytest.approx(400 * ANNEALING_FRACTION, abs=1) and learning_rates[-1] < 0.05
