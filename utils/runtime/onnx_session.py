"""Creates ONNX Runtime sessions."""

import os
from typing import Any


def create_session(model: bytes, thread_count: int) -> Any:
    """Return a CPU `InferenceSession` of a serialized `model`. Several threads may run it at once."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # it is read when the runtime loads
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = thread_count
    options.enable_mem_pattern = False  # it would keep a plan for each image size
    # Threads that spin while they wait would take the cores from decoding and drawing.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
