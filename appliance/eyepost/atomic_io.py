"""Atomic, durable file writes: a power cut leaves either the old content or the new."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

PARTIAL_SUFFIX = ".partial"


@contextmanager
def open_atomic(path: Path, mode: int = 0o666) -> Iterator[BinaryIO]:
    """Open a temporary file that is fsynced and renamed to `path` if the block raises no exception."""
    make_directory(path.parent)
    temporary_path = path.with_name(f".{secrets.token_hex(6)}{PARTIAL_SUFFIX}")
    try:
        with open(temporary_path, "x+b", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        rename_durably(temporary_path, path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_atomic(path: Path, content: bytes, mode: int = 0o666) -> None:
    """Replace `path` with `content`. `mode` is masked by the umask."""
    with open_atomic(path, mode) as file:
        file.write(content)


def rename_durably(source: Path, target: Path) -> None:
    """Rename `source` to `target`, on one file system, and fsync the target's directory."""
    source.replace(target)
    sync_directory(target.parent)


def make_directory(directory: Path) -> None:
    """Create `directory` and its missing parents, and fsync each new entry."""
    if not directory.is_dir():
        make_directory(directory.parent)
        directory.mkdir(exist_ok=True)
        sync_directory(directory.parent)


def sync_directory(directory: Path) -> None:
    """Flush the entries of `directory` to disk."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
