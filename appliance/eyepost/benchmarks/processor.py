"""Describe the processor that a benchmark ran on."""

import platform
import re
from pathlib import Path

from eyepost.inference.backends.cpu import get_core_count

_INT8_FLAGS = {"avx_vnni": "VNNI", "avx512_vnni": "VNNI", "asimddp": "Arm dot product"}


def describe_processor() -> str:
    """The model, the usable core count, and the INT8 dot-product instructions, which decide the networks' speed."""
    cpuinfo = Path("/proc/cpuinfo").read_text()
    model = re.search(r"^model name\s*: (.+)$", cpuinfo, re.MULTILINE)  # absent on most Arm kernels
    flags = set(cpuinfo.split())
    instructions = next((name for flag, name in _INT8_FLAGS.items() if flag in flags), "no INT8 dot product (VNNI)")
    return f"{model[1] if model else platform.machine()}, {get_core_count()} cores, {instructions}"
