"""The data directory, its database and secrets, and the clock."""

import os
import shutil
import stat
import time
from collections.abc import Iterator
from contextlib import closing
from datetime import datetime
from pathlib import Path

from eyepost import limits
from eyepost.checks.check import Check, make_check
from eyepost.config import Config, is_loopback
from eyepost.store import secrets
from eyepost.store.clock import MIN_UNIX_TIME, Clock
from eyepost.store.database import FILE_NAME, Database
from eyepost.store.diagnostics import list_blob_paths
from eyepost.store.queries import Queries
from eyepost.store.recovery import is_damaged

_CLOCK_FIX = "Set it on the Device page, or with `timedatectl set-time`. Fit a clock battery."


def check_data_directory(data_directory: Path | None, config: Config) -> Iterator[Check]:
    """Check permissions, free space, secrets, the database, the photo files and the clock."""
    if data_directory is None or not data_directory.is_dir():
        yield make_check(
            "clock", time.time() >= MIN_UNIX_TIME, f"{datetime.now().astimezone():%Y-%m-%d %H:%M %Z}", _CLOCK_FIX
        )
        if data_directory:
            yield Check(
                "data folder",
                "warn",
                f"{data_directory} does not exist",
                "Check the path. `eyepost serve` creates the directory at its first start.",
            )
        return
    mode = stat.S_IMODE(data_directory.stat().st_mode)
    yield make_check(
        "data folder",
        os.access(data_directory, os.W_OK),
        str(data_directory),
        "Run as the service's user, who must own it.",
    )
    yield make_check(
        "privacy", not mode & 0o077, f"the data directory has mode {mode:o}", f"chmod 700 {data_directory}", "warn"
    )
    free_mb = shutil.disk_usage(data_directory).free // limits.MIB
    yield make_check(
        "disk",
        free_mb >= max(config.disk.warn_mb, config.disk.refuse_mb + 1),
        f"{free_mb} MB free",
        "Back up, and restore onto a larger disk.",
        "FAIL" if free_mb <= config.disk.refuse_mb else "warn",
    )
    if not is_loopback(config.web.host):
        passphrase_hash = secrets.read_secret(data_directory, "page-passphrase-hash")
        yield make_check(
            "passphrase",
            passphrase_hash,
            f"the page is served on {config.web.host}",
            f"eyepost passphrase page --data {data_directory}",
        )
    export_passphrase = secrets.read_secret(data_directory, "export-passphrase")
    detail = "a passphrase is stored" if export_passphrase else "no passphrase is stored, so one is asked for each time"
    yield make_check(
        "encryption", export_passphrase, detail, f"eyepost passphrase export --data {data_directory}", "warn"
    )
    if is_damaged(data_directory):
        yield Check(
            "database", "FAIL", "damaged", "Start Eyepost: it keeps the damaged file and rebuilds. Or restore a backup."
        )
    elif (data_directory / FILE_NAME).exists():
        with closing(Database(data_directory)) as db:
            counts, now = Queries(db).get_totals(), Clock(db).get_timestamp()
            blob_paths = list_blob_paths(db)
        missing_count = sum(not (data_directory / name).is_file() for name in blob_paths)
        yield Check(
            "database",
            "ok",
            f"sound; {counts['photos']} photos, {counts['pending']} waiting, {counts['unexported_photos']} to export",
        )
        yield make_check(
            "photo files",
            not missing_count,
            f"{missing_count} missing",
            "Copy the directory `photos` back from a backup.",
        )
        yield make_check("clock", now.clock_valid, f"{now.local:%Y-%m-%d %H:%M %Z}", _CLOCK_FIX)
