"""The fallback order: TensorRT INT8, then TensorRT FP16, then the CPU."""

import importlib.util

from eyepost.bundle.manifest import PRECISIONS, Target

GPU_TARGETS: dict[str, Target] = {"tensorrt": "tensorrt", "tensorrt-fp16": "fp16"}  # by backend name, fastest first


def list_gpu_backends(name: str) -> list[str]:
    """Return the GPU backends to try for the setting `name`, in order. Without TensorRT, "auto" has none."""
    backends = list(GPU_TARGETS)
    if name == "auto":
        return backends if importlib.util.find_spec("tensorrt") else []
    return backends[backends.index(name) :] if name in backends else []


def list_gpu_backends_after(target: str) -> list[str]:
    """Return the GPU backends that remain once the one that runs `target` has failed."""
    failed_name = next(name for name, gpu_target in GPU_TARGETS.items() if gpu_target == target)
    return list_gpu_backends(failed_name)[1:]


def get_cpu_backend(name: str) -> str:
    """Return the CPU backend that the setting `name` falls back to."""
    return name if name == "cpu-float" else "cpu"


def format_gpu_failure(name: str, error: Exception) -> str:
    """Return the fallback reason for an `error` in the GPU backend `name`."""
    return f"TensorRT {PRECISIONS[GPU_TARGETS[name]]}: {error}"
