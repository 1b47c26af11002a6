"""Merge the exports of many sites. Each visit and photo appears once, in its latest version."""

from collections.abc import Iterable
from pathlib import Path

from eyepost import atomic_io
from eyepost.exports.archive import ArchiveReader
from eyepost.exports.conflict_resolution import Version, resolve_versions
from eyepost.exports.formats import list_formats
from eyepost.exports.formats.records_json import read_records
from eyepost.exports.row_buffer import sort_rows
from eyepost.exports.rows import PhotoRow, Records, VisitRow


class ExportMerger:
    def __init__(self) -> None:
        self._exports: list[tuple[str, Records]] = []  # creation time and rows

    def __len__(self) -> int:
        return len(self._exports)

    def add_archive(self, archive: ArchiveReader) -> None:
        """Read and close `archive`; a backup is ignored. If this raises, none of its rows are kept."""
        with archive:
            if archive.manifest.kind == "export":
                self._exports.append((archive.manifest.created_at, read_records(archive)))

    def merge_records(self) -> Records:
        """Return the resolved rows, ordered by site and time, with each device's latest drift findings."""
        visits, photos = resolve_versions(
            (Version(row, created_at) for created_at, records in self._exports for row in records.visits),
            (Version(row, created_at) for created_at, records in self._exports for row in records.photos),
        )
        drift_reports = sorted(
            (created_at, codes, device)
            for created_at, records in self._exports
            for device, codes in records.drift.items()
        )
        return Records(
            sort_rows(VisitRow, visits, lambda row: (row.site, row.opened_at, row.visit)),
            sort_rows(PhotoRow, photos, lambda row: (row.site, row.received_at, row.photo)),
            {device: codes for _, codes, device in drift_reports},
        )


def merge_exports(archives: Iterable[ArchiveReader]) -> Records:
    """Merge `archives`, raising for the first one that cannot be read."""
    merger = ExportMerger()
    for archive in archives:
        merger.add_archive(archive)
    return merger.merge_records()


def write_merged(records: Records, output_directory: Path) -> None:
    for export_format in list_formats("merge"):
        with atomic_io.open_atomic(output_directory / export_format.file_name, 0o600) as file:
            export_format.write_file(records, file)
