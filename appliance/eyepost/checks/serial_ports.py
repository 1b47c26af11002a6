"""Serial adapters: their drivers, their permissions, and whether the configured names identify them."""

import os
from collections.abc import Iterator
from pathlib import Path

from eyepost import config
from eyepost.checks.check import Check, make_check

_CH340_USB_IDS = {("1a86", "7523"), ("1a86", "7522"), ("1a86", "5523")}


def check_ch340_drivers(root: Path = Path("/")) -> Iterator[Check]:
    """One check for each attached CH340. `root` is the directory that contains sys/."""
    for vendor_file in sorted(root.glob("sys/bus/usb/devices/*/idVendor")):
        usb_device = vendor_file.parent
        if (vendor_file.read_text().strip(), (usb_device / "idProduct").read_text().strip()) in _CH340_USB_IDS:
            drivers = {link.readlink().name for link in usb_device.glob("*:*/driver")}
            yield make_check(
                "ch340 driver",
                drivers - {"usbfs"},  # usbfs means that a user-space program has claimed the adapter
                f"the CH340 adapter at USB port {usb_device.name} has {', '.join(drivers) or 'no driver'}",
                "Build and load WCH's ch341 kernel module, and remove the package brltty, which claims the adapter.",
                "warn",
            )


def check_serial_ports(settings: config.SerialConfig, root: Path = Path("/")) -> Iterator[Check]:
    """One check for each configured port. `root` is the directory that contains sys/ and dev/."""
    names_by_device: dict[Path, str] = {}
    for name in ("lamp", "scanner", "printer"):
        if not (path := getattr(settings, name)):
            continue
        device = Path(os.path.realpath(path))
        first_name = names_by_device.setdefault(device, name)
        if not device.exists():
            yield Check(name, "warn", f"{path} does not exist", "Plug it in, with an adapter that hardware.md lists.")
        elif not os.access(device, os.R_OK | os.W_OK):
            yield Check(name, "warn", f"{path} cannot be opened", "Add the service's user to the group dialout.")
        elif first_name != name:
            yield Check(
                name, "FAIL", f"{path} is also serial.{first_name}", "Name each by its /dev/serial/by-path link."
            )
        elif "by-path" not in Path(path).parts and _lacks_serial_number(device, root):
            links = sorted(link for link in root.glob("dev/serial/by-path/*") if link.resolve() == device)
            yield Check(
                name,
                "warn",
                f"{path} has no serial number, so another adapter of its type can take its name",
                f'Set serial.{name} = "{links[0] if links else "/dev/serial/by-path/..."}".',
            )
        else:
            yield Check(name, "ok", path)


def _lacks_serial_number(device: Path, root: Path) -> bool:
    """False for a port that is not on USB."""
    ancestors = (root / "sys/class/tty" / device.name).resolve().parents
    usb_device = next((directory for directory in ancestors if (directory / "idVendor").exists()), None)
    return usb_device is not None and not (usb_device / "serial").exists()
