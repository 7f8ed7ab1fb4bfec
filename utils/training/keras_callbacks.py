"""Runs standard Keras callbacks from the training loop."""

import math
from collections.abc import Sequence

import keras
import numpy as np
import tensorflow as tf

from utils.training.trainer import Callback, Trainer


class KerasCallbackAdapter(Callback):
    """Calls the train, epoch and batch hooks during joint training, with `model_all` as the callbacks' model.

    An epoch's logs hold the latest row of log.csv, with `val_loss` and `val_map`. `model.stop_training` ends the run.
    """

    def __init__(self, callbacks: Sequence[keras.callbacks.Callback], trainer: Trainer) -> None:
        self.model, epochs = trainer.train_step.model_all, trainer.plan.settings.epochs
        self.model.stop_training = False
        self.callbacks = keras.callbacks.CallbackList(
            list(callbacks),
            model=self.model,
            verbose=0,
            epochs=epochs and math.ceil(epochs),
            steps=math.ceil(trainer.schedule.steps_per_epoch),
        )
        self.epoch, self.batch_index = int(trainer.schedule.epoch), 0
        self.callbacks.on_train_begin()

    def on_step_begin(self, trainer: Trainer) -> None:
        if trainer.phase.rpn_only:
            return
        if self.batch_index == 0:
            self.callbacks.on_epoch_begin(self.epoch)
        self.callbacks.on_train_batch_begin(self.batch_index)

    def on_step_end(self, trainer: Trainer, losses: dict[str, tf.Tensor]) -> None:
        if trainer.phase.rpn_only:
            return
        logs = {name: float(loss) for name, loss in losses.items()}
        self.callbacks.on_train_batch_end(self.batch_index, logs | {"loss": math.fsum(logs.values())})
        self.batch_index += 1
        if int(trainer.schedule.epoch) > self.epoch or trainer.schedule.get_phase() is None:
            self.callbacks.on_epoch_end(self.epoch, dict(trainer.progress.log[-1]))
            self.epoch, self.batch_index = int(trainer.schedule.epoch), 0
        if trainer.context.broadcast_from_chief(self.model.stop_training)[0]:
            trainer.log_losses()
            trainer.progress.completed_fraction = 1.0

    def on_train_end(self, trainer: Trainer) -> None:
        last_weights = self.model.get_weights()
        self.callbacks.on_train_end(dict(trainer.progress.log[-1]) if trainer.progress.log else {})
        # EarlyStopping's `restore_best_weights` assigns the weights here.
        trainer.has_final_weights = not all(map(np.array_equal, last_weights, self.model.get_weights(), strict=True))
