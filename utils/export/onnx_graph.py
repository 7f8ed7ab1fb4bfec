"""Assembles a checkpoint's ONNX model: the network from `OnnxBuilder`, between the graphs of the box logic."""

import json

import numpy as np
import onnx
from onnx import TensorProto, helper

from nets.architecture import build_architecture
from nets.geometry import get_anchor_shapes
from nets.heads import build_box_predictor, build_rpn_head
from utils.export.box_graphs import BoxGraphSpec, get_box_graph
from utils.export.onnx_builder import OnnxBuilder, RoiCrops
from utils.export.onnx_writer import OnnxWriter
from utils.runtime.engine import ModelInfo
from utils.weights.checkpoint import Checkpoint

NO_OBJECTNESS_THRESHOLD = -1.0


def build_onnx_model(checkpoint: Checkpoint, int8: bool, standalone: bool = False) -> onnx.ModelProto:
    """Return the equivalent of `Detector.detect_resized`, with the inputs `pixels`, `confidence` and `nms_iou`.

    Args:
        int8: quantize the hidden layers with `checkpoint.calibration.ranges`.
        standalone: build an export instead, which resizes `pixels` itself and has constant thresholds.
    """
    config, calibration, writer = checkpoint.config, checkpoint.calibration, OnnxWriter()
    info = ModelInfo.from_checkpoint(checkpoint, "int8" if int8 else "float32")
    architecture = build_architecture(config)
    builder = OnnxBuilder(writer, checkpoint.weights, config, calibration.ranges if int8 else {})

    def add_box_graph(name: str, **inputs: str) -> dict[str, str]:
        return writer.add_subgraph(get_box_graph(BoxGraphSpec.from_config(name, config)), inputs)

    def get_size(pixels: str) -> str:
        return writer.add_node("Cast", writer.add_node("Shape", pixels, end=2), to=TensorProto.INT32)

    pixels = resized = writer.add_input("pixels", np.uint8, ("height", "width", 3))
    if standalone:
        resized = add_box_graph("resize", pixels=pixels)["resized"]
        thresholds = {name: writer.add_constant(getattr(info, name), name=name) for name in ("confidence", "nms_iou")}
    else:
        thresholds = {name: writer.add_input(name, np.float32, ()) for name in ("confidence", "nms_iou")}
    image_size = get_size(resized)

    features = architecture.build_neck(architecture.build_backbone(builder.preprocess(resized), builder), builder)
    logit_map, delta_map = build_rpn_head(features, architecture.rpn_channels, config, builder)
    half_sizes, threshold = get_anchor_shapes(config) / 2, calibration.objectness_threshold
    proposals = add_box_graph(
        "propose",
        logit_map=logit_map.value,
        delta_map=delta_map.value,
        image_size=image_size,
        base_anchors=writer.add_constant(np.hstack([-half_sizes, half_sizes])),
        pre_nms_proposals=writer.add_constant(config.pre_nms_proposals, np.int32),
        proposals=writer.add_constant(config.proposals, np.int32),
        objectness_threshold=writer.add_constant(NO_OBJECTNESS_THRESHOLD if threshold is None else threshold),
    )
    roi_features = architecture.build_roi_head(RoiCrops(features, proposals["normalized_rois"]), builder)
    logits, deltas = build_box_predictor(roi_features, len(checkpoint.classes), builder)
    outputs = add_box_graph(
        "postprocess",
        rois=proposals["rois"],
        objectness=proposals["objectness"],
        objectness_exponent=writer.add_constant(calibration.objectness_exponent),
        logits=logits.value,
        deltas=deltas.value,
        image_size=image_size,
        **thresholds,
    )
    boxes = outputs["boxes"]
    if standalone:
        sizes = {"image_size": image_size, "original_size": get_size(pixels)}
        boxes = add_box_graph("rescale", boxes=boxes, **sizes)["rescaled_boxes"]

    writer.add_output(outputs["best_score"], "best_score", np.float32, ())
    writer.add_output(boxes, "boxes", np.float32, ("count", 4))
    writer.add_output(outputs["class_ids"], "class_ids", np.int32, ("count",))
    writer.add_output(outputs["scores"], "scores", np.float32, ("count",))
    helper.set_model_props(writer.model, {"class_names": json.dumps(checkpoint.classes), "frcnn": info.to_json()})
    return writer.model
