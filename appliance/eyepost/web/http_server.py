"""cheroot's WSGI server, adapted so that a slow or silent client delays no other client."""

import errno
import logging
import socket
import ssl
import threading
from collections import Counter
from contextlib import suppress
from typing import Any

from cheroot import wsgi
from cheroot.server import HTTPConnection, HTTPRequest
from cheroot.ssl.builtin import BuiltinSSLAdapter

log = logging.getLogger(__name__)

MAX_ACTIVE_CONNECTIONS = 200  # each holds a thread, a socket and, during an upload, a temporary file
_IP_FREEBIND = 15  # from <linux/in.h>; it applies to IPv6 sockets too
_TLS_HANDSHAKE_RECORD = b"\x16"
_DRAIN_BLOCK_BYTES = 64 * 1024
_PLAIN_HTTP_RESPONSE = (
    b"HTTP/1.1 400 Bad Request\r\nContent-Type: text/plain\r\nConnection: close\r\n\r\nhttp:// -> https://\n"
)


class DeferredTlsAdapter(BuiltinSSLAdapter):
    """Leaves the handshake to the connection's thread. cheroot would run it in the one thread that accepts."""

    def wrap(self, sock: socket.socket) -> tuple[ssl.SSLSocket, dict[str, str]]:
        tls_socket = self.context.wrap_socket(sock, server_side=True, do_handshake_on_connect=False)
        return tls_socket, {"wsgi.url_scheme": "https", "HTTPS": "on"}


class _Request(HTTPRequest):
    def send_headers(self) -> None:
        """Discard the unread body of a rejected request in blocks. cheroot would read all of it into memory."""
        while int(self.status[:3]) != 413 and getattr(self.rfile, "remaining", 0) > 0:
            if not self.rfile.read(_DRAIN_BLOCK_BYTES):
                self.close_connection = True
                break
        super().send_headers()


class _Connection(HTTPConnection):
    RequestHandlerClass = _Request

    def communicate(self) -> bool:
        """Serve one request, after the TLS handshake if it is the first. Returns whether to keep the connection."""
        if isinstance(self.socket, ssl.SSLSocket) and self.socket.version() is None:
            # The base class's methods bypass TLS.
            if socket.socket.recv(self.socket, 1, socket.MSG_PEEK) != _TLS_HANDSHAKE_RECORD:
                socket.socket.recv(self.socket, _DRAIN_BLOCK_BYTES)
                socket.socket.sendall(self.socket, _PLAIN_HTTP_RESPONSE)
                return False
            self.socket.do_handshake()
        return super().communicate()

    def close(self) -> None:
        """Discard unsent bytes. cheroot leaves `wfile` open, so its finaliser would flush them to a closed socket."""
        self.wfile.raw.close()
        super().close()


class HttpServer(wsgi.Server):
    """Serves each request in a thread of its own, because stalled clients would exhaust cheroot's fixed pool."""

    ConnectionClass = _Connection
    max_request_header_size = 32 * 1024

    def __init__(self, address: tuple[str, int], app: Any) -> None:
        super().__init__(address, app, 1, request_queue_size=128, server_name="Eyepost", shutdown_timeout=1)
        self._active_connections: dict[_Connection, None] = {}  # an ordered set, oldest first
        self._active_lock = threading.Lock()

    def process_conn(self, conn: Any) -> None:
        with self._active_lock:
            if len(self._active_connections) >= MAX_ACTIVE_CONNECTIONS:
                self._evict_connection()
            self._active_connections[conn] = None
        threading.Thread(target=self._serve_connection, args=[conn], name="http", daemon=True).start()

    def _serve_connection(self, connection: _Connection) -> None:
        keep_alive = False
        try:
            with suppress(OSError, ValueError):  # the client timed out, disconnected or failed the handshake
                keep_alive = connection.communicate()
        finally:
            with self._active_lock:
                self._active_connections.pop(connection, None)
        with suppress(OSError, ValueError):
            if keep_alive:
                self.put_conn(connection)
            else:
                connection.close()

    def _evict_connection(self) -> None:
        """Disconnect the oldest request of the address that has the most. Requires `_active_lock`."""
        counts = Counter(connection.remote_addr for connection in self._active_connections)
        oldest = max(self._active_connections, key=lambda connection: counts[connection.remote_addr])
        del self._active_connections[oldest]
        with suppress(OSError):
            socket.socket.shutdown(oldest.socket, socket.SHUT_RDWR)  # SSLSocket.shutdown is not thread-safe

    @staticmethod
    def bind_socket(socket_: socket.socket, bind_addr: object) -> socket.socket:
        socket_.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # cheroot leaves this off for port 0
        try:
            return wsgi.Server.bind_socket(socket_, bind_addr)
        except OSError as error:
            if error.errno != errno.EADDRNOTAVAIL:
                raise
        log.warning("No interface has the address in web.host. The page will answer there once one does.")
        socket_.setsockopt(socket.IPPROTO_IP, _IP_FREEBIND, 1)
        return wsgi.Server.bind_socket(socket_, bind_addr)

    def error_log(self, msg: str = "", level: int = logging.INFO, traceback: bool = False) -> None:
        """Discard `msg`: it can quote a request, which can contain a patient ID."""
