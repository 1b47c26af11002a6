"""The INT8 graph that is fastest in onnxruntime on a CPU: unsigned activations that stay INT8 between layers."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
import onnx
import onnx_ir as ir

from eyepost_calibration.activation_ranges import ActivationRange
from eyepost_export.onnx_graph import (
    GraphEditor,
    get_array,
    get_inputs,
    get_only_consumer,
    get_shape,
    serialize_graph,
    set_inputs,
)
from eyepost_export.quantization import space_to_depth
from eyepost_export.quantization.weight_quantization import QuantizedWeights, quantize_weights

_SCALE_PRESERVING_OPS = {"MaxPool", "Resize"}
_REQUANTIZING_OPS = {"Add", "Concat", "AveragePool", "Mul", "Sigmoid"}
_SILU_MIN_INPUT = -8.0  # below this, x * sigmoid(x) is negligible


class _QuantizationParams(NamedTuple):
    scale: float
    zero_point: int


def build_cpu_graph(
    model: onnx.ModelProto, ranges: Mapping[str, ActivationRange], method: str, int8_layers: Collection[str]
) -> onnx.ModelProto:
    """Quantize the convolutions named in `int8_layers`, and every operator between them that has an INT8 kernel.

    `ranges` holds the activation ranges of the FP32 `model` by tensor name; `method` selects their clipping.
    """
    editor = GraphEditor(model, "cpu")
    nodes = list(editor.graph)
    qparams: dict[ir.Value, _QuantizationParams] = {}  # of tensors computed in INT8, directly or after a fused ReLU
    dequantized: dict[ir.Value, ir.Value] = {}
    packed: set[ir.Value] = set()  # tensors in the space-to-depth layout

    def compute_qparams(value: ir.Value) -> _QuantizationParams:
        low, high = ranges[str(value.name)].get_clipped_range(method)
        if sorted(use.node.op_type for use in value.uses()) == ["Mul", "Sigmoid"]:
            low = max(low, _SILU_MIN_INPUT)
        scale = (high - low) / 255
        return _QuantizationParams(scale, round(-low / scale))

    def add_qdq_pair(value: ir.Value, params: _QuantizationParams) -> ir.Value:
        if value not in dequantized:
            constants = _add_qparams(editor, params)
            quantized = editor.add_node("QuantizeLinear", value, *constants)
            if value in packed:
                quantized = space_to_depth.unpack_output(editor, quantized, get_shape(value))
            dequantized[value] = editor.add_node("DequantizeLinear", quantized, *constants)
        return dequantized[value]

    normalized = None
    if pixel_qparams := _find_pixel_qparams(nodes):
        normalized, pixels = nodes[3].outputs[0], editor.values["pixels"]
        qparams[normalized] = pixel_qparams
        if (stem := normalized.consumers()[0]).name in int8_layers and space_to_depth.is_applicable(stem):
            packed.add(normalized)
            pixels = space_to_depth.pack_pixels(editor, pixels)
        else:
            pixels = editor.add_node("Transpose", pixels, perm=[0, 3, 1, 2])
        dequantized[normalized] = editor.add_node("DequantizeLinear", pixels, *_add_qparams(editor, pixel_qparams))
    for node in nodes:
        inputs, output = get_inputs(node), node.outputs[0]
        for index, value in enumerate(node.inputs):
            if value in qparams:
                node.replace_input_with(index, add_qdq_pair(value, qparams[value]))
        if (consumer := get_only_consumer(output)) is not None and consumer.op_type == "Relu":
            output = consumer.outputs[0]
        if node.name in int8_layers:
            params = qparams.get(inputs[0]) or compute_qparams(inputs[0])
            # Without VNNI, x86 adds pairs of byte products in 16 bits, which 8-bit weights overflow.
            is_depthwise = get_shape(inputs[1])[1] == 1 and node.attributes.get_int("group", 1) > 1
            weights = quantize_weights(node, ranges[str(inputs[0].name)], 127 if is_depthwise else 63)
            if inputs[0] is normalized and normalized in packed:
                weights = space_to_depth.pack_convolution(node, weights)
                packed.add(output)
            set_inputs(node, [add_qdq_pair(inputs[0], params), *_add_weights(editor, weights, params.scale)])
            qparams[output] = compute_qparams(output)
        elif (
            node.op_type in _SCALE_PRESERVING_OPS
            and inputs[0] in qparams
            and node.attributes.get_string("mode", "nearest") == "nearest"
        ):
            qparams[node.outputs[0]] = qparams[inputs[0]]
        elif (
            node.op_type in _REQUANTIZING_OPS
            and output.name in ranges
            and all(value in qparams for value in inputs)
            # As in DenseNet: a batch norm runs in float, so one scale for all concatenated inputs only loses precision.
            and any(consumer.op_type != "BatchNormalization" for consumer in output.consumers())
        ):
            qparams[output] = compute_qparams(output)
    return serialize_graph(editor.graph)


def _add_qparams(editor: GraphEditor, params: _QuantizationParams) -> tuple[ir.Value, ir.Value]:
    return editor.add_constant(params.scale), editor.add_constant(params.zero_point, np.uint8)


def _add_weights(editor: GraphEditor, weights: QuantizedWeights, input_scale: float) -> list[ir.Value]:
    """Return the dequantized INT8 kernel and INT32 bias."""
    bias_scales = weights.scales * np.float32(input_scale)
    bias = np.clip(np.rint(weights.bias / bias_scales.astype(float)), -(2**30), 2**30)
    return [
        editor.add_node(
            "DequantizeLinear",
            editor.add_constant(values, dtype),
            editor.add_constant(scales),
            editor.add_constant(0 * scales, dtype),
            axis=0,
        )
        for values, scales, dtype in ((weights.values, weights.scales, np.int8), (bias, bias_scales, np.int32))
    ]


def _find_pixel_qparams(nodes: list[ir.Node]) -> _QuantizationParams | None:
    """If normalization is one integer shift and one scale of the uint8 input, that input is already quantized."""
    if [node.op_type for node in nodes[:4]] != ["Cast", "Transpose", "Sub", "Mul"]:
        return None
    shift, scale = (np.unique(get_array(get_inputs(node)[1])) for node in nodes[2:4])
    if len(shift) > 1 or len(scale) > 1 or shift[0] not in range(256):
        return None
    return _QuantizationParams(float(scale[0]), int(shift[0]))
