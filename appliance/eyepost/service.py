"""The composition root: build the daemon's components, start their threads, and stop them."""

import os
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

from eyepost.config import Config
from eyepost.daemon.appliance import Appliance
from eyepost.daemon.drift_monitor import DriftMonitor
from eyepost.daemon.grading_loop import GradingLoop
from eyepost.daemon.health import HealthMonitor
from eyepost.daemon.jobs import JobRunner
from eyepost.daemon.sd_notify import notify_systemd
from eyepost.daemon.status_socket import serve_status
from eyepost.daemon.thread_group import ThreadGroup
from eyepost.daemon.worker_supervisor import WorkerSupervisor
from eyepost.devices.registry import create_serial_devices
from eyepost.intake.ingestor import Ingestor
from eyepost.intake.mounts import check_outside_inbox
from eyepost.intake.sources import create_intake_sources
from eyepost.store.clock import Clock
from eyepost.store.database import StoreError
from eyepost.store.process_lock import lock_data_directory
from eyepost.store.recovery import open_repository
from eyepost.workflow.screening_service import ScreeningService


def build_appliance(data_directory: Path, config: Config, supervisor: WorkerSupervisor) -> Appliance:
    """Open the store and connect the components. The caller must be the only daemon on `data_directory`."""
    repository = open_repository(data_directory, config.visits)
    with suppress(StoreError):  # the page must come up on a full disk
        repository.db.set_metadata("site", config.site.name)
    service = ScreeningService(repository, Clock(repository.db), config.visits)
    ingestor = Ingestor(service, config)
    sources = create_intake_sources(ingestor, repository.db, config)
    grading_loop, drift_monitor = GradingLoop(service, supervisor, config.latency), DriftMonitor(repository)
    health = HealthMonitor(data_directory, config, service, supervisor, grading_loop, drift_monitor, sources)
    health.devices = devices = create_serial_devices(config, service, health.get_lamp_signal)
    jobs = JobRunner(repository.db, service.notifier.notify_change)
    return Appliance(
        data_directory,
        config,
        service,
        ingestor,
        sources,
        devices,
        supervisor,
        grading_loop,
        drift_monitor,
        health,
        jobs,
    )


def run_service(data_directory: Path, config: Config, on_ready: Callable[[Appliance, str], None]) -> None:
    """Serve until SIGINT, SIGTERM or a thread's failure. `on_ready` receives the page's URL."""
    check_outside_inbox(data_directory, config.inbox.directory)
    with (
        lock_data_directory(data_directory),
        WorkerSupervisor(data_directory, config.model) as supervisor,
        ThreadGroup() as threads,
    ):
        appliance = build_appliance(data_directory, config, supervisor)
        os.umask(0o077)  # only now, so that a camera's account can write to a newly created inbox
        threads.start_thread("grading", appliance.grading_loop.run)
        from eyepost.web.server import WebServer  # imported while the worker loads its model

        with closing(WebServer(appliance)) as web_server:
            for source in appliance.sources:
                threads.start_thread(source.name, source.run)
            for device in appliance.devices:
                threads.start_thread(device.name, device.run)
            appliance.grading_loop.wait_until_started(threads.stop)
            appliance.health.check_health()
            threads.start_thread("status", partial(serve_status, data_directory, appliance.health.get_summary), False)
            threads.start_thread("web", web_server.run, join=False)
            notify_systemd("READY=1")
            on_ready(appliance, web_server.url)
            appliance.health.run(threads.stop)
            notify_systemd("STOPPING=1")
            appliance.notifier.notify_change()  # ends the pages' long polls
