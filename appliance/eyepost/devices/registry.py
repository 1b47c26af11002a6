"""The list of serial devices."""

from collections.abc import Callable

from eyepost.config import Config
from eyepost.devices.lamp import Lamp, LampSignal
from eyepost.devices.printer import Printer
from eyepost.devices.scanner import Scanner
from eyepost.devices.serial_device import SerialDevice
from eyepost.workflow.screening_service import ScreeningService


def create_serial_devices(
    config: Config, service: ScreeningService, get_lamp_signal: Callable[[], tuple[LampSignal, int | None]]
) -> list[SerialDevice]:
    """Return the devices that `config` enables, connected to `service`."""
    devices: list[SerialDevice] = []
    if config.serial.lamp:
        devices.append(Lamp(config.serial.lamp, service.notifier, get_lamp_signal))
    if config.serial.scanner:
        devices.append(Scanner(config.serial.scanner, config.serial.scanner_baud, service.set_active_patient))
    if config.serial.printer:
        devices.append(printer := Printer(config, service))
        service.on_visit_finished = printer.print_slip
    return devices
