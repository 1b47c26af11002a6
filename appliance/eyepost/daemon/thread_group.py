"""The daemon's threads. A signal, or an exception in any of them, stops them all."""

import logging
import signal
import threading
import traceback
from collections.abc import Callable
from typing import Self

from eyepost.errors import EyepostError

log = logging.getLogger(__name__)

_JOIN_TIMEOUT_SECONDS = 2


class ThreadGroup:
    """Enter it in the main thread. On exit it sets `stop`, joins, and raises EyepostError if a thread failed."""

    def __init__(self) -> None:
        self.stop = threading.Event()
        self._joined_threads: list[threading.Thread] = []
        self._failed_names: list[str] = []

    def start_thread(self, name: str, loop: Callable[[threading.Event], None], join: bool = True) -> None:
        """Run `loop(stop)` in a daemon thread. Pass `join=False` if `loop` blocks without checking `stop`."""
        thread = threading.Thread(target=self._run_loop, args=(name, loop), name=name, daemon=True)
        thread.start()
        if join:
            self._joined_threads.append(thread)

    def __enter__(self) -> Self:
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            # Not set in the handler itself, which may run while the main thread holds the event's lock.
            signal.signal(signal_number, lambda *_: threading.Thread(target=self.stop.set).start())
        return self

    def __exit__(self, *_exception: object) -> None:
        self.stop.set()
        for thread in self._joined_threads:
            thread.join(_JOIN_TIMEOUT_SECONDS)
        if self._failed_names:
            raise EyepostError(
                f"Eyepost stopped because its {self._failed_names[0]} thread failed. Nothing that was stored is lost."
            )

    def _run_loop(self, name: str, loop: Callable[[threading.Event], None]) -> None:
        try:
            loop(self.stop)
        except Exception as error:  # its message is not logged: it could quote a file name, and so a patient ID
            stack = "".join(traceback.format_tb(error.__traceback__))
            log.error("The %s thread failed with %s:\n%s", name, type(error).__name__, stack)
            self._failed_names.append(name)
            self.stop.set()
