"""Time whole commands, from start to exit."""

import os
import statistics
import subprocess
import time
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import psutil

from eyepost.benchmarks.daemon_client import EYEPOST_COMMAND, start_daemon
from eyepost.errors import EyepostError
from eyepost.imaging import samples
from eyepost.store.database import Database
from eyepost.store.diagnostics import replicate_first_visit


class _ResourceUsage(NamedTuple):
    seconds: float
    busy_core_count: float
    peak_mb: float


def measure_commands(work_directory: Path, repeat_count: int, photo_count: int) -> dict[str, float]:
    """Time `--help`, one verdict, and `grade` on directories of `photo_count` 12 MP photos and a tenth of that."""
    (photo_path := work_directory / "one.jpg").write_bytes(
        samples.encode_jpeg(samples.place_in_frame(samples.load_sample_photo("left"), 12))
    )
    metrics = {
        f"{name}, seconds": statistics.median(_measure_command(*arguments).seconds for _ in range(repeat_count))
        for name, arguments in (("--help", ["--help"]), ("grade, start to first verdict", ["grade", str(photo_path)]))
    }
    for count in (photo_count // 10, photo_count):
        (directory := work_directory / f"folder-{count}").mkdir()
        for index in range(count):
            (directory / f"{index}.jpg").hardlink_to(photo_path)
        usage = _measure_command("grade", "--json", str(directory))
        metrics[f"folder of {count}, photos a second"] = count / usage.seconds
        metrics[f"folder of {count}, cores busy"] = usage.busy_core_count
        metrics[f"folder of {count}, peak MB"] = usage.peak_mb
    return metrics


def measure_export_memory(work_directory: Path, photo_count: int) -> dict[str, float]:
    """Measure the peak memory and time of an encrypted export of `photo_count` photos' results, and of its merge."""
    root, content = work_directory / "export", samples.encode_jpeg(samples.load_sample_photo("left"))
    with start_daemon(root) as client:
        client.measure_latency_ms("first", client.prepare_inbox_write("first", content))
    with closing(Database(root / "data")) as db:
        replicate_first_visit(db, photo_count - 1, {})
    (root / "passphrase").write_text("benchmark passphrase")
    metrics = {}
    for command, *arguments in (
        ("usb-export", f"{root / 'drive'}", f"--data={root / 'data'}", "--all"),
        ("merge", f"{root / 'drive'}", f"--out={root / 'merged'}"),
    ):
        usage = _measure_command(command, *arguments, f"--passphrase-file={root / 'passphrase'}")
        metrics[f"{command} of {photo_count} photos, peak MB"] = usage.peak_mb
        metrics[f"{command} of {photo_count} photos, seconds"] = usage.seconds
    return metrics


def _measure_command(*arguments: str) -> _ResourceUsage:
    start_time, start_cpu_seconds, peak_bytes = time.perf_counter(), sum(os.times()[2:4]), 0
    with psutil.Popen([*EYEPOST_COMMAND, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        # Sampled, because getrusage's peak starts at the size of the parent process.
        while process.poll() is None:
            peak_bytes = max(peak_bytes, process.memory_info().rss)
            time.sleep(0.005)
    if process.returncode:
        raise EyepostError(f"`eyepost {arguments[0]}` failed, so it cannot be timed.")
    seconds = time.perf_counter() - start_time
    return _ResourceUsage(seconds, (sum(os.times()[2:4]) - start_cpu_seconds) / seconds, peak_bytes / 1e6)
