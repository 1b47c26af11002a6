"""Disk encryption, and what USB drives need."""

import shutil
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from eyepost.checks.check import Check, make_check


def check_disk_encryption(data_directory: Path) -> Iterator[Check]:
    """Check that a dm-crypt device lies beneath `data_directory`."""
    source = _read_output("findmnt", "--noheadings", "--nofsroot", "--output=SOURCE", "--target", str(data_directory))
    # With stacked mounts, the last one is visible. `--inverse` lists the devices beneath it, as with LVM on LUKS.
    device_types = _read_output("lsblk", "--inverse", "--noheadings", "--output=TYPE", source.rpartition("\n")[2])
    is_encrypted = "crypt" in device_types.split()
    yield make_check(
        "disk encryption",
        is_encrypted,
        f"{data_directory} is {'on' if is_encrypted else 'not on'} an encrypted (dm-crypt) volume",
        "A stolen disk would expose patients' photos. Use a LUKS volume, as hardware.md describes.",
        "warn",
    )


def check_usb_drive_support() -> Iterator[Check]:
    """Check for lsblk, udisks and an exFAT driver."""
    missing_programs = [program for program in ("lsblk", "udisksctl") if not shutil.which(program)]
    yield make_check(
        "sticks",
        not missing_programs,
        f"{' and '.join(missing_programs)} not found, so the page cannot use USB drives"
        if missing_programs
        else "lsblk and udisks are installed",
        "Install the packages util-linux and udisks2.",
        "warn",
    )
    has_exfat = (
        "exfat" in Path("/proc/filesystems").read_text().split()
        or _read_output("/sbin/modinfo", "--filename", "exfat")
        or Path("/sbin/mount.exfat").exists()
    )
    yield make_check(
        "exfat",
        has_exfat,
        "supported" if has_exfat else "no kernel driver or /sbin/mount.exfat, so most drives over 32 GB do not mount",
        "Install the package exfat-fuse, and run install.sh again.",
        "warn",
    )


def _read_output(*command: str) -> str:
    """The standard output of `command`; empty if it is not installed, fails or times out."""
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL, timeout=10).strip()
    return ""
