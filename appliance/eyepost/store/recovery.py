"""Detect a corrupt database at start, preserve it, and rebuild from its readable rows and the journal."""

import itertools
import logging
import shutil
import sqlite3
import uuid
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

from eyepost import atomic_io, config
from eyepost.rules.visit import OUTCOMES
from eyepost.store import blob_store, journal
from eyepost.store.clock import Clock
from eyepost.store.database import FILE_NAME, Database, StoreError, open_connection
from eyepost.store.photo_repository import PhotoRepository
from eyepost.store.records import SYSTEM_ACTOR, Change, IngestMetadata, Photo, Timestamp
from eyepost.store.row_mapping import decode_photo, decode_visit, encode_json, encode_photo, encode_visit
from eyepost.store.schema import VERSION_1_BACKFILL
from eyepost.store.upgrade import upgrade_records

log = logging.getLogger(__name__)

_REBUILD_MARKER = "rebuilding"  # holds the name of the damaged files' directory until the rebuild commits


def is_damaged(data_directory: Path) -> bool:
    """Return whether the database is corrupt, or is missing although photos exist.

    Raises StoreError for a failure that is unrelated to the file's content, such as a lock timeout.
    """
    path, has_photos = data_directory / FILE_NAME, any((data_directory / blob_store.DIRECTORY_NAME).glob("*/[!.]*"))
    if not path.exists():
        return has_photos
    try:
        with closing(open_connection(data_directory)[0]) as connection:
            is_uninitialized = not connection.execute("PRAGMA user_version").fetchone()[0]
            return has_photos if is_uninitialized else connection.execute("PRAGMA quick_check(1)").fetchone()[0] != "ok"
    except sqlite3.OperationalError as error:
        raise StoreError(f"The database in {data_directory} cannot be opened: {error}.") from error
    except (sqlite3.DatabaseError, UnicodeDecodeError):
        return True


def open_repository(data_directory: Path, settings: config.VisitConfig) -> PhotoRepository:
    """Open the store in `data_directory`, first rebuilding it if it is damaged and upgrading it if it is old."""
    blob_store.remove_partial_files(data_directory)
    repository = _open_or_rebuild(data_directory, settings)
    upgrade_records(repository, Change(Clock(repository.db).get_timestamp(), SYSTEM_ACTOR))
    return repository


def _open_or_rebuild(data_directory: Path, settings: config.VisitConfig) -> PhotoRepository:
    marker_path = data_directory / _REBUILD_MARKER
    if not marker_path.exists() and is_damaged(data_directory):
        name = next(
            name for number in itertools.count(1) if not (data_directory / (name := f"damaged-{number}")).exists()
        )
        for path in data_directory.glob(f"{FILE_NAME}*"):
            with path.open("rb") as source, atomic_io.open_atomic(data_directory / name / path.name) as destination:
                shutil.copyfileobj(source, destination)
        atomic_io.write_atomic(marker_path, name.encode())
    if not marker_path.exists():
        return PhotoRepository(Database(data_directory, create=True), settings)
    for path in data_directory.glob(f"{FILE_NAME}*"):
        path.unlink()
    repository = PhotoRepository(Database(data_directory, create=True), settings)
    with repository.db.transaction():
        _copy_readable_rows(repository.db, data_directory / marker_path.read_text() / FILE_NAME)
        _replay_journal(repository)
        repository.db.set_metadata("rebuilt", marker_path.read_text())
    log.warning(
        "The database was damaged. It is kept in %s, and was rebuilt from what survived.", marker_path.read_text()
    )
    marker_path.unlink()
    atomic_io.sync_directory(data_directory)
    return repository


def _copy_readable_rows(db: Database, damaged_path: Path) -> None:
    if not damaged_path.exists():
        return
    db.execute("DELETE FROM meta")
    with closing(sqlite3.connect(f"{damaged_path.resolve().as_uri()}?mode=ro", uri=True)) as source:
        source.row_factory = sqlite3.Row
        for table in ("meta", "visits", "photos", "audit", "inbox"):
            for row in _iterate_readable_rows(source, table):
                with suppress(StoreError, ValueError, TypeError):  # a row may be corrupt, or refer to a lost visit
                    if table in ("visits", "photos"):
                        (decode_visit if table == "visits" else decode_photo)(row)
                    db.insert_row(table, **row)
    for statement in VERSION_1_BACKFILL:
        db.execute(statement)


def _iterate_readable_rows(source: sqlite3.Connection, table: str) -> Iterator[sqlite3.Row]:
    """Yield rows in ascending rowid order; if that hits corruption, also in descending order."""
    for order in ("ASC", "DESC"):
        with suppress(sqlite3.DatabaseError, UnicodeDecodeError):
            yield from source.execute(f"SELECT * FROM {table} ORDER BY rowid {order}")
            return


def _replay_journal(repository: PhotoRepository) -> None:
    """Restore lost rows from the journal. A photo file that it does not name is enqueued with no patient."""
    db, visits, entries = repository.db, repository.visit_repository, journal.read_journal(repository.db.data_directory)
    db.execute("INSERT OR IGNORE INTO meta VALUES ('device', coalesce(?, lower(hex(randomblob(8)))))", entries.device)
    for visit in entries.visits.values():
        if not repository.get_visit(visit.id):
            managed_columns = {"id": visit.id, "revision": visit.revision, "history": encode_json(visit.history)}
            db.insert_row("visits", **encode_visit(visit), **managed_columns)
    for photo in entries.photos.values():
        if not repository.get_photo(photo.id):
            owner = repository.get_visit(photo.visit_id)
            restored = photo if owner and owner.patient == photo.patient else visits.attach_photo(photo, photo.patient)
            managed_columns = {"id": photo.id, "revision": photo.revision, "history": encode_json(photo.history)}
            db.insert_row("photos", **encode_photo(restored) | managed_columns | {"backlog": True})
    known_blob_paths = {row[0] for row in db.fetch_all("SELECT json_extract(arrival, '$.original') FROM photos")}
    for path in sorted((db.data_directory / blob_store.DIRECTORY_NAME).glob("*/[!.]*")):
        if (blob_path := path.relative_to(db.data_directory).as_posix()) not in known_blob_paths:
            metadata = IngestMetadata(
                file=path.name,
                source="folder",
                timestamp=Timestamp(path.stat().st_mtime, False, str(uuid.uuid4()), 0),
                blob_path=blob_path,
                content_hash=path.stem,
                is_backlog=True,
            )
            db.insert_row("photos", **encode_photo(Photo(uid=str(uuid.uuid4()), ingest_metadata=metadata)))
    change = Change(Clock(db).get_timestamp(), SYSTEM_ACTOR)
    for stored in map(decode_visit, db.fetch_all("SELECT * FROM visits")):
        visit = visits.apply_findings(stored)
        if OUTCOMES.index(visit.state.outcome) < OUTCOMES.index(stored.state.outcome):
            # Something was lost. Without its history, `merge` sees a conflict and keeps the worse outcome.
            db.update_columns("visits", visit.id, history="{}")
        if visit != stored:
            visits.save_visit(visit, change)
