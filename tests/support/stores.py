"""A real store filled with constructed results, for tests that need no inference."""

import sqlite3
import uuid
from contextlib import closing
from types import SimpleNamespace

from eyepost import config
from eyepost.result import Result
from eyepost.rules.assignment import IdClaim
from eyepost.store import blob_store
from eyepost.store.queries import Queries
from eyepost.store.records import IngestMetadata, Timestamp
from eyepost.store.recovery import open_repository
from eyepost.workflow.screening_service import IncomingPhoto, ScreeningService

START_TIME = 1_800_000_000.0


def make_timestamp(hours=0.0, daemon_run_id="first", clock_valid=True):
    return Timestamp(START_TIME + hours * 3600, clock_valid, daemon_run_id, hours * 3600)


def create_store(data_directory, site="Hill post"):
    repository = open_repository(data_directory, config.VisitConfig())
    repository.db.set_metadata("site", site)
    return repository


def make_service(repository, timestamp=None):
    """Return a service whose clock stands still at `timestamp`."""
    timestamp = timestamp or make_timestamp()
    clock = SimpleNamespace(
        get_timestamp=lambda: timestamp,
        get_boot_time_seconds=lambda: timestamp.boot_time_seconds,
        record_time=lambda _: None,
    )
    return ScreeningService(repository, clock, config.VisitConfig())


def make_result(eye, grade, **fields):
    """Return the result for a photo whose anatomy shows `eye`. A `grade` of None is a retake."""
    values = {"status": "retake", "reasons": ("blurred",)}
    if grade is not None:
        values = {"status": "graded", "grade": grade, "grade_range": (grade, grade), "refer": grade >= 2}
        values |= {"macular_risk": 0, "macula_in_view": True, "anatomy_eye": eye}
        values |= {"uncertain": False, "referral_margin": 5.0 if grade >= 2 else -3.0}
    return Result(file="", model="test-1", **values | fields)


def add_photo(repository, patient, eye, grade, timestamp=None, **fields):
    service = make_service(repository, timestamp)
    blob_path = blob_store.store_blob(repository.db.data_directory, b"\xff\xd8\xff" + uuid.uuid4().bytes)
    metadata = IngestMetadata(
        file=f"{patient}_{eye}.jpg",
        source="folder",
        timestamp=service.clock.get_timestamp(),
        blob_path=blob_path,
        content_hash=blob_path,
        eye=eye,
    )
    photo, _ = service.ingest_photo(IncomingPhoto(metadata, IdClaim(patient), service.record_first_sighting()))
    return service.save_result(photo.id, make_result(eye, grade, **fields), 10.0, 20.0)


def add_visit(repository, patient, right, left, timestamp=None):
    return [add_photo(repository, patient, eye, grade, timestamp) for eye, grade in (("right", right), ("left", left))]


def assert_totals_match_rows(db):
    """The counters that triggers maintain equal a count of the rows."""
    queries = {
        "photos": "FROM photos",
        "pending": "FROM photos WHERE status = 'pending'",
        "unexported_photos": "FROM photos WHERE revision > exported",
        "unexported_visits": "FROM visits WHERE revision > exported AND (photos > 0 OR exported > 0)",
    }
    expected = {name: db.fetch_scalar(f"SELECT count(*) {clause}") for name, clause in queries.items()}
    assert Queries(db).get_totals() == expected


def assert_store_integrity(data_directory):
    with closing(sqlite3.connect(data_directory / "eyepost.sqlite")) as db:
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        for (name,) in db.execute("SELECT json_extract(arrival, '$.original') FROM photos"):
            assert (data_directory / name).stat().st_size
