"""Reads and validates datasets. Nothing here imports TensorFlow."""
