"""Export the new results, or all of them."""

import itertools
from collections.abc import Callable
from functools import partial
from pathlib import Path

from eyepost.exports.archive import ArchiveManifest
from eyepost.exports.archive_writer import MemberSource, write_archive
from eyepost.exports.export_result import ExportResult
from eyepost.exports.formats import list_formats
from eyepost.exports.row_buffer import RowBuffer
from eyepost.exports.rows import Records, make_photo_row, make_visit_row
from eyepost.exports.transfers import COMMAND_LINE_ACTOR, begin_transfer
from eyepost.store.database import StoreError
from eyepost.store.export_queries import ExportQueries
from eyepost.store.records import Photo


def export_results(
    data_directory: Path,
    destination: Path,
    passphrase: str | None,
    include_exported: bool = False,
    include_photos: bool = False,
    unmount_drive: Callable[[], None] | None = None,
    actor: str = COMMAND_LINE_ACTOR,
) -> ExportResult:
    """Write an export into `destination`. Its rows are marked only after verification and `unmount_drive`."""
    options = {"encrypted": bool(passphrase), "all": include_exported, "photos": include_photos}
    with begin_transfer(
        data_directory, "export", actor, destination=ascii(str(destination))[1:-1], **options
    ) as transfer:
        queries = ExportQueries(transfer.db)
        snapshot = _Snapshot(queries, transfer.manifest, include_exported, include_photos)
        records = snapshot.records
        members = itertools.chain[tuple[str, MemberSource]](
            ((entry.file_name, partial(entry.write_file, records)) for entry in list_formats("export")),
            ((name, data_directory / blob_path) for name, blob_path in snapshot.images),
        )
        directory = write_archive(destination, transfer.manifest, members, passphrase)
        transfer.result = {"name": directory.name, "visits": len(records.visits), "photos": len(records.photos)}
        if unmount_drive:
            unmount_drive()
        try:
            queries.mark_exported("visits", snapshot.visit_revisions)
            queries.mark_exported("photos", snapshot.photo_revisions)
        except StoreError:
            transfer.is_recorded = False
    return ExportResult(
        directory, len(records.visits), len(records.photos), snapshot.missing_count, transfer.is_recorded
    )


class _Snapshot:
    """The rows to export, read in one transaction."""

    def __init__(
        self, queries: ExportQueries, manifest: ArchiveManifest, include_exported: bool, include_photos: bool
    ) -> None:
        db = queries.db
        self._manifest, self._include_photos, self._data_directory = manifest, include_photos, db.data_directory
        self.records = Records(drift={manifest.device: (db.get_metadata("drift") or "").split()})
        self.visit_revisions: RowBuffer[tuple[int, int]] = RowBuffer(tuple[int, int])  # row ID and revision
        self.photo_revisions: RowBuffer[tuple[int, int]] = RowBuffer(tuple[int, int])
        self.images: RowBuffer[tuple[str, str]] = RowBuffer(tuple[str, str])  # member name and blob path
        self.missing_count = 0
        with db.transaction(write=False):
            for visit in queries.iterate_visits(include_exported):
                self.records.visits.append(make_visit_row(visit, manifest.site, manifest.device))
                self.visit_revisions.append((visit.id, visit.revision))
                for photo in queries.list_photos_by_visit(visit.id):
                    self._add_photo(photo, visit.uid)
            for photo in queries.iterate_unassigned_photos(include_exported):
                self._add_photo(photo, None)

    def _add_photo(self, photo: Photo, visit_uid: str | None) -> None:
        blob_path = photo.ingest_metadata.blob_path if self._include_photos else None
        has_image = bool(blob_path and (self._data_directory / blob_path).is_file())
        row = make_photo_row(photo, visit_uid, self._manifest.site, self._manifest.device, has_image)
        self.records.photos.append(row)
        self.photo_revisions.append((photo.id, photo.revision))
        if row.image and blob_path:
            self.images.append((row.image, blob_path))
        elif blob_path:
            self.missing_count += 1
