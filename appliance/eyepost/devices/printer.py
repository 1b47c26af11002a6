"""An ESC/POS printer, with a queue of result slips that survives a stall or a reconnection."""

import os
import select
import threading
import time
from contextlib import suppress

import serial

from eyepost.config import Config
from eyepost.devices.serial_device import SerialDevice
from eyepost.devices.slip import render_slip
from eyepost.store.records import Visit
from eyepost.workflow.screening_service import ScreeningService

_STALL_TIMEOUT_SECONDS = 10


class Printer(SerialDevice):
    name = "printer"

    def __init__(self, config: Config, service: ScreeningService) -> None:
        super().__init__(config.serial.printer or "", config.serial.printer_baud)
        self._config, self._service = config, service
        self._lock = threading.Lock()
        self._queue: dict[int, Visit] = {}  # by visit ID, oldest first
        self._is_stalled = False

    def print_slip(self, visit: Visit) -> None:
        """Queue a slip. It is refused while the printer is unplugged: it would print later, for another patient."""
        if self.is_connected:
            with self._lock:
                self._queue[visit.id] = visit

    def list_alerts(self) -> list[str]:
        return super().list_alerts() or (["printer_stuck"] if self._is_stalled else [])

    def _serve_port(self, port: serial.Serial, stop: threading.Event) -> None:
        while not stop.is_set():
            if queued := self._get_next_visit():
                # The visit may have changed while it was queued. A result that no longer stands is not printed.
                visit = self._service.repository.get_visit(queued.id)
                if visit and (visit.state == queued.state or visit.state.finished):
                    self._send_commands(port, render_slip(visit, self._config), stop)
                with self._lock:
                    if self._queue[queued.id] is queued:
                        del self._queue[queued.id]
            else:
                self._is_stalled = False
                port.read(64)  # waits briefly, and raises if the device was unplugged

    def _get_next_visit(self) -> Visit | None:
        """Return the active patient's visit if it is queued, else the oldest."""
        with self._lock:
            active = self._queue.get(self._service.get_operator_state().visit_id or 0)
            return active or next(iter(self._queue.values()), None)

    def _send_commands(self, port: serial.Serial, commands: bytes, stop: threading.Event) -> None:
        """Block until the driver has transmitted all of `commands`, however long the printer stalls."""
        unsent_count, progressed_at = len(commands), time.monotonic()
        while unsent_count and not stop.is_set():
            if commands and select.select([], [port], [], 0.1)[1]:
                with suppress(BlockingIOError):
                    commands = commands[os.write(port.fileno(), commands) :]
            else:
                port.read(64)
            if (remaining_count := len(commands) + port.out_waiting) != unsent_count:
                unsent_count, progressed_at, self._is_stalled = remaining_count, time.monotonic(), False
            elif time.monotonic() - progressed_at > _STALL_TIMEOUT_SECONDS:
                self._is_stalled = True
