"""Writes a checkpoint as a TensorFlow SavedModel."""

from pathlib import Path

import tensorflow as tf

from nets.bbox import MAX_DETECTIONS
from nets.detector import PIXELS
from nets.tracing import trace_function
from utils.runtime.engine import ModelInfo
from utils.runtime.tensorflow_engine import SIGNATURE, build_detector
from utils.weights.checkpoint import Checkpoint

IMAGE_BYTES = tf.TensorSpec((None,), tf.string, "image_bytes")
BATCH_OUTPUT_SPECS = {
    "boxes": tf.TensorSpec((MAX_DETECTIONS, 4)),
    "scores": tf.TensorSpec((MAX_DETECTIONS,)),
    "class_ids": tf.TensorSpec((MAX_DETECTIONS,), tf.int32),
    "count": tf.TensorSpec((), tf.int32),
    "best_score": tf.TensorSpec(()),
}


def write_saved_model(checkpoint: Checkpoint, directory: Path) -> None:
    """Write `detect`, `serve` (the signature `serving_default`) and `serve_batch` (`serving_batch`)."""
    info, module = ModelInfo.from_checkpoint(checkpoint), tf.Module()
    detector = build_detector(checkpoint)
    module.weights = list(detector.builder.weights.values())
    module.detect = trace_function(detector.detect, *SIGNATURE)
    module.class_names = tf.Variable(checkpoint.classes, trainable=False)
    module.info = tf.Variable(info.to_json(), trainable=False)

    def serve(pixels: tf.Tensor) -> dict[str, tf.Tensor]:
        detections = module.detect(pixels, info.confidence, info.nms_iou)
        return detections | {"labels": tf.gather(module.class_names, detections["class_ids"])}

    def detect_encoded(encoded_image: tf.Tensor) -> dict[str, tf.Tensor]:
        pixels = tf.io.decode_image(encoded_image, channels=3, expand_animations=False)
        detections = module.detect(pixels, info.confidence, info.nms_iou)
        count = tf.shape(detections["scores"])[0]
        padding = [0, MAX_DETECTIONS - count]
        return {
            "boxes": tf.pad(detections["boxes"], [padding, [0, 0]]),
            "scores": tf.pad(detections["scores"], [padding]),
            "class_ids": tf.pad(detections["class_ids"], [padding], constant_values=-1),
            "count": count,
            "best_score": detections["best_score"],
        }

    def serve_batch(image_bytes: tf.Tensor) -> dict[str, tf.Tensor]:
        outputs = tf.map_fn(detect_encoded, image_bytes, fn_output_signature=BATCH_OUTPUT_SPECS, parallel_iterations=2)
        length = tf.reduce_max(tf.pad(outputs["count"], [[0, 1]], constant_values=1))
        outputs |= {name: outputs[name][:, :length] for name in ("boxes", "scores", "class_ids")}
        return outputs | {"labels": tf.gather(tf.concat([[""], module.class_names], 0), outputs["class_ids"] + 1)}

    module.serve = trace_function(serve, PIXELS)
    module.serve_batch = trace_function(serve_batch, IMAGE_BYTES)
    signatures = {"serving_default": module.serve, "serving_batch": module.serve_batch}
    try:
        tf.saved_model.save(module, str(directory), signatures)
    except tf.errors.OpError as error:
        raise OSError(error.message) from error
