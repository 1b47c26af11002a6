"""`calibrate` and `export` look up no name and contact no host."""

import sys

import timm
import torch
from safetensors.torch import save_file

from support.namespace import open_namespace
from support.network_trace import find_outside_contacts, get_trace_prefix

GATE_CONFIG = """
architecture = "resnet10t"
size = 64
preparation = "even"
mean = [0.485, 0.456, 0.406]
std = [0.229, 0.224, 0.225]
output = "binary"
"""


def test_export_default_settings_contacts_nothing(label_file, tmp_path):
    torch.manual_seed(0)
    weights = timm.create_model("resnet10t", num_classes=1).state_dict()
    weights["fc.weight"].zero_()  # a gate that passes every photo needs no training
    weights["fc.bias"].fill_(1)
    save_file(weights, gate_path := tmp_path / "gate.safetensors")
    (tmp_path / "gate.toml").write_text(GATE_CONFIG)
    calibration_path, bundle_path, trace_path = (tmp_path / name for name in ("ranges.json", "new.eyepost", "trace"))
    with open_namespace(tmp_path) as namespace:
        for command, *options in (
            ("calibrate", "--count=4", "--out", calibration_path),
            ("export", "--calibration", calibration_path, "--out", bundle_path),
        ):
            arguments = ("-m", "eyepost", command, label_file, "--gate", gate_path, *options)
            namespace.run(*get_trace_prefix(trace_path), sys.executable, *arguments)
            assert find_outside_contacts(trace_path) == []
    assert bundle_path.exists()
    assert [path for path in namespace.home.rglob("*") if "onnxruntime" in path.name] == []
