import keras
import numpy as np
import pytest
import tensorflow as tf

from nets.builders.base import ParameterGroup
from utils.training.optimizers import ADAM_BETAS, ADAM_EPSILON, SGD_MOMENTUM, Optimizer

GROUPS = {"head/kernel": ParameterGroup.RPN, "head/bias": ParameterGroup.RPN, "late/kernel": ParameterGroup.BACKBONE}
SHAPES = {"head/kernel": (3, 4), "head/bias": (4,), "late/kernel": (2, 3)}
MULTIPLIERS = {ParameterGroup.RPN: 2.0, ParameterGroup.BACKBONE: 0.5}


def build_optimizer(algorithm, weight_decay=0.0):
    variables = {name: tf.Variable(tf.ones(shape)) for name, shape in SHAPES.items()}
    return Optimizer(algorithm, variables, GROUPS, MULTIPLIERS, weight_decay)


def generate_gradients(step, names=SHAPES):
    rng = np.random.default_rng(step)
    return {name: tf.constant(rng.normal(0, 1, SHAPES[name]), tf.float32) for name in names}


@pytest.mark.parametrize("algorithm", ["adam", "sgd"])
@pytest.mark.parametrize("weight_decay", [0.0, 0.3])
def test_updates_equal_one_keras_optimizer_per_variable(algorithm, weight_decay):
    """The backbone group starts at step 8, so its Keras optimizer counts its bias correction from there."""
    optimizer, references = build_optimizer(algorithm, weight_decay), {}
    for name, shape in SHAPES.items():
        options = {"weight_decay": weight_decay if name.endswith("kernel") else None}
        if algorithm == "adam":
            reference = keras.optimizers.Adam(1.0, *ADAM_BETAS, ADAM_EPSILON, **options)
        else:
            reference = keras.optimizers.SGD(1.0, SGD_MOMENTUM, **options)
        references[name] = reference, keras.Variable(np.ones(shape, np.float32))

    for step in range(12):
        gradients = generate_gradients(step, SHAPES if step >= 8 else ("head/kernel", "head/bias"))
        learning_rate = 0.02 / (1 + step / 4)
        optimizer.apply_gradients(gradients, tf.constant(learning_rate))
        for name, gradient in gradients.items():
            reference, variable = references[name]
            reference.learning_rate = learning_rate * MULTIPLIERS[GROUPS[name]]
            reference.apply([gradient], [variable])
    for name, (_, variable) in references.items():
        np.testing.assert_allclose(optimizer.variables[name], variable.numpy(), atol=1e-5, err_msg=name)


def test_restored_state_gives_the_same_update():
    optimizer, restored = build_optimizer("adam"), build_optimizer("adam")
    for step in range(3):
        optimizer.apply_gradients(generate_gradients(step), tf.constant(0.0))
    restored.set_state(optimizer.get_state())
    for item in (optimizer, restored):
        item.apply_gradients(generate_gradients(3), tf.constant(0.1))
    for name, variable in optimizer.variables.items():
        assert np.array_equal(restored.variables[name], variable) and (variable.numpy() != 1).all()
