"""A live photo's latency while the daemon works through a backlog, or while a job from the page runs."""

import random
import shutil
import threading
import time
import zipfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np

from eyepost import limits
from eyepost.benchmarks.daemon_client import DaemonClient, start_daemon
from eyepost.benchmarks.page_jobs import PageJobs
from eyepost.benchmarks.simulated_drive import SimulatedUsbDrive
from eyepost.imaging import samples
from eyepost.store.database import Database
from eyepost.store.diagnostics import replicate_first_visit

_GAP_SECONDS = (0.3, 0.5)  # with the client's own pause, long enough for batch work to resume


class _LiveCamera:
    """Writes 12 MP photos to the inbox, each for a new patient."""

    def __init__(self, sample_count: int) -> None:
        self._content = samples.encode_jpeg(samples.place_in_frame(samples.load_sample_photo("left"), 12))
        self._sample_count, self._patient_numbers = sample_count, count()
        self._generator = random.Random(0)

    def send_photo(self, client: DaemonClient) -> float:
        patient_id = f"live{next(self._patient_numbers)}"
        send = client.prepare_inbox_write(patient_id, self._content + patient_id.encode())
        return client.measure_latency_ms(patient_id, send)

    def measure_latencies(self, client: DaemonClient, backlog_count: int = 0) -> list[float]:
        """Return milliseconds. With `backlog_count`, stop early once that many other photos have been graded."""
        latencies_ms: list[float] = []
        while len(latencies_ms) < self._sample_count:
            time.sleep(self._generator.uniform(*_GAP_SECONDS))
            latencies_ms.append(self.send_photo(client))
            status = client.get_json("status")
            if backlog_count and status["photos"] - status["pending"] - len(latencies_ms) >= backlog_count:
                break
        return latencies_ms


def measure_contention(work_directory: Path, backlog_count: int, sample_count: int) -> dict[str, float]:
    """Return the latency of a 12 MP inbox photo under each load, as a ratio to the idle one.

    A backlog is `backlog_count` photos of 0.3 MP. Jobs repeat without a pause, on a store of that many photos.
    """
    camera, root = _LiveCamera(sample_count), work_directory / "contention"
    drive = SimulatedUsbDrive(root)
    with start_daemon(root) as client:
        camera.send_photo(client)
    with closing(Database(root / "data")) as db:
        replicate_first_visit(db, backlog_count, {})
    latencies_by_load = {}
    with start_daemon(root, drive.environment) as client:
        jobs = PageJobs(root, client.open_session(), drive)
        camera.send_photo(client)  # warm-up
        idle_latencies = camera.measure_latencies(client)
        for load, job in (
            ("an export", partial(jobs.write_archive, "all")),
            ("a backup", partial(jobs.write_archive, "backup")),
            ("a bundle install", jobs.install_bundle),
        ):
            with _repeat_job(job):
                latencies_by_load[load] = camera.measure_latencies(client)

    content = samples.encode_jpeg(samples.place_in_frame(samples.load_sample_photo("left"), 0.3))
    trailers = {f"old{index}_L.jpg": b"%d" % index for index in range(backlog_count)}
    shutil.rmtree(root)
    with start_daemon(root) as client:
        camera.send_photo(client)
        member_count = min(backlog_count, limits.MAX_ZIP_MEMBERS)
        with zipfile.ZipFile(root / "backlog.zip", "w") as archive:
            for name, trailer in list(trailers.items())[:member_count]:
                archive.writestr(name, content + trailer)
        (root / "backlog.zip").rename(client.inbox / "backlog.zip")
        latencies_by_load["a ZIP"] = camera.measure_latencies(client, member_count + 1)
    shutil.rmtree(root)
    (root / "inbox").mkdir(parents=True)
    for name, trailer in trailers.items():
        (root / "inbox" / name).write_bytes(content + trailer)
    with start_daemon(root) as client:
        latencies_by_load["an inbox backlog"] = camera.measure_latencies(client, backlog_count)

    metrics: dict[str, float] = {}
    for name, percentile in (("median", 50), ("99th percentile", 99)):
        metrics[f"live photo, idle, {name} ms"] = idle_ms = float(np.percentile(idle_latencies, percentile))
        for load, latencies_ms in latencies_by_load.items():
            load_ms = float(np.percentile(latencies_ms, percentile))
            metrics[f"live photo during {load}, {name} over idle"] = load_ms / idle_ms
    return metrics | {"live photos under each load, at least": min(map(len, latencies_by_load.values()))}


@contextmanager
def _repeat_job(job: Callable[[], None]) -> Iterator[None]:
    """Call `job` in a loop, in another thread, during the block."""
    stop = threading.Event()

    def run_jobs() -> None:
        while not stop.is_set():
            job()

    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(run_jobs)
        try:
            yield
        finally:
            stop.set()
    future.result()
