"""The daemon's components, as `service.build_appliance` connects them."""

from dataclasses import dataclass
from pathlib import Path

from eyepost.config import Config
from eyepost.daemon.drift_monitor import DriftMonitor
from eyepost.daemon.grading_loop import GradingLoop
from eyepost.daemon.health import HealthMonitor
from eyepost.daemon.jobs import JobRunner
from eyepost.daemon.worker_supervisor import WorkerSupervisor
from eyepost.devices.printer import Printer
from eyepost.devices.serial_device import SerialDevice
from eyepost.intake.ingestor import Ingestor
from eyepost.intake.sources import IntakeSource
from eyepost.store.clock import Clock
from eyepost.store.photo_repository import PhotoRepository
from eyepost.workflow.change_notifier import ChangeNotifier
from eyepost.workflow.screening_service import ScreeningService


@dataclass
class Appliance:
    data_directory: Path
    config: Config
    service: ScreeningService
    ingestor: Ingestor
    sources: list[IntakeSource]
    devices: list[SerialDevice]
    supervisor: WorkerSupervisor
    grading_loop: GradingLoop
    drift_monitor: DriftMonitor
    health: HealthMonitor
    jobs: JobRunner

    @property
    def repository(self) -> PhotoRepository:
        return self.service.repository

    @property
    def clock(self) -> Clock:
        return self.service.clock

    @property
    def notifier(self) -> ChangeNotifier:
        return self.service.notifier

    @property
    def printer(self) -> Printer | None:
        return next((device for device in self.devices if isinstance(device, Printer)), None)
