"""Time a real appliance: from a complete 12 MP file to the page that shows its verdict; and over a long run."""

import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from pynetdicom import AE
from tqdm import trange

from eyepost.benchmarks.daemon_client import start_daemon
from eyepost.imaging import samples

_BURST_SIZE = 50


def measure_daemon(work_directory: Path, photo_count: int) -> dict[str, float]:
    """Measure the latency of `photo_count` photos by each intake route, then idle CPU use and memory."""
    jpeg_content = samples.encode_jpeg(samples.place_in_frame(samples.load_sample_photo("left"), 12))
    with start_daemon(work_directory / "daemon") as client:
        metrics = {"serve, start to ready, ms": client.start_ms}

        def prepare_dicom_send(patient_id: str, content: bytes) -> Callable[[], object]:
            sender, dataset = AE(), samples.make_dicom(content, patient_id, "left")
            sender.add_requested_context(dataset.SOPClassUID, dataset.file_meta.TransferSyntaxUID)
            association = sender.associate("127.0.0.1", client.get_json("status")["dicom_port"])

            def send_dataset() -> None:
                association.send_c_store(dataset)
                association.release()

            return send_dataset

        for route, prepare_send in (
            ("folder", client.prepare_inbox_write),
            ("DICOM", prepare_dicom_send),
            ("upload", client.prepare_upload),
        ):
            latencies, overheads = [], []
            for patient_id in (f"{route}{index}" for index in range(photo_count)):
                latencies.append(
                    client.measure_latency_ms(patient_id, prepare_send(patient_id, jpeg_content + patient_id.encode()))
                )
                overheads.append(latencies[-1] - client.get_json("photos?limit=1")[0]["ms"]["total"])
            metrics[f"{route}, sending to verdict on the page, median ms"] = float(np.median(latencies))
            metrics[f"{route}, more than the verdict itself, 95th percentile ms"] = float(np.percentile(overheads, 95))
        return metrics | {
            "idle, % of a core": client.measure_idle_cpu_percent(),
            "resident MB": client.get_resident_mb(),
        }


def measure_soak(work_directory: Path, photo_count: int) -> dict[str, float]:
    """Measure resident memory after `photo_count` 1 MP photos, and after a tenth of them."""
    jpeg_content, metrics = samples.encode_jpeg(samples.place_in_frame(samples.load_sample_photo("left"), 1)), {}
    with start_daemon(work_directory / "soak") as client:
        for sent_count in trange(1, photo_count + 1, desc="Soaking", unit="photo", leave=False, disable=None):
            client.prepare_inbox_write(f"P{sent_count}", jpeg_content + b"%d" % sent_count)()
            if sent_count % _BURST_SIZE == 0 or sent_count in (photo_count // 10, photo_count):
                while (status := client.get_json("status"))["photos"] - status["pending"] < sent_count:
                    time.sleep(0.1)
                client.get_text("")
            if sent_count in (photo_count // 10, photo_count):
                metrics[f"resident MB after {sent_count} photos"] = client.get_resident_mb()
    return metrics
