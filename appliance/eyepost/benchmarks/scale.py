"""Compare a daemon that has years of photos in its store and its inbox with a new one."""

import statistics
from collections import defaultdict
from contextlib import closing
from pathlib import Path

from eyepost.benchmarks.daemon_client import start_daemon
from eyepost.benchmarks.stages import time_call
from eyepost.exports.results import export_results
from eyepost.imaging import samples
from eyepost.intake.inbox_files import get_stat_fingerprint
from eyepost.store.database import Database
from eyepost.store.diagnostics import mark_visits_unexported, replicate_first_visit

_PAGES = {"page": "", "today's list": "today", "search": "today?q=new1", "status": "api/status"}


def measure_scale(work_directory: Path, stored_count: int, repeat_count: int) -> dict[str, float]:
    """Measure latency with `stored_count` photos as a ratio to a new device's, then the cost of exporting."""
    jpeg_content, roots = (
        samples.encode_jpeg(samples.place_in_frame(samples.load_sample_photo("left"), 12)),
        (work_directory / "new", work_directory / "full"),
    )
    for root in roots:
        with start_daemon(root) as client:
            client.measure_latency_ms("first", client.prepare_inbox_write("first", jpeg_content))
    _fill_store(roots[1], stored_count)
    times = defaultdict(list)
    with start_daemon(roots[0]) as new_client, start_daemon(roots[1]) as full_client:
        for patient_id in (f"new{index}" for index in range(repeat_count)):
            for client in (new_client, full_client):
                latency_ms = client.measure_latency_ms(
                    patient_id, client.prepare_inbox_write(patient_id, jpeg_content + patient_id.encode())
                )
                times["a new photo", client].append(latency_ms)
                for name, path in _PAGES.items():
                    times[name, client].append(time_call(client.get_text, path)[0])
        metrics = {
            f"{name}, full over new": statistics.median(times[name, full_client])
            / statistics.median(times[name, new_client])
            for name in ("a new photo", *_PAGES)
        }
        metrics["full, status, median ms"] = statistics.median(times["status", full_client])
        metrics["full, start to ready, ms"] = full_client.start_ms
        metrics["full, idle, % of a core"] = full_client.measure_idle_cpu_percent()
        metrics["full, resident MB"] = full_client.get_resident_mb()
    for interval in (100, 10):
        with closing(Database(roots[1] / "data")) as db:
            mark_visits_unexported(db, interval)
        ms, summary = time_call(export_results, roots[1] / "data", work_directory, None)
        metrics[f"export of {summary.photo_count} photos' results, ms each"] = ms / max(1, summary.photo_count)
    return metrics


def _fill_store(root: Path, stored_count: int) -> None:
    """Copy the one real photo and its visit over past days, and leave half as many ingested files in the inbox."""
    fingerprints = {}
    for index in range(0, stored_count, 2):
        (path := root / "inbox" / f"old{index}_L.jpg").touch()
        fingerprints[path.name] = get_stat_fingerprint(path) or ""
    with closing(Database(root / "data")) as db:
        replicate_first_visit(db, stored_count, fingerprints)
