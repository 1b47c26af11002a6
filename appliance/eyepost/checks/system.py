"""The machine, its software, and whether the model runs on it."""

import platform
import sqlite3
import subprocess
import time
from collections.abc import Iterator
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from eyepost import config
from eyepost.bundle.archive import DEFAULT_BUNDLE
from eyepost.checks.check import Check, make_check
from eyepost.daemon.worker_supervisor import ENGINE_BUILD_TIMEOUT_SECONDS
from eyepost.devices import thermal
from eyepost.errors import EyepostError
from eyepost.inference.backends.base import BackendError
from eyepost.inference.backends.cpu import get_core_count
from eyepost.inference.backends.fallback import (
    list_gpu_backends,
)
from eyepost.inference.backends.gpu import probe_gpu
from eyepost.inference.bundle_store import BundleStore
from eyepost.inference.worker import Worker

_TEGRA_RELEASE_FILE = Path("/etc/nv_tegra_release")


def check_machine() -> Iterator[Check]:
    """Report the platform and library versions, and check SQLite's version and the temperature."""
    yield Check("machine", "ok", f"{platform.platform()}, {get_core_count()} cores, Python {platform.python_version()}")
    yield Check("software", "ok", ", ".join(f"{name} {version(name)}" for name in ("eyepost", "onnxruntime", "numpy")))
    yield make_check(
        "sqlite",
        sqlite3.sqlite_version_info >= (3, 35),
        sqlite3.sqlite_version,
        "Use a Python built with SQLite 3.35 or newer.",
    )
    if _TEGRA_RELEASE_FILE.exists():
        details = [_TEGRA_RELEASE_FILE.read_text().partition("\n")[0]]
        with suppress(OSError, subprocess.SubprocessError):
            details.append(Path("/proc/device-tree/model").read_text().strip("\0"))
            details.append(" ".join(subprocess.check_output(["nvpmodel", "-q"], text=True, timeout=10).split()))
        yield Check("jetson", "ok", "; ".join(details))
    reading = thermal.read_temperature()
    detail = f"{reading.celsius:.0f} °C" if reading else "unknown: no sensor answers"
    yield make_check(
        "temperature",
        not (reading and reading.is_hot),
        detail,
        "Clear the vents, check the fan, and shade the device.",
        "warn",
    )


def check_gpu(settings: config.ModelConfig) -> Iterator[Check]:
    """Probe CUDA and TensorRT, if `settings` would use them or the machine is a Jetson."""
    if list_gpu_backends(settings.backend) or _TEGRA_RELEASE_FILE.exists():
        try:
            yield Check("gpu", "ok", ", ".join(f"{name} {value}" for name, value in probe_gpu().items()))
        except BackendError as error:
            yield Check(
                "gpu",
                "warn",
                str(error),
                "Install JetPack's TensorRT and pycuda, as hardware.md describes. The CPU serves meanwhile.",
            )


def check_model(data_directory: Path | None, settings: config.ModelConfig, service_is_running: bool) -> Iterator[Check]:
    """With `service_is_running`, the self-test uses the CPU: a second engine build would compete for GPU memory."""
    backend = "cpu" if service_is_running else settings.backend
    try:
        start_time = time.monotonic()
        bundle = BundleStore(data_directory).list_candidates()[0] if data_directory else DEFAULT_BUNDLE
        engine_directory = data_directory / "engines" if data_directory else None
        with Worker(bundle, backend, settings.threads, engine_directory, ENGINE_BUILD_TIMEOUT_SECONDS) as worker:
            worker_info = worker.info
    except EyepostError as error:
        yield Check(
            "model", "FAIL", str(error), "Run `eyepost bundle rollback`, or install the bundle or Eyepost again."
        )
        return
    yield Check(
        "model", "ok", f"{worker_info.model} loads and passes its self-test in {time.monotonic() - start_time:.1f} s"
    )
    if service_is_running:
        return
    detail = f"this command runs on {worker_info.backend}" + (
        f", because {worker_info.fallback_reason}" if worker_info.fallback_reason else ""
    )
    yield make_check(
        "backend",
        not worker_info.fallback_reason,
        detail,
        'Send this report back, or set backend = "cpu" under [model].',
        "warn",
    )
