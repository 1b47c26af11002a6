"""What exports and backups share: one runs at a time on a device, and each is audited."""

import fcntl
import logging
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from eyepost.errors import EyepostError
from eyepost.exports.archive import ArchiveKind, ArchiveManifest
from eyepost.store import audit
from eyepost.store.clock import Clock
from eyepost.store.database import Database, StoreError
from eyepost.store.records import Change

log = logging.getLogger(__name__)

COMMAND_LINE_ACTOR = "command line"


@dataclass
class Transfer:
    db: Database
    manifest: ArchiveManifest
    result: dict[str, object] = field(default_factory=dict)  # goes into the closing audit entry
    is_recorded: bool = True  # False if the store could not be written, as on a full disk


@contextmanager
def begin_transfer(data_directory: Path, kind: ArchiveKind, actor: str, **options: object) -> Iterator[Transfer]:
    """Wait for the device's transfer lock, and audit the start, with `options`, and the end of the block.

    The start has its own entry, because a drive can be pulled once it is written. On success the metadata key
    `last_export` or `last_backup` is set. A store that cannot be written does not stop the transfer.
    """
    with closing(Database(data_directory)) as db, _lock_directory(data_directory):
        clock = Clock(db)
        created_at = clock.get_timestamp().local.isoformat(timespec="seconds")
        device, site = db.get_metadata("device") or "", db.get_metadata("site") or ""
        transfer = Transfer(db, ArchiveManifest(kind=kind, device=device, site=site, created_at=created_at))

        def record_phase(phase: str) -> None:
            try:
                with db.transaction():
                    change = Change(clock.get_timestamp(), actor)
                    audit.append_entry(db, change, kind, options, {"phase": phase} | transfer.result)
                    if phase == "done":
                        db.set_metadata(f"last_{kind}", created_at)
            except StoreError as error:
                transfer.is_recorded = transfer.is_recorded and phase != "done"
                log.warning("Not audited: %s %s by %s with %s. %s", kind, phase, actor, options, error)

        record_phase("started")
        try:
            yield transfer
        except (EyepostError, OSError):
            record_phase("failed")
            raise
        record_phase("done")


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    """Hold an exclusive `flock` on `directory` itself, since a lock file could not be created on a full disk."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
