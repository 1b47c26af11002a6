"""Inference in a subprocess, which the daemon can kill: a hung driver cannot be interrupted."""

import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Self

import msgspec

from eyepost.errors import EyepostError
from eyepost.result import Result

_START_TIMEOUT_SECONDS = 60.0


class WorkerError(EyepostError):
    """The worker failed, timed out or died. It has been stopped."""


class _StartRequest(msgspec.Struct):
    bundle: str
    backend: str
    threads: int | None
    engine_directory: str | None


class _GradeRequest(msgspec.Struct):
    path: str
    is_preemptible: bool  # if so, the worker waits after `_GatePassed` for a bool that tells it to abandon the photo


class WorkerInfo(msgspec.Struct, tag=True):
    """What the worker loaded. It is the first response, sent once the self-test has passed."""

    model: str
    backend: str
    target: str
    fallback_reason: str | None


class _GatePassed(msgspec.Struct, tag=True):
    partial_result: Result


class _Finished(msgspec.Struct, tag=True):
    result: Result | None  # None if preempted


class _Failure(msgspec.Struct, tag=True):
    message: str


_Response = WorkerInfo | _GatePassed | _Finished


class Worker:
    """A subprocess that runs one `Screener`. Not thread-safe. The constructor and methods raise `WorkerError`."""

    def __init__(
        self,
        bundle: Path,
        backend: str,
        threads: int | None = None,
        engine_directory: Path | None = None,
        start_timeout_seconds: float = _START_TIMEOUT_SECONDS,
    ) -> None:
        parent_socket, child_socket = socket.socketpair()
        with child_socket:
            descriptor = child_socket.fileno()
            command = [sys.executable, "-m", "eyepost.inference.worker", str(descriptor)]
            self._process = subprocess.Popen(command, pass_fds=[descriptor], stdin=subprocess.DEVNULL, cwd="/")
        self._connection = Connection(parent_socket.detach())
        self.bundle, self.pid = bundle, self._process.pid
        resolved_directory = str(engine_directory.resolve()) if engine_directory else None
        self._send_request(_StartRequest(str(bundle.resolve()), backend, threads, resolved_directory))
        response = self._receive_response(time.monotonic(), start_timeout_seconds)
        assert isinstance(response, WorkerInfo)
        self.info = response

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def grade(
        self,
        path: Path,
        on_gate: Callable[[Result], None],
        timeout_seconds: float,
        should_preempt: Callable[[], bool] | None = None,
    ) -> Result | None:
        """Like `Screener.grade`, but return None if `should_preempt()` is true between the gate and the grader.

        The worker is killed if it gives no result within `timeout_seconds`.
        """
        start_time = time.monotonic()
        self._send_request(_GradeRequest(str(path.resolve()), is_preemptible=should_preempt is not None))
        while isinstance(response := self._receive_response(start_time, timeout_seconds), _GatePassed):
            if should_preempt:
                self._send_request(should_preempt())
            on_gate(response.partial_result)
        assert isinstance(response, _Finished)
        return response.result

    def close(self) -> None:
        """Kill the subprocess."""
        self._connection.close()
        self._process.kill()
        with suppress(subprocess.TimeoutExpired):  # a process that is blocked in a driver may survive SIGKILL
            self._process.wait(2)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def _send_request(self, request: object) -> None:
        with suppress(OSError):  # a dead worker is detected by `_receive_response`
            self._connection.send_bytes(msgspec.msgpack.encode(request))

    def _receive_response(self, start_time: float, timeout_seconds: float) -> _Response:
        response: _Response | _Failure = _Failure(f"worker pid={self.pid} did not respond within {timeout_seconds:g} s")
        try:
            if self._connection.poll(max(0, start_time + timeout_seconds - time.monotonic())):
                response = msgspec.msgpack.decode(self._connection.recv_bytes(), type=_Response | _Failure)
        except (EOFError, OSError):
            response = _Failure("the worker died")
        if isinstance(response, _Failure):
            self.close()
            raise WorkerError(response.message)
        return response


class _PreemptedError(Exception):
    pass


def _serve_requests(connection: Connection) -> None:
    from eyepost.inference.screener import Screener

    def send_response(response: _Response | _Failure) -> None:
        connection.send_bytes(msgspec.msgpack.encode(response))

    def grade_photo(screener: Screener, request: _GradeRequest) -> Result | None:
        def on_gate(partial_result: Result) -> None:
            send_response(_GatePassed(partial_result))
            if request.is_preemptible and msgspec.msgpack.decode(connection.recv_bytes(), type=bool):
                raise _PreemptedError

        with suppress(_PreemptedError):
            return screener.grade(request.path, on_gate=on_gate)
        return None

    request = msgspec.msgpack.decode(connection.recv_bytes(), type=_StartRequest)
    engine_directory = Path(request.engine_directory) if request.engine_directory else None
    try:
        with Screener(request.bundle, request.backend, request.threads, engine_directory) as screener:
            backend = screener.backend
            send_response(WorkerInfo(screener.bundle.id, backend.name, backend.target, backend.fallback_reason))
            while True:
                grade_request = msgspec.msgpack.decode(connection.recv_bytes(), type=_GradeRequest)
                send_response(_Finished(grade_photo(screener, grade_request)))
    except EyepostError as error:
        send_response(_Failure(str(error)))


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the daemon decides when its worker stops
    with suppress(EOFError, ConnectionError):  # the daemon has exited
        _serve_requests(Connection(int(sys.argv[1])))
