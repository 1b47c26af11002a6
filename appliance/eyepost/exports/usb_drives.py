"""List and mount USB drives with lsblk and udisks. A drive is mounted only during a requested job."""

import json
import os
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from eyepost.errors import EyepostError
from eyepost.i18n.messages import N_


class UsbDriveError(EyepostError):
    """lsblk or udisksctl failed."""


_FILE_SYSTEMS = ("vfat", "exfat")  # excludes a USB disk that holds the operating system
_MOUNT_ROOTS = (Path("/media"), Path("/run/media"), Path("/mnt"))


class UsbDrive(NamedTuple):
    device: str
    label: str
    size: str
    mount_point: str | None


def list_usb_drives() -> list[UsbDrive]:
    """Return the FAT32 and exFAT volumes on USB disks; none if lsblk fails."""
    try:
        output = _run_command("lsblk", "--json", "--output", "PATH,NAME,TRAN,FSTYPE,LABEL,SIZE,MOUNTPOINT")
        disks = json.loads(output)["blockdevices"]
    except (EyepostError, ValueError):
        return []
    usb_disks = [[disk, *disk.get("children", [])] for disk in disks if disk.get("tran") == "usb"]
    return [
        UsbDrive(
            partition["path"],
            partition.get("label") or partition["name"],
            partition["size"],
            partition.get("mountpoint"),
        )
        for partitions in usb_disks
        if not any(partition.get("mountpoint") == "/" for partition in partitions)
        for partition in partitions
        if partition.get("fstype") in _FILE_SYSTEMS
    ]


@contextmanager
def mount_usb_drive(device: str) -> Iterator[tuple[Path, Callable[[], None]]]:
    """Yield the mount point of `device`, and a function that unmounts it or raises. Unmounts on exit in any case."""
    if _find_drive(device).mount_point is None:
        _run_command("udisksctl", "mount", "--no-user-interaction", "--block-device", device)
    if (mount_point := _find_drive(device).mount_point) is None:
        raise EyepostError(N_("The stick could not be mounted."))
    is_unmounted = False

    def unmount_drive() -> None:
        nonlocal is_unmounted
        if not is_unmounted:
            _run_command("udisksctl", "unmount", "--no-user-interaction", "--block-device", device)
            is_unmounted = True

    try:
        yield Path(mount_point), unmount_drive
    finally:
        with suppress(EyepostError):
            unmount_drive()


@contextmanager
def open_destination(destination: Path) -> Iterator[tuple[Path, Callable[[], None] | None]]:
    """Like `mount_usb_drive` for a device or a directory. Rejects a path under `_MOUNT_ROOTS` on the root disk."""
    destination = destination.resolve()
    if destination.parent == Path("/dev"):
        with mount_usb_drive(str(destination)) as mounted_drive:
            yield mounted_drive
        return
    if any(destination.is_relative_to(root) for root in _MOUNT_ROOTS):
        mount = next(path for path in (destination, *destination.parents) if os.path.ismount(path))
        if not any(mount.is_relative_to(root) for root in _MOUNT_ROOTS):
            raise EyepostError(f"No USB drive is mounted at {destination}.")
    destination.mkdir(parents=True, exist_ok=True)
    yield destination, None


def _find_drive(device: str) -> UsbDrive:
    if drive := next((drive for drive in list_usb_drives() if drive.device == device), None):
        return drive
    raise EyepostError(N_("The stick is not plugged in."))


def _run_command(*command: str) -> str:
    try:
        completed_process = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UsbDriveError(f"{command[0]} did not run: {error}") from error
    if completed_process.returncode:
        raise UsbDriveError(completed_process.stderr.strip() or f"{command[0]} failed.")
    return completed_process.stdout
