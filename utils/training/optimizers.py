"""Adam, SOAP and SGD, with a learning rate multiplier and a step count for each parameter group.

They run TensorFlow's fused update kernels, which make one pass over a variable where Keras' optimizers make ten.
"""

from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from nets.builders.base import ParameterGroup
from utils.training.soap import Preconditioner, is_refresh_step

ADAM_BETAS, ADAM_EPSILON = (0.9, 0.99), 1e-8
SGD_MOMENTUM = 0.9
SLOT_NAMES = {"adam": ("momentum", "velocity"), "soap": ("momentum", "velocity"), "sgd": ("momentum",)}


class Optimizer:
    """Create it in the strategy's scope.

    Args:
        variables: those that will train in any phase, by checkpoint name.
        groups: the parameter group of each of them.
        multipliers: each group's multiple of the learning rate.
        preconditioned_shapes: the kernels that SOAP rotates, each with its `Preconditioner` shape. Others use Adam.
    """

    def __init__(
        self,
        algorithm: str,
        variables: Mapping[str, tf.Variable],
        groups: Mapping[str, ParameterGroup],
        multipliers: Mapping[ParameterGroup, float],
        weight_decay: float = 0.0,
        preconditioned_shapes: Mapping[str, tuple[int, ...]] | None = None,
    ) -> None:
        self.algorithm, self.variables, self.groups = algorithm, variables, groups
        self.multipliers, self.weight_decay = multipliers, weight_decay
        self.state = {
            f"{name}/{slot}": tf.Variable(tf.zeros(variable.shape), trainable=False)
            for name, variable in variables.items()
            for slot in SLOT_NAMES[algorithm]
        }
        shapes = (preconditioned_shapes or {}) if algorithm == "soap" else {}
        self.preconditioners = {name: Preconditioner(shape) for name, shape in shapes.items()}
        self._buffers = {name: tf.Variable(tf.zeros(variables[name].shape), trainable=False) for name in shapes}
        for name, preconditioner in self.preconditioners.items():
            self.state |= {f"{name}/{key}": value for key, value in preconditioner.get_variables().items()}
        # A group that unfreezes late needs Adam's bias correction from its own first step.
        self.state |= {
            f"{group}/step_count": tf.Variable(0.0, trainable=False) for group in sorted(set(groups.values()))
        }

    def apply_gradients(self, gradients: Mapping[str, tf.Tensor], learning_rate: tf.Tensor) -> None:
        """Sum the replicas' `gradients`, and update this replica's copy of their variables."""
        # tf.tuple delays every update until all gradients are in, or the proposals might come from an updated RPN.
        values = tf.distribute.get_replica_context().all_reduce("SUM", tf.tuple(list(gradients.values())))
        coefficients = {}
        for group in sorted({self.groups[name] for name in gradients}):
            counter = self.state[f"{group}/step_count"]
            step_count = counter + 1
            tf.raw_ops.AssignVariableOp(resource=counter.handle, value=step_count)
            coefficients[group] = learning_rate * self.multipliers[group], [beta**step_count for beta in ADAM_BETAS]
        for name, gradient in zip(gradients, values, strict=True):
            self._update_variable(name, gradient, *coefficients[self.groups[name]])

    def _update_variable(
        self, name: str, gradient: tf.Tensor, learning_rate: tf.Tensor, powers: list[tf.Tensor]
    ) -> None:
        variable, momentum = self.variables[name], self.state[f"{name}/momentum"].handle
        if self.weight_decay and len(variable.shape) > 1:
            tf.raw_ops.AssignSubVariableOp(
                resource=variable.handle, value=variable * (learning_rate * self.weight_decay)
            )
        if self.algorithm == "sgd":
            tf.raw_ops.ResourceApplyKerasMomentum(
                var=variable.handle, accum=momentum, lr=learning_rate, grad=gradient, momentum=SGD_MOMENTUM
            )
            return
        preconditioner, target = self.preconditioners.get(name), variable
        if preconditioner:  # Adam's update goes to a buffer, which is then rotated back
            gradient, target = preconditioner.rotate_gradient(gradient), self._buffers[name]
            tf.raw_ops.AssignVariableOp(resource=target.handle, value=tf.zeros_like(gradient))
        tf.raw_ops.ResourceApplyAdam(
            var=target.handle,
            m=momentum,
            v=self.state[f"{name}/velocity"].handle,
            beta1_power=powers[0],
            beta2_power=powers[1],
            lr=learning_rate,
            beta1=ADAM_BETAS[0],
            beta2=ADAM_BETAS[1],
            epsilon=ADAM_EPSILON,
            grad=gradient,
        )
        if preconditioner:
            tf.raw_ops.AssignAddVariableOp(resource=variable.handle, value=preconditioner.rotate_back(target))

    def finish_step(self) -> None:
        """Call it outside the graph after each update."""
        for name, preconditioner in self.preconditioners.items():
            if is_refresh_step(int(self.state[f"{self.groups[name]}/step_count"].numpy())):
                preconditioner.refresh(self.state[f"{name}/momentum"], self.state[f"{name}/velocity"])

    def get_state(self) -> dict[str, np.ndarray]:
        return {name: variable.numpy() for name, variable in self.state.items()}

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        """Entries that `state` lacks stay at zero."""
        for name in self.state.keys() & state.keys():
            self.state[name].assign(state[name])
