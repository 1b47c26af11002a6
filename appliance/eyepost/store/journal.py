"""An append-only copy of every photo and visit record, from which a damaged database is rebuilt."""

import logging
from contextlib import suppress
from pathlib import Path

import msgspec

from eyepost.store.records import Photo, Visit

log = logging.getLogger(__name__)

FILE_NAME = "journal.jsonl"
_FORMAT = 2
_LOST_REVISION_COUNT = 1000  # version 1 did not journal every change; this outranks any export of the lost row


class _Entry(msgspec.Struct, frozen=True, omit_defaults=True):
    format: int
    photo: Photo | None = None
    visit: Visit | None = None
    device: str | None = None


class Journal(msgspec.Struct):
    """The last complete entry for each row ID. A version 1 photo has a `patient`, but no `visit_id` or result."""

    photos: dict[int, Photo] = {}
    visits: dict[int, Visit] = {}
    device: str | None = None


def append_photo(data_directory: Path, photo: Photo) -> None:
    """Append the stored state of `photo`. A write error is logged, not raised."""
    _append_entry(data_directory, _Entry(_FORMAT, photo=photo))


def append_visit(data_directory: Path, visit: Visit, device: str) -> None:
    """Append the stored state of `visit`, with the ID of its `device`."""
    _append_entry(data_directory, _Entry(_FORMAT, visit=visit, device=device))


def read_journal(data_directory: Path) -> Journal:
    """Return the latest entry for each photo and visit, skipping incomplete lines."""
    journal = Journal()
    with suppress(FileNotFoundError), (data_directory / FILE_NAME).open("rb") as file:
        for line in file:
            with suppress(ValueError):  # a line torn by a power cut
                entry = msgspec.json.decode(line, type=_Entry)
                if photo := _decode_version_1(line) if entry.format == 1 else entry.photo:
                    journal.photos[photo.id] = photo
                if entry.visit:
                    journal.visits[entry.visit.id], journal.device = entry.visit, entry.device
    return journal


def _decode_version_1(line: bytes) -> Photo:
    photo = msgspec.json.decode(line, type=Photo)
    revision = photo.revision + _LOST_REVISION_COUNT
    return msgspec.structs.replace(
        photo, revision=revision, history={"v1": revision}, is_eye_confirmed=photo.is_patient_confirmed
    )


def _append_entry(data_directory: Path, entry: _Entry) -> None:
    """Not synced, and allowed to fail: the database is the primary record."""
    try:
        with (data_directory / FILE_NAME).open("ab") as file:
            file.write(b"\n" + msgspec.json.encode(entry))  # the leading line break ends any torn line
    except OSError as error:
        log.warning("The journal could not be written: %s", error.strerror)
