"""SOAP: Adam in the eigenbasis of each kernel's gradient covariance.

From Vyas et al., "SOAP: Improving and Stabilizing Shampoo using Adam" (2024). A layer's inputs are strongly
correlated, across channels and across a crop's locations. Plain Adam then spends its steps on a few dominant
directions; after this rotation, every direction gets its own step size.
"""

from collections.abc import Mapping

import numpy as np
import tensorflow as tf

MAX_INPUT_AXIS, MAX_OUTPUT_AXIS = 2048, 128  # longer axes are not rotated
COVARIANCE_DECAY = 0.99
MAX_COVARIANCE_COLUMNS = 8192  # a short axis needs no more samples in one step
EARLY_REFRESH_STEPS, REFRESH_INTERVAL = (3, 12, 40), 100


def is_refresh_step(step_count: int) -> bool:
    """Whether to recompute the eigenbases after this many updates. It takes about two seconds."""
    return step_count in EARLY_REFRESH_STEPS or (step_count > 0 and step_count % REFRESH_INTERVAL == 0)


class Preconditioner:
    """The rotation of one kernel, viewed as a tensor of `shape`, such as (locations, inputs, outputs)."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape = shape
        limits = [MAX_INPUT_AXIS] * (len(shape) - 1) + [MAX_OUTPUT_AXIS]
        axes = [axis for axis, length in enumerate(shape) if 1 < length <= limits[axis]]
        self.covariances = {axis: tf.Variable(tf.zeros((shape[axis],) * 2), trainable=False) for axis in axes}
        self.bases = {axis: tf.Variable(tf.eye(shape[axis]), trainable=False) for axis in axes}

    def get_variables(self) -> dict[str, tf.Variable]:
        covariances = {f"covariance_{axis}": variable for axis, variable in self.covariances.items()}
        return covariances | {f"basis_{axis}": variable for axis, variable in self.bases.items()}

    def _multiply(
        self, x: tf.Tensor, matrices: Mapping[int, tf.Tensor], inverse: bool = False, accumulate: bool = False
    ) -> tf.Tensor:
        """Multiply each axis by its matrix. Each product also moves the first axis to the end, so none needs a copy."""
        original_shape = x.shape
        for axis, length in enumerate(self.shape):
            x = tf.reshape(x, (length, -1))
            if axis not in matrices:
                x = tf.transpose(x) if length > 1 else x
                continue
            if accumulate:  # the rotation of the other axes does not change this product
                columns = x[:, :MAX_COVARIANCE_COLUMNS] if x.shape[1] > MAX_COVARIANCE_COLUMNS else x
                covariance = COVARIANCE_DECAY * self.covariances[axis] + tf.matmul(columns, columns, transpose_b=True)
                tf.raw_ops.AssignVariableOp(resource=self.covariances[axis].handle, value=covariance)
            x = tf.matmul(x, matrices[axis], transpose_a=True, transpose_b=inverse)
        return tf.reshape(x, original_shape)

    def rotate_gradient(self, gradient: tf.Tensor) -> tf.Tensor:
        """Express a gradient in the eigenbasis, and add it to this replica's moving covariances."""
        return self._multiply(gradient, self.bases, accumulate=True)

    def rotate_back(self, update: tf.Tensor) -> tf.Tensor:
        return self._multiply(update, self.bases, inverse=True)

    def refresh(self, momentum: tf.Variable, velocity: tf.Variable) -> None:
        """Recompute the eigenbases, and carry Adam's two moments over into them."""
        overlaps = {}
        for axis, covariance in self.covariances.items():
            values = covariance.numpy()
            if np.isfinite(values).all():  # otherwise the trainer is about to report the loss
                basis = np.linalg.eigh(values)[1]
                overlaps[axis] = tf.matmul(self.bases[axis], basis, transpose_a=True)
                self.bases[axis].assign(basis)
        momentum.assign(self._multiply(momentum, overlaps))
        squared_overlaps = {axis: overlap**2 for axis, overlap in overlaps.items()}
        velocity.assign(self._multiply(velocity, squared_overlaps))
