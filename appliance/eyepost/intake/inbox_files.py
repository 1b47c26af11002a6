"""Decide when an inbox file is complete, ingest it, and record its fingerprint."""

import dataclasses
import re
import stat
import time
from collections import deque
from collections.abc import Generator
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath

from eyepost.background import call_in_background
from eyepost.errors import UnreadableError
from eyepost.imaging import formats
from eyepost.intake.completeness import check_complete
from eyepost.intake.directory_poller import is_excluded_directory
from eyepost.intake.file_reader import parse_photos
from eyepost.intake.ingestor import Ingestor, IngestRequest, ParsedFile
from eyepost.metadata.filename_parser import strip_suffixes
from eyepost.store import inbox_index
from eyepost.store.database import Database
from eyepost.store.records import Photo
from eyepost.workflow.operator_state import FirstSighting

_TEMPORARY_SUFFIXES = (".part", ".partial", ".tmp", ".temp", ".crdownload", ".filepart", "~")
_OFFICE_SUFFIXES = (".xlsx", ".docx", ".ods", ".odt")  # these are ZIP files too
_MAX_UNFINISHED_COUNT = 1000
_MIN_STABLE_SECONDS = 0.04  # without a close event, before a format with an end marker is read
_MIN_STABLE_SECONDS_UNMARKED = 1.0  # and before any other format, whose file may have been preallocated


@dataclass
class PendingFile:
    """A file that has been seen and is not yet ingested."""

    first_sighting: FirstSighting
    is_backlog: bool
    is_batch: bool = False  # it appeared among many others
    is_closed: bool = False  # its last inotify event was a close or a rename
    fingerprint: str = ""
    stable_since: float = 0.0  # when `fingerprint` was first seen, in `time.monotonic` seconds
    is_incomplete: bool = False  # it was parsed at this fingerprint, and failed


@dataclass
class _IngestTask:
    """The ingestion of one file. A ZIP takes one step per member, so that other files can go between."""

    name: str
    fingerprint: str
    current: ParsedFile
    remaining: Generator[ParsedFile, None, None]
    ingestion: Future[tuple[Photo, bool]] | None = None  # of `current`, while it waits for a pixel comparison


class InboxFiles:
    """Used by the watcher's thread alone. Names are paths relative to `root`."""

    def __init__(self, root: Path, ingestor: Ingestor, db: Database, stability_timeout_seconds: float) -> None:
        self._root, self._ingestor, self._db = root, ingestor, db
        self._stability_timeout_seconds = stability_timeout_seconds
        self._first_sightings: dict[str, FirstSighting] = {}  # by final name, for files that are not yet complete
        self._tasks: list[_IngestTask] = []
        self.known_fingerprints = inbox_index.list_fingerprints(db)
        self.recent_names: deque[str] = deque(maxlen=10)  # some cameras overwrite one file with every photo

    @property
    def has_tasks(self) -> bool:
        """Whether a ZIP or a pixel comparison is unfinished; `advance_tasks` continues it."""
        return bool(self._tasks)

    def rename_file(self, old_name: str, new_name: str) -> None:
        """Transfer the first sighting of `old_name` to `new_name`."""
        if sighting := self._first_sightings.pop(_get_final_name(old_name), None):
            self._first_sightings[_get_final_name(new_name)] = sighting

    def process_if_stable(self, name: str, pending: PendingFile) -> bool:
        """Start ingesting `name` if it is complete or has timed out. Returns False if it must be checked again.

        Raises EyepostError or OSError if the store cannot take it; the call can then be repeated.
        """
        path = self._root / name
        if (fingerprint := get_stat_fingerprint(path)) is None or fingerprint == self.known_fingerprints.get(name):
            return True
        if any(map(is_excluded_directory, name.split("/")[:-1])):
            return self._mark_known(name, fingerprint)
        if not pending.is_backlog:
            pending.first_sighting = self._get_first_sighting(name, pending.first_sighting)
        if fingerprint != pending.fingerprint:
            pending.fingerprint, pending.stable_since, pending.is_incomplete = fingerprint, time.monotonic(), False
        stable_seconds = time.monotonic() - pending.stable_since
        has_timed_out = stable_seconds >= self._stability_timeout_seconds
        is_temporary = path.name.startswith(".") or name.lower().endswith(_TEMPORARY_SUFFIXES)
        is_stable = pending.is_closed or stable_seconds >= _MIN_STABLE_SECONDS
        if not has_timed_out and (is_temporary or pending.is_incomplete or not is_stable):
            return False
        try:
            file_format = formats.detect_format(formats.read_head(path))
        except UnreadableError:
            pass  # `_parse_photos` reports it
        else:
            if (file_format is None or name.lower().endswith(_OFFICE_SUFFIXES)) and not formats.has_photo_suffix(name):
                return self._mark_known(name, fingerprint)
            is_stable = pending.is_closed or has_timed_out or stable_seconds >= _MIN_STABLE_SECONDS_UNMARKED
            if file_format not in ("jpeg", "png") and not is_stable:
                return False
        return self._start_task(name, pending, has_timed_out)

    def advance_tasks(self, include_batches: bool = True) -> bool:
        """Run one step of the newest task that can make progress. Returns whether there was one."""
        for task in reversed(self._tasks):
            if task.ingestion.done() if task.ingestion else include_batches or task.current.request.is_live:
                if self._run_step(task):
                    self._tasks.remove(task)
                return True
        return False

    def _start_task(self, name: str, pending: PendingFile, has_timed_out: bool) -> bool:
        fingerprint = pending.fingerprint
        request = IngestRequest(
            name,
            "folder",
            pending.first_sighting,
            is_backlog=pending.is_backlog,
            is_batch=pending.is_batch,
            modified_at=get_modification_time(fingerprint),
            replaced_photo_id=inbox_index.get_photo_id(self._db, name),
            on_stored=lambda photo: self._record_file(name, fingerprint, photo),
        )
        photos = self._parse_photos(request)
        first = next(photos)
        error = first.error if first.request.name == name else None  # a member's error is not the ZIP's
        if error and error.reason == "no_picture" and first.content:  # a DICOM report or index
            return self._mark_known(name, fingerprint)
        pending.is_incomplete = error is not None
        if (error and not has_timed_out) or get_stat_fingerprint(self._root / name) != fingerprint:
            return False
        if not self._run_step(task := _IngestTask(name, fingerprint, first, photos)):
            self._tasks.append(task)
        if error is None:
            self._first_sightings.pop(_get_final_name(name), None)
        self.recent_names.append(name)
        return self._mark_known(name, fingerprint)

    def _parse_photos(self, request: IngestRequest) -> Generator[ParsedFile, None, None]:
        try:
            with (self._root / request.name).open("rb") as file:
                for parsed_file in parse_photos(self._ingestor, request, file):
                    yield _add_truncation_error(parsed_file) if parsed_file.request is request else parsed_file
        except OSError as error:
            message = f"The file cannot be opened: {error.strerror}."
            yield self._ingestor.parse_file(request, None, UnreadableError("cannot_open", message))

    def _run_step(self, task: _IngestTask) -> bool:
        """Ingest `task.current`, and parse the next photo. Returns whether the task is finished."""
        if ingestion := task.ingestion:
            task.ingestion = None  # if it failed, the next step repeats it
            photo, _ = ingestion.result()
        elif self._ingestor.needs_comparison(task.current):
            task.ingestion = call_in_background(partial(self._ingestor.ingest_file, task.current))
            return False
        else:
            photo, _ = self._ingestor.ingest_file(task.current)
        if (following := next(task.remaining, None)) is None:
            if task.current.request.on_stored is None:  # a ZIP member; after a power failure, the ZIP is read again
                self._record_file(task.name, task.fingerprint, photo)
            return True
        if following.error and get_stat_fingerprint(self._root / task.name) != task.fingerprint:
            # The ZIP was overwritten or its share has gone. It is read again when it is next seen.
            if self.known_fingerprints.get(task.name) == task.fingerprint:
                del self.known_fingerprints[task.name]
            return True
        task.current = following
        return False

    def _record_file(self, name: str, fingerprint: str, photo: Photo) -> None:
        # A file that could not be opened may open later with the same fingerprint, so it is retried at the next start.
        is_retried = "cannot_open" in photo.result.reasons
        inbox_index.record_file(self._db, name, "" if is_retried else fingerprint, photo.id)

    def _mark_known(self, name: str, fingerprint: str) -> bool:
        self.known_fingerprints[name] = fingerprint
        return True

    def _get_first_sighting(self, name: str, sighting: FirstSighting) -> FirstSighting:
        """Return the first sighting of the file `name`, under this or a temporary name; `sighting` if it is new."""
        if len(self._first_sightings) >= _MAX_UNFINISHED_COUNT:
            del self._first_sightings[next(iter(self._first_sightings))]
        return self._first_sightings.setdefault(_get_final_name(name), sighting)


def _add_truncation_error(file: ParsedFile) -> ParsedFile:
    try:
        if file.error is None:
            check_complete(file.content or b"")
    except UnreadableError as error:
        return dataclasses.replace(file, error=error)
    return file


def get_modification_time(fingerprint: str | None) -> float:
    """Return `st_mtime` from a result of `get_stat_fingerprint`, or 0 for None."""
    return int(fingerprint.split()[1]) / 1e9 if fingerprint else 0.0


def _get_final_name(name: str) -> str:
    """Return the file name without what marks it as temporary: `.IMG_1.jpg.a1B2c3` and `IMG_1.tmp` give `IMG_1`."""
    path = PurePosixPath(name)
    stem = re.sub(r"^\.(.+)\.\w{6}$", r"\1", path.name).lstrip(".")
    suffix = next((suffix for suffix in _TEMPORARY_SUFFIXES if stem.lower().endswith(suffix)), "")
    return str(path.parent / strip_suffixes(stem[: len(stem) - len(suffix)]))


def get_stat_fingerprint(path: Path) -> str | None:
    """Return size and mtime, or None unless `path` is a regular file: a link could escape, and a FIFO block."""
    try:
        file_stat = path.lstat()
    except OSError:
        return None
    return f"{file_stat.st_size} {file_stat.st_mtime_ns}" if stat.S_ISREG(file_stat.st_mode) else None
