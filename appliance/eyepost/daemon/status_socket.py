"""A Unix socket on which a running daemon reports its backend and alerts to `eyepost doctor`.

It needs neither the page's address nor its passphrase. Any local user can read it, so it carries no patient data.
"""

import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec

_REPLY_TIMEOUT_SECONDS = 10


class ServiceStatus(msgspec.Struct):
    model: str | None
    backend: str | None
    backend_note: str | None
    alerts: list[str]


def serve_status(data_directory: Path, get_status: Callable[[], ServiceStatus], stop: threading.Event) -> None:
    """Send `get_status()` to each client until `stop` is set. A socket error does not stop screening."""
    with suppress(OSError), socket.socket(socket.AF_UNIX) as listener:
        listener.bind(_get_address(data_directory))
        listener.listen()
        while not stop.is_set():
            with listener.accept()[0] as connection, suppress(OSError):
                connection.sendall(msgspec.json.encode(get_status()))


def query_status(data_directory: Path) -> ServiceStatus | None:
    """Return the status of the daemon on `data_directory`, or None if none runs. Raises TimeoutError."""
    with socket.socket(socket.AF_UNIX) as client:
        client.settimeout(_REPLY_TIMEOUT_SECONDS)
        try:
            client.connect(_get_address(data_directory))
        except (ConnectionRefusedError, FileNotFoundError):
            return None
        with client.makefile("rb") as stream:
            reply = stream.read()
    return msgspec.json.decode(reply, type=ServiceStatus) if reply else None


def _get_address(data_directory: Path) -> str:
    """An abstract address, which leaves no file behind after a power cut."""
    directory_stat = data_directory.stat()
    return f"\0eyepost-status-{directory_stat.st_dev}-{directory_stat.st_ino}"
