import keras
import numpy as np
import pytest
from helpers import build_random_checkpoint, read_log

from nets.frcnn import get_named_variables
from utils.commands.train import run_training
from utils.settings import build_settings
from utils.weights.checkpoint import read_checkpoint, write_checkpoint

WEIGHT_NAME = "rpn_conv1/kernel"


class HookRecorder(keras.callbacks.Callback):
    """Also logs a metric that gets worse with each epoch, for EarlyStopping to monitor."""

    def __init__(self):
        super().__init__()
        self.calls, self.epoch_weights = [], []

    def on_train_begin(self, logs=None):
        self.calls.append("train_begin")

    def on_epoch_begin(self, epoch, logs=None):
        self.calls.append(f"epoch_begin {epoch}")

    def on_train_batch_begin(self, batch, logs=None):
        self.calls.append(f"batch_begin {batch}")

    def on_train_batch_end(self, batch, logs=None):
        assert logs["loss"] > logs["rpn_cls"] > 0
        self.calls.append(f"batch_end {batch}")

    def on_epoch_end(self, epoch, logs=None):
        assert {"loss", "val_loss", "val_map"} <= logs.keys()
        logs["penalty"] = epoch
        self.calls.append(f"epoch_end {epoch}")
        self.epoch_weights.append(get_named_variables(self.model)[WEIGHT_NAME].numpy())

    def on_train_end(self, logs=None):
        self.calls.append("train_end")


@pytest.mark.parametrize("restore_best_weights", [pytest.param(False, marks=pytest.mark.slow), True])
def test_early_stopping_ends_a_run(synthetic_dataset, tmp_path, restore_best_weights):
    write_checkpoint(build_random_checkpoint(architecture="vgg16"), tmp_path / "initial.h5")
    values = {"data": synthetic_dataset, "model": tmp_path / "initial.h5", "out": tmp_path / "run", "epochs": 50}
    settings = build_settings(values | {"batch_size": 3, "rpn_epochs": 0, "unfreeze_at": 1, "mixed_precision": False})
    recorder = HookRecorder()
    early_stopping = keras.callbacks.EarlyStopping(
        "penalty", patience=2, mode="min", restore_best_weights=restore_best_weights
    )
    result = run_training(settings, [recorder, early_stopping])

    batch_calls = ["batch_begin 0", "batch_end 0", "batch_begin 1", "batch_end 1"]
    assert recorder.calls[:7] == ["train_begin", "epoch_begin 0", *batch_calls, "epoch_end 0"]
    assert recorder.calls[-2:] == ["epoch_end 2", "train_end"]
    assert len(result.history) == len(read_log(result.run_directory)) == 3
    assert (result.run_directory / "result.txt").exists()
    first_weights, _, last_weights = recorder.epoch_weights
    assert not np.array_equal(first_weights, last_weights)
    saved_weights = read_checkpoint(result.model_path).weights[WEIGHT_NAME]
    np.testing.assert_array_equal(saved_weights, first_weights if restore_best_weights else last_weights)
