"""A file of preallocated space, given up in slices so that the database stays writable on a full disk.

Only one slice is released at a time, because a camera that shares the disk takes whatever is freed.
"""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from eyepost import limits

FILE_NAME = "reserve"
_RESERVE_BYTES = 16 * limits.MIB
_SLICE_BYTES = 512 * 1024


def is_disk_full(data_directory: Path) -> bool:
    """Return whether too little space is free for a transaction."""
    return shutil.disk_usage(data_directory).free < _SLICE_BYTES // 2


def release_slice(data_directory: Path) -> None:
    """Free one slice of the reserve, if any is left."""
    with suppress(OSError):
        path = data_directory / FILE_NAME
        os.truncate(path, max(0, path.stat().st_size - _SLICE_BYTES))


def refill_reserve(data_directory: Path) -> None:
    """Restore the reserve's full size, if that takes at most half of the free space."""
    path = data_directory / FILE_NAME
    with suppress(OSError):
        missing_bytes = _RESERVE_BYTES - (path.stat().st_size if path.exists() else 0)
        if 0 < missing_bytes <= shutil.disk_usage(data_directory).free // 2:
            with path.open("ab") as file:
                os.posix_fallocate(file.fileno(), 0, _RESERVE_BYTES)
