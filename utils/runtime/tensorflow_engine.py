"""Runs a checkpoint or a SavedModel in TensorFlow."""

import threading
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from nets.builders.folding import fold_norms
from nets.builders.shape_inference import infer_model_shapes
from nets.detector import PIXELS, Detector
from nets.tracing import trace_function
from utils.devices import get_cpu_count, get_gpu_names, release_memory
from utils.errors import UserError
from utils.runtime.batch_runner import BatchRunner
from utils.runtime.engine import Engine, ModelInfo, RunFunction, describe_cpu
from utils.weights.checkpoint import Checkpoint

SIGNATURE = (PIXELS, tf.TensorSpec((), name="confidence"), tf.TensorSpec((), name="nms_iou"))
MAX_CONCURRENT_RUNS = 2  # each holds the network's activations, and already uses every core


def build_detector(checkpoint: Checkpoint, dtype: str = "float32") -> Detector:
    """Return the `Detector` of `checkpoint`, with its batch norms folded.

    The weights are variables: as constants, they would be copied with the graph at each optimization pass.
    """
    config, class_count = checkpoint.config, len(checkpoint.classes)
    weights = fold_norms(checkpoint.weights, infer_model_shapes(config, class_count).layers, config.norm_epsilon)
    variables = {name: tf.Variable(values, trainable=False) for name, values in weights.items()}
    threshold, exponent = checkpoint.calibration.objectness_threshold, checkpoint.calibration.objectness_exponent
    return Detector(variables, config, class_count, threshold, dtype, objectness_exponent=exponent)


def _describe_device() -> str:
    names = get_gpu_names()
    return f"{f'the GPU ({names[0]})' if names else describe_cpu(get_cpu_count())} with TensorFlow"


def _limit_memory(detect: RunFunction) -> RunFunction:
    semaphore = threading.Semaphore(MAX_CONCURRENT_RUNS)

    def run(pixels: np.ndarray, confidence: float, nms_iou: float) -> Any:
        with semaphore:
            outputs = detect(pixels, confidence, nms_iou)
        release_memory()
        return outputs

    return run


def create_tensorflow_engine(checkpoint: Checkpoint, batched: bool = False, dtype: str = "float32") -> Engine:
    """Trace one graph for every image size. `batched` runs concurrent calls together on padded shapes, for a GPU."""
    detector, info = build_detector(checkpoint, dtype), ModelInfo.from_checkpoint(checkpoint, dtype)
    if batched:
        return Engine(info, _describe_device(), BatchRunner(detector))
    detect = trace_function(detector.detect_resized, *SIGNATURE)
    detect.get_concrete_function()
    return Engine(info, _describe_device(), _limit_memory(detect))


def load_saved_model(directory: Path) -> Engine:
    """Load an export of `write_saved_model`."""
    try:
        module = tf.saved_model.load(str(directory))
        info = ModelInfo.from_json(module.info.numpy(), directory)
    except (OSError, AttributeError, ValueError, tf.errors.OpError) as error:
        raise UserError(f"{directory}: is not a SavedModel that export.py wrote") from error
    # The lambda keeps the module, and with it the function's resources, alive.
    return Engine(info, _describe_device(), _limit_memory(lambda *inputs: module.detect(*inputs)))
