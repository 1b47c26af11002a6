"""Select the fastest backend that passes its self-test, and record why any faster one does not."""

from pathlib import Path

from eyepost.backend_names import BACKEND_NAMES
from eyepost.bundle.archive import Bundle
from eyepost.bundle.manifest import Target, get_graph_member_name
from eyepost.inference.backends.base import Backend, BackendError
from eyepost.inference.backends.cpu import CpuBackend, get_core_count
from eyepost.inference.backends.fallback import (
    GPU_TARGETS,
    format_gpu_failure,
    list_gpu_backends,
)
from eyepost.inference.self_test import run_self_test


def open_backend(bundle: Bundle, name: str, threads: int | None, engine_directory: Path | None) -> Backend:
    """Open the backend `name`, or the next in the fallback order. The returned one has passed its self-test."""
    if name not in BACKEND_NAMES:
        raise BackendError(f"There is no backend {name!r}; choose from {', '.join(BACKEND_NAMES)}.")
    failures = []
    for gpu_name in list_gpu_backends(name):
        from eyepost.inference.backends.gpu import open_gpu_backend

        try:
            backend = open_gpu_backend(bundle, GPU_TARGETS[gpu_name], engine_directory)
            break
        except BackendError as error:
            failures.append(format_gpu_failure(gpu_name, error))
    else:
        cpu_target: Target = "float" if name == "cpu-float" else "cpu"
        graphs = {
            role: bundle.read_member(get_graph_member_name(role, cpu_target)) for role in bundle.manifest.networks
        }
        # The INT8 gate takes about as long as the preprocessing that runs beside it, and leaves that one core.
        gate_threads = max(1, (threads or get_core_count()) - 1) if cpu_target == "cpu" else None
        backend = CpuBackend(graphs, cpu_target, threads, gate_threads)
        run_self_test(backend, bundle)
    backend.fallback_reason = "; ".join(failures) or None
    return backend
