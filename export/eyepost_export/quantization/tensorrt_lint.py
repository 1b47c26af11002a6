"""Find Q/DQ patterns that TensorRT rejects, or accepts on a PC and then runs incorrectly or slowly on a Jetson."""

from collections.abc import Iterator

import numpy as np
import onnx
import onnx_ir as ir

from eyepost_export.onnx_graph import get_array, get_inputs, get_only_consumer, get_producer

_SUPPORTED_OPSETS = range(13, 21)
_MAX_IR_VERSION = 11
_Q, _DQ = "QuantizeLinear", "DequantizeLinear"


def lint_tensorrt_graph(model: onnx.ModelProto) -> list[str]:
    """Return one message for each violation in `model`; none if it is fit for TensorRT."""
    graph, violations = ir.serde.deserialize_graph(model.graph), []
    if model.ir_version > _MAX_IR_VERSION:
        violations.append(f"IR version {model.ir_version} is above {_MAX_IR_VERSION}")
    violations += [
        f"opset {entry.version} is outside 13 to 20"
        for entry in model.opset_import
        if not entry.domain and entry.version not in _SUPPORTED_OPSETS
    ]
    checks = {_Q: _check_qparams, _DQ: _check_qparams, "Conv": _check_convolution, "Add": _check_residual_add}
    for node in graph:
        if node.domain or not onnx.defs.has(node.op_type):
            violations.append(f"{node.name}: {node.op_type} is not a standard operator")
        if check_node := checks.get(node.op_type):
            violations += [f"{node.name}: {violation}" for violation in check_node(node)]
    if not any(node.op_type == _Q for node in graph):
        violations.append("nothing is quantized")
    return violations


def _check_qparams(node: ir.Node) -> Iterator[str]:
    source, *qparams = get_inputs(node)
    if len(qparams) < 2 or not all(value.is_initializer() for value in qparams):
        yield "its scale and zero point must both be constants"
        return
    scale, zero_point = map(get_array, qparams)
    if zero_point.dtype != np.int8:
        yield f"its zero point is {zero_point.dtype}, not int8"
    if zero_point.any():
        yield "its zero point is not 0"
    if not (np.isfinite(scale) & (scale > 0)).all():
        yield "its scale is not positive and finite"
    if (quantize := get_producer(source, _Q)) is not None:
        source = get_inputs(quantize)[0]
    if not source.is_initializer() and scale.size > 1:
        yield "an activation has a scale for each channel"
    if source.is_initializer() and scale.size > 1 and node.attributes.get_int("axis", 1) != 0:
        yield "its weight scales are not on axis 0"


def _check_convolution(node: ir.Node) -> Iterator[str]:
    is_input_quantized, is_kernel_quantized, *is_bias_quantized = map(_is_dequantized, get_inputs(node))
    if is_input_quantized != is_kernel_quantized:
        yield "only one of its input and its weights is quantized"
    if any(is_bias_quantized):
        yield "its bias is quantized"
    yield from _check_relu_fusion(node)


def _check_residual_add(node: ir.Node) -> Iterator[str]:
    inputs = get_inputs(node)
    if any(value.is_initializer() for value in inputs):
        return
    qdq_sources = [
        get_inputs(quantize)[0]
        for value in inputs
        if (dequantize := get_producer(value, _DQ)) is not None
        and (quantize := get_producer(get_inputs(dequantize)[0], _Q)) is not None
    ]
    if len(qdq_sources) == 2 and any(map(_is_fusable_conv_output, qdq_sources)):
        yield "a Q/DQ pair separates it from the Conv of its main branch"
    if not qdq_sources and any(map(_is_fusable_conv_output, inputs)):
        yield "its shortcut is not quantized"
    yield from _check_relu_fusion(node)


def _check_relu_fusion(node: ir.Node) -> Iterator[str]:
    dequantizers = [dq for q in node.outputs[0].consumers() if q.op_type == _Q for dq in q.successors()]
    if any(consumer.op_type == "Relu" for dq in dequantizers for consumer in dq.successors()):
        yield "a Q/DQ pair separates it from its ReLU"


def _is_dequantized(value: ir.Value) -> bool:
    return get_producer(value, _DQ) is not None


def _is_fusable_conv_output(value: ir.Value) -> bool:
    conv = get_producer(value, "Conv")
    return conv is not None and _is_dequantized(get_inputs(conv)[1]) and get_only_consumer(value) is not None
