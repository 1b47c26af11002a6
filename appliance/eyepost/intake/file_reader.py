"""Read a received file, which is either one photo or a ZIP of photos."""

import dataclasses
import os
from collections.abc import Iterator
from typing import IO

from eyepost.errors import UnreadableError
from eyepost.imaging import formats
from eyepost.intake.archives import parse_zip_members
from eyepost.intake.ingestor import Ingestor, IngestRequest, ParsedFile
from eyepost.store.records import Photo


def parse_photos(ingestor: Ingestor, request: IngestRequest, file: IO[bytes]) -> Iterator[ParsedFile]:
    """Yield each photo in the seekable `file`, or its error: always at least one item. Raises OSError on I/O errors."""
    file_format, size = formats.detect_format(file.read(formats.HEAD_BYTES)), file.seek(0, os.SEEK_END)
    file.seek(0)
    try:
        if file_format == "zip":
            request = dataclasses.replace(request, is_batch=True)
            yield from parse_zip_members(ingestor, request, file)
        else:
            formats.check_size(size)
            yield ingestor.parse_file(request, file.read(size))
    except UnreadableError as error:
        yield ingestor.parse_file(request, None, error)


def ingest_upload(ingestor: Ingestor, request: IngestRequest, file: IO[bytes]) -> list[tuple[Photo, bool]]:
    """Ingest each photo in `file`, and return it with whether it is new. A batch pauses for live photos."""
    ingested = []
    for parsed_file in parse_photos(ingestor, request, file):
        if not parsed_file.request.is_live:
            ingestor.priority.wait_until_inactive()
        ingested.append(ingestor.ingest_file(parsed_file))
    return ingested
