"""Fake hardware: pseudo-terminals as serial devices, and a USB drive behind lsblk and udisksctl."""

import os
import pty
import select
import termios
import tty


class FakeSerialDevice:
    def __init__(self, link):
        self.link, self._received = link, b""
        self.plug()

    def plug(self):
        self._controller, self._terminal = pty.openpty()
        tty.setraw(self._terminal)
        self._received = b""
        self.link.symlink_to(os.ttyname(self._terminal))

    def unplug(self):
        self.link.unlink()
        os.close(self._controller)
        os.close(self._terminal)

    def set_stalled(self, is_stalled):
        """Stop or resume accepting bytes, as a USB printer with no paper does."""
        termios.tcflow(self._terminal, termios.TCOOFF if is_stalled else termios.TCOON)

    def write(self, content):
        os.write(self._controller, content)

    def read_received(self):
        while select.select([self._controller], [], [], 0)[0]:
            self._received += os.read(self._controller, 65536)
        return self._received

    def get_lit_segments(self):
        """Interpret the received bytes as tower light commands; return the mode of each segment that is lit."""
        state = {}
        for byte in self.read_received():
            state[{1: "red", 2: "yellow", 4: "green", 8: "buzzer"}[byte & 15]] = {1: "on", 2: None, 4: "blink"}[
                byte >> 4
            ]
        return {name: mode for name, mode in state.items() if mode}


class FakeUsbDrive:
    """`directory` is the drive's content. Creating the file `root / "pulled"` makes unmounting fail."""

    def __init__(self, root):
        self.directory, self.root = root / "stick", root
        self.directory.mkdir()
        (bin_directory := root / "bin").mkdir()
        scripts = {
            "lsblk": f"""
                at=null; [ -e {root}/mounted ] && at='"{self.directory}"'
                echo '{{"blockdevices": [
                  {{"path": "/dev/internal", "name": "internal", "tran": "nvme", "fstype": "vfat", "size": "1G"}},
                  {{"path": "/dev/stick", "name": "stick", "tran": "usb", "children": [
                    {{"path": "/dev/stick1", "name": "stick1", "fstype": "vfat", "label": "<b>POST", "size": "8G",
                      "mountpoint": '"$at"'}}]}}]}}'""",
            "udisksctl": f"""
                [ "$4" = /dev/stick1 ] || exit 1
                if [ "$1" = mount ]; then touch {root}/mounted
                elif [ -e {root}/pulled ]; then echo "The device has gone" >&2; exit 1
                else rm {root}/mounted; fi""",
        }
        for name, script in scripts.items():
            (bin_directory / name).write_text(f"#!/bin/sh\n{script}\n")
            (bin_directory / name).chmod(0o755)
        self.env = {"PATH": f"{bin_directory}:{os.environ['PATH']}"}

    @property
    def is_mounted(self):
        return (self.root / "mounted").exists()
