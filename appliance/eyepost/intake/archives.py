"""Read the photos in a handheld camera's ZIP. No member is ever extracted to a path."""

import dataclasses
import errno
import io
import os
import re
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import date
from pathlib import PurePosixPath
from typing import IO

from eyepost import limits
from eyepost.errors import UnreadableError
from eyepost.imaging import formats
from eyepost.intake.ingestor import Ingestor, IngestRequest, ParsedFile
from eyepost.metadata.date_parser import parse_dates
from eyepost.metadata.filename_parser import strip_suffixes
from eyepost.metadata.photo_metadata import normalize_patient_id

# Remidio names a session `name_id_date`. The name may hold underscores, so it is read from the right.
_SESSION_PATTERN = re.compile(r".+_([^_]+)_((?:19|20)\d\d[-.]?\d\d[-.]?\d\d|\d\d?[-.]\d\d?[-.](?:19|20)\d\d)")
_UNDATED_YEAR = 1980
_MAX_DIRECTORY_BYTES = limits.MAX_ZIP_MEMBERS * 1024
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OSError, OverflowError, struct.error)


def parse_zip_members(ingestor: Ingestor, request: IngestRequest, file: IO[bytes]) -> Iterator[ParsedFile]:
    """Yield each photo in `file`. Raises UnreadableError if the ZIP is damaged, is over a limit or has no photo."""
    archive, has_photo = _open_archive(file), False
    for member in archive.infolist():
        path = PurePosixPath(member.filename.replace("\\", "/"))
        if member.is_dir() or path.name.startswith("."):
            continue
        names = (*reversed(path.parts[:-1]), strip_suffixes(PurePosixPath(request.name).name))
        session = next(filter(None, map(_SESSION_PATTERN.fullmatch, names)), None)
        member_request = dataclasses.replace(
            request,
            name=f"{request.name}/{path}",
            zip_patient_id=normalize_patient_id(session[1]) if session else None,
            zip_dates=_get_member_dates(member, session[2] if session else ""),
            replaced_photo_id=None if has_photo else request.replaced_photo_id,
            on_stored=None,
        )
        try:
            if (content := _read_member(archive, member)) is None:
                continue
            parsed_file = ingestor.parse_file(member_request, content)
        except UnreadableError as error:
            parsed_file = ingestor.parse_file(member_request, None, error)
        has_photo = True
        yield parsed_file
    if not has_photo:
        raise UnreadableError("no_picture", "The ZIP holds no photo.")


def _get_member_dates(member: zipfile.ZipInfo, session_date: str) -> tuple[date, ...]:
    """Return the date in the session's name, or else the member's modification date."""
    year, month, day = member.date_time[:3]
    modified_on = f"{year}{month:02}{day:02}" if year > _UNDATED_YEAR else None
    return parse_dates(re.sub(r"\b\d\b", r"0\g<0>", session_date)) or parse_dates(modified_on)


class _BudgetedReader(io.RawIOBase):
    """Raises the `too_large` error instead of reading more than `remaining_bytes` in total, unless that is None."""

    def __init__(self, file: IO[bytes], remaining_bytes: int) -> None:
        self._file = file
        self.remaining_bytes: int | None = remaining_bytes

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def read(self, size: int = -1) -> bytes:
        if self.remaining_bytes is None:
            return self._file.read(size)
        content = self._file.read(min(size, self.remaining_bytes + 1) if size >= 0 else self.remaining_bytes + 1)
        self.remaining_bytes -= len(content)
        if self.remaining_bytes < 0:
            raise _make_too_large_error()
        return content


def _make_too_large_error() -> UnreadableError:
    return UnreadableError(
        "too_large",
        f"The ZIP is over the limit of {limits.MAX_ZIP_MEMBERS} files "
        f"or {limits.MAX_ZIP_EXPANDED_BYTES // limits.MIB} MiB.",
    )


@contextmanager
def _report_damage(message: str) -> Iterator[None]:
    """Convert `zipfile`'s errors to `UnreadableError`. An I/O error says nothing about the content, so it passes."""
    try:
        yield
    except _ZIP_ERRORS as error:
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):  # EINVAL: a seek to a bad offset
            raise
        raise UnreadableError("damaged", message) from error


def _open_archive(file: IO[bytes]) -> zipfile.ZipFile:
    if file.seek(0, os.SEEK_END) > limits.MAX_ZIP_BYTES:
        raise _make_too_large_error()
    # `ZipFile` parses the whole central directory on opening; millions of entries would take gigabytes.
    reader = _BudgetedReader(file, _MAX_DIRECTORY_BYTES)
    with _report_damage("The ZIP is damaged or cut off."):
        archive = zipfile.ZipFile(reader)
    reader.remaining_bytes = None
    members = archive.infolist()
    expanded_bytes = sum(member.file_size for member in members)
    if len(members) > limits.MAX_ZIP_MEMBERS or expanded_bytes > limits.MAX_ZIP_EXPANDED_BYTES:
        raise _make_too_large_error()
    return archive


def _read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes | None:
    """Return the member's content, or None if neither its format nor its suffix is a photo's."""
    if member.flag_bits & 1 or member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise UnreadableError("unsupported", "The ZIP is encrypted, or compressed in an unusual way.")
    with _report_damage("This file inside the ZIP is damaged."), archive.open(member) as file:
        head = file.read(formats.HEAD_BYTES)
        file_format = formats.detect_format(head)
        if file_format == "zip" and member.filename.lower().endswith(".zip"):
            raise UnreadableError("unsupported", "A ZIP inside a ZIP is not opened.")
        if file_format in (None, "zip") and not formats.has_photo_suffix(member.filename):
            return None
        formats.check_size(member.file_size)
        return head + file.read(member.file_size)
