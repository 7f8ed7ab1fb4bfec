"""Interpreters of a network's definition: as Keras layers, as fused TensorFlow ops, or as shapes."""
