"""Device selection, mixed precision and compilation."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def autocast_bf16(module: nn.Module, x: Tensor) -> torch.autocast:
    """Use bfloat16 where the hardware has it; on a CPU only in training, so that tracing to ONNX stays float32."""
    if x.is_cuda:
        return torch.autocast("cuda", torch.bfloat16, enabled=torch.cuda.is_bf16_supported(False))
    return torch.autocast("cpu", torch.bfloat16, enabled=module.training and _has_cpu_bf16())


def _has_cpu_bf16() -> bool:
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def compile_on_gpu[**Parameters, Value](function: Callable[Parameters, Value]) -> Callable[Parameters, Value]:
    """Fuse `function`'s kernels on a GPU, where elementwise passes over full-size batches are memory-bound."""
    return torch.compile(function, dynamic=False) if DEVICE == "cuda" else function
