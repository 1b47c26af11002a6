"""A tower light with a buzzer. It signals photo quality and device faults, never the diagnosis."""

import threading
from collections.abc import Callable
from typing import Literal

import serial

from eyepost.devices.serial_device import SerialDevice
from eyepost.workflow.change_notifier import ChangeNotifier

LampSignal = Literal["idle", "busy", "good", "retake", "fault"]

_RED, _YELLOW, _GREEN, _BUZZER = 0x01, 0x02, 0x04, 0x08
_ON, _OFF, _BLINK = 0x10, 0x20, 0x40
_ALL_OFF = bytes(_OFF | segment for segment in (_RED, _YELLOW, _GREEN, _BUZZER))
_COMMANDS_BY_SIGNAL: dict[LampSignal, list[int]] = {
    "idle": [],
    "busy": [_BLINK | _YELLOW],
    "good": [_ON | _GREEN],
    "retake": [_ON | _YELLOW, _ON | _BUZZER],
    "fault": [_BLINK | _RED, _ON | _BUZZER],
}
_BEEP_SECONDS = 0.25


class Lamp(SerialDevice):
    name = "lamp"

    def __init__(
        self, path: str, notifier: ChangeNotifier, get_signal: Callable[[], tuple[LampSignal, int | None]]
    ) -> None:
        super().__init__(path, 9600)
        self._notifier, self._get_signal = notifier, get_signal

    def _serve_port(self, port: serial.Serial, stop: threading.Event) -> None:
        displayed = None
        while not stop.is_set():
            state_version, requested = self._notifier.state_version, self._get_signal()
            if requested != displayed:
                port.write(_ALL_OFF + bytes(commands := _COMMANDS_BY_SIGNAL[requested[0]]))
                if _ON | _BUZZER in commands:
                    stop.wait(_BEEP_SECONDS)
                    port.write(bytes([_OFF | _BUZZER]))
                displayed = requested
            self._notifier.wait_for_change(state_version, 0.5)
            port.read(port.in_waiting)  # raises if the device was unplugged
        port.write(_ALL_OFF)  # a green light must not stay on after the daemon exits
