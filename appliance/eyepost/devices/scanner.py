"""A barcode scanner: each scan opens that patient's visit."""

import re
import threading
import time
from collections.abc import Callable

import serial

from eyepost import limits
from eyepost.devices.serial_device import SerialDevice
from eyepost.metadata.photo_metadata import normalize_patient_id

_SCAN_TIMEOUT_SECONDS = 0.4  # a scan with no line terminator is complete after this much idle time
_MAX_SCAN_BYTES = 4 * limits.MAX_PATIENT_ID_LENGTH + 8


class ScanBuffer:
    """Reassembles scans from chunks. Each scan yields a patient ID, or None if it is not a valid one."""

    def __init__(self) -> None:
        self._pending = b""

    def parse_chunk(self, chunk: bytes) -> list[str | None]:
        """Append `chunk`, and return the scans that it completes."""
        *lines, remainder = re.split(rb"[\r\n]", self._pending + chunk)
        self._pending = (
            remainder if len(remainder) <= _MAX_SCAN_BYTES else b"\0" * _MAX_SCAN_BYTES
        )  # stays invalid whatever follows
        return [_parse_patient_id(line) for line in lines if line.strip(b"\x02\x03 \t")]

    def flush(self) -> list[str | None]:
        """Treat the buffered bytes as a complete scan."""
        return self.parse_chunk(b"\n")


class Scanner(SerialDevice):
    name = "scanner"

    def __init__(self, path: str, baud_rate: int, on_scan: Callable[[str | None], None]) -> None:
        super().__init__(path, baud_rate)
        self._on_scan = on_scan

    def _serve_port(self, port: serial.Serial, stop: threading.Event) -> None:
        buffer, last_read_at = ScanBuffer(), time.monotonic()
        while not stop.is_set():
            if chunk := port.read(port.in_waiting or 1):
                last_read_at = time.monotonic()
            # An invalid scan clears the active patient, because the next photos belong to someone else.
            for patient_id in (
                buffer.flush() if time.monotonic() - last_read_at > _SCAN_TIMEOUT_SECONDS else buffer.parse_chunk(chunk)
            ):
                self._on_scan(patient_id)


def _parse_patient_id(line: bytes) -> str | None:
    try:
        text = line.strip(b"\x02\x03").decode()  # STX and ETX frame some scans
        return normalize_patient_id(text) if len(line) <= _MAX_SCAN_BYTES else None
    except UnicodeDecodeError:
        return None
