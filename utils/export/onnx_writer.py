"""Collects the nodes and constants of an ONNX graph."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

OPSET = 18  # the first with an antialiased Resize
IR_VERSION = 8


class OnnxWriter:
    """A value is its name in the graph."""

    def __init__(self) -> None:
        opsets = [helper.make_opsetid("", OPSET)]
        self.model = helper.make_model(onnx.GraphProto(name="frcnn"), opset_imports=opsets, ir_version=IR_VERSION)
        self._counter = itertools.count()

    def _create_name(self, prefix: str) -> str:
        return f"{prefix}_{next(self._counter)}"

    def add_input(self, name: str, dtype: type, shape: Sequence[int | str]) -> str:
        element_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self.model.graph.input.append(helper.make_tensor_value_info(name, element_type, shape))
        return name

    def add_output(self, value: str, name: str, dtype: type, shape: Sequence[int | str]) -> None:
        element_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self.model.graph.node.append(helper.make_node("Identity", [value], [name]))
        self.model.graph.output.append(helper.make_tensor_value_info(name, element_type, shape))

    def add_constant(self, values: Any, dtype: Any = np.float32, name: str | None = None) -> str:
        name = name or self._create_name("constant")
        self.model.graph.initializer.append(numpy_helper.from_array(np.asarray(values, dtype), name))
        return name

    def add_indices(self, *indices: int) -> str:
        """Add a constant int64 vector."""
        return self.add_constant(indices, np.int64)

    def add_node(self, op_type: str, *inputs: str, label: str = "", **attributes: Any) -> str:
        """Add a node with one output. Its name starts with `label`, which identifies it in a profile."""
        name = self._create_name(label or op_type)
        self.model.graph.node.append(helper.make_node(op_type, inputs, [name], name, **attributes))
        return name

    def add_subgraph(self, graph: onnx.GraphProto, inputs: Mapping[str, str]) -> dict[str, str]:
        """Copy `graph`, with our values as its `inputs`. Return its outputs by their names in `graph`."""
        prefix = self._create_name(graph.name) + "/"
        graph = onnx.compose.add_prefix_graph(graph, prefix)
        for entry in graph.input:
            source = inputs[entry.name.removeprefix(prefix)]
            self.model.graph.node.append(helper.make_node("Identity", [source], [entry.name]))
        self.model.graph.node.extend(graph.node)
        self.model.graph.initializer.extend(graph.initializer)
        return {entry.name.removeprefix(prefix): entry.name for entry in graph.output}
