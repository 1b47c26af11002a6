"""Wrap a trained network in the bundle's signature: uint8 `pixels` in, named logits `scores` out."""

import math
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
from onnx import TensorProto, helper

from eyepost.bundle.archive import SUFFIX, Bundle
from eyepost.bundle.manifest import Network, Role, get_graph_member_name
from eyepost.errors import EyepostError
from eyepost.output_schema import (
    ANY_DR_SCORE,
    GRADE,
)
from eyepost_export.model_import.class_activation_map import add_class_activation_map
from eyepost_export.model_import.model_config import ModelConfig, read_model_config
from eyepost_export.onnx_graph import OPSET, GraphEditor, declare_float, get_shape, serialize_graph
from eyepost_export.synthetic_fundus import make_synthetic_inputs

_REGRESSION_SHARPNESS = 4.0  # logits for each grade that a regression's output is past a boundary
_MIN_PROBABILITY = 1e-7


@dataclass(frozen=True)
class FloatNetwork:
    """An FP32 graph with the bundle's signature, and its manifest entry."""

    role: Role
    spec: Network
    model: onnx.ModelProto


def load_network(model_path: Path, as_gate: bool) -> FloatNetwork:
    """Import the network at `model_path`: a run directory, a model config, a model file with one, or a bundle.

    A gate whose only output is gradeability gets the role "quality", and runs beside a full gate.
    """
    if model_path.suffix == SUFFIX:
        return read_float_network(Bundle(model_path), "gate" if as_gate else "grader")
    config, model_file = read_model_config(model_path)
    if model_file.suffix == ".safetensors":
        from eyepost_export.model_import.tracing import trace_timm  # only this path needs torch

        if not config.architecture:
            raise EyepostError(f"The model config of {model_file} must name its timm `architecture`.")
        body = trace_timm(model_file, config.architecture, config.input_size)
    else:
        body = _read_onnx(model_file)
    editor = GraphEditor(_simplify_model(body, config, model_file), "eyepost")
    graph = editor.graph
    body_nodes, (body_output, *extra_outputs) = list(graph), graph.outputs
    extra_output_names = [str(output.name) for output in extra_outputs]
    # Ranges and FP32 layers are stored by name, so every tensor and node gets a unique one.
    for index, value in enumerate((value for node in body_nodes for value in node.outputs if value.name), 1):
        value.name = f"t{index}"
    for index, node in enumerate(body_nodes):
        node.name = f"{index}:{node.name or node.op_type}"
    graph.outputs.clear()
    graph.remove(body_nodes)
    pixels = ir.val("pixels", ir.DataType.UINT8, [1, config.input_size, config.input_size, 3])
    graph.inputs.pop().replace_all_uses_with(_add_preprocessing(editor, pixels, config))
    graph.inputs.append(pixels)
    graph.extend(body_nodes)
    scores, score_names = _add_postprocessing(editor, body_output, config, as_gate)
    graph.outputs.append(declare_float(scores, [1, len(score_names)]))
    if config.output == "named":
        for name, output in zip(extra_output_names, extra_outputs, strict=True):
            editor.add_output(name, output, get_shape(output))
    role: Role = "grader" if not as_gate else "gate" if config.output == "named" else "quality"
    if ("gradable" in score_names) != as_gate:
        raise EyepostError(f"{model_path} is not a {'gate' if as_gate else 'grader'}.")
    spec = Network(config.input_size, config.preprocessing, score_names, provenance=config.provenance)
    explained_index = next(
        (score_names.index(name) for name in ("gradable", GRADE.referral_score, ANY_DR_SCORE) if name in score_names), 0
    )
    model = add_class_activation_map(serialize_graph(graph), explained_index, make_synthetic_inputs(spec)[1:])
    return FloatNetwork(role, spec, model)


def read_float_network(bundle: Bundle, role: Role) -> FloatNetwork:
    """Return `bundle`'s FP32 graph for `role`, which already has the bundle's signature."""
    model = onnx.load_from_string(bundle.read_member(get_graph_member_name(role, "float")))
    return FloatNetwork(role, bundle.manifest.networks[role], model)


def _read_onnx(path: Path) -> onnx.ModelProto:
    try:
        model = onnx.load(path)
        opset = next(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))
    except Exception as error:  # protobuf and onnx raise unrelated types
        raise EyepostError(f"{path} is not a readable ONNX model.") from error
    try:
        return model if opset == OPSET else onnx.version_converter.convert_version(model, OPSET)
    except (RuntimeError, onnx.version_converter.ConvertError) as error:
        raise EyepostError(f"{path} has opset {opset} and does not convert. Export it with opset {OPSET}.") from error


def _simplify_model(model: onnx.ModelProto, config: ModelConfig, path: Path) -> onnx.ModelProto:
    """Make the input shape static, then fold constants and batch norms with onnxruntime's portable optimizations."""
    initializer_names = {tensor.name for tensor in model.graph.initializer}
    inputs = [value for value in model.graph.input if value.name not in initializer_names]
    size = config.input_size
    expected_shape = [1, 3, size, size] if config.layout == "nchw" else [1, size, size, 3]
    actual_shape = [dim.dim_value for value in inputs for dim in value.type.tensor_type.shape.dim]
    if (
        len(inputs) != 1
        or len(actual_shape) != 4
        or any(actual not in (0, expected) for actual, expected in zip(actual_shape, expected_shape, strict=True))
    ):
        raise EyepostError(f"{path} takes input of shape {actual_shape}, but its model config gives {expected_shape}.")
    static_input = helper.make_tensor_value_info(inputs[0].name, TensorProto.FLOAT, expected_shape)
    model.graph.ClearField("input")
    model.graph.input.append(static_input)
    model.graph.ClearField("value_info")
    for output in model.graph.output:
        output.type.tensor_type.ClearField("shape")
    model.ir_version = min(max(model.ir_version, 4), 10)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.log_severity_level = 4
    with tempfile.TemporaryDirectory() as directory:
        options.optimized_model_filepath = str(Path(directory) / "simplified.onnx")
        try:
            session = onnxruntime.InferenceSession(
                model.SerializeToString(), options, providers=["CPUExecutionProvider"]
            )
            arrays = session.run(None, {static_input.name: np.zeros(expected_shape, np.float32)})
        except Exception as error:
            raise EyepostError(f"{path} does not run on a float input of shape {expected_shape}: {error}") from error
        simplified = onnx.load(options.optimized_model_filepath)
    for output, array in zip(simplified.graph.output, arrays, strict=True):
        output.CopyFrom(helper.make_tensor_value_info(output.name, TensorProto.FLOAT, array.shape))
    return simplified


def _add_preprocessing(editor: GraphEditor, pixels: ir.Value, config: ModelConfig) -> ir.Value:
    """Convert uint8 BGR `pixels` (1, S, S, 3) to the normalized input that `config` describes."""
    x = editor.add_node("Cast", pixels, to=TensorProto.FLOAT)  # first, since TensorRT has no other operator for uint8
    x = editor.add_node("Transpose", x, perm=[0, 3, 1, 2])
    if config.channels == "rgb":
        x = editor.add_node("Gather", x, editor.add_constant([2, 1, 0], np.int64), axis=1)
    mean, std = (np.reshape(values, (1, 3, 1, 1)) * config.scale for values in (config.mean, config.std))
    x = editor.add_node("Mul", editor.add_node("Sub", x, editor.add_constant(mean)), editor.add_constant(1 / std))
    return x if config.layout == "nchw" else editor.add_node("Transpose", x, perm=[0, 2, 3, 1])


def _add_postprocessing(
    editor: GraphEditor, x: ir.Value, config: ModelConfig, as_gate: bool
) -> tuple[ir.Value, tuple[str, ...]]:
    """Convert the network's output `x` to `scores`, the logits of P(grade > boundary); return it and their names."""
    output_type, width = config.output, math.prod(get_shape(x))
    x = editor.add_node("Reshape", x, editor.add_constant([1, width], np.int64))
    if output_type == "named":
        return editor.add_node("Identity", x, output_name="scores"), config.scores
    grades = _get_class_grades(config, width, as_gate)
    boundaries, directions = sorted(grades)[1:], np.sign(np.diff([grades]))
    if output_type == "regression":
        x = editor.add_node("Sub", x, editor.add_constant([np.arange(len(grades) - 1) + 0.5]))
        x = editor.add_node("Mul", x, editor.add_constant(_REGRESSION_SHARPNESS * directions), output_name="scores")
    elif width < len(grades):  # already one value for each boundary
        if config.probabilities:
            x = _add_log_ratio(editor, x, editor.add_node("Sub", editor.add_constant(1), x))
        x = editor.add_node("Mul", x, editor.add_constant(directions), output_name="scores")
    else:
        if not config.probabilities:
            x = editor.add_node("Sigmoid", x) if output_type == "multi-label" else editor.add_node("Softmax", x, axis=1)
        is_above = np.greater_equal.outer(grades, boundaries)
        above, below = (editor.add_node("MatMul", x, editor.add_constant(mask)) for mask in (is_above, ~is_above))
        x = editor.add_node("Identity", _add_log_ratio(editor, above, below), output_name="scores")
    return x, ("gradable",) if as_gate else tuple(GRADE.score_names[boundary - 1] for boundary in boundaries)


def _get_class_grades(config: ModelConfig, width: int, as_gate: bool) -> tuple[int, ...]:
    """Return each class's lowest grade (for a gate, 1 is gradable); raise if `config` contradicts `width`."""
    output_type = config.output
    class_counts = {"ordinal": width + 1, "regression": len(config.grades or GRADE.levels), "binary": 2}
    class_count = class_counts.get(output_type, width)
    grades = (0, 1) if as_gate else config.grades or (tuple(GRADE.levels) if class_count == len(GRADE.levels) else ())
    if (
        len(grades) != class_count
        or len(set(grades)) != class_count
        or 0 not in grades
        or (output_type == "regression" and width != 1)
        or (output_type == "binary" and width > 2)
    ):
        grader_advice = "Give the lowest ICDR grade of each, starting from 0, as in `grades = [0, 2]`."
        raise EyepostError(
            f"The network gives {width} values, which as '{output_type}' means {class_count} classes. "
            + ("A gate has two." if as_gate else grader_advice)
        )
    is_ordinal = output_type == "regression" or width < class_count
    if is_ordinal and class_count > 2 and list(grades) != sorted(grades):
        raise EyepostError(f"For '{output_type}', give `grades` in order.")
    return (1, 0) if as_gate and not config.gradable_class_index else grades


def _add_log_ratio(editor: GraphEditor, numerator: ir.Value, denominator: ir.Value) -> ir.Value:
    logarithms = (
        editor.add_node("Log", editor.add_node("Max", operand, editor.add_constant(_MIN_PROBABILITY)))
        for operand in (numerator, denominator)
    )
    return editor.add_node("Sub", *logarithms)
