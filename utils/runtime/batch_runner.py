"""Prediction for a GPU: concurrent calls run as one batch, padded to one of a few shapes.

cuDNN autotunes every convolution again for each new input shape.
"""

import threading
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from config import Config
from nets.batching import FeatureBatch, predict_batch, split_roi_outputs
from nets.bbox import RoiOutputs
from nets.builders.shape_inference import infer_feature_shapes
from nets.detector import Detector
from nets.tracing import trace_function

BATCH_SIZES = (1, 4, 8)
ROI_MULTIPLE = 64
SIDE_MULTIPLE = 32
SIDE_COUNT = 4  # padded lengths from min_size to max_size


def get_padded_size(image_size: tuple[int, int], config: Config) -> tuple[int, int]:
    """Return the (height, width) that a resized image is padded to: one of at most 2 SIDE_COUNT - 1."""
    lengths = np.ceil(np.linspace(config.min_size, config.max_size, SIDE_COUNT) / SIDE_MULTIPLE) * SIDE_MULTIPLE
    height, width = (int(min(lengths[lengths >= side], default=side)) for side in image_size)
    return height, width


@dataclass(eq=False)
class _Request:
    pixels: np.ndarray
    padded_size: tuple[int, int]
    result: Future = field(default_factory=Future)


class BatchRunner:
    """A `RunFunction`. No call waits for a batch to fill: a batch is whatever arrived during the previous one."""

    def __init__(self, detector: Detector) -> None:
        self.detector = detector
        self._pending: list[_Request] = []
        self._queue_lock, self._device_lock = threading.Lock(), threading.Lock()
        sizes, scalar = tf.TensorSpec((None, 2), tf.int32), tf.TensorSpec(())
        self._predict = trace_function(
            self._predict_batch, tf.TensorSpec((None, None, None, 3), tf.uint8), sizes, sizes
        )
        signature = RoiOutputs.get_spec(), tf.TensorSpec(2, tf.int32), scalar, scalar, scalar
        self._postprocess = trace_function(detector.bbox_utility.postprocess, *signature)

    def _predict_batch(
        self, pixels: tf.Tensor, image_sizes: tf.Tensor, feature_shapes: tf.Tensor
    ) -> tuple[RoiOutputs, tf.Tensor]:
        """The batch is filled up with blank images, which have no row in `image_sizes`."""
        features = self.detector.extract_features(pixels)
        blank_count = tf.shape(pixels)[0] - tf.shape(image_sizes)[0]
        padding = [[0, blank_count], [0, 0]]
        batch = FeatureBatch(features, tf.pad(image_sizes, padding, constant_values=1), tf.pad(feature_shapes, padding))
        return predict_batch(self.detector, batch, ROI_MULTIPLE)

    def _run_batch(self, requests: list[_Request]) -> list[RoiOutputs]:
        config = self.detector.config
        batch_size = min(size for size in BATCH_SIZES if size >= len(requests))
        pixels = np.empty((batch_size, *requests[0].padded_size, 3), np.uint8)
        pixels[:] = np.tile(np.rint(config.pixel_mean).clip(0, 255).astype(np.uint8), (pixels.shape[2], 1))
        image_sizes = [request.pixels.shape[:2] for request in requests]
        for index, (height, width) in enumerate(image_sizes):
            pixels[index, :height, :width] = requests[index].pixels
        feature_shapes = [infer_feature_shapes(config, size)[1][:2] for size in image_sizes]
        outputs = self._predict(pixels, np.array(image_sizes, np.int32), np.array(feature_shapes, np.int32))
        return split_roi_outputs(*outputs)[: len(requests)]

    def _serve(self, request: _Request) -> None:
        """Run `request` together with the pending requests of its shape."""
        with self._queue_lock:
            others = [other for other in self._pending if other.padded_size == request.padded_size]
            requests = [request, *(other for other in others if other is not request)][: BATCH_SIZES[-1]]
            self._pending = [other for other in self._pending if other not in requests]
        try:
            for member, outputs in zip(requests, self._run_batch(requests), strict=True):
                member.result.set_result(outputs)
        except BaseException as error:  # each caller raises it
            for member in requests:
                if not member.result.done():
                    member.result.set_exception(error)

    def __call__(self, pixels: np.ndarray, confidence: float, nms_iou: float) -> dict[str, Any]:
        request = _Request(pixels, get_padded_size(pixels.shape[:2], self.detector.config))
        with self._queue_lock:
            self._pending.append(request)
        with self._device_lock:
            if not request.result.done():
                self._serve(request)
        with tf.device("/CPU:0"):  # small tensors of varying shapes; the GPU is free for the next batch
            image_size, exponent = np.array(pixels.shape[:2], np.int32), self.detector.objectness_exponent
            return self._postprocess(request.result.result(), image_size, confidence, nms_iou, exponent)
