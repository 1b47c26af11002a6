"""Model import, quantization for each target, and the TensorRT lint."""

from collections import Counter

import cv2
import msgspec
import numpy as np
import onnx
import onnxruntime
import pytest
import timm
import torch
from onnx import helper, numpy_helper
from safetensors.torch import save_file

from eyepost.bundle.archive import Bundle
from eyepost.errors import EyepostError
from eyepost_export.model_import.loader import FloatNetwork, load_network
from eyepost_export.quantization.quantizer import CalibrationTable, Quantizer, calibrate_network, rank_layers, run_graph
from eyepost_export.quantization.tensorrt_lint import lint_tensorrt_graph
from support.bindings import build_with_rtx
from support.images import make_image

NORMALIZATION_CONFIG = "mean = [0.5, 0.4, 0.3]\nstd = [0.2, 0.3, 0.4]\n"


def compute_logits(model, target, inputs):
    return np.array([output["scores"] for output in run_graph(model.SerializeToString(), "grader", target, inputs)])


def apply_sigmoid(logits):
    return 1 / (1 + np.exp(-logits))


@pytest.mark.parametrize("architecture", ["resnet18", "densenet121", "inception_v3", "efficientnet_b0"])
def test_quantizer_timm_weights_match_torch_on_every_target(architecture, tmp_path):
    inputs = [
        cv2.resize(make_image(kind, laterality), (128, 128))[None]
        for kind in ("healthy", "sick", "hazy")
        for laterality in ("left", "right")
    ]
    batch = (
        (torch.tensor(np.concatenate(inputs)).flip(3) / 255 - torch.tensor([0.5, 0.4, 0.3]))
        / torch.tensor([0.2, 0.3, 0.4])
    ).permute(0, 3, 1, 2)
    torch.manual_seed(0)
    body = timm.create_model(architecture, num_classes=5).eval()
    for module in body.modules():  # random weights, scaled so that activations neither vanish nor explode
        if isinstance(module, torch.nn.Conv2d):
            module.register_forward_hook(lambda conv, _, out: (conv.weight.data.div_(out.std()), out / out.std())[1])
        elif isinstance(module, torch.nn.BatchNorm2d):
            module.weight.data.fill_(0.5)
    with torch.no_grad():
        body(batch)
        expected = 1 - body(batch).softmax(1).cumsum(1)[:, :4].numpy()
    save_file(body.state_dict(), tmp_path / "net.safetensors")
    (tmp_path / "net.toml").write_text(
        f'architecture = "{architecture}"\nsize = 128\noutput = "softmax"\n{NORMALIZATION_CONFIG}'
    )
    network = load_network(tmp_path / "net.safetensors", as_gate=False)
    quantizer = Quantizer(network, calibrate_network(network, lambda: inputs), lambda: inputs)
    float_layer_count = 36 if architecture == "efficientnet_b0" else 0  # as many layers as export may keep in float
    for target, tolerance in (("float", 1e-3), ("fp16", 0.01), ("cpu", 0.06), ("tensorrt", 0.06)):
        sensitive = (
            quantizer.rank_layers_by_sensitivity(target)[:float_layer_count]
            if float_layer_count and target in ("cpu", "tensorrt")
            else []
        )
        onnx.checker.check_model(graph := quantizer.build_graph(target, sensitive), full_check=True)
        assert apply_sigmoid(compute_logits(graph, target, inputs)) == pytest.approx(expected, abs=tolerance)
        onnx.save(graph, tmp_path / f"{target}.onnx")
    assert (
        lint_tensorrt_graph(quantizer.build_graph("tensorrt"))
        == lint_tensorrt_graph(quantizer.build_graph("tensorrt", quantizer.layers[1::3]))
        == []
    )
    assert count_kernels(tmp_path / "cpu.onnx")["QLinearConv"] == len(quantizer.layers) - float_layer_count
    completed_process = build_with_rtx(tmp_path / "tensorrt.onnx", tmp_path / "fp16.onnx")
    assert completed_process.returncode == 0, completed_process.stderr


@pytest.mark.parametrize("depth", [20, 51, 240])
def test_rank_layers_deep_network_finds_sensitive_layers_within_trial_limit(depth):
    names, trials = list(map(str, range(depth))), []

    def measure_error(group):
        trials.append(group)
        return sum({"3": 25, "17": 9}.get(name, 0.01) for name in group) ** 0.5

    ranked = rank_layers(names, measure_error)
    assert (ranked[:2], sorted(ranked)) == (["3", "17"], sorted(names))
    assert len(trials) <= 50


def count_kernels(path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(path.with_suffix(".run")), 4
    onnxruntime.InferenceSession(path, options)
    return Counter(node.op_type for node in onnx.load(options.optimized_model_filepath, format="protobuf").graph.node)


def test_shipped_cpu_graph_runs_int8_kernels_from_its_input(tmp_path):
    (tmp_path / "cpu.onnx").write_bytes(Bundle().read_member("grader/cpu.onnx"))
    kernel_counts = count_kernels(tmp_path / "cpu.onnx")
    assert kernel_counts["QLinearConv"] >= 16
    assert kernel_counts["QLinearAdd"] >= 6
    assert kernel_counts["QuantizeLinear"] <= 2


def make_shipped_quantizer(role):
    bundle = Bundle()
    model = onnx.load_from_string(bundle.read_member(f"{role}/float.onnx"))
    network = FloatNetwork(role, bundle.manifest.networks[role], model)
    return Quantizer(
        network, msgspec.json.decode(bundle.read_member(f"{role}/ranges.json"), type=CalibrationTable), list
    )


def test_space_to_depth_stem_gives_identical_outputs(monkeypatch):
    quantizer = make_shipped_quantizer("gate")
    packed, inputs = (
        quantizer.build_graph("cpu"),
        [cv2.resize(make_image("sick"), (quantizer.network.spec.input_size,) * 2)[None]],
    )
    monkeypatch.setattr("eyepost_export.quantization.space_to_depth.is_applicable", lambda *_: False)
    assert packed != (unpacked := quantizer.build_graph("cpu"))
    assert compute_logits(packed, "cpu", inputs).tolist() == compute_logits(unpacked, "cpu", inputs).tolist()


def write_constant_model(directory, values, config):
    """Write a network with a dynamic batch size and NHWC input, whose output is `values` for any input."""
    nodes = [
        helper.make_node("ReduceMean", ["x"], ["mean"], axes=[1, 2], keepdims=0),
        helper.make_node("Gemm", ["mean", "w", "b"], ["y"]),
    ]
    weights = [
        numpy_helper.from_array(np.float32(array), name)
        for name, array in (("w", np.zeros((3, len(values)))), ("b", values))
    ]
    value_infos = [
        [helper.make_tensor_value_info(name, 1, shape)]
        for name, shape in (("x", ["n", 32, 32, 3]), ("y", ["n", len(values)]))
    ]
    model = helper.make_model(
        helper.make_graph(nodes, "g", *value_infos, weights), opset_imports=[helper.make_opsetid("", 13)]
    )
    onnx.save(model, directory / "m.onnx")
    (directory / "m.toml").write_text(f'size = 32\nlayout = "nhwc"\n{NORMALIZATION_CONFIG}{config}')
    return directory / "m.toml"


@pytest.mark.parametrize(
    ("values", "config", "expected"),
    [
        (
            [0.1, 0.2, 0.3, 0.3, 0.1],
            'output = "softmax"\nprobabilities = true',
            {"over_0": 0.9, "over_1": 0.7, "over_2": 0.4, "over_3": 0.1},
        ),
        (np.log([0.6, 0.3, 0.1]), 'output = "softmax"\ngrades = [2, 0, 1]', {"over_0": 0.7, "over_1": 0.6}),
        ([2, 0, -2], 'output = "ordinal"\ngrades = [0, 1, 2, 3]', {"over_0": 0.881, "over_1": 0.5, "over_2": 0.119}),
        ([0, 0, 0, -99, -99], 'output = "multi-label"', {"over_0": 2 / 3, "over_1": 1 / 3, "over_2": 0, "over_3": 0}),
        ([1.5], 'output = "regression"', {"over_0": 0.982, "over_1": 0.5, "over_2": 0.018, "over_3": 0}),
        ([0.8], 'output = "binary"\nprobabilities = true\ngrades = [0, 2]', {"over_1": 0.8}),
        ([2], 'output = "binary"\ngood = 0', {"gradable": 0.119}),
        ([0, 2], 'output = "softmax"', {"gradable": 0.881}),
    ],
)
def test_load_network_each_output_type_gives_ordinal_probabilities(tmp_path, values, config, expected):
    network = load_network(write_constant_model(tmp_path, values, config), as_gate="gradable" in expected)
    actual = apply_sigmoid(compute_logits(network.model, "float", [np.zeros((1, 32, 32, 3), np.uint8)]))[0]
    assert dict(zip(network.spec.scores, actual, strict=True)) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ('output = "softmax"', "lowest ICDR grade"),
        ('output = "ordinal"\ngrades = [0, 2, 1, 3]', "in order"),
        ('output = "tree"', "tree"),
        ('output = "softmax"\nsise = 1', "sise"),
    ],
)
def test_load_network_invalid_config_raises(tmp_path, config, cause):
    with pytest.raises(EyepostError, match=cause):
        load_network(write_constant_model(tmp_path, [0, 0, 0], config), as_gate=False)


def set_constant(model, name, value):
    initializer = next(tensor for tensor in model.graph.initializer if tensor.name == name)
    initializer.CopyFrom(numpy_helper.from_array(value, name))


def find_node(model, op_type, weights=False):
    initializer_names = {tensor.name for tensor in model.graph.initializer}
    return next(
        node for node in model.graph.node if node.op_type == op_type and (node.input[0] in initializer_names) == weights
    )


def insert_qdq_pair(model, op_type):
    """Insert a Q/DQ pair on the first input of the first node of type `op_type`."""
    node, qparams = find_node(model, op_type), find_node(model, "QuantizeLinear").input[1:]
    model.graph.node.extend(
        [
            helper.make_node("QuantizeLinear", [node.input[0], *qparams], ["q"]),
            helper.make_node("DequantizeLinear", ["q", *qparams], ["dq"]),
        ]
    )
    node.input[0] = "dq"


GRAPH_MUTATIONS = {
    "not int8": lambda m: set_constant(m, find_node(m, "QuantizeLinear").input[2], np.uint8(0)),
    "not 0": lambda m: set_constant(m, find_node(m, "QuantizeLinear").input[2], np.int8(3)),
    "positive and finite": lambda m: set_constant(m, find_node(m, "QuantizeLinear").input[1], np.float32("inf")),
    "scale for each channel": lambda m: set_constant(
        m, find_node(m, "QuantizeLinear").input[1], np.ones(3, np.float32)
    ),
    "axis 0": lambda m: setattr(find_node(m, "DequantizeLinear", weights=True).attribute[0], "i", 1),
    "opset 23": lambda m: setattr(m.opset_import[0], "version", 23),
    "IR version": lambda m: setattr(m, "ir_version", 14),
    "standard operator": lambda m: setattr(find_node(m, "Relu"), "domain", "com.microsoft"),
    "bias is quantized": lambda m: find_node(m, "Conv").input.__setitem__(2, find_node(m, "Conv").input[1]),
    "its ReLU": lambda m: insert_qdq_pair(m, "Relu"),
    "main branch": lambda m: insert_qdq_pair(m, "Add"),
    "shortcut": lambda m: find_node(m, "Add").input.__setitem__(1, find_node(m, "MaxPool").output[0]),
}


@pytest.fixture(scope="module")
def tensorrt_grader():
    return make_shipped_quantizer("grader").build_graph("tensorrt").SerializeToString()


def test_tensorrt_graph_stores_int8_weights(tensorrt_grader):
    assert len(tensorrt_grader) < 0.3 * len(Bundle().read_member("grader/float.onnx"))


@pytest.mark.parametrize("violation", GRAPH_MUTATIONS)
def test_lint_tensorrt_graph_mutated_graph_reports_violation(violation, tensorrt_grader):
    model = onnx.load_from_string(tensorrt_grader)
    assert lint_tensorrt_graph(model) == []
    GRAPH_MUTATIONS[violation](model)
    assert violation in " ".join(lint_tensorrt_graph(model))
