"""TensorRT on a GPU, through pycuda. One thread owns the context, the stream and every buffer."""

import json
import subprocess
import sys
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from eyepost.array_types import FloatArray, ImageArray
from eyepost.bundle.archive import Bundle
from eyepost.bundle.manifest import Role, Target, get_graph_member_name
from eyepost.inference.backends.base import Backend, BackendError
from eyepost.inference.backends.engines import EngineCache, check_result, get_logger
from eyepost.inference.self_test import run_self_test

_PROBE_TIMEOUT_SECONDS = 60
_PROBE_SCRIPT = """
import json, tensorrt, pycuda, pycuda.driver as cuda
cuda.init()
device = cuda.Device(0)
versions = {"tensorrt": tensorrt.__version__, "pycuda": pycuda.VERSION_TEXT, "cuda_driver": cuda.get_driver_version()}
print(json.dumps({**versions, "gpu": device.name(), "capability": device.compute_capability()}))
"""


def probe_gpu() -> dict[str, Any]:
    """Return versions and the GPU's name from a subprocess, since a broken driver can abort or hang its caller."""
    try:
        completed_process = subprocess.run(
            [sys.executable, "-c", _PROBE_SCRIPT],
            capture_output=True,
            text=True,
            timeout=_PROBE_TIMEOUT_SECONDS,
            cwd="/",
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise BackendError(f"the CUDA probe did not finish within {_PROBE_TIMEOUT_SECONDS} s") from None
    if completed_process.returncode:
        raise BackendError(
            (
                completed_process.stderr.strip().splitlines()
                or [f"the CUDA probe ended with status {completed_process.returncode}"]
            )[-1]
        )
    return json.loads(completed_process.stdout.splitlines()[-1])


def open_gpu_backend(bundle: Bundle, target: Target, engine_directory: Path | None) -> Backend:
    """Load and self-test the engines for `target`. If a cached engine fails, all are rebuilt, once."""
    gpu_info = probe_gpu()
    graphs = {role: bundle.read_member(get_graph_member_name(role, target)) for role in bundle.manifest.networks}
    rebuild = False
    while True:
        backend = GpuBackend(
            target,
            f"{gpu_info['gpu']} {gpu_info['capability']}",
            engine_directory or Path.home() / ".cache/eyepost/engines",
        )
        try:
            backend.load_graphs(graphs, rebuild)
            run_self_test(backend, bundle)
            return backend
        except BackendError:
            backend.close()
            if rebuild or not backend.used_cache:
                raise
            rebuild = True


class _EngineRunner:
    """One engine, with pinned and device buffers that are allocated once."""

    def __init__(self, trt: Any, cuda: Any, engine: Any) -> None:
        self._cuda, self._engine = cuda, engine
        self._context = check_result(engine.create_execution_context(), "no execution context could be made")
        self._buffers: dict[str, tuple[Any, Any]] = {}
        self._outputs = []
        for name in (
            check_result(engine.get_tensor_name(index), "a tensor has no name")
            for index in range(engine.num_io_tensors)
        ):
            host_buffer = cuda.pagelocked_empty(
                tuple(engine.get_tensor_shape(name)), trt.nptype(engine.get_tensor_dtype(name))
            )
            self._buffers[name] = host_buffer, cuda.mem_alloc(host_buffer.nbytes)
            check_result(
                self._context.set_tensor_address(name, int(self._buffers[name][1])), f"{name} could not be bound"
            )
            if engine.get_tensor_mode(name) == trt.TensorIOMode.OUTPUT:
                self._outputs.append(name)

    def run_inference(self, pixels: ImageArray, stream: Any) -> dict[str, FloatArray]:
        host_buffer, device = self._buffers["pixels"]
        if (pixels.shape, pixels.dtype) != (host_buffer.shape, host_buffer.dtype):
            raise BackendError(
                f"the engine takes {host_buffer.dtype} {host_buffer.shape}, not {pixels.dtype} {pixels.shape}"
            )
        host_buffer[...] = pixels
        try:
            self._cuda.memcpy_htod_async(device, host_buffer, stream)
            # Unchecked, a failed run would return the previous photo's outputs.
            check_result(self._context.execute_async_v3(stream.handle), "the engine did not run")
            for name in self._outputs:
                self._cuda.memcpy_dtoh_async(*self._buffers[name], stream)
        finally:
            stream.synchronize()
        return {name: self._buffers[name][0].copy() for name in self._outputs}


class GpuBackend(Backend):
    runtime = "tensorrt"

    def __init__(self, target: Target, gpu_name: str, engine_directory: Path) -> None:
        self.target, self._gpu_name, self._engine_directory = target, gpu_name, engine_directory
        self.used_cache = False
        self._cuda_executor = ThreadPoolExecutor(1, "gpu")
        self._context: Any = None
        self._stream: Any = None
        self._trt_runtime: Any = None
        self._runners: dict[Role, _EngineRunner] = {}

    def load_graphs(self, graphs: Mapping[Role, bytes], rebuild: bool) -> None:
        """Create the CUDA context, and load or build an engine for each of `graphs`."""
        self._run_on_cuda_thread(self._make_context)
        self._run_on_cuda_thread(lambda: self._load_engines(graphs, rebuild))

    def _run_inference(self, role: Role, pixels: ImageArray) -> dict[str, FloatArray]:
        return self._run_on_cuda_thread(lambda: self._runners[role].run_inference(pixels, self._stream))

    def close(self) -> None:
        def release_resources() -> None:
            self._runners.clear()
            self._stream = self._trt_runtime = None

        with suppress(BackendError):
            self._run_on_cuda_thread(release_resources)
        self._cuda_executor.submit(setattr, self, "_context", None)
        self._cuda_executor.shutdown()

    def _make_context(self) -> None:
        import pycuda.driver as cuda

        cuda.init()
        self._context = cuda.Device(0).retain_primary_context()

    def _load_engines(self, graphs: Mapping[Role, bytes], rebuild: bool) -> None:
        import pycuda.driver as cuda
        import tensorrt as trt

        self._stream = cuda.Stream()
        self._trt_runtime = check_result(trt.Runtime(get_logger(trt)), "no runtime could be made")
        cache = EngineCache(trt, self._gpu_name, self._engine_directory)
        for role, graph in graphs.items():
            engine, is_cached = cache.load_engine(self._trt_runtime, graph, rebuild)
            self.used_cache |= is_cached
            self._runners[role] = _EngineRunner(trt, cuda, engine)

    def _run_on_cuda_thread[Value](self, function: Callable[[], Value]) -> Value:
        """The context is current only during a call: pycuda aborts the process if one is left on the stack."""

        def call_with_context() -> Value:
            if (context := self._context) is None:
                return function()
            context.push()
            try:
                return function()
            finally:
                context.pop()

        try:
            return self._cuda_executor.submit(call_with_context).result()
        except BackendError:
            raise
        except Exception as error:  # pycuda's errors share no base with Python's own but this
            raise BackendError(f"{type(error).__name__}: {error}") from error
