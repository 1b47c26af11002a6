"""Find the feature maps that feed a network's head, and add a class activation map (CAM) over them."""

import numpy as np
import onnx
import onnx_ir as ir

from eyepost.array_types import FloatArray, ImageArray
from eyepost.inference.backends.cpu import open_session
from eyepost_export.onnx_graph import GraphEditor, get_inputs, get_shape, serialize_graph

_MIN_FEATURE_CHANNELS = 9  # a narrower map is an output, such as the lesions, and holds no features
_MAX_HEAD_TENSORS = 150  # a transformer's last map is its patch embedding, and what follows is not a head
_FINITE_DIFFERENCE_STEP = 0.02  # in standard deviations of the feature map


def find_feature_maps(scores: ir.Value) -> list[ir.Value]:
    """Return the (1, C, H, H) feature maps that `scores` is computed from, finest first; none unless convolutional."""
    return [value for value in _find_head_inputs(scores) if get_shape(value)[1] >= _MIN_FEATURE_CHANNELS]


def add_class_activation_map(model: onnx.ModelProto, score_index: int, pixels: ImageArray) -> onnx.ModelProto:
    """Return `model` with the output `heat` (1, 1, H, H): each position's contribution to `scores[0, score_index]`.

    The head's gradient is measured once, on the uint8 input `pixels` (1, S, S, 3), so the device computes none.
    A model without feature maps is returned unchanged.
    """
    editor = GraphEditor(model, "heat")
    if not (feature_maps := find_feature_maps(editor.values["scores"])):
        return model
    size, total = get_shape(feature_maps[0])[2], None
    for value, gradient in _compute_head_gradients(editor, score_index, pixels).items():
        layer = editor.add_node("Conv", value, editor.add_constant(gradient[None, :, None, None]))
        if get_shape(value)[2] != size:
            sizes = editor.add_constant([1, 1, size, size], np.int64)
            layer = editor.add_node("Resize", layer, None, None, sizes, mode="linear")
        total = layer if total is None else editor.add_node("Add", total, layer)
    assert total is not None
    editor.add_output("heat", total, [1, 1, size, size])
    return serialize_graph(editor.graph)


def _find_head_inputs(scores: ir.Value) -> list[ir.Value]:
    """Walk back from `scores`, and stop at each square spatial map."""
    maps, visited, stack = [], set(), [scores]
    while stack:
        if (value := stack.pop()) in visited or (producer := value.producer()) is None:
            continue
        visited.add(value)
        shape = get_shape(value)
        if len(shape) == 4 and shape[2] == shape[3] > 1:
            maps.append(value)
        else:
            stack += get_inputs(producer)
    return (
        sorted(maps, key=lambda value: (-get_shape(value)[2], value.name)) if len(visited) <= _MAX_HEAD_TENSORS else []
    )


def _compute_head_gradients(editor: GraphEditor, score_index: int, pixels: ImageArray) -> dict[ir.Value, FloatArray]:
    """For each feature map, return the score's finite-difference derivative (C,) by a uniform shift of each channel."""
    scores = editor.values["scores"]
    head_inputs = _find_head_inputs(scores)
    body, head = (
        open_session(serialize_graph(ir.convenience.extract(editor.graph, inputs, outputs)).SerializeToString(), 1)
        for inputs, outputs in ((list(editor.graph.inputs), head_inputs), (head_inputs, [scores]))
    )
    arrays = dict(zip((value.name for value in head_inputs), body.run(None, {"pixels": pixels}), strict=True))
    baseline, gradients = head.run(None, arrays)[0][0, score_index], {}
    for value in find_feature_maps(scores):
        array = arrays[value.name]
        step = _FINITE_DIFFERENCE_STEP * (float(array.std()) or 1)
        offsets = step * np.eye(array.shape[1], dtype=np.float32)[:, :, None, None]
        perturbed = [head.run(None, arrays | {value.name: array + offset})[0][0, score_index] for offset in offsets]
        gradients[value] = (np.array(perturbed) - baseline) / step
    return gradients
