"""Eyepost's conventions on top of `onnx_ir`: the opset, the names of new nodes, and typed accessors."""

from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import DTypeLike
from onnx_ir.passes.common import RemoveUnusedNodesPass
from onnx_ir.tape import Tape

from eyepost.array_types import FloatArray

OPSET = 17
IR_VERSION = 8  # the version that introduced OPSET, so every runtime with that opset loads it


class GraphEditor:
    """Edits a copy of `model`'s graph. New nodes and initializers get unique names that start with `prefix`."""

    def __init__(self, model: onnx.ModelProto, prefix: str) -> None:
        self.graph = ir.serde.deserialize_graph(model.graph)
        self.values = ir.convenience.create_value_mapping(self.graph)  # the original tensors, by name
        self._tape, self._prefix = Tape(self.graph), prefix

    def add_constant(self, value: object, dtype: DTypeLike = np.float32) -> ir.Value:
        """Register `value` as an initializer."""
        name = f"{self._prefix}_constant_{len(self._tape.initializers)}"
        return self._tape.initializer(ir.tensor(np.asarray(value, dtype)), name)

    def add_node(self, op_type: str, *inputs: ir.Value | None, output_name: str = "", **attributes: Any) -> ir.Value:
        """Append a node and return its one output. `None` omits an optional input."""
        name = f"{self._prefix}_{op_type}_{len(self.graph)}"
        return self._tape.op(op_type, inputs, attributes, name=name, output=ir.Value(name=output_name or name))

    def add_output(self, name: str, value: ir.Value, shape: list[int]) -> None:
        """Expose the float32 `value` as the graph output `name`."""
        self.graph.outputs.append(declare_float(self.add_node("Identity", value, output_name=name), shape))


def serialize_graph(graph: ir.Graph) -> onnx.ModelProto:
    """Sort `graph`, remove what no output depends on, and return it as a model with newly inferred shapes."""
    graph.name = "eyepost"
    graph.opset_imports.clear()
    graph.opset_imports[""] = OPSET
    graph.sort()
    model = ir.to_proto(RemoveUnusedNodesPass()(ir.Model(graph, ir_version=IR_VERSION)).model)
    model.graph.ClearField("value_info")  # an edit may have changed a tensor's shape or type
    return onnx.shape_inference.infer_shapes(model, data_prop=True)


def declare_float(value: ir.Value, shape: list[int]) -> ir.Value:
    """Set the type and `shape` that a float32 graph input or output needs, and return `value`."""
    value.dtype, value.shape = ir.DataType.FLOAT, ir.Shape(shape)
    return value


def get_inputs(node: ir.Node) -> list[ir.Value]:
    """Return the inputs of `node`, without the omitted optional ones."""
    return [value for value in node.inputs if value is not None]


def get_shape(value: ir.Value) -> list[int]:
    """Return the dimensions of `value`, with 0 for a dynamic one; empty if the rank is unknown."""
    return [size if isinstance(size, int) else 0 for size in value.shape or ()]


def get_array(initializer: ir.Value) -> FloatArray:
    """Return the contents of `initializer`, which must be constant."""
    assert initializer.const_value is not None
    return initializer.const_value.numpy()


def get_producer(value: ir.Value, op_type: str) -> ir.Node | None:
    """Return the node that computes `value`, if it is an `op_type`."""
    node = value.producer()
    return node if node is not None and node.op_type == op_type else None


def get_only_consumer(value: ir.Value) -> ir.Node | None:
    """Return the node that reads `value`, if it is read exactly once."""
    return value.consumers()[0] if len(value.uses()) == 1 else None


def set_inputs(node: ir.Node, inputs: list[ir.Value]) -> None:
    """Replace all inputs of `node`; their number may change."""
    node.resize_inputs(len(inputs))
    for index, value in enumerate(inputs):
        node.replace_input_with(index, value)
