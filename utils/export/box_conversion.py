"""Converts the steps of `Detector` that have no weights to ONNX, with tf2onnx."""

import logging
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx
import tensorflow as tf
import tf2onnx
from onnx import TensorProto

from nets.bbox import BBoxUtility, RoiOutputs
from nets.detector import PIXELS, count_rois_to_classify, rescale_boxes, resize_pixels
from nets.rpn import flatten_rpn_outputs
from nets.tracing import trace_function
from utils.export.onnx_writer import OPSET

IMAGE_SIZE = tf.TensorSpec((2,), tf.int32, "image_size")


class _SymbolicBBoxUtility(BBoxUtility):
    """`config` holds only some fields, and it and `base_anchors` may hold tensors."""

    def __init__(self, config: Any, base_anchors: Any = None) -> None:
        self.config, self.base_anchors = config, base_anchors
        self.stride = getattr(config, "rpn_stride", 0)


def _resize(config: Any, pixels: tf.Tensor) -> dict[str, tf.Tensor]:
    return {"resized": resize_pixels(pixels, config)}


def _propose(config: Any, *inputs: tf.Tensor) -> dict[str, tf.Tensor]:
    logit_map, delta_map, image_size, base_anchors, objectness_threshold, *proposal_counts = inputs
    config.pre_nms_proposals, config.proposals = proposal_counts
    bbox_utility, feature_shape = _SymbolicBBoxUtility(config, base_anchors), tf.shape(logit_map)[1:3]
    logits, deltas = flatten_rpn_outputs(logit_map, delta_map, config)
    objectness, deltas = tf.sigmoid(tf.reshape(logits, [-1])), tf.reshape(deltas, (-1, 4))
    anchors = bbox_utility.get_anchors(feature_shape, image_size)
    rois, objectness = bbox_utility.detection_out(objectness, deltas, anchors, image_size)
    roi_count = count_rois_to_classify(objectness, objectness_threshold)
    rois, objectness = rois[:roi_count], objectness[:roi_count]
    normalized_rois = bbox_utility.normalize(bbox_utility.pad_rois(rois, 1), feature_shape, image_size)
    return {"rois": rois, "objectness": objectness, "normalized_rois": normalized_rois}


def _postprocess(config: Any, *inputs: tf.Tensor) -> Any:
    rois, objectness, objectness_exponent, logits, deltas, image_size, confidence, nms_iou = inputs
    roi_count = tf.shape(rois)[0]
    roi_outputs = RoiOutputs(rois, objectness, tf.nn.softmax(logits)[:roi_count], deltas[:roi_count])
    return _SymbolicBBoxUtility(config).postprocess(roi_outputs, image_size, confidence, nms_iou, objectness_exponent)


def _rescale(config: Any, *inputs: tf.Tensor) -> dict[str, tf.Tensor]:
    return {"rescaled_boxes": rescale_boxes(*inputs)}


GRAPHS: dict[str, tuple[Callable, list[tf.TensorSpec]]] = {
    "resize": (_resize, [PIXELS]),
    "propose": (
        _propose,
        [
            tf.TensorSpec((1, None, None, None), name="logit_map"),
            tf.TensorSpec((1, None, None, None), name="delta_map"),
            IMAGE_SIZE,
            tf.TensorSpec((None, 4), name="base_anchors"),
            tf.TensorSpec((), name="objectness_threshold"),
            tf.TensorSpec((), tf.int32, "pre_nms_proposals"),
            tf.TensorSpec((), tf.int32, "proposals"),
        ],
    ),
    "postprocess": (
        _postprocess,
        [
            tf.TensorSpec((None, 4), name="rois"),
            tf.TensorSpec((None,), name="objectness"),
            tf.TensorSpec((), name="objectness_exponent"),
            tf.TensorSpec((None, None), name="logits"),
            tf.TensorSpec((None, None), name="deltas"),
            IMAGE_SIZE,
            tf.TensorSpec((), name="confidence"),
            tf.TensorSpec((), name="nms_iou"),
        ],
    ),
    "rescale": (
        _rescale,
        [tf.TensorSpec((None, 4), name="boxes"), IMAGE_SIZE, tf.TensorSpec((2,), tf.int32, "original_size")],
    ),
}


def _convert_scale_and_translate(graph: Any, node: Any, name: str, args: Any) -> None:
    """Replace TensorFlow's antialiased bicubic resize, which tf2onnx does not convert."""

    def add_node(op_type: str, *inputs: str, **attributes: object) -> str:
        return graph.make_node(op_type, list(inputs), attributes).output[0]

    images, size = node.input[:2]
    leading_sizes = graph.make_const(tf2onnx.utils.make_name(node.name), np.array([1, 3], np.int64)).output[0]
    sizes = add_node("Concat", leading_sizes, add_node("Cast", size, to=TensorProto.INT64), axis=0)
    channels_first = add_node("Transpose", add_node("Cast", images, to=TensorProto.FLOAT), perm=[0, 3, 1, 2])
    options = {"mode": "cubic", "cubic_coeff_a": -0.5, "antialias": 1, "exclude_outside": 1}
    resized = add_node("Resize", channels_first, "", "", sizes, **options)
    output = {"name": node.name, "outputs": node.output, "shapes": node.output_shapes, "dtypes": [TensorProto.FLOAT]}
    graph.remove_node(node.name)
    graph.make_node("Transpose", [resized], {"perm": [0, 2, 3, 1]}, **output)


def convert_box_graph(name: str, settings: dict[str, Any]) -> onnx.ModelProto:
    """Convert `GRAPHS[name]`, whose code may read only the `Config` fields in `settings`."""
    logging.getLogger("tf2onnx").setLevel(logging.CRITICAL)
    function, signature = GRAPHS[name]
    traced = trace_function(lambda *inputs: function(SimpleNamespace(**settings), *inputs), *signature)
    handlers: dict[str, Any] = {"ScaleAndTranslate": (_convert_scale_and_translate, [])}
    model, _ = tf2onnx.convert.from_function(traced, signature, OPSET, custom_op_handlers=handlers)
    model.graph.name = name
    return model
