"""Find stored photos of the same shot in another encoding, such as a DICOM file's JPEG twin."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from eyepost.imaging.thumbnails import is_near_duplicate
from eyepost.inference.function_worker import FunctionWorker, FunctionWorkerError
from eyepost.metadata.filename_parser import strip_suffixes
from eyepost.store.queries import Queries
from eyepost.store.records import IngestMetadata, Photo

log = logging.getLogger(__name__)

_SEARCH_COUNT = 20  # a camera writes a DICOM file and its JPEG twin together
_COMPARISON_TIMEOUT_SECONDS = 60  # the maximum of `latency.hang_seconds`: a slower file cannot be graded either


class TwinFinder:
    """Thread-safe. Pixels are compared in a worker process, which starts when it is first needed."""

    def __init__(self, queries: Queries) -> None:
        self._queries, self._worker, self._comparison_lock = queries, FunctionWorker(), threading.Lock()

    def needs_comparison(self, metadata: IngestMetadata) -> bool:
        """Return whether `find_twins` must decode pixels, which can take seconds."""
        return any(
            photo.ingest_metadata.content_hash != metadata.content_hash for photo in self._list_candidates(metadata)
        )

    @contextmanager
    def find_twins(self, metadata: IngestMetadata, is_readable: bool) -> Iterator[list[Photo]]:
        """Yield the twins of the stored blob of `metadata`. A file that is not readable has none.

        Insert the photo inside the block, so that a twin that is waiting for its own comparison finds it.
        """
        candidates = self._list_candidates(metadata) if is_readable else []
        if all(photo.ingest_metadata.content_hash == metadata.content_hash for photo in candidates):
            yield candidates
            return
        with self._comparison_lock:
            photos = {photo.id: photo for photo in (*candidates, *self._list_candidates(metadata))}
            yield [photo for photo in photos.values() if self._is_twin(photo, metadata)]

    def _list_candidates(self, metadata: IngestMetadata) -> list[Photo]:
        """Return the photos that share the SOP Instance UID, or the file stem across DICOM and another format."""
        return self._queries.list_photos_by_instance(metadata.sop_instance_uid) + [
            photo
            for photo in self._queries.list_newest_photos(_SEARCH_COUNT)
            if bool(photo.ingest_metadata.sop_instance_uid) != bool(metadata.sop_instance_uid)
            and strip_suffixes(photo.ingest_metadata.file) == strip_suffixes(metadata.file)
        ]

    def _is_twin(self, photo: Photo, metadata: IngestMetadata) -> bool:
        if photo.ingest_metadata.content_hash == metadata.content_hash:
            return True
        if not (photo.ingest_metadata.blob_path and metadata.blob_path) or photo.crash_count:
            return False
        paths = (
            self._queries.db.data_directory / path for path in (photo.ingest_metadata.blob_path, metadata.blob_path)
        )
        try:
            return self._worker.call_function(partial(is_near_duplicate, *paths), _COMPARISON_TIMEOUT_SECONDS)
        except FunctionWorkerError as error:
            log.warning("The comparison with photo %d failed: %s.", photo.id, error)
            return False
