"""The daemon's alerts, its status report and the lamp's signal."""

import shutil
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

from eyepost import limits
from eyepost.config import Config
from eyepost.daemon.alerts import ALERTS
from eyepost.daemon.drift_monitor import DriftMonitor
from eyepost.daemon.grading_loop import GradingLoop
from eyepost.daemon.sd_notify import notify_systemd
from eyepost.daemon.status_socket import ServiceStatus
from eyepost.daemon.worker_supervisor import WorkerSupervisor
from eyepost.devices import thermal
from eyepost.devices.lamp import LampSignal
from eyepost.devices.serial_device import SerialDevice
from eyepost.errors import EyepostError
from eyepost.intake.sources import DISABLED_STATUS, IntakeSource
from eyepost.store import disk_reserve
from eyepost.store.database import StoreError
from eyepost.workflow.screening_service import ScreeningService

_CHECK_INTERVAL_SECONDS = 0.25
_HEARTBEAT_TIMEOUT_SECONDS = 200  # allows three bundles in turn to reach the worker's start timeout


@dataclass
class HealthMonitor:
    """Polls the daemon's components. `alerts` holds the active alert codes, in the order of `ALERTS`."""

    data_directory: Path
    config: Config
    service: ScreeningService
    supervisor: WorkerSupervisor
    grading_loop: GradingLoop
    drift_monitor: DriftMonitor
    sources: list[IntakeSource]
    devices: list[SerialDevice] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._version = version("eyepost")
        self.alerts: list[str] = []
        self._displayed_state: object = None
        self._temperature, self._temperature_read_at = thermal.read_temperature(), time.monotonic()

    @property
    def is_loop_alive(self) -> bool:
        return time.monotonic() - self.grading_loop.last_heartbeat < _HEARTBEAT_TIMEOUT_SECONDS

    def run(self, stop: threading.Event) -> None:
        """Check health until `stop` is set, and ping systemd's watchdog while the grading loop is alive."""
        while not stop.wait(_CHECK_INTERVAL_SECONDS):
            with suppress(EyepostError, OSError):
                self.check_health()
            if self.is_loop_alive:
                notify_systemd("WATCHDOG=1")

    def check_health(self) -> None:
        """Recompute `alerts`, and notify the pages if anything that they display has changed."""
        if time.monotonic() - self._temperature_read_at > 10:
            self._temperature, self._temperature_read_at = thermal.read_temperature(), time.monotonic()
        free_mb = shutil.disk_usage(self.data_directory).free // limits.MIB
        conditions = {
            "disk_full": free_mb <= self.config.disk.refuse_mb,
            "disk_low": self.config.disk.refuse_mb < free_mb < self.config.disk.warn_mb,
            **{code: True for source in self.sources for code in source.list_alerts()},
            "grading_stopped": self.grading_loop.error or not self.is_loop_alive,
            "clock": not self.service.clock.get_timestamp().clock_valid,
            "bundle_fallback": self.supervisor.bundle_error,
            "backend_fallback": self.supervisor.fallback_reason,
            "rebuilt": self.service.repository.db.get_metadata("rebuilt"),
            "hot": self._temperature and self._temperature.is_hot,
            **dict.fromkeys(self.drift_monitor.unacknowledged_codes, True),
            **{code: True for device in self.devices for code in device.list_alerts()},
        }
        alerts = [code for code in ALERTS if conditions.get(code)]
        displayed_state = (
            self.supervisor.worker,
            self.service.get_operator_state(),
            self.service.clock.get_timestamp().clock_confirmed,
        )
        if (alerts, displayed_state) != (self.alerts, self._displayed_state):
            self.alerts, self._displayed_state = alerts, displayed_state
            self.service.notifier.notify_change()
        disk_reserve.refill_reserve(self.data_directory)
        with suppress(StoreError):  # these write; on a full disk they are retried by the next check
            self.service.reconcile_clock()
            self.drift_monitor.check_drift(self.supervisor.worker)

    def get_lamp_signal(self) -> tuple[LampSignal, int | None]:
        """Return the signal and its photo's ID. Bystanders see the lamp, so it never depends on the grade."""
        if any(ALERTS[code].stops_screening for code in self.alerts):
            return "fault", None
        photo, gate_result = (
            self.service.repository.get_photo(self.service.get_operator_state().photo_id),
            self.service.gate_result,
        )
        if photo is None or photo.ingest_metadata.is_backlog:
            return "idle", None
        if photo.result.status == "pending":
            return ("good" if gate_result and gate_result[0] == photo.id else "busy"), photo.id
        visit, eye = self.service.repository.get_visit(photo.visit_id), photo.result.eye
        eye_state = visit.state.get_eye_state(eye) if visit and eye else None
        needs_second_photo = eye_state and eye_state.needs_photo and eye_state.outcome == "refer"
        return ("good" if photo.result.status == "graded" and not needs_second_photo else "retake"), photo.id

    def get_summary(self) -> ServiceStatus:
        """Return the part of the status that any local user may read."""
        worker = self.supervisor.worker
        model, backend = (worker.info.model, worker.info.backend) if worker else (None, None)
        return ServiceStatus(model, backend, self.supervisor.fallback_reason, self.alerts)

    def get_status(self) -> dict[str, Any]:
        """Return the JSON object of `/api/status`."""
        worker, now = self.supervisor.worker, self.service.clock.get_timestamp()
        return {
            "ok": not any(ALERTS[code].stops_screening for code in self.alerts),
            "alerts": self.alerts,
            "version": self._version,
            "site": self.config.site.name,
            "model": worker and worker.info.model,
            "backend": worker and worker.info.backend,
            "backend_note": self.supervisor.fallback_reason,
            "fault": self.grading_loop.error or self.supervisor.bundle_error,
            "drift": self.drift_monitor.detected_codes,
            "worker_pid": worker and worker.pid,
            "temperature_c": self._temperature and self._temperature.celsius,
            "disk_free_mb": shutil.disk_usage(self.data_directory).free // limits.MIB,
            "clock": {
                "now": now.local.isoformat(timespec="seconds"),
                "trusted": now.clock_valid,
                "confirmed": now.clock_confirmed,
            },
            **DISABLED_STATUS,
            **{key: value for source in self.sources for key, value in source.get_status().items()},
            "serial": {device.name: bool(device.is_connected) for device in self.devices},
            "overruns_today": self.service.repository.count_overruns(now.day),
            "questions": self.service.repository.count_unconfirmed_photos(),
            **self.service.repository.get_totals(),
        }
