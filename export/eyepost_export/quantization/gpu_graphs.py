"""The graphs for TensorRT: symmetric explicit Q/DQ, and FP16."""

from collections.abc import Collection, Mapping
from functools import cache

import numpy as np
import onnx
import onnx_ir as ir
from onnx import TensorProto

from eyepost_calibration.activation_ranges import ActivationRange
from eyepost_export.onnx_graph import GraphEditor, get_array, get_inputs, get_only_consumer, serialize_graph, set_inputs
from eyepost_export.quantization.weight_quantization import quantize_weights

_FP16_OPS = {
    "Relu",
    "Add",
    "Mul",
    "Sigmoid",
    "HardSigmoid",
    "HardSwish",
    "Concat",
    "MaxPool",
    "AveragePool",
    "Conv",
    "BatchNormalization",
}


def build_tensorrt_graph(
    model: onnx.ModelProto, ranges: Mapping[str, ActivationRange], method: str, int8_layers: Collection[str]
) -> onnx.ModelProto:
    """Put Q/DQ on the input of each convolution in `int8_layers` and on its residual, and INT8 weights behind a DQ.

    No node is inserted between Conv, Add and ReLU, so that TensorRT can fuse them into one INT8 kernel. `ranges` holds
    the activation ranges of the FP32 `model` by tensor name; `method` selects their clipping.
    """
    editor = GraphEditor(model, "trt")
    conv_depths: dict[ir.Value, int] = {}  # the most convolutions on any path from the input
    int8_outputs: set[ir.Value] = set()

    def add_qparams(scales: object) -> tuple[ir.Value, ir.Value]:
        return editor.add_constant(scales), editor.add_constant(np.zeros_like(scales), np.int8)

    @cache
    def add_qdq_pair(value: ir.Value) -> ir.Value:
        low, high = ranges[str(value.name)].get_clipped_range(method)
        qparams = add_qparams(max(-low, high) / 127)
        return editor.add_node("DequantizeLinear", editor.add_node("QuantizeLinear", value, *qparams), *qparams)

    for node in list(editor.graph):
        inputs, output = get_inputs(node), node.outputs[0]
        conv_depths[output] = max((conv_depths.get(value, 0) for value in inputs), default=0) + (node.op_type == "Conv")
        if node.name in int8_layers:
            weights = quantize_weights(node, ranges[str(inputs[0].name)], 127)
            int8_kernel = editor.add_constant(weights.values, np.int8)
            kernel = editor.add_node("DequantizeLinear", int8_kernel, *add_qparams(weights.scales), axis=0)
            set_inputs(node, [add_qdq_pair(inputs[0]), kernel, editor.add_constant(weights.bias)])
            int8_outputs.add(output)
        elif node.op_type == "Add" and all(value.name in ranges for value in inputs):
            fusable = [value for value in inputs if value in int8_outputs and get_only_consumer(value) is not None]
            if fusable:
                main_branch = max(fusable, key=conv_depths.__getitem__)
                set_inputs(node, [value if value is main_branch else add_qdq_pair(value) for value in inputs])
    return serialize_graph(editor.graph)


def build_fp16_graph(model: onnx.ModelProto) -> onnx.ModelProto:
    """Convert convolutions and the operators that follow them to FP16. The input, heads and outputs stay FP32."""
    editor = GraphEditor(model, "fp16")
    fp16_values: set[ir.Value] = set()

    @cache
    def convert_precision(value: ir.Value, to_fp16: bool) -> ir.Value:
        if value.is_initializer():
            return editor.add_constant(get_array(value), np.float16)
        return editor.add_node("Cast", value, to=TensorProto.FLOAT16 if to_fp16 else TensorProto.FLOAT)

    for node in list(editor.graph):
        is_fp16 = (
            node.op_type in _FP16_OPS
            and (node.op_type == "Conv" or not fp16_values.isdisjoint(node.inputs))
            and not any(output.is_graph_output() for output in node.outputs)
        )
        for index, value in enumerate(node.inputs):
            if value is not None and (value in fp16_values) != is_fp16:
                node.replace_input_with(index, convert_precision(value, is_fp16))
        if is_fp16:
            fp16_values.update(node.outputs)
    return serialize_graph(editor.graph)
