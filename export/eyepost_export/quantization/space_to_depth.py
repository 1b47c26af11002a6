"""Space-to-depth rewrite of the stem convolution, which gives identical results in under half the time.

onnxruntime's fast INT8 kernel needs a multiple of four channels, and a photo has three. Four adjacent pixels have the
same memory layout as one cell of twelve channels, and so do the cell's two output pixels; no data is moved.
"""

import numpy as np
import onnx_ir as ir

from eyepost.array_types import FloatArray
from eyepost_export.onnx_graph import GraphEditor, get_inputs, get_only_consumer, get_shape
from eyepost_export.quantization.weight_quantization import QuantizedWeights

_TO_NCHW, _TO_NHWC = [0, 3, 1, 2], [0, 2, 3, 1]


def is_applicable(conv: ir.Node) -> bool:
    """Return whether `conv` is a dense, same-padded, stride-2 convolution and the only consumer of its input."""
    image, kernel, *_ = get_inputs(conv)
    kernel_size = get_shape(kernel)[3]
    return (
        get_only_consumer(image) is not None
        and get_shape(image)[3] % 4 == 0
        and kernel_size in (3, 5, 7)
        and list(conv.attributes.get_ints("strides", ())) == [2, 2]
        and list(conv.attributes.get_ints("pads", ())) == [kernel_size // 2] * 4
        and list(conv.attributes.get_ints("dilations", (1, 1))) == [1, 1]
        and conv.attributes.get_int("group", 1) == 1
    )


def pack_pixels(editor: GraphEditor, pixels: ir.Value) -> ir.Value:
    """Reinterpret `pixels` (1, S, S, 3) as (1, 12, S, S / 4)."""
    size = get_shape(pixels)[2]
    cells = editor.add_node("Reshape", pixels, editor.add_constant([1, size, size // 4, 12], np.int64))
    return editor.add_node("Transpose", cells, perm=_TO_NCHW)


def pack_convolution(conv: ir.Node, weights: QuantizedWeights) -> QuantizedWeights:
    """Set `conv`'s attributes for a packed input, and return its `weights` (C, 3, K, K) packed as (2C, 12, K, 3)."""
    channel_count, _, height, width = weights.values.shape
    padded: FloatArray = np.zeros((2, channel_count, 3, height, 12))  # over the twelve pixels of three cells
    for output_pixel in range(2):
        start = 4 + 2 * output_pixel - width // 2
        padded[output_pixel, ..., start : start + width] = weights.values
    values = padded.reshape(-1, 3, height, 3, 4).transpose(0, 4, 1, 2, 3).reshape(-1, 12, height, 3)
    conv.attributes.clear()
    conv.attributes.add(ir.AttrInt64s("pads", [height // 2, 1] * 2))
    conv.attributes.add(ir.AttrInt64s("strides", [2, 1]))
    return QuantizedWeights(values, np.tile(weights.scales, 2), np.tile(weights.bias, 2))


def unpack_output(editor: GraphEditor, packed: ir.Value, shape: list[int]) -> ir.Value:
    """Reinterpret `packed` (1, 2C, H, W / 2) as `shape`, (1, C, H, W)."""
    cells = editor.add_node("Transpose", packed, perm=_TO_NHWC)
    pixels = editor.add_node("Reshape", cells, editor.add_constant([shape[axis] for axis in _TO_NHWC], np.int64))
    return editor.add_node("Transpose", pixels, perm=_TO_NCHW)
