"""Write an archive as a stream, verify it, and rename it into place."""

import errno
import hashlib
import io
import itertools
import os
import re
import secrets
import shutil
from collections.abc import Buffer, Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import msgspec
import pyzipper

from eyepost import atomic_io, limits
from eyepost.exports.archive import MANIFEST, ArchiveManifest, ArchiveReader

type MemberSource = Path | Callable[[IO[bytes]], object]  # a file to copy, or a function that writes the content

_MAX_PART_BYTES = 2048 * limits.MIB  # FAT32 holds no file of 4 GiB
_MAX_PART_MEMBER_COUNT = 10_000  # a ZIP's whole directory is held in memory


def write_archive(
    destination: Path, manifest: ArchiveManifest, members: Iterable[tuple[str, MemberSource]], passphrase: str | None
) -> Path:
    """Write `members` to a staging directory in `destination`, sync, read back, and rename it. Returns its path.

    The caller must hold the device's transfer lock, since the device's other staging directories are deleted.
    """
    site = re.sub(r"[^A-Za-z0-9]+", "-", manifest.site).strip("-")[:30] or manifest.device[:8]
    for stale_directory in destination.glob(f".eyepost-{manifest.device}-*{atomic_io.PARTIAL_SUFFIX}"):
        shutil.rmtree(stale_directory, ignore_errors=True)
    staging = destination / f".eyepost-{manifest.device}-{secrets.token_hex(4)}{atomic_io.PARTIAL_SUFFIX}"
    staging.mkdir()
    try:
        _write_members(staging, manifest, members, passphrase)
        for path in itertools.chain(staging.rglob("*"), [staging]):
            _sync_and_evict(path)
        with ArchiveReader(staging, passphrase) as reader:
            for name in reader.manifest.hashes:
                reader.copy_member(name, None)
        return _rename_to_unused(staging, f"eyepost-{manifest.kind}-{site}-{manifest.created_at[:10]}")
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _write_members(
    directory: Path, manifest: ArchiveManifest, members: Iterable[tuple[str, MemberSource]], passphrase: str | None
) -> None:
    hashes: dict[str, str] = {}

    def write_manifest(file: IO[bytes]) -> None:
        file.write(msgspec.json.format(msgspec.json.encode(msgspec.structs.replace(manifest, hashes=hashes))))

    with ExitStack() as stack:
        zip_writer = _ZipPartWriter(directory, passphrase, stack) if passphrase else None
        for name, source in itertools.chain(members, [(MANIFEST, write_manifest)]):
            size = source.stat().st_size if isinstance(source, Path) else None
            target = zip_writer.open_member(name, size) if zip_writer else _create_file(directory / name)
            with _close_quietly_on_error(target):
                hashing_writer = _HashingWriter(target)
                with _close_quietly_on_error(io.BufferedWriter(hashing_writer, limits.MIB)) as file:
                    if isinstance(source, Path):
                        with source.open("rb") as source_file:
                            shutil.copyfileobj(source_file, file, limits.MIB)
                    else:
                        source(file)
            hashes[name] = hashing_writer.digest.hexdigest()


class _HashingWriter(io.RawIOBase):
    def __init__(self, target: IO[bytes]) -> None:
        self._target, self.digest = target, hashlib.sha256()

    def writable(self) -> bool:
        return True

    def write(self, buffer: Buffer) -> int:
        self.digest.update(content := bytes(buffer))
        self._target.write(content)
        return len(content)


class _ZipFile(pyzipper.AESZipFile):  # type: ignore[misc]
    def __del__(self) -> None:
        """Do not retry a `close` that failed after a write error: the finaliser would print a traceback."""


class _ZipPartWriter:
    """Writes `part-1.zip`, `part-2.zip` and so on. Closing `stack` closes the current part."""

    def __init__(self, directory: Path, passphrase: str, stack: ExitStack) -> None:
        self._directory, self._passphrase, self._stack = directory, passphrase, stack
        self._part_numbers = itertools.count(1)
        self._start_part()

    def open_member(self, name: str, size: int | None) -> IO[bytes]:
        """`size` is in bytes; None if it is not known before the member is written."""
        is_too_large = self._file.tell() + (size or 0) > _MAX_PART_BYTES
        if self._member_count and (is_too_large or self._member_count >= _MAX_PART_MEMBER_COUNT):
            self._stack.close()
            self._start_part()
        self._member_count += 1
        member = self._zip_file.zipinfo_cls(name)  # undated: a ZIP cannot hold the 1970 of an unset clock
        member.file_size = size or 0
        member.compress_type = pyzipper.ZIP_STORED if name.startswith("photos/") else pyzipper.ZIP_DEFLATED
        return self._zip_file.open(member, "w", force_zip64=size is None)

    def _start_part(self) -> None:
        path = self._directory / f"part-{next(self._part_numbers)}.zip"
        self._file: IO[bytes] = self._stack.enter_context(_close_quietly_on_error(path.open("wb")))
        zip_file = _ZipFile(self._file, "w", encryption=pyzipper.WZ_AES)
        self._zip_file: Any = self._stack.enter_context(_close_quietly_on_error(zip_file))
        self._zip_file.setpassword(self._passphrase.encode())
        self._member_count = 0


@contextmanager
def _close_quietly_on_error(file: Any) -> Iterator[Any]:
    """Close `file`. After a failed write, closing fails too, and that error must not replace the first."""
    try:
        yield file
    except BaseException:
        with suppress(OSError, ValueError):
            file.close()
        raise
    file.close()


def _create_file(path: Path) -> IO[bytes]:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.open("wb")


def _rename_to_unused(staging: Path, stem: str) -> Path:
    """Rename `staging` to `stem` with the lowest unused number. Another device may take a number concurrently."""
    number = 1
    while True:
        try:
            if not (directory := staging.with_name(f"{stem}-{number}")).exists():
                atomic_io.rename_durably(staging, directory)
                return directory
        except OSError as error:
            if error.errno not in (errno.EEXIST, errno.ENOTEMPTY):
                raise
        number += 1


def _sync_and_evict(path: Path) -> None:
    """Sync `path` and drop it from the page cache, so that verification reads the drive."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
    finally:
        os.close(descriptor)
