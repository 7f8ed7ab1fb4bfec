"""Checks that two logical devices give the update of one. Usage: two_devices.py DATA ARCHITECTURE OPTIMIZER

Logical devices must be configured before TensorFlow initializes, so this check needs a process of its own.
"""

import sys
from pathlib import Path

import numpy as np
import tensorflow as tf
from helpers import build_loader, build_plan, build_random_checkpoint

from utils.data.load import load_dataset
from utils.training.distributed import DistributedContext
from utils.training.schedule import Phase
from utils.training.train_step import TrainStep

GPU_MEGABYTES = 2048


def compute_update(checkpoint, loader, strategy, optimizer):
    """Return the losses of the first step, and the concatenated change of all weights after the second."""
    context = DistributedContext(strategy)
    plan = build_plan(checkpoint.config, context, optimizer=optimizer, batch_size=2, mixed_precision=False)
    train_step = TrainStep(checkpoint, plan, context)
    step_function = train_step.build_function(Phase(frozen=True), loader.collator.get_spec())
    losses = [
        step_function(loader.load_batches(step, context.local_replica_ids, context.replica_count), 1e-5)
        for step in range(2)
    ]
    updates = [(values - checkpoint.weights[name]).ravel() for name, values in train_step.get_weights().items()]
    return list(losses[0].values()), np.concatenate(updates)


def main(data, architecture, optimizer):
    if gpus := tf.config.list_physical_devices("GPU"):
        device, memory_limit = gpus[0], GPU_MEGABYTES
        tf.config.experimental.enable_tensor_float_32_execution(False)
    else:
        device, memory_limit = tf.config.list_physical_devices("CPU")[0], None
        tf.config.experimental.enable_op_determinism()  # on a GPU, crop_and_resize has no deterministic gradient
    tf.config.set_logical_device_configuration(device, [tf.config.LogicalDeviceConfiguration(memory_limit)] * 2)
    dataset = load_dataset(Path(data))
    checkpoint = build_random_checkpoint(dataset.classes, architecture=architecture)
    loader = build_loader(dataset.splits["train"], checkpoint)
    losses, update = compute_update(checkpoint, loader, tf.distribute.get_strategy(), optimizer)
    mirrored_strategy = tf.distribute.MirroredStrategy([f"{device.device_type}:{index}" for index in range(2)])
    mirrored_losses, mirrored_update = compute_update(checkpoint, loader, mirrored_strategy, optimizer)
    np.testing.assert_allclose(mirrored_losses, losses, rtol=1e-4)
    assert np.linalg.norm(mirrored_update - update) < 0.01 * np.linalg.norm(update)


if __name__ == "__main__":
    main(*sys.argv[1:])
