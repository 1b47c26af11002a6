"""The base class of serial devices, with reconnection."""

import termios
import threading
from abc import ABC, abstractmethod

import serial

from eyepost.errors import EyepostError

_RECONNECT_DELAY_SECONDS = 0.5


class SerialDevice(ABC):
    name: str  # its key in `[serial]`, and its alert code

    def __init__(self, path: str, baud_rate: int) -> None:
        self._path, self._baud_rate = path, baud_rate
        self.is_connected: bool | None = None  # None until the first attempt to open the port

    def list_alerts(self) -> list[str]:
        """Return the active alert codes."""
        return [self.name] if self.is_connected is False else []

    def run(self, stop: threading.Event) -> None:
        """Serve the port until `stop` is set, and reopen it after any error."""
        while not stop.is_set():
            try:
                # Software flow control stays off: the lamp's "red on" is the same byte as XON.
                # `exclusive` keeps two settings that resolve to one adapter from sharing it.
                with serial.Serial(
                    self._path, self._baud_rate, timeout=0.1, write_timeout=30, xonxoff=False, exclusive=True
                ) as port:
                    self.is_connected = True
                    self._serve_port(port, stop)
            except (OSError, ValueError, termios.error):
                self.is_connected = False
                stop.wait(_RECONNECT_DELAY_SECONDS)
            except EyepostError:  # the store is failing, which is reported elsewhere
                stop.wait(_RECONNECT_DELAY_SECONDS)

    @abstractmethod
    def _serve_port(self, port: serial.Serial, stop: threading.Event) -> None:
        """Run until `stop` is set. Must raise OSError soon after the device is unplugged."""
