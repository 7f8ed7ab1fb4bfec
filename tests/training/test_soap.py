import numpy as np
import tensorflow as tf

from nets.builders.base import ParameterGroup
from utils.training.optimizers import Optimizer
from utils.training.soap import Preconditioner


def fit_least_squares(algorithm, step_count):
    """Return the relative error on strongly correlated inputs, and the kernel."""
    rng = np.random.default_rng(0)
    inputs = (rng.normal(size=(256, 12)) * 0.1 + rng.normal(size=(256, 1))).astype(np.float32)
    targets = inputs @ rng.normal(size=(12, 5)).astype(np.float32)
    kernel, group = tf.Variable(tf.zeros((12, 5))), ParameterGroup.NECK
    optimizer = Optimizer(algorithm, {"kernel": kernel}, {"kernel": group}, {group: 1.0}, 0.0, {"kernel": (3, 4, 5)})
    for _ in range(step_count):
        gradient = inputs.T @ (inputs @ kernel.numpy() - targets) / len(inputs)
        optimizer.apply_gradients({"kernel": tf.constant(gradient)}, tf.constant(0.05))
        optimizer.finish_step()
    return np.mean((inputs @ kernel.numpy() - targets) ** 2) / np.mean(targets**2), kernel.numpy()


def test_soap_equals_adam_before_its_first_refresh():
    np.testing.assert_allclose(fit_least_squares("soap", 3)[1], fit_least_squares("adam", 3)[1], atol=1e-6)


def test_soap_converges_across_refreshes():
    assert fit_least_squares("soap", 80)[0] < 0.05


def test_refresh_diagonalizes_each_covariance_and_preserves_the_momentum():
    shape = (3, 4, 200)  # the output axis is too long to rotate
    gradient = tf.random.stateless_normal(shape, (0, 0))
    preconditioner = Preconditioner(shape)
    momentum, velocity = tf.Variable(preconditioner.rotate_gradient(gradient)), tf.Variable(tf.ones(shape))
    preconditioner.refresh(momentum, velocity)
    np.testing.assert_allclose(preconditioner.rotate_back(momentum), gradient, atol=1e-4)
    np.testing.assert_allclose(velocity, 1, atol=1e-4)
    for subscripts in ("aco,bco->ab", "lao,lbo->ab"):
        covariance = np.einsum(subscripts, momentum.numpy(), momentum.numpy())
        np.testing.assert_allclose(covariance, np.diag(np.diag(covariance)), atol=1e-2)


def test_a_group_refreshes_by_its_own_step_count():
    kernels = {name: tf.Variable(tf.zeros((4, 3))) for name in ("early", "late")}
    groups = {"early": ParameterGroup.RPN, "late": ParameterGroup.ROI_OUTPUT}
    shapes = dict.fromkeys(kernels, (1, 4, 3))
    optimizer = Optimizer("soap", kernels, groups, dict.fromkeys(groups.values(), 1.0), 0.0, shapes)
    rng = np.random.default_rng(0)

    def train_and_get_rotated_names(names, step_count):
        for _ in range(step_count):
            optimizer.apply_gradients({name: tf.constant(rng.normal(size=(4, 3)), tf.float32) for name in names}, 0.1)
            optimizer.finish_step()
        return {name for name, item in optimizer.preconditioners.items() if not np.allclose(item.bases[1], np.eye(4))}

    assert train_and_get_rotated_names(["early"], 5) == {"early"}
    assert train_and_get_rotated_names(kernels, 3) == {"early", "late"}
