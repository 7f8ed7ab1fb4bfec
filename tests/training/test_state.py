import errno
import json
from dataclasses import replace

import numpy as np
import pytest
from helpers import build_plan

from utils.errors import UserError
from utils.run_settings import read_run_settings
from utils.training.distributed import DistributedContext
from utils.training.state import STATE_VERSION, read_state, write_state
from utils.training.train_step import TrainStep
from utils.weights.checkpoint import Calibration


def test_format1_optimizer_slots_map_to_their_weights(format1_run):
    state = read_state(format1_run)
    progress, slots = state.progress, state.optimizer_state
    assert (progress.step, progress.completed_fraction, progress.unfreeze_step) == (51, 0.51, None)
    plan = build_plan(state.checkpoint.config, **read_run_settings(format1_run.settings_path))
    optimizer = TrainStep(state.checkpoint, plan, DistributedContext()).optimizer
    assert {name: values.shape for name, values in slots.items() if name in optimizer.state} == {
        name: variable.shape for name, variable in optimizer.state.items()
    }
    with np.load(format1_run.state_path) as file:
        assert sum(name.startswith("optimizer_") for name in file) == 2 + 2 * len(optimizer.variables)
    for name, group in optimizer.groups.items():
        momentum, velocity = slots[f"{name}/momentum"], slots[f"{name}/velocity"]
        # By the Cauchy-Schwarz inequality, moments of the same gradients obey this bound for betas of 0.9 and 0.99.
        assert (momentum**2 <= 5.5 * velocity + 1e-20).all() and velocity.any(), name
        assert slots[f"{group}/step_count"] == 51
    # A residual branch and its shortcut are summed, so their biases' gradients differ only by the branch's gamma.
    np.testing.assert_allclose(
        slots["res5a_branch1/bias/momentum"], slots["res5a_branch2c/bias/momentum"] / 0.2, rtol=1e-3, atol=1e-7
    )


def test_state_round_trips(format1_run):
    state = read_state(format1_run)
    calibration = Calibration(0.4, 0.1, {"conv1": (0.0, 3.5)}, 0.25)
    checkpoint = replace(state.checkpoint, trained_images=frozenset({"ab", "cd"}), calibration=calibration)
    state = replace(state, checkpoint=checkpoint, frozen_class_ids=(1,), try_class_agnostic=False)
    write_state(state, format1_run.state_path)
    loaded = read_state(format1_run)
    assert (loaded.progress, loaded.frozen_class_ids) == (state.progress, (1,))
    assert not loaded.try_class_agnostic and loaded.checkpoint.trained_images == {"ab", "cd"}
    np.testing.assert_equal(vars(loaded.checkpoint.calibration), vars(calibration))
    np.testing.assert_equal(loaded.checkpoint.weights, checkpoint.weights)
    np.testing.assert_equal(loaded.optimizer_state, state.optimizer_state)


def test_full_disk_is_a_clear_error_and_keeps_the_previous_state(format1_run, monkeypatch):
    def raise_no_space(path, **arrays):
        path.write_bytes(b"PK")
        raise OSError(errno.ENOSPC, "")

    monkeypatch.setattr(np, "savez", raise_no_space)
    with pytest.raises(UserError, match=r"state.npz: cannot be written: No space left"):
        write_state(read_state(format1_run), format1_run.state_path)
    assert read_state(format1_run).progress.step == 51 and not list(format1_run.path.glob(".partial*"))


def test_truncated_or_newer_state_raises(format1_run):
    format1_run.state_path.write_bytes(format1_run.state_path.read_bytes()[:5000])
    with pytest.raises(UserError, match=r"state.npz: cannot be read.*best.h5"):
        read_state(format1_run)
    np.savez(format1_run.state_path, header=json.dumps({"version": STATE_VERSION + 1}))
    with pytest.raises(UserError, match=f"has format {STATE_VERSION + 1}"):
        read_state(format1_run)
