"""The backend can call only what the fakes have, and the fakes have only what the real bindings have."""

import ast
import json
from pathlib import Path

import pytest

from eyepost.bundle.archive import Bundle
from support.bindings import build_with_rtx, run_with_binding

FAKES_DIRECTORY = Path(__file__).with_name("fakes")
CHECK_SCRIPT = """
import functools, importlib, json
module = importlib.import_module(sys.argv[2])
for name, parameters in json.loads(sys.argv[3]).items():
    found = functools.reduce(getattr, name.split("."), module)
    if parameters and sys.argv[2].startswith("tensorrt"):  # each method's docstring starts with its signature
        real = ", ".join(part.split(":")[0] for part in found.__doc__.split(", "))
        assert ", ".join(parameters) in real, (name, found.__doc__)
"""


def list_public_names(path):
    """Each public name in a module, with a method's parameters."""
    names = {}
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.Call) and "Enum" in ast.unparse(node.value.func):
            names |= {f"{node.targets[0].id}.{member}": [] for member in ast.literal_eval(node.value.args[1])}
        elif isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            names[node.name] = []
        for member in node.body if isinstance(node, ast.ClassDef) else ():
            is_method = isinstance(member, ast.FunctionDef)
            names[f"{node.name}.{member.name if is_method else member.targets[0].id}"] = (
                [a.arg for a in member.args.args[1:]] if is_method else []
            )
    return {name: parameters for name, parameters in names.items() if not name.rpartition(".")[2].startswith("_")}


@pytest.mark.parametrize("version", ["10.16.1.11", "11.4.0.106"])
def test_fake_tensorrt_names_exist_in_real_bindings(version):
    names = list_public_names(FAKES_DIRECTORY / "tensorrt.py")
    assert len(names) > 30
    completed_process = run_with_binding(version, CHECK_SCRIPT, "tensorrt_bindings", json.dumps(names))
    assert completed_process.returncode == 0, completed_process.stderr
    assert (
        "execute_async_v2"
        in run_with_binding(
            version, CHECK_SCRIPT, "tensorrt_bindings", '{"IExecutionContext.execute_async_v2": []}'
        ).stderr
    )


def test_fake_pycuda_names_exist_in_real_bindings():
    names = list_public_names(FAKES_DIRECTORY / "pycuda" / "driver.py") | {"Error": [], "DeviceAllocation.__int__": []}
    completed_process = run_with_binding(
        "pycuda", CHECK_SCRIPT + "import pycuda; pycuda.VERSION_TEXT", "pycuda.driver", json.dumps(names)
    )
    assert completed_process.returncode == 0, completed_process.stderr


def test_build_plan_accepts_gpu_graphs_and_rejects_cpu_graph(tmp_path):
    for name, content in Bundle().read_members().items():
        (tmp_path / name.replace("/", "-")).write_bytes(content)
    completed_process = build_with_rtx(
        *(tmp_path / f"{role}-{target}.onnx" for role in ("gate", "grader") for target in ("tensorrt", "fp16"))
    )
    assert completed_process.returncode == 0, completed_process.stderr
    assert "the graph was not parsed" in build_with_rtx(tmp_path / "gate-cpu.onnx").stderr
