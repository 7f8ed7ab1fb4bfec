"""Runs an ONNX model in ONNX Runtime, without TensorFlow."""

import threading
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from config import Config
from utils.devices import get_cpu_count
from utils.errors import UserError
from utils.runtime.engine import Engine, ModelInfo, describe_cpu
from utils.runtime.onnx_session import create_session

OUTPUT_NAMES = ("boxes", "scores", "class_ids", "best_score")


class _SessionRunner:
    """A single call uses every core. Concurrent calls use one each, which avoids synchronizing at every node."""

    def __init__(self, model: bytes) -> None:
        self.thread_count = get_cpu_count()
        self.session = create_session(model, self.thread_count)
        self._model = model
        self._single_thread_session = self.session if self.thread_count == 1 else None
        self._active_count = 0
        self._lock = threading.Lock()

    def _select_session(self) -> Any:
        if 2 * self._active_count <= self.thread_count:
            return self.session
        if self._single_thread_session is None:
            self._single_thread_session, self._model = create_session(self._model, 1), b""
        return self._single_thread_session

    def __call__(self, pixels: np.ndarray, confidence: float, nms_iou: float) -> dict[str, Any]:
        thresholds = {"confidence": np.array(confidence, np.float32), "nms_iou": np.array(nms_iou, np.float32)}
        try:
            with self._lock:
                self._active_count += 1
                session = self._select_session()
            outputs = session.run(OUTPUT_NAMES, {"pixels": pixels, **thresholds})
        finally:
            with self._lock:
                self._active_count -= 1
        return dict(zip(OUTPUT_NAMES, outputs, strict=True))


def create_onnx_engine(model: bytes, path: Path, config: Config | None = None) -> Engine:
    """Load a serialized result of `build_onnx_model`.

    Args:
        path: names the model in errors.
        config: replaces the stored one, to resize images differently.
    """
    try:
        runner = _SessionRunner(model)
    except Exception as error:  # ONNX Runtime's errors share no base class
        raise UserError(f"{path}: ONNX Runtime cannot load it: {str(error).partition('\n')[0]}") from error
    info = ModelInfo.from_json(runner.session.get_modelmeta().custom_metadata_map.get("frcnn"), path)
    device = f"{describe_cpu(runner.thread_count)} with ONNX Runtime"
    return Engine(replace(info, config=config or info.config), device, runner)


def load_onnx_export(path: Path) -> Engine:
    """Load an export. Its thresholds are constants, which a caller can override once they are also inputs."""
    import onnx
    from google.protobuf.message import DecodeError

    try:
        model = onnx.load(path, "protobuf", load_external_data=False)
    except DecodeError as error:
        raise UserError(f"{path}: corrupt, or not an ONNX model") from error
    if any(tensor.external_data for tensor in model.graph.initializer):
        raise UserError(f"{path}: refers to weights in other files, which an export never does")
    ModelInfo.from_json({entry.key: entry.value for entry in model.metadata_props}.get("frcnn"), path)
    for name in ("confidence", "nms_iou"):
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, []))
    return create_onnx_engine(model.SerializeToString(), path)
