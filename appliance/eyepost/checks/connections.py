"""The inbox and the addresses that the daemon listens on."""

import os
import socket
from collections.abc import Iterator
from pathlib import Path

from eyepost.background import call_in_background
from eyepost.checks.check import Check, make_check
from eyepost.config import Config, is_loopback
from eyepost.intake import mounts


def check_connections(config: Config) -> Iterator[Check]:
    """Check that the inbox responds, and that each non-loopback host is a local address."""
    if inbox := config.inbox.directory:
        try:
            yield call_in_background(lambda: _check_inbox(inbox)).result(mounts.ACCESS_TIMEOUT_SECONDS)
        except TimeoutError:
            detail = f"{inbox} did not respond within {mounts.ACCESS_TIMEOUT_SECONDS} s"
            yield Check("camera folder", "FAIL", detail, "Check the share's server and the cable.")
    hosts = {"web.host": config.web.host} | ({} if config.dicom.port is None else {"dicom.host": config.dicom.host})
    for setting, host in hosts.items():
        if not is_loopback(host):
            is_assigned = _is_local_address(host)
            yield make_check(
                setting,
                is_assigned,
                host if is_assigned else f"no interface has the address {host}",
                f"Check the cable and `ip address`, or correct {setting}.",
            )


def _check_inbox(inbox: str) -> Check:
    if mount_point := mounts.find_unmounted_parent(Path(os.path.realpath(inbox))):
        return Check(
            "camera folder",
            "FAIL",
            f"{mount_point} is in /etc/fstab but is not mounted",
            "Add x-systemd.automount to its options, as hardware.md shows, so that it mounts when it appears.",
        )
    try:
        mounts.stat_directory(Path(inbox))
    except OSError as error:
        fix = (
            "Give the service's user access to it and to its parent directories, as hardware.md shows."
            if isinstance(error, PermissionError)
            else "Create the directory, or check the share's server and the cable."
        )
        return Check("camera folder", "FAIL", f"{inbox}: {error.strerror}", fix)
    return Check("camera folder", "ok", inbox)


def _is_local_address(host: str) -> bool:
    try:
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            probe.bind((host, 0))
    except OSError:
        return False
    return True
