"""`nets.roi_pooling.pool_rois` as ONNX nodes, for one image. `rois` are (R, 4) normalized x1, y1, x2, y2."""

from typing import Any

import numpy as np
from onnx import TensorProto

from utils.export.onnx_writer import OnnxWriter

INTERPOLATION_SCALE = 1 / 255  # of the uint8 bilinear weights


def _get_lengths(writer: OnnxWriter, features: str, *axes: int) -> str:
    lengths = writer.add_node("Gather", writer.add_node("Shape", features), writer.add_indices(*axes))
    return writer.add_node("Cast", lengths, to=TensorProto.FLOAT)


def _scale_to_cell_centers(writer: OnnxWriter, rois: str, extent: str) -> str:
    """Return `rois` in the coordinates in which a cell's center is its index. `extent` is (w, h, w, h)."""
    zero, one = writer.add_constant(0), writer.add_constant(1)
    return writer.add_node("Mul", writer.add_node("Clip", rois, zero, one), writer.add_node("Sub", extent, one))


def add_max_roi_pool(writer: OnnxWriter, features: str, rois: str, size: int) -> str:
    """Float32 (1, C, h, w) -> (R, C, size, size)."""
    boxes = writer.add_node("Mul", rois, _get_lengths(writer, features, 3, 2, 3, 2))
    indexed_boxes = writer.add_node("Pad", boxes, writer.add_indices(0, 1, 0, 0))  # column 0 is the image index
    return writer.add_node("MaxRoiPool", features, indexed_boxes, pooled_shape=[size, size])


def add_roi_align(writer: OnnxWriter, features: str, rois: str, size: int, step: int) -> str:
    """Float32 (1, C, h, w) -> every `step`th row and column of the bilinear (R, C, size, size) crops."""
    # RoiAlign samples the center of each bin, so the box extends half a step beyond its first and last samples.
    sample_count = size // step
    start, end = -0.5 * step / (size - 1), (sample_count - 0.5) * step / (size - 1)
    extrapolation = writer.add_constant(np.kron([[1 - start, 1 - end], [start, end]], np.eye(2)))
    boxes = _scale_to_cell_centers(writer, rois, _get_lengths(writer, features, 3, 2, 3, 2))
    boxes = writer.add_node("Add", writer.add_node("MatMul", boxes, extrapolation), writer.add_constant(0.5))
    image_indices = writer.add_node("Expand", writer.add_indices(0), writer.add_node("Shape", rois, end=1))
    attributes: dict[str, Any] = {"output_height": sample_count, "output_width": sample_count, "sampling_ratio": 1}
    return writer.add_node("RoiAlign", features, boxes, image_indices, **attributes)


def add_quantized_roi_align(
    writer: OnnxWriter,
    features: str,
    rois: str,
    size: int,
    step: int,
    input_parameters: tuple[str, str],
    output_parameters: tuple[str, str],
) -> str:
    """`add_roi_align` from uint8 (1, h, w, C) to uint8 (R, size, size, C). Parameters are (scale, zero point).

    Each sample is the integer product of 4 weights and its 4 neighboring cells. That copies contiguous channels,
    and is 4 to 8 times faster than RoiAlign, which needs float32 with the channels first.
    """
    add_node, add_constant = writer.add_node, writer.add_constant
    sample_count, one = size // step, add_constant(1)
    boxes = _scale_to_cell_centers(writer, rois, _get_lengths(writer, features, 2, 1, 2, 1))
    rows, columns, row_offsets, column_offsets = np.indices((sample_count, sample_count, 2, 2)).reshape(4, -1)

    def interpolate_axis(samples: np.ndarray, offsets: np.ndarray, box_column: int, length: str) -> tuple[str, str]:
        """Return the (R, 4 size size) cell indices and weights along one axis."""
        matrix, fractions = np.zeros((4, len(samples))), samples * step / (size - 1)
        matrix[box_column], matrix[box_column + 2] = 1 - fractions, fractions
        positions = add_node("MatMul", boxes, add_constant(matrix))
        cells = add_node("Add", add_node("Floor", positions), add_constant(offsets))
        weights = add_node("Sub", one, add_node("Abs", add_node("Sub", positions, cells)))
        return add_node("Min", cells, add_node("Sub", length, one)), weights

    height, width = _get_lengths(writer, features, 1), _get_lengths(writer, features, 2)
    ys, y_weights = interpolate_axis(rows, row_offsets, 1, height)
    xs, x_weights = interpolate_axis(columns, column_offsets, 0, width)
    indices = add_node("Cast", add_node("Add", add_node("Mul", ys, width), xs), to=TensorProto.INT64)
    indices = add_node("Reshape", indices, writer.add_indices(0, sample_count, sample_count, 4))
    neighbors = add_node("Gather", add_node("Flatten", features, axis=3), indices, label="roi_neighbors")

    weight_parameters = add_constant(INTERPOLATION_SCALE), add_constant(0, np.uint8)
    weights = add_node("Mul", y_weights, x_weights)
    weights = add_node("Reshape", weights, writer.add_indices(0, sample_count, sample_count, 1, 4))
    weights = add_node("QuantizeLinear", weights, *weight_parameters)
    samples = add_node("QLinearMatMul", weights, *weight_parameters, neighbors, *input_parameters, *output_parameters)
    return add_node("Squeeze", samples, writer.add_indices(3))
