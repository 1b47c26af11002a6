"""Whether the inbox is the directory that the camera writes to, or the empty mount point of an absent share."""

import os
import re
from contextlib import suppress
from pathlib import Path

from eyepost.background import call_in_background
from eyepost.errors import EyepostError

ACCESS_TIMEOUT_SECONDS = 3
# Each access to an absent automounted share starts its mount unit, and systemd disables the automount for good after
# more than 5 starts in 10 s.
RETRY_INTERVAL_SECONDS = 4


def check_outside_inbox(data_directory: Path, inbox: str | None) -> None:
    """Raise EyepostError if `data_directory` is inside `inbox`, where stored photos would be ingested again."""
    if not inbox:
        return
    resolved_inbox = call_in_background(lambda: os.path.realpath(inbox))
    with suppress(TimeoutError):  # a data directory inside an unresponsive share would not resolve either
        if data_directory.resolve().is_relative_to(resolved_inbox.result(ACCESS_TIMEOUT_SECONDS)):
            raise EyepostError("The data folder must not lie inside the camera's folder.")


def stat_directory(directory: Path) -> os.stat_result:
    """Stat `directory` by opening it, which triggers an automount. Raises OSError unless it is readable."""
    descriptor = os.open(f"{directory}/.", os.O_RDONLY | os.O_DIRECTORY)  # "." also requires search permission
    try:
        return os.fstat(descriptor)
    finally:
        os.close(descriptor)


def find_unmounted_parent(directory: Path) -> Path | None:
    """Return the unmounted /etc/fstab mount point at or above the resolved path `directory`, if any."""
    unmounted = _read_mount_points(Path("/etc/fstab")) - _read_mount_points(Path("/proc/self/mounts"))
    return next((path for path in (directory, *directory.parents)[:-1] if path in unmounted), None)


def _read_mount_points(table_path: Path) -> set[Path]:
    table = os.fsdecode(table_path.read_bytes()) if table_path.exists() else ""
    return {
        Path(re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), mount_point))
        for mount_point in re.findall(r"^[ \t]*[^#\s]\S*[ \t]+(\S+)", table, re.MULTILINE)
    }
