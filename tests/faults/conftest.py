import mmap
import shutil
import struct
import subprocess
from pathlib import Path

import pytest

from support.environment import require_program

MODES = {None: 0, "once": 1, "full": 2, "power cut": 3}


class FaultyDisk:
    """Controls faulty_disk.c in processes started with `env`. Faults apply to paths below `root`."""

    def __init__(self, directory, fault_library):
        self.root, self._state_directory = directory / "disk", directory / "state"
        self.root.mkdir()
        self._state_directory.mkdir()
        with (self._state_directory / "control").open("w+b") as file:
            file.truncate(16)
            self._control = mmap.mmap(file.fileno(), 16)
        self.env = {
            "LD_PRELOAD": str(fault_library),
            "DISK_ROOT": str(self.root),
            "DISK_STATE": str(self._state_directory),
        }

    def inject_fault(self, mode, call_index):
        """Fail the `call_index`th write, sync or rename from now, counting from 1."""
        self._control[:] = struct.pack("qq", MODES[mode], call_index)

    def clear_fault(self):
        """Disarm the fault, and return whether it was triggered."""
        mode, countdown = struct.unpack("qq", self._control)
        self.inject_fault(None, 0)
        return bool(mode) and countdown <= 0

    def mark_all_synced(self):
        """Treat the current content of `root` as synced."""
        for path in self._state_directory.glob("[0-9]*"):
            path.unlink()
        for path in (self.root, *self.root.rglob("*")):
            snapshot_path = self._state_directory / str(path.stat().st_ino)
            if path.is_dir():
                snapshot_path.write_text(
                    "".join(f"{child.stat().st_ino} {child.is_dir():d} {child.name}\n" for child in path.iterdir())
                )
            else:
                shutil.copy(path, snapshot_path)
                snapshot_path.with_suffix(".pin").hardlink_to(path)

    def discard_unsynced_writes(self):
        """Simulate a power failure: keep only synced directory entries, and each file's synced content."""
        inode = self.root.stat().st_ino
        shutil.rmtree(self.root)
        self._restore_inode(inode, True, self.root)
        self.mark_all_synced()

    def _restore_inode(self, inode, is_directory, path):
        snapshot_path = self._state_directory / str(inode)
        content = snapshot_path.read_bytes() if snapshot_path.exists() else b""
        if not is_directory:
            path.write_bytes(content)
            return
        path.mkdir()
        for child, directory_flag, name in (line.split(" ", 2) for line in content.decode().splitlines()):
            if name not in (".", ".."):
                self._restore_inode(child, directory_flag == "1", path / name)


@pytest.fixture(scope="session")
def fault_library(tmp_path_factory):
    library_path, source = (
        tmp_path_factory.mktemp("library") / "faulty_disk.so",
        Path(__file__).with_name("faulty_disk.c"),
    )
    subprocess.run([require_program("gcc"), "-shared", "-fPIC", "-O", "-o", library_path, source, "-ldl"], check=True)
    return library_path


@pytest.fixture
def disk(tmp_path, fault_library):
    return FaultyDisk(tmp_path, fault_library)
