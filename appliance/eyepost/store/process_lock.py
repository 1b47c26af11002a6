"""One daemon per data directory."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from eyepost.errors import EyepostError
from eyepost.store.database import make_data_directory


@contextmanager
def lock_data_directory(data_directory: Path) -> Iterator[None]:
    """Create `data_directory` and lock it. Raises EyepostError if another process holds the lock."""
    make_data_directory(data_directory)
    try:
        lock = FileLock(data_directory / "lock", timeout=0, mode=0o600).acquire()
    except Timeout:
        raise EyepostError(f"Another Eyepost is already running on {data_directory}.") from None
    with lock:
        yield
