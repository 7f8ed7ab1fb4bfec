"""How every graph of this project is compiled."""

from collections.abc import Callable

import tensorflow as tf


def trace_function(function: Callable, *signature: object) -> tf.types.experimental.PolymorphicFunction:
    """Without XLA, which has no kernel for crop_and_resize and would compile again for every image size."""
    return tf.function(function, input_signature=signature, autograph=False, jit_compile=False)
