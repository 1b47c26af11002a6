"""The inbox files that have been ingested, with their stat fingerprints at that time."""

import os
from pathlib import Path

from eyepost.store.database import Database

_INBOX_KEY, _MOUNT_KEY_PREFIX = "inbox", "mount of "


def list_fingerprints(db: Database) -> dict[str, str]:
    """Return the fingerprint of each ingested file, by its path relative to the inbox."""
    return {os.fsdecode(path): fingerprint for path, fingerprint in db.fetch_all("SELECT path, signature FROM inbox")}


def get_photo_id(db: Database, name: str) -> int | None:
    """Return the ID of the photo last ingested from the relative path `name`."""
    return db.fetch_scalar("SELECT photo_id FROM inbox WHERE path = ?", os.fsencode(name))


def record_file(db: Database, name: str, fingerprint: str, photo_id: int) -> None:
    """Record that `name`, with this `fingerprint`, was ingested as `photo_id`."""
    db.execute("INSERT OR REPLACE INTO inbox VALUES (?, ?, ?)", os.fsencode(name), fingerprint, photo_id)


def is_inbox_created(db: Database, inbox: Path) -> bool:
    """Return whether `inbox` has existed on this device, so that its absence is a fault."""
    return db.get_metadata(_INBOX_KEY) == str(inbox)


def record_inbox_created(db: Database, inbox: Path) -> None:
    """Record that `inbox` exists, so that it is not created again."""
    db.set_metadata(_INBOX_KEY, str(inbox))


def get_mount_point(db: Database, inbox: Path) -> str:
    """Return the mount point that last held `inbox` on this device, or an empty string."""
    return db.get_metadata(f"{_MOUNT_KEY_PREFIX}{inbox}") or ""


def record_mount_point(db: Database, inbox: Path, mount_point: str) -> None:
    """Record the mount point that holds `inbox`; a shorter one later means that it is unmounted."""
    db.set_metadata(f"{_MOUNT_KEY_PREFIX}{inbox}", mount_point)


def clear_device_paths(db: Database) -> None:
    """Delete what was recorded about the inbox's directory and mount, which a restored device does not share."""
    db.execute("DELETE FROM meta WHERE key = ? OR key GLOB ?", _INBOX_KEY, f"{_MOUNT_KEY_PREFIX}*")
