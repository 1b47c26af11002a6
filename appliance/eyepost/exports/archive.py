"""The archive format, and its reader: a directory of files and a manifest of hashes, plain or in AES-256 ZIP parts."""

import hashlib
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Annotated, Any, Literal

import msgspec
import pyzipper

from eyepost import atomic_io, limits
from eyepost.errors import EyepostError

FORMAT = 2
MANIFEST = "manifest.json"
_CORRUPTION_ERRORS = (pyzipper.BadZipFile, zlib.error, EOFError, KeyError, FileNotFoundError, ValueError)
MemberName = Annotated[str, msgspec.Meta(pattern=r"^[\w-][\w.-]*(/[\w-][\w.-]*)*\Z")]  # prevents path traversal
ArchiveKind = Literal["export", "backup"]


class ArchiveError(EyepostError):
    """An archive is damaged, incomplete or of an unknown format."""


class WrongPassphraseError(EyepostError):
    """The passphrase does not decrypt the archive."""


class ArchiveManifest(msgspec.Struct, kw_only=True):
    format: int = FORMAT
    kind: ArchiveKind
    device: str
    site: str
    created_at: str
    hashes: dict[MemberName, str] = {}  # SHA-256, in hexadecimal


class _FormatHeader(msgspec.Struct):
    format: Any = None


def find_archives(path: Path) -> list[Path]:
    """Return the archive directory that holds the file `path`, or all those at or below the directory `path`."""
    if path.is_file():
        return [path.parent]
    directories = sorted({match.parent for name in (MANIFEST, "part-*.zip") for match in path.rglob(name)})
    return [directory for directory in directories if not directory.name.endswith(atomic_io.PARTIAL_SUFFIX)]


def is_encrypted(directory: Path) -> bool:
    return not (directory / MANIFEST).exists()


class ArchiveReader(ExitStack):
    """A context manager. It keeps one ZIP part open at a time, so read members in the manifest's order."""

    def __init__(self, directory: Path, passphrase: str | None) -> None:
        super().__init__()
        self.directory, self._password = directory, (passphrase or "").encode()
        self._part_paths: dict[str, Path] | None = None  # by member name
        self._open_part: tuple[Path, Any] | None = None
        self.callback(self._close_part)
        try:
            self.manifest = self._read_manifest()
        except BaseException:
            self.close()
            raise

    def copy_member(self, name: str, target: IO[bytes] | None, max_bytes: int | None = None) -> None:
        """Write the member `name` to `target`, if any. Raises `ArchiveError` unless it matches its hash."""
        digest, size = hashlib.sha256(), 0
        with self.open_member(name) as source:
            while block := source.read(limits.MIB):
                if max_bytes and (size := size + len(block)) > max_bytes:
                    raise ArchiveError(f"{self.directory}: {name} is over the limit of {max_bytes // limits.MIB} MiB.")
                digest.update(block)
                if target:
                    target.write(block)
            if digest.hexdigest() != self.manifest.hashes[name]:
                raise ArchiveError(f"{self.directory}: {name} is damaged or was changed; it does not match its hash.")

    @contextmanager
    def open_member(self, name: str) -> Iterator[IO[bytes]]:
        """Open the member `name` without checking its hash. A `ValueError` in the block is reported as damage."""
        with self._translate_errors():
            if self._part_paths is None:
                file = (self.directory / name).open("rb")
            else:
                file = self._get_part(self._part_paths[name]).open(name, pwd=self._password)
            with file:
                yield file

    def _read_manifest(self) -> ArchiveManifest:
        if is_encrypted(self.directory):
            with self._translate_errors():
                paths = self.directory.glob("part-*.zip")
                self._part_paths = {name: path for path in paths for name in self._get_part(path).namelist()}
        with self.open_member(MANIFEST) as file:
            content = file.read(limits.MAX_TABLE_BYTES)
            if msgspec.json.decode(content, type=_FormatHeader).format not in range(1, FORMAT + 1):
                raise ArchiveError(f"{self.directory} was written by a newer Eyepost, or by something else.")
            return msgspec.json.decode(content, type=ArchiveManifest)

    def _get_part(self, path: Path) -> Any:
        if self._open_part is None or self._open_part[0] != path:
            self._close_part()
            self._open_part = path, pyzipper.AESZipFile(path)
        return self._open_part[1]

    def _close_part(self) -> None:
        if self._open_part:
            self._open_part[1].close()
            self._open_part = None

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise WrongPassphraseError(f"The passphrase does not open {self.directory}.") from error
        except _CORRUPTION_ERRORS as error:
            raise ArchiveError(f"{self.directory} is damaged, incomplete, or not from Eyepost: {error}") from error
