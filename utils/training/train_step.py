"""One update of the weights, on however many devices there are."""

import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from nets.builders.base import BACKBONE_GROUPS, ParameterGroup, Role
from nets.builders.shape_inference import infer_model_shapes
from nets.detector import ROI_COUNT_MULTIPLE, Detector
from nets.frcnn import get_model, get_named_variables
from nets.objective import Batch, compute_losses
from nets.tracing import trace_function
from utils.training.distributed import DistributedContext
from utils.training.optimizers import Optimizer
from utils.training.plan import TrainingPlan
from utils.training.schedule import Phase
from utils.weights.checkpoint import Checkpoint, Weights

RPN_GROUPS = frozenset({ParameterGroup.NECK, ParameterGroup.RPN, ParameterGroup.RPN_OUTPUT})
StepFunction = Callable[[list[Batch], float], dict[str, tf.Tensor]]


class TrainStep:
    """The Keras model and its optimizer. Weights that `checkpoint` lacks start from their initializers."""

    def __init__(self, checkpoint: Checkpoint, plan: TrainingPlan, context: DistributedContext) -> None:
        self.config, self.classes, self.plan, self.context = checkpoint.config, checkpoint.classes, plan, context
        self.layers = infer_model_shapes(self.config, len(self.classes)).layers
        groups = {
            f"{layer.name}/{weight}": layer.group
            for layer in self.layers.values()
            for weight in ("kernel", "bias")
            if layer.group in plan.learning_rate_multipliers
        }
        keras.utils.set_random_seed(plan.settings.seed)
        with context.strategy.scope():
            self.model_all = get_model(self.config, len(self.classes), checkpoint.weights)[2]
            self.variables = get_named_variables(self.model_all)
            trainable = {name: self.variables[name].value for name in groups}
            self.optimizer = Optimizer(
                plan.optimizer,
                trainable,
                groups,
                plan.learning_rate_multipliers,
                0.0 if plan.frozen_class_ids else plan.settings.weight_decay,  # decay would ignore the gradient mask
                self._get_preconditioned_shapes(groups),
            )

    def _get_preconditioned_shapes(self, groups: dict[str, ParameterGroup]) -> dict[str, tuple[int, ...]]:
        """Return (locations, input channels, outputs) for each kernel of the plan's `preconditioned_groups`."""
        crop_channels = infer_model_shapes(self.config, 1).feature_shape[2]
        shapes: dict[str, tuple[int, ...]] = {}
        for name, group in groups.items():
            shape = tuple(self.variables[name].shape)
            if len(shape) > 1 and group in self.plan.preconditioned_groups:
                reads_crops = shape[0] == self.config.pool_size**2 * crop_channels
                channels = crop_channels if reads_crops else shape[-2]
                shapes[name] = math.prod(shape[:-1]) // channels, channels, shape[-1]
        return shapes

    def get_weights(self) -> Weights:
        return {name: variable.numpy() for name, variable in self.variables.items()}

    def _get_trainable_variables(self, phase: Phase) -> dict[str, tf.Variable]:
        groups = set(RPN_GROUPS if phase.rpn_only else ParameterGroup) - (BACKBONE_GROUPS if phase.frozen else set())
        return {
            name: value for name, value in self.optimizer.variables.items() if self.optimizer.groups[name] in groups
        }

    def build_detector(self, frozen: bool, **options: Any) -> Detector:
        """Return a detector that follows the weights as they train. The others are constants, which fold."""
        weights = self.get_weights() | self._get_trainable_variables(Phase(frozen))
        return Detector(weights, self.config, len(self.classes), dtype=self.plan.dtype, **options)

    @property
    def roi_multiple(self) -> int:
        """On a GPU the RoI head sees at most four batch sizes, because cuDNN autotunes for each."""
        replica_batch_size = self.plan.batch_size // self.context.replica_count
        return max(replica_batch_size * self.config.num_rois // 4, 1) if self.context.has_gpu else ROI_COUNT_MULTIPLE

    def _mask_frozen_classes(self, name: str, gradient: tf.Tensor) -> tf.Tensor:
        """With frozen classes only the box predictor trains, and of its outputs only those of the other classes."""
        mask = ~np.isin(np.arange(len(self.classes)), self.plan.frozen_class_ids)
        is_logits = self.layers[name.split("/")[0]].role is Role.CLASS_LOGITS
        return gradient * (np.append(mask, False) if is_logits else np.repeat(mask, 4)).astype(np.float32)

    def build_function(self, phase: Phase, batch_spec: Batch) -> StepFunction:
        """Trace a function from this machine's batches and the learning rate to the step's mean losses."""
        context, strategy = self.context, self.context.strategy
        detector, variables = self.build_detector(phase.frozen), self._get_trainable_variables(phase)
        coarse = phase.coarse and self.plan.coarse_pooling

        @tf.autograph.experimental.do_not_convert
        def run_replica(batch: Batch, learning_rate: tf.Tensor) -> dict[str, tf.Tensor]:
            with tf.GradientTape() as tape:
                losses = compute_losses(detector, batch, phase.rpn_only, coarse, self.roi_multiple)
                losses = {name: loss / self.plan.batch_size for name, loss in losses.items()}
                total_loss = tf.add_n(list(losses.values()))
            gradients = tape.gradient(total_loss, variables)
            if self.plan.frozen_class_ids:
                gradients = {name: self._mask_frozen_classes(name, value) for name, value in gradients.items()}
            self.optimizer.apply_gradients(gradients, learning_rate)
            return losses

        def run_step(batches: list[Batch], learning_rate: tf.Tensor) -> dict[str, tf.Tensor]:
            by_replica_id = dict(zip(context.local_replica_ids, batches, strict=True))
            shards = strategy.experimental_distribute_values_from_function(
                lambda replica_context: by_replica_id[replica_context.replica_id_in_sync_group]
            )
            losses = strategy.run(run_replica, (shards, learning_rate))
            return {name: strategy.reduce("SUM", loss, axis=None) for name, loss in losses.items()}

        return trace_function(run_step, [batch_spec] * len(context.local_replica_ids), tf.TensorSpec(()))
