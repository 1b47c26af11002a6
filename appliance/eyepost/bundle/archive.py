"""Read and write a bundle file."""

import hashlib
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import msgspec

from eyepost import atomic_io, limits
from eyepost.bundle.manifest import FORMAT, Manifest
from eyepost.errors import EyepostError

SUFFIX = ".eyepost"
DEFAULT_BUNDLE = Path(__file__).with_name(f"default{SUFFIX}")
MANIFEST = "manifest.json"
SIGNATURE = "signature.json"


class BundleError(EyepostError):
    """A bundle is missing, damaged, untrusted or unsupported."""


class _FormatHeader(msgspec.Struct):
    format: int


class Bundle:
    """A bundle file with a validated manifest. `path` defaults to the shipped bundle."""

    def __init__(self, path: Path | str | None = None) -> None:
        self.path = Path(path or DEFAULT_BUNDLE)
        with self._open_archive() as archive:
            members = archive.infolist()
            if len(members) > limits.MAX_BUNDLE_MEMBERS or sum(m.file_size for m in members) > limits.MAX_BUNDLE_BYTES:
                raise BundleError(f"{self.path.name} is over the size limit for a bundle.")
            self.manifest_bytes = self._read_metadata_member(archive, MANIFEST)
            self.signature = self._read_metadata_member(archive, SIGNATURE) if SIGNATURE in archive.namelist() else None
            if (format_version := msgspec.json.decode(self.manifest_bytes, type=_FormatHeader).format) > FORMAT:
                raise BundleError(
                    f"{self.path.name} is too new: it has format {format_version}, "
                    f"and this Eyepost reads up to {FORMAT}."
                )
            self.manifest = msgspec.json.decode(self.manifest_bytes, type=Manifest)
            if unlisted_members := set(archive.namelist()) - {MANIFEST, SIGNATURE, *self.manifest.hashes}:
                raise BundleError(f"{self.path.name} is damaged: its manifest does not list {min(unlisted_members)!r}.")
        self.digest = hashlib.sha256(self.manifest_bytes).hexdigest()
        self.id = f"{self.manifest.name}-{self.manifest.version}+{self.digest[:8]}"

    def read_member(self, member: str) -> bytes:
        """Return the content of `member`. Raises `BundleError` if its SHA-256 differs from the manifest's."""
        with self._open_archive() as archive, archive.open(member) as file:
            content = file.read(archive.getinfo(member).file_size)
        if hashlib.sha256(content).hexdigest() != self.manifest.hashes.get(member):
            raise BundleError(f"{self.path.name} is damaged: {member} does not match its hash.")
        return content

    def read_members(self) -> dict[str, bytes]:
        """Return every member that the manifest lists, each verified against its hash."""
        return {member: self.read_member(member) for member in self.manifest.hashes}

    def _read_metadata_member(self, archive: zipfile.ZipFile, member: str) -> bytes:
        if archive.getinfo(member).file_size > limits.MAX_MANIFEST_BYTES:
            raise BundleError(f"{self.path.name} is over the size limit for {member}.")
        with archive.open(member) as file:
            return file.read(limits.MAX_MANIFEST_BYTES)

    @contextmanager
    def _open_archive(self) -> Iterator[zipfile.ZipFile]:
        try:
            with zipfile.ZipFile(self.path) as archive:
                yield archive
        except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
            raise BundleError(f"The bundle {self.path} cannot be opened: {error.strerror}.") from error
        except (
            zipfile.BadZipFile,
            zlib.error,
            msgspec.DecodeError,
            OSError,
            KeyError,
            EOFError,
            RuntimeError,
            ValueError,
        ) as error:
            raise BundleError(f"{self.path.name} is damaged or is not a bundle: {error}") from error


def write_bundle(path: Path, manifest: Manifest, members: Mapping[str, bytes]) -> Bundle:
    """Write an unsigned bundle of `members` in the current format, with their hashes added to `manifest`."""
    hashes = {name: hashlib.sha256(content).hexdigest() for name, content in sorted(members.items())}
    # Encoding writes every current key, so a manifest read from an older format must not keep its format number.
    manifest = msgspec.structs.replace(manifest, format=FORMAT, hashes=hashes)
    write_members(path, {MANIFEST: msgspec.json.format(msgspec.json.encode(manifest)), **members})
    return Bundle(path)


def write_members(path: Path, members: Mapping[str, bytes]) -> None:
    """Atomically write `members`, by name, as a ZIP file."""
    with atomic_io.open_atomic(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)  # no timestamp: reproducible
