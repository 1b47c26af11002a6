"""Call functions in a child process, so that their CPU time, memory and crashes stay out of the daemon."""

import os
import pickle
import select
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Self

from eyepost.errors import EyepostError

BACKGROUND_NICENESS = 10  # about a tenth of the CPU share of the grading worker


class FunctionWorkerError(EyepostError):
    """The child process crashed, timed out or raised an unexpected exception. The next call may succeed."""


class FunctionWorker:
    """Runs one call at a time. The process starts with the first call, and exits when the daemon does."""

    def __init__(self, niceness: int = 0) -> None:
        self._niceness, self._lock = niceness, threading.Lock()
        self._child: tuple[subprocess.Popen[bytes], Connection] | None = None

    def call_function[Value](self, function: Callable[[], Value], timeout_seconds: float | None = None) -> Value:
        """Return `function()`, or raise its `EyepostError` or `OSError`.

        `function` and its result must be picklable: use `functools.partial` of a module-level function. The child's
        working directory is the daemon's.
        """
        request = pickle.dumps(function)
        with self._lock:
            if self._child and self._child[0].poll() is not None:
                self.close()
            process, connection = self._child = self._child or self._start_process()
            try:
                connection.send_bytes(request)
                if not connection.poll(timeout_seconds):
                    raise TimeoutError
                value, error = connection.recv()
            except (EOFError, OSError) as cause:
                self.close()
                detail = f"did not respond within {timeout_seconds} s" if type(cause) is TimeoutError else "crashed"
                raise FunctionWorkerError(f"worker pid={process.pid} {detail}") from cause
        if error:
            raise error
        return value

    def close(self) -> None:
        if self._child:
            (process, connection), self._child = self._child, None
            connection.close()
            process.kill()
            with suppress(subprocess.TimeoutExpired):  # a process in uninterruptible I/O outlives SIGKILL
                process.wait(2)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def _start_process(self) -> tuple[subprocess.Popen[bytes], Connection]:
        parent_socket, child_socket = socket.socketpair()
        with parent_socket, child_socket:
            command = [sys.executable, "-P", "-m", __name__, str(child_socket.fileno())]
            process = subprocess.Popen(command, pass_fds=[child_socket.fileno()], stdin=subprocess.DEVNULL)
            os.setpriority(os.PRIO_PROCESS, process.pid, os.getpriority(os.PRIO_PROCESS, 0) + self._niceness)
            return process, Connection(parent_socket.detach())


def _exit_on_hangup(connection: Connection) -> None:
    poller = select.poll()
    poller.register(connection, select.POLLHUP)
    poller.poll()
    os._exit(0)


def _serve_calls(connection: Connection) -> None:
    threading.Thread(target=_exit_on_hangup, args=[connection], daemon=True).start()
    while True:
        function = connection.recv()
        reply: tuple[object, Exception | None]
        try:
            reply = (function(), None)
        except (EyepostError, OSError) as error:
            reply = (None, error)
        except Exception as error:  # its message is dropped: it could quote a file name, and so a patient ID
            reply = (None, FunctionWorkerError(f"worker pid={os.getpid()} raised {type(error).__name__}"))
        connection.send(reply)


if __name__ == "__main__":
    from eyepost.inference import function_worker  # so that exceptions are not pickled as members of `__main__`

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the daemon decides when its workers stop
    with suppress(EOFError, ConnectionError):
        function_worker._serve_calls(Connection(int(sys.argv[1])))
