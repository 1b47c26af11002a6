"""NVIDIA's real bindings, as `.ci/gpu-bindings` lays them out. Each is imported in a process of its own."""

import subprocess
import sys

from support.environment import REPOSITORY_ROOT, skip_or_fail

_PRELUDE = """
import ctypes, pathlib, sys
directory = pathlib.Path(sys.argv[1])
for library in sorted(directory.glob("lib*.so.*")):
    ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
sys.path.insert(0, str(directory))
"""


def run_with_binding(binding, script, *arguments):
    """Run `script` with `binding` importable, on the interpreter that its directory links to, or else on this one."""
    if not (directory := REPOSITORY_ROOT / ".gpu-bindings" / binding).is_dir():
        skip_or_fail(f"{binding} (from .ci/gpu-bindings)")
    python = directory / "python" if (directory / "python").exists() else sys.executable
    return subprocess.run(
        [python, "-c", _PRELUDE + script, directory, *arguments], capture_output=True, text=True, timeout=900
    )


def build_with_rtx(*graphs):
    """Parse and build ONNX files with the appliance's own code, on TensorRT-RTX, which needs no GPU."""
    script = """
import tensorrt_rtx_bindings as trt
from eyepost.inference.backends.engines import build_plan
for graph in sys.argv[2:]:
    assert build_plan(trt, pathlib.Path(graph).read_bytes(), None)[0]
"""
    return run_with_binding("rtx", script, *graphs)
