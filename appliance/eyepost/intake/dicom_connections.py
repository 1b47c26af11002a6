"""Limits on the DICOM receiver's TCP connections, so that a stalled or vanished sender blocks no other."""

import socket
import threading
import time
from contextlib import suppress
from typing import Any

from eyepost import limits

MAX_CONNECTION_COUNT = 16
_STALL_TIMEOUT_SECONDS = 20
_MIN_TRANSFER_BYTES = 64  # more than an A-ABORT or A-RELEASE PDU
_KEEPALIVE_IDLE_SECONDS = 60


class _MeteredSocket(socket.socket):
    """Reports end of stream once more than `MAX_FILE_BYTES` have arrived since the last response."""

    unanswered_bytes = 0
    has_responded = False
    last_active_at = 0.0

    def recv(self, size: int, flags: int = 0) -> bytes:
        if chunk := super().recv(size, flags):
            self.unanswered_bytes += len(chunk)
            self.last_active_at = time.monotonic()
        return chunk if self.unanswered_bytes <= limits.MAX_FILE_BYTES else b""

    def send(self, data: Any, flags: int = 0) -> int:
        self.unanswered_bytes, self.has_responded, self.last_active_at = 0, True, time.monotonic()
        return super().send(data, flags)

    def abort_connection(self) -> None:
        """Unblock the reader thread, which then closes the socket."""
        with suppress(OSError):
            self.shutdown(socket.SHUT_RDWR)


class ConnectionPool:
    """Thread-safe. An idle association stays open until the pool is full; a stalled transfer is disconnected."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._connections: list[_MeteredSocket] = []
        self._evicted: list[_MeteredSocket] = []

    def add_connection(self, accepted: socket.socket) -> socket.socket:
        """Take ownership of `accepted`. If the pool is full, evict the least recently active connection."""
        connection = _MeteredSocket(fileno=accepted.detach())
        connection.last_active_at = time.monotonic()
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)  # detects a camera that lost power
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _KEEPALIVE_IDLE_SECONDS)
        with self._lock:
            open_connections = [other for other in self._connections if other.fileno() >= 0]
            if len(open_connections) >= MAX_CONNECTION_COUNT:
                oldest = min(open_connections, key=lambda other: other.last_active_at)
                oldest.abort_connection()
                self._connections.remove(oldest)
                self._evicted.append(oldest)
            self._connections.append(connection)
        return connection

    def remove_failed_transfers(self) -> list[float]:
        """Disconnect stalled connections and drop closed ones.

        Returns, for each that ended inside a transfer, the `time.monotonic` time of its last byte.
        """
        stalled_before = time.monotonic() - _STALL_TIMEOUT_SECONDS
        with self._lock:
            ended = [
                connection
                for connection in self._connections
                if connection.fileno() < 0
                or (connection.unanswered_bytes and connection.last_active_at < stalled_before)
            ]
            for connection in ended:
                connection.abort_connection()
                self._connections.remove(connection)
            ended, self._evicted = ended + self._evicted, []
        return [
            connection.last_active_at
            for connection in ended
            if connection.has_responded and connection.unanswered_bytes > _MIN_TRANSFER_BYTES
        ]

    def close_all(self) -> None:
        """Disconnect every sender. A photo that was not acknowledged is the sender's to repeat."""
        with self._lock:
            for connection in self._connections:
                connection.abort_connection()
