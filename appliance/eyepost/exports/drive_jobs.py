"""Exports and backups that the page starts. Each runs in a low-priority process, away from the daemon's GIL."""

from functools import partial
from pathlib import Path
from typing import NamedTuple

from eyepost.exports.export_result import ExportResult
from eyepost.exports.usb_drives import mount_usb_drive
from eyepost.inference.function_worker import BACKGROUND_NICENESS, FunctionWorker


class DriveJob(NamedTuple):
    data_directory: Path
    device: str
    scope: str  # "new", "all" or "backup"
    include_photos: bool
    passphrase: str | None
    actor: str


def run_drive_job(job: DriveJob) -> ExportResult | str:
    """Return the export's result, or the backup's directory name, once the drive is unmounted."""
    with FunctionWorker(BACKGROUND_NICENESS) as worker:
        return worker.call_function(partial(_write_to_drive, job))


def _write_to_drive(job: DriveJob) -> ExportResult | str:
    from eyepost.exports.backups import create_backup  # lazy: only the child process needs the formats and AES
    from eyepost.exports.results import export_results

    with mount_usb_drive(job.device) as (mount_point, unmount_drive):
        if job.scope == "backup":
            return create_backup(job.data_directory, mount_point, job.passphrase, unmount_drive, job.actor).name
        return export_results(
            job.data_directory,
            mount_point,
            job.passphrase,
            job.scope == "all",
            job.include_photos,
            unmount_drive,
            job.actor,
        )
