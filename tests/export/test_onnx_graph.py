"""The ONNX model against the TensorFlow graph, for every architecture."""

import os
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import build_random_checkpoint, compute_match_rate

from nets.builders.shape_inference import infer_model_shapes
from nets.detector import Detector
from nets.roi_pooling import pool_rois
from utils.export import box_graphs
from utils.export.int8_backbone import Int8Backbone
from utils.export.onnx_builder import CHANNELS_FIRST, CHANNELS_LAST, Activation, OnnxBuilder
from utils.export.onnx_graph import build_onnx_model
from utils.export.onnx_roi_pooling import add_max_roi_pool
from utils.export.onnx_writer import OnnxWriter
from utils.export.quantization import Quantization, quantize_weights, round_balanced
from utils.export.source_digest import compute_source_digest
from utils.runtime.onnx_engine import create_onnx_engine
from utils.runtime.onnx_session import create_session
from utils.weights.checkpoint import Calibration

PIXELS = np.random.default_rng(0).integers(0, 256, (17, 21, 3), np.uint8).repeat(8, 0).repeat(8, 1)[:131, :165]
THRESHOLDS = {"confidence": np.array(0.05, np.float32), "nms_iou": np.array(0.5, np.float32)}


@pytest.fixture(scope="module", params=["c4", "fpn", "vgg16"])
def calibrated(request):
    """A checkpoint, and TensorFlow's activations and detections on PIXELS."""
    checkpoint, activations = build_random_checkpoint(architecture=request.param, base_filters=8), {}

    def record_activation(name, x):
        activations.setdefault(name, x.numpy())
        return x

    detector = Detector(checkpoint.weights, checkpoint.config, 2, activation_hook=record_activation)
    detections = detector.detect_resized(PIXELS, 0.05, 0.5)
    ranges = {name: (float(x.min()), float(x.max())) for name, x in activations.items()}
    return replace(checkpoint, calibration=Calibration(0.5, None, ranges)), detector, detections


def detect_with_onnx(checkpoint, int8):
    model = build_onnx_model(checkpoint, int8)
    onnx.checker.check_model(model)
    return create_onnx_engine(model.SerializeToString(), Path("model")).detect_pixels(PIXELS, 0.05, 0.5)


def test_float32_matches_tensorflow(calibrated):
    checkpoint, _, expected = calibrated
    actual = detect_with_onnx(checkpoint, int8=False)
    assert len(actual) > 5
    np.testing.assert_allclose(actual.scores, expected["scores"], atol=1e-4)
    assert compute_match_rate(expected["boxes"], actual.boxes, 0.999) == 1


def test_int8_is_close_to_float32(calibrated):
    checkpoint, _, expected = calibrated
    actual = detect_with_onnx(checkpoint, int8=True)
    assert actual.best_score == pytest.approx(float(expected["best_score"]), abs=0.05)


def test_every_hidden_layer_runs_as_an_integer_kernel(calibrated, tmp_path):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    checkpoint, options = calibrated[0], onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "optimized.onnx"), 3
    model = build_onnx_model(checkpoint, int8=True).SerializeToString()
    onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    counts = Counter(node.op_type for node in onnx.load(tmp_path / "optimized.onnx").graph.node)
    layers = infer_model_shapes(checkpoint.config, 2).layers.values()
    assert counts["QLinearConv"] + counts["QGemm"] == sum(not layer.is_output for layer in layers)
    assert counts["QLinearAdd"] == {"c4": 16, "fpn": 18, "vgg16": 0}[checkpoint.config.architecture]
    assert counts["Conv"] == counts["RoiAlign"] == counts["MaxPool"] == counts["Loop"] == 0
    # Only the pixels and the RoI weights are quantized, and only the four output layers read float32.
    assert counts["QuantizeLinear"] <= 3 and counts["DequantizeLinear"] <= 4


def test_int8_backbone_matches_the_full_model(calibrated):
    checkpoint, detector, _ = calibrated
    backbone = Int8Backbone(checkpoint.weights, checkpoint.config, checkpoint.calibration.ranges, 1)
    outputs = backbone.run(PIXELS)
    for actual, scale, expected in zip(outputs, backbone.scales, detector.run_backbone(PIXELS[None]), strict=True):
        assert actual.dtype == np.uint8
        assert np.linalg.norm(actual * scale - expected[0]) < 0.1 * np.linalg.norm(expected)

    model = build_onnx_model(checkpoint, int8=True)
    label = {"c4": "res4f_", "fpn": "res5c_", "vgg16": "block5_conv3_"}[checkpoint.config.architecture]
    last_node = [node for node in model.graph.node if node.name.startswith(label)][-1]
    name = next(node.output[0] for node in model.graph.node if last_node.output[0] in node.input)
    model.graph.output.add().name = name
    (features,) = create_session(model.SerializeToString(), 1).run([name], {"pixels": PIXELS, **THRESHOLDS})
    np.testing.assert_array_equal(features[0].transpose(1, 2, 0), outputs[-1])
    with pytest.raises(ValueError, match="ranges.*none for pixels"):
        Int8Backbone(checkpoint.weights, checkpoint.config, {}, 1)


@pytest.mark.parametrize("step", [1, 2])
def test_quantized_roi_pooling_matches_tensorflow(step):
    rng, writer = np.random.default_rng(0), OnnxWriter()
    features = rng.integers(0, 256, (1, 9, 13, 5), np.uint8)
    rois = np.float32([[0, 0, 1, 1], [0.31, 0.12, 0.8, 0.45], [0.5, 0.5, 0.5, 0.5], [0.9, 0.7, 1.2, 1.1]])
    builder, quantization = OnnxBuilder(writer, {}, build_random_checkpoint().config, {}), Quantization(1.0, 100)
    source = builder.transpose(
        Activation(writer.add_input("x", np.uint8, features.shape), quantization), CHANNELS_FIRST
    )
    crops = builder._pool_rois(source, writer.add_constant(rois), quantization, step)
    writer.add_output(builder.transpose(crops, CHANNELS_LAST).value, "crops", np.uint8, (4, 14 // step, 14 // step, 5))
    (actual,) = create_session(writer.model.SerializeToString(), 1).run(None, {"x": features})
    expected = pool_rois(features.astype(np.float32), rois, np.zeros(4, np.int32), "bilinear", 14, step)
    np.testing.assert_allclose(actual, expected, atol=1.5)


def test_max_roi_pooling_matches_tensorflow():
    rng, writer = np.random.default_rng(0), OnnxWriter()
    features = rng.random((1, 38, 47, 3), np.float32)
    rois = np.sort(rng.random((50, 2, 2), np.float32), axis=1).reshape(50, 4)
    crops = add_max_roi_pool(writer, writer.add_input("x", np.float32, (1, 3, 38, 47)), writer.add_constant(rois), 14)
    writer.add_output(crops, "crops", np.float32, (50, 3, 14, 14))
    (actual,) = create_session(writer.model.SerializeToString(), 1).run(None, {"x": features.transpose(CHANNELS_FIRST)})
    expected = pool_rois(features, rois, np.zeros(50, np.int32), "max", 14)
    np.testing.assert_array_equal(actual.transpose(CHANNELS_LAST), expected)


@pytest.mark.parametrize("shape", [(5, 7, 3, 3), (5, 900, 1, 1)])
def test_balanced_rounding_cancels_errors(shape):
    kernel = np.random.default_rng(0).uniform(-64, 64, shape)
    errors = round_balanced(kernel) - kernel
    assert np.abs(errors.sum(axis=(2, 3) if shape[2] > 1 else 1)).max() <= 0.5 and np.abs(errors).max() < 1


def test_int8_sums_cannot_saturate_without_vnni():
    kernel = np.random.default_rng(0).normal(size=(50, 8, 3, 3))
    kernel[0], kernel[1] = 1, 0
    codes, bias, scales = quantize_weights(kernel, np.ones(50), 0.1)
    assert 2 * 255 * int(np.abs(codes).max()) <= 2**15 - 1
    assert (np.abs(codes * scales[:, None, None, None] - kernel) <= scales[:, None, None, None]).all()
    np.testing.assert_allclose(bias * scales * 0.1, 1, atol=0.01)


def test_templates_are_up_to_date():
    expected_paths = {spec.template_path for spec in box_graphs.get_template_specs()}
    assert set(box_graphs.TEMPLATE_DIRECTORY.iterdir()) == expected_paths, "run: python -m utils.export.box_graphs"


def test_fine_tuned_models_use_the_templates():
    changes = {"anchor_box_scales": (9, 30), "min_size": 500, "proposals": 900, "pre_nms_proposals": 9000}
    config = replace(build_random_checkpoint(architecture="fpn").config, class_agnostic_nms=True, **changes)
    for name in ("propose", "postprocess"):
        assert box_graphs.BoxGraphSpec.from_config(name, config).template_path.exists()
    assert not box_graphs.BoxGraphSpec.from_config("propose", replace(config, rpn_nms_iou=0.3)).template_path.exists()


def test_source_digest_ignores_only_formatting_and_imports(tmp_path):
    sources = [
        b'"""Doc."""\nfrom nets import bbox\ndef f():\n    import config\n    return 1\n',
        b"from frcnn.nets import bbox\r\ndef f():  # note\r\n    from frcnn import config\r\n    return 1\r\n",
        b"from nets import bbox\ndef f():\n    return 2\n",
    ]
    for index, source in enumerate(sources):
        (tmp_path / f"{index}.py").write_bytes(source)
    original, rewritten, changed = (compute_source_digest(tmp_path / f"{index}.py") for index in range(3))
    assert original == rewritten != changed
