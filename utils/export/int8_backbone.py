"""A frozen backbone in int8, for training: the nodes of the full int8 model, up to the neck."""

from collections.abc import Mapping

import numpy as np

from config import Config
from nets.architecture import build_architecture
from utils.export.onnx_builder import CHANNELS_LAST, OnnxBuilder, Ranges
from utils.export.onnx_writer import OnnxWriter
from utils.runtime.onnx_session import create_session


class Int8Backbone:
    """Runs in ONNX Runtime. For throughput, use `thread_count=1` and call `run` from one thread per core.

    Args:
        checkpoint_weights: the backbone's tensors by name. Others are ignored.
        ranges: the minimum and maximum of its activations, as in `Calibration.ranges`.
        thread_count: the threads of one call.

    Attributes:
        scales: float32, one per output. A feature is its uint8 value times the scale.
    """

    def __init__(
        self, checkpoint_weights: Mapping[str, np.ndarray], config: Config, ranges: Ranges, thread_count: int
    ) -> None:
        writer = OnnxWriter()
        builder = OnnxBuilder(writer, checkpoint_weights, config, ranges)
        images = builder.preprocess(writer.add_input("pixels", np.uint8, ("height", "width", 3)))
        outputs = build_architecture(config).build_backbone(images, builder)
        if missing_names := [name for name in ("pixels", *builder.layers) if name not in ranges]:
            raise ValueError(f"ranges: expected every activation of the backbone, got none for {missing_names[0]}")
        for index, output in enumerate(outputs):
            if output.quantization is None or output.quantization.zero_point:
                raise ValueError(f"ranges: expected backbone output {index} to start at 0, got {output.quantization}")
            shape = (1, f"height{index}", f"width{index}", f"channels{index}")
            writer.add_output(builder.transpose(output, CHANNELS_LAST).value, f"features{index}", np.uint8, shape)
        self.scales = np.array([output.quantization.scale for output in outputs], np.float32)
        self._session = create_session(writer.model.SerializeToString(), thread_count)

    def run(self, pixels: np.ndarray) -> list[np.ndarray]:
        """(H, W, 3) uint8 RGB -> each output as (h, w, C) uint8, finest first. Thread-safe."""
        # Copies, because an output is a view that would pin a block of the session's memory arena.
        return [features[0].copy() for features in self._session.run(None, {"pixels": np.ascontiguousarray(pixels)})]
