"""Parse a file's metadata, store its content, and pass it to `ScreeningService`. Every intake route ends here."""

import hashlib
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from datetime import date, datetime
from pathlib import PurePosixPath

from eyepost import limits
from eyepost.config import Config
from eyepost.errors import EyepostError, UnreadableError
from eyepost.i18n.messages import N_
from eyepost.intake.twin_finder import TwinFinder
from eyepost.metadata.filename_parser import make_printable, parse_filename
from eyepost.metadata.photo_metadata import PhotoMetadata
from eyepost.metadata.reader import read_photo_metadata
from eyepost.result import Result
from eyepost.rules.assignment import select_acquisition_day
from eyepost.store import blob_store
from eyepost.store.clock import MAX_UNIX_TIME
from eyepost.store.records import IngestMetadata, IntakeRoute, Photo, Timestamp
from eyepost.workflow.operator_state import FirstSighting
from eyepost.workflow.screening_service import IncomingPhoto, ScreeningService

_MAX_LIVE_FILE_AGE_SECONDS = 15 * 3600  # a share's clock may be in another time zone


@dataclass(frozen=True)
class IngestRequest:
    """What the intake route knows about a file, apart from its content."""

    name: str
    source: IntakeRoute
    first_sighting: FirstSighting
    is_backlog: bool = False  # in the inbox before the watcher started or reconnected
    is_batch: bool = False  # part of a ZIP or a bulk copy
    is_single: bool = True  # False for one of several files uploaded together
    sender: str = ""  # distinguishes cameras that share a source
    modified_at: float | None = None  # `st_mtime`
    zip_patient_id: str | None = None
    zip_dates: tuple[date, ...] = ()
    replaced_photo_id: int | None = None
    on_stored: Callable[[Photo], None] | None = None  # runs in the transaction that records the photo

    @property
    def is_live(self) -> bool:
        """Whether a patient may be waiting for this photo."""
        return self.is_single and not (self.is_batch or self.is_backlog)


@dataclass(frozen=True)
class ParsedFile:
    """One photo file with its metadata. With an `error`, it is recorded as unreadable and never graded."""

    request: IngestRequest
    content: bytes | None  # None if it could not be read, or is over the size limit
    metadata: PhotoMetadata
    error: UnreadableError | None
    received_at: Timestamp


class Ingestor:
    """Thread-safe. File I/O and parsing happen outside the service's lock, and no pixels are decoded here."""

    def __init__(self, service: ScreeningService, config: Config) -> None:
        self._service, self._config, self._twin_finder = service, config, TwinFinder(service.repository)
        self._data_directory = service.repository.db.data_directory
        self.record_first_sighting, self.priority = service.record_first_sighting, service.priority

    def parse_file(
        self, request: IngestRequest, content: bytes | None, error: UnreadableError | None = None
    ) -> ParsedFile:
        """Read the tags of `content`, and the file name. A malformed file gives a result with an `error`."""
        received_at = self._service.clock.get_timestamp()
        name, pattern = make_printable(request.name), self._config.inbox.name_pattern
        try:
            metadata = read_photo_metadata(name, content or b"", pattern)
        except UnreadableError as metadata_error:
            metadata, error = parse_filename(name, pattern), error or metadata_error
        return ParsedFile(request, content, metadata, error, received_at)

    def needs_comparison(self, file: ParsedFile) -> bool:
        """Return whether `ingest_file` may wait for a pixel comparison with a stored photo."""
        return file.error is None and self._twin_finder.needs_comparison(self._make_ingest_metadata(file, None))

    def ingest_file(self, file: ParsedFile) -> tuple[Photo, bool]:
        """Return the photo and whether it is new, once its content and record are on disk.

        Raises EyepostError or OSError if they cannot be stored; the call can then be repeated.
        """
        request, content, error = file.request, file.content, file.error
        free_bytes = shutil.disk_usage(self._data_directory).free - len(content or b"")
        if free_bytes < self._config.disk.refuse_mb * limits.MIB:
            raise EyepostError(N_("The disk is full, so the photo was not taken."))
        if request.is_live:
            self.priority.record_activity()
        blob_path = None if content is None else blob_store.store_blob(self._data_directory, content)
        metadata, result = self._make_ingest_metadata(file, blob_path), None
        if error:
            result = Result(file=metadata.file, status="unreadable", reasons=(error.reason,), message=str(error))
        with self._twin_finder.find_twins(metadata, is_readable=bool(content) and not error) as twins:
            return self._service.ingest_photo(
                IncomingPhoto(
                    metadata,
                    file.metadata.id_claim,
                    request.first_sighting,
                    request.zip_patient_id,
                    request.is_single,
                    live_sender=f"{request.source} {request.sender}" if request.is_live else None,
                    twins=twins,
                    replaced_photo_id=request.replaced_photo_id,
                    result=result,
                    on_stored=request.on_stored,
                )
            )

    def _make_ingest_metadata(self, file: ParsedFile, blob_path: str | None) -> IngestMetadata:
        request, metadata, timestamp = file.request, file.metadata, file.received_at
        name = make_printable(request.name)
        file_hash = PurePosixPath(blob_path).stem if blob_path else hashlib.sha256(name.encode()).hexdigest()
        dates = metadata.acquisition_dates or request.zip_dates or self._get_file_dates(request, timestamp.unix_time)
        day = select_acquisition_day([value.toordinal() for value in dates], timestamp.local.toordinal())
        return IngestMetadata(
            file=name,
            source=request.source,
            timestamp=timestamp,
            blob_path=blob_path,
            content_hash=metadata.pixel_hash or file_hash,
            sop_instance_uid=metadata.sop_instance_uid,
            demographics=metadata.demographics,
            eye=metadata.eye,
            eye_conflict=metadata.eye_conflict,
            acquisition_date=date.fromordinal(day).isoformat() if day else None,
            is_backlog=request.is_backlog,
            is_batch=request.is_batch or request.is_backlog,
        )

    def _get_file_dates(self, request: IngestRequest, now: float) -> tuple[date, ...]:
        """Return the file's own date, for a backlog or a file that was moved in long after it was written."""
        if request.modified_at is None:
            return ()
        modified_at = min(max(86400, self._service.clock.convert_file_time(request.modified_at)), MAX_UNIX_TIME - 86400)
        is_live = not request.is_backlog and now - modified_at < _MAX_LIVE_FILE_AGE_SECONDS
        return () if is_live else (datetime.fromtimestamp(modified_at).date(),)
