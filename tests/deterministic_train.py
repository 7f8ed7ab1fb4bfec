"""train.py with TensorFlow's deterministic kernels, and two environment variables for tests.

FINAL_WEIGHTS: a path for this machine's weights after the last step.
SIGNAL_AT_STEP: "NAME STEP", such as "SIGKILL 30": the process raises that signal after that step.
"""

import os
import signal
import sys

import numpy as np

import train
from utils.commands import common
from utils.devices import start_tensorflow

tf_config = start_tensorflow().config
tf_config.experimental.enable_op_determinism()
if "TF_CONFIG" not in os.environ:  # threads sum in varying orders, but collective ops need more than one
    tf_config.threading.set_inter_op_parallelism_threads(1)
    tf_config.threading.set_intra_op_parallelism_threads(1)

from utils.training.trainer import Callback, Trainer  # noqa: E402


class EnvironmentCallback(Callback):
    def on_step_end(self, trainer, losses):
        signal_name, step = os.environ.get("SIGNAL_AT_STEP", "none -1").split()
        if trainer.progress.step == int(step):
            signal.raise_signal(signal.Signals[signal_name])
        if "FINAL_WEIGHTS" in os.environ and trainer.schedule.get_phase() is None:
            np.savez(os.environ["FINAL_WEIGHTS"], **trainer.train_step.get_weights())


original_train = Trainer.train
Trainer.train = lambda self, callbacks, interrupt: original_train(self, [*callbacks, EnvironmentCallback()], interrupt)
sys.exit(common.run_command(train.main))
