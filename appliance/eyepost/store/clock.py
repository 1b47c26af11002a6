"""The device's time. A Jetson has no clock battery, so the date is checked, and can be set from the page."""

import time
import uuid
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from eyepost.errors import EyepostError
from eyepost.i18n.messages import N_
from eyepost.store.database import Database
from eyepost.store.records import Timestamp

MIN_UNIX_TIME = datetime(2026, 1, 1, tzinfo=UTC).timestamp()
MAX_UNIX_TIME = datetime(2100, 1, 1, tzinfo=UTC).timestamp()
_MAX_LAG_SECONDS = 120  # behind the newest record
_MAX_LEAD_SECONDS = 300 * 86400  # ahead of it; under a year, so that a mistyped year is queried
_RTC_TOLERANCE_SECONDS = 15 * 3600  # a real-time clock may keep local time
_SOURCE_CHECK_SECONDS = 10


class SystemClock:
    """The operating system's clocks. `root` is where /proc, /sys and /run are mounted."""

    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root

    def get_unix_time(self) -> float:
        return time.time()

    def get_boot_time_seconds(self) -> float:
        """Return CLOCK_BOOTTIME, which cannot be set and advances during suspend."""
        return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))

    def get_boot_id(self) -> str | None:
        """Return the kernel's ID for this boot, or None if /proc does not provide it."""
        with suppress(OSError):
            return (self._root / "proc/sys/kernel/random/boot_id").read_text().strip()
        return None

    def has_time_source(self) -> bool:
        """Return whether network time or a real-time clock backs the date. With no battery, one restarts at 1970."""
        for path in self._root.glob("sys/class/rtc/*/since_epoch"):
            with suppress(OSError, ValueError):
                if abs(int(path.read_text()) - self.get_unix_time()) < _RTC_TOLERANCE_SECONDS:
                    return True
        return (self._root / "run/systemd/timesync/synchronized").exists()


class Clock:
    """A time set here is Eyepost's own, needs no privilege, and holds until the machine next boots."""

    def __init__(self, db: Database, system: SystemClock | None = None) -> None:
        self._db, self._system, self._run_id = db, system or SystemClock(), uuid.uuid4().hex[:12]
        self._boot_id = self._system.get_boot_id() or self._run_id
        boot_id, _, booted_at = (db.get_metadata("clock") or "").partition(" ")
        self._booted_at = float(booted_at) if boot_id == self._boot_id else None
        self.get_boot_time_seconds = self._system.get_boot_time_seconds
        self._has_source, self._source_checked_at = self._system.has_time_source(), self.get_boot_time_seconds()

    def get_timestamp(self) -> Timestamp:
        """Read both clocks, and report whether the date is plausible and confirmed."""
        boot_seconds = self.get_boot_time_seconds()
        if boot_seconds - self._source_checked_at > _SOURCE_CHECK_SECONDS:
            self._has_source, self._source_checked_at = self._system.has_time_source(), boot_seconds
        unix_time = self._system.get_unix_time() if self._booted_at is None else self._booted_at + boot_seconds
        is_valid = max(MIN_UNIX_TIME, self._get_newest_time() - _MAX_LAG_SECONDS) <= unix_time < MAX_UNIX_TIME
        is_confirmed = self._booted_at is not None or (self._has_source and not self._is_after_gap(unix_time))
        return Timestamp(unix_time, is_valid, self._run_id, boot_seconds, self._boot_id, is_valid and is_confirmed)

    def set_time(self, unix_time: float) -> None:
        """Override the system time until the next boot. Raises EyepostError if `unix_time` is out of range."""
        if not MIN_UNIX_TIME <= unix_time < MAX_UNIX_TIME:
            raise EyepostError(N_("That date cannot be right."))
        booted_at = unix_time - self.get_boot_time_seconds()
        with self._db.transaction():
            self._db.set_metadata("clock", f"{self._boot_id} {booted_at}")
            self._db.set_metadata("newest_time", str(unix_time))
        self._booted_at = booted_at

    def is_far_ahead(self, unix_time: float) -> bool:
        """Return whether `unix_time` is so far past everything known that the operator should check it."""
        known_time = self._get_newest_time() or max(MIN_UNIX_TIME, self._system.get_unix_time())
        return known_time + _MAX_LEAD_SECONDS < unix_time < MAX_UNIX_TIME

    def record_time(self, timestamp: Timestamp) -> None:
        """Keep `timestamp` as the lower bound of later valid readings."""
        if timestamp.clock_confirmed or (timestamp.clock_valid and not self._is_after_gap(timestamp.unix_time)):
            self._db.set_metadata("newest_time", str(timestamp.unix_time))

    def convert_file_time(self, modified_at: float) -> float:
        """Convert a file's `st_mtime` to this clock. A file written since boot has the system's time, not ours."""
        age = self._system.get_unix_time() - modified_at
        return self.get_timestamp().unix_time - age if -60 <= age <= self.get_boot_time_seconds() else modified_at

    def _get_newest_time(self) -> float:
        return float(self._db.get_metadata("newest_time") or 0)

    def _is_after_gap(self, unix_time: float) -> bool:
        return 0 < self._get_newest_time() < unix_time - _MAX_LEAD_SECONDS
