"""The queue consumer: send each pending photo to the worker and store its result."""

import logging
import threading
import time
from collections.abc import Callable

from msgspec.structs import replace

from eyepost import config
from eyepost.daemon.worker_supervisor import WorkerSupervisor
from eyepost.errors import EyepostError
from eyepost.i18n.messages import REASONS
from eyepost.inference.worker import Worker, WorkerError
from eyepost.result import Result
from eyepost.store.records import Photo
from eyepost.workflow.screening_service import ScreeningService

log = logging.getLogger(__name__)

_MAX_CRASH_COUNT = 2
_MAX_RETRY_DELAY_SECONDS = 10.0


class GradingLoop:
    def __init__(self, service: ScreeningService, supervisor: WorkerSupervisor, budgets: config.LatencyConfig) -> None:
        self._service, self._supervisor, self._budgets = service, supervisor, budgets
        self._repository, self._clock = service.repository, service.clock
        self.last_heartbeat = time.monotonic()
        self.error: str | None = None
        self._started = threading.Event()

    def run(self, stop: threading.Event) -> None:
        """Grade until `stop` is set. After an error, set `error` and retry with exponential backoff."""
        retry_delay_seconds = 0.25
        while not stop.is_set():
            self.last_heartbeat = time.monotonic()
            try:
                self._service.work_available.clear()
                worker = self._supervisor.get_worker()
                self._started.set()
                has_graded = self._grade_next_photo(worker, stop)
                self.error, retry_delay_seconds = None, 0.25
                if not has_graded:
                    self._service.work_available.wait(0.1 if self._service.priority.is_active else 0.25)
            except (EyepostError, OSError) as error:  # the photo stays in the queue
                if self.error != str(error):
                    log.error("Grading has stopped, and will be tried again: %s", error)
                self.error = str(error)
                self._started.set()
                stop.wait(retry_delay_seconds := min(2 * retry_delay_seconds, _MAX_RETRY_DELAY_SECONDS))

    def wait_until_started(self, stop: threading.Event) -> None:
        """Block until the first worker has started or failed, or `stop` is set."""
        while not (self._started.wait(0.05) or stop.is_set()):
            pass

    def _grade_next_photo(self, worker: Worker, stop: threading.Event) -> bool:
        """Grade one photo, live ones first. Returns False if the queue is empty or must wait for a live photo."""
        service = self._service
        if photo := service.get_next_live_photo():
            with service.priority.hold_batch_work():
                self._grade_photo(photo, worker, stop)
        elif not service.priority.is_active and (
            photo := self._repository.get_next_pending_photo(service.get_operator_state().visit_id)
        ):
            self._grade_photo(photo, worker, stop, should_preempt=lambda: service.priority.is_active)
        return photo is not None

    def _grade_photo(
        self, photo: Photo, worker: Worker, stop: threading.Event, should_preempt: Callable[[], bool] | None = None
    ) -> None:
        gated_at = None

        def on_gate(result: Result) -> None:
            nonlocal gated_at
            gated_at = self._clock.get_boot_time_seconds()
            self._service.record_gate_result(photo.id, result)

        try:
            result = worker.grade(
                self._repository.db.data_directory / (photo.ingest_metadata.blob_path or ""),
                on_gate,
                self._budgets.hang_seconds,
                should_preempt,
            )
        except WorkerError as error:
            log.warning("Photo %d: %s.", photo.id, error)
            if (
                stop.is_set()
                or self._supervisor.downgrade_gpu_backend(error)
                or self._service.increment_crash_count(photo.id) < _MAX_CRASH_COUNT
            ):
                return
            result = Result(
                file="",
                status="unreadable",
                reasons=("set_aside",),
                message=" ".join(REASONS["set_aside"]),
                model=worker.info.model,
                backend=worker.info.backend,
            )
        if result is None:  # preempted by a live photo; it stays in the queue
            return
        gate_ms = latency_ms = None
        received_at, now = photo.ingest_metadata.timestamp, self._clock.get_timestamp()
        if not photo.ingest_metadata.is_backlog and received_at.daemon_run_id == now.daemon_run_id:
            end_times = (gated_at or now.boot_time_seconds, now.boot_time_seconds)
            gate_ms, latency_ms = (round(1000 * (end - received_at.boot_time_seconds), 1) for end in end_times)
        overrun = (gate_ms or 0) > self._budgets.gate_ms or (latency_ms or 0) > self._budgets.grade_ms
        result = replace(result, file=photo.ingest_metadata.file, backend_note=self._supervisor.fallback_reason)
        self._service.save_result(photo.id, result, gate_ms, latency_ms, overrun)
