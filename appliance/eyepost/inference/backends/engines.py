"""Build TensorRT engines on the device, and cache them by graph, TensorRT version and GPU."""

import hashlib
import logging
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from eyepost import atomic_io, limits
from eyepost.inference.backends.base import BackendError

log = logging.getLogger(__name__)

_WORKSPACE_BYTES = 1024 * limits.MIB
_DIGEST_BYTES = 32


@cache
def get_logger(trt: Any) -> Any:
    """Return the one logger that TensorRT allows in a process."""
    return trt.Logger(trt.Logger.ERROR)


def check_result(value: Any, message: str) -> Any:
    """Return `value`, or raise `BackendError(message)`: TensorRT reports most failures by returning False or None."""
    if value is None or value is False:
        raise BackendError(message)
    return value


def build_plan(trt: Any, graph: bytes, timings: bytes | None) -> tuple[bytes, bytes]:
    """Return the serialized engine and the updated timing cache. The precision is the one in the ONNX `graph`.

    The network is strongly typed. `timings` is a serialized timing cache, or None to use none.
    """
    logger = get_logger(trt)
    builder = check_result(trt.Builder(logger), "no builder could be made")
    network = check_result(
        builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)), "no network could be made"
    )
    parser = check_result(trt.OnnxParser(network, logger), "no parser could be made")
    if not parser.parse(graph):
        raise BackendError(
            "the graph was not parsed: " + "; ".join(str(parser.get_error(i)) for i in range(parser.num_errors))
        )
    config = check_result(builder.create_builder_config(), "no builder configuration could be made")
    config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, _WORKSPACE_BYTES)
    timing_cache = None  # must stay alive until the build ends
    for serialized_cache in () if timings is None else (timings, b""):  # one from another kind of device is refused
        if (candidate := config.create_timing_cache(serialized_cache)) is not None and config.set_timing_cache(
            candidate, False
        ):
            timing_cache = candidate
            break
    plan = bytes(check_result(builder.build_serialized_network(network, config), "the engine was not built"))
    updated_cache = None if timing_cache is None else timing_cache.serialize()
    return plan, b"" if updated_cache is None else bytes(updated_cache)


class EngineCache:
    def __init__(self, trt: Any, gpu_name: str, directory: Path) -> None:
        self._trt, self._directory = trt, directory
        self._platform = hashlib.sha256(f"{trt.__version__} {gpu_name}".encode()).hexdigest()[:12]

    def load_engine(self, runtime: Any, graph: bytes, rebuild: bool) -> tuple[Any, bool]:
        """Return the engine for `graph`, and whether it came from the cache. `rebuild` bypasses the cache."""
        path = self._directory / f"{hashlib.sha256(graph).hexdigest()[:24]}-{self._platform}.plan"
        if (
            not rebuild
            and (plan := _read_verified(path))
            and (engine := runtime.deserialize_cuda_engine(plan)) is not None
        ):
            return engine, True
        log.info("Building a TensorRT engine. This takes minutes, once.")
        timings_path = self._directory / f"{self._platform}.timings"
        plan, timings = build_plan(self._trt, graph, _read_verified(timings_path))
        engine = check_result(runtime.deserialize_cuda_engine(plan), "the engine that was built does not load")
        with suppress(OSError):  # without a cache, the next start is only slower
            for target, content in ((path, plan), (timings_path, timings)):
                atomic_io.write_atomic(target, hashlib.sha256(content).digest() + content)
        return engine, False


def _read_verified(path: Path) -> bytes:
    """Empty if the file is missing or damaged: TensorRT trusts a plan, and a damaged one could run wrongly."""
    with suppress(OSError):
        content = path.read_bytes()
        if hashlib.sha256(content[_DIGEST_BYTES:]).digest() == content[:_DIGEST_BYTES]:
            return content[_DIGEST_BYTES:]
    return b""
