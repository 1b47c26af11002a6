"""Select the convolutions to quantize, and quantize their weights per channel with bias correction."""

from typing import NamedTuple

import numpy as np
import onnx
import onnx_ir as ir

from eyepost.array_types import FloatArray
from eyepost_calibration.activation_ranges import ActivationRange
from eyepost_export.onnx_graph import get_array, get_inputs, get_shape

_MIN_OUTPUT_CHANNELS = 9


class QuantizedWeights(NamedTuple):
    values: FloatArray  # integer-valued, (output channels, input channels per group, height, width)
    scales: FloatArray  # (output channels,)
    bias: FloatArray  # (output channels,), in float


def list_quantizable_layers(model: onnx.ModelProto) -> list[str]:
    """Return the names of the convolutions with constant weights, in graph order.

    Those with few output channels or a 1x1 output stay in FP32: they are cheap, and the decision depends on them.
    """
    return [
        str(node.name)
        for node in ir.serde.deserialize_graph(model.graph)
        if node.op_type == "Conv"
        and all(value.is_initializer() for value in get_inputs(node)[1:])
        and len(shape := get_shape(node.outputs[0])) == 4
        and shape[1] >= _MIN_OUTPUT_CHANNELS
        and shape[2] * shape[3] > 1
    ]


def quantize_weights(conv: ir.Node, input_range: ActivationRange, max_magnitude: int) -> QuantizedWeights:
    """Quantize `conv`'s kernel symmetrically, per output channel, to integers within ±`max_magnitude`.

    The bias is corrected for the mean output shift that rounding causes, from the channel means in `input_range`.
    """
    weights, *biases = map(get_array, get_inputs(conv)[1:])
    bias = biases[0] if biases else np.zeros(len(weights), np.float32)
    # The minimum scale keeps a dead channel's bias within INT32.
    scales = np.maximum(np.abs(weights).max((1, 2, 3)) / max_magnitude, 1e-6).astype(np.float32)
    scaled = (weights / scales[:, None, None, None]).reshape(*weights.shape[:2], -1)
    values = _round_preserving_sums(scaled, max_magnitude).reshape(weights.shape)
    group_count = conv.attributes.get_int("group", 1)
    means = np.repeat(np.reshape(input_range.channel_means, (group_count, -1)), len(weights) // group_count, axis=0)
    shift = ((values * scales[:, None, None, None] - weights).sum((2, 3)) * means).sum(1)
    return QuantizedWeights(values, scales, (bias - shift).astype(np.float32))


def _round_preserving_sums(scaled: FloatArray, max_magnitude: int) -> FloatArray:
    """Round so that each kernel's sum is also the nearest integer: adjacent pixels correlate, so the errors cancel."""
    rounded = np.rint(scaled)
    errors = rounded - scaled
    excess = np.rint(errors.sum(2, keepdims=True))
    ranks = np.argsort(np.argsort(-errors * np.sign(excess), axis=2), axis=2)
    return np.clip(rounded - np.sign(excess) * (ranks < np.abs(excess)), -max_magnitude, max_magnitude)
