"""A directory that a benchmark's daemon sees as a USB drive, so that jobs can be started from the page."""

import json
import os
import shlex
import shutil
from pathlib import Path


class SimulatedUsbDrive:
    """`environment` puts scripts that imitate `lsblk` and `udisksctl` first on PATH."""

    device = "/dev/eyepost-bench"

    def __init__(self, root: Path) -> None:
        self.directory, self._log_path = root / "drive", root / "udisksctl.log"
        self.directory.mkdir(parents=True)
        self._log_path.touch()
        disk = {"path": self.device, "name": "bench", "tran": "usb", "fstype": "exfat", "size": "64G"}
        listing = json.dumps({"blockdevices": [disk | {"mountpoint": str(self.directory)}]})
        (script_directory := root / "bin").mkdir()
        for name, command in (
            ("lsblk", f"printf %s {shlex.quote(listing)}"),
            ("udisksctl", f'echo "$1" >>{shlex.quote(str(self._log_path))}'),
        ):
            (script_directory / name).write_text(f"#!/bin/sh\n{command}\n")
            (script_directory / name).chmod(0o700)
        self.environment = {"PATH": f"{script_directory}{os.pathsep}{os.environ['PATH']}"}

    def count_unmounts(self) -> int:
        """Return the number of jobs that have ended: each unmounts the drive, whether or not it succeeds."""
        return self._log_path.read_text().count("unmount")

    def erase_content(self) -> None:
        """Delete everything on the drive."""
        shutil.rmtree(self.directory)
        self.directory.mkdir()
