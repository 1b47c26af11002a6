"""The intake sources that run in threads of their own. Uploads arrive through the web server instead."""

import threading
from pathlib import Path
from typing import Protocol

from eyepost.config import Config
from eyepost.intake.directory_watcher import DirectoryWatcher
from eyepost.intake.ingestor import Ingestor
from eyepost.store.database import Database

# The keys of `/api/status` for sources that are off.
DISABLED_STATUS: dict[str, object] = {"inbox": None, "unreadable_folders": [], "dicom_port": None}


class IntakeSource(Protocol):
    name: str

    def run(self, stop: threading.Event) -> None:
        """Pass received files to the `Ingestor` until `stop` is set."""

    def list_alerts(self) -> list[str]:
        """Return the active alert codes. Must not block."""

    def get_status(self) -> dict[str, object]:
        """Return this source's keys of `/api/status`. Must not block."""


def create_intake_sources(ingestor: Ingestor, db: Database, config: Config) -> list[IntakeSource]:
    """Return the sources that `config` enables."""
    sources: list[IntakeSource] = []
    if config.inbox.directory:
        sources.append(DirectoryWatcher(Path(config.inbox.directory), ingestor, db, config.inbox))
    if config.dicom.port is not None:
        from eyepost.intake.storage_scp import StorageScp  # pynetdicom is slow to import

        sources.append(StorageScp(ingestor, config.dicom))
    return sources
