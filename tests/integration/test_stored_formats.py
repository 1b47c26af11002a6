"""What a release has stored opens in every later one. The fixtures are frozen: add new ones, never edit these."""

import shutil
import sqlite3
from contextlib import closing

import msgspec
import pytest

from eyepost.bundle.manifest import Manifest
from eyepost.exports.archive import ArchiveReader
from eyepost.exports.merging import merge_exports
from eyepost.exports.results import export_results
from eyepost.rules.review import Review
from eyepost.store import audit
from support.cli import read_csv, run_cli
from support.environment import REPOSITORY_ROOT
from support.stores import add_photo, assert_totals_match_rows, create_store, make_service

FIXTURES = REPOSITORY_ROOT / "tests" / "fixtures"
OUTCOMES = {"007": "no_referral", "Ñ-2": "refer_urgent"}


def test_database_1_opens_and_accepts_photos(tmp_path):
    with closing(sqlite3.connect(tmp_path / "eyepost.sqlite")) as db:
        db.executescript((FIXTURES / "database-1.sql").read_text("utf-8"))
    repository = create_store(tmp_path)
    assert {visit.patient: visit.state.outcome for visit in repository.list_newest_visits(9)} == OUTCOMES
    assert [photo.result.grade for photo in repository.list_newest_photos(9)] == [2, None, 0, 1, 0]
    assert (repository.get_photo(3).review.grade, len(audit.list_entries(repository.db, 3))) == (3, 1)
    assert add_photo(repository, "007", "left", 2).visit_id == 1
    assert repository.get_visit(1).state.outcome == "refer"


def test_journal_1_rebuilds_photos_and_reviews(tmp_path):
    shutil.copy(FIXTURES / "journal-1.jsonl", tmp_path / "journal.jsonl")
    (tmp_path / "eyepost.sqlite").write_bytes(b"damaged" * 999)
    repository = create_store(tmp_path)
    assert [photo.patient for photo in repository.list_newest_photos(9)] == [None, "Ñ-2", "Ñ-2", "007", "007"]
    assert repository.get_photo(3).review.grade == 3


def test_database_1_upgrade_keeps_outcomes_and_spellings_and_only_shortens_recall(tmp_path):
    script = (FIXTURES / "database-1.sql").read_text("utf-8")
    script = (
        script.replace("'007'", "'ab12'").replace("'Ñ-2'", "'AB12'").replace('"macular_risk":0', '"macular_risk":1')
    )
    with closing(sqlite3.connect(tmp_path / "eyepost.sqlite")) as db:
        db.executescript(script)
    repository = create_store(tmp_path)
    urgent, cleared = repository.list_visits_by_patient("Ab12")
    assert (cleared.patient, cleared.state.outcome, cleared.due_on) == ("ab12", "no_referral", "2027-04-16")
    assert (urgent.patient, urgent.state.outcome, urgent.due_on) == ("AB12", "refer_urgent", "2027-02-14")
    assert urgent.state.referral_reasons == ("retinopathy", "macular_oedema")
    assert repository.get_totals()["unexported_visits"] == 1
    assert add_photo(repository, "ab12", "left", 0).visit_id == cleared.id
    assert add_photo(repository, "AB12", "left", 0).visit_id == urgent.id
    for path in tmp_path.glob("eyepost.sqlite*"):
        path.write_bytes(b"damaged" * 999)
    assert [visit.uid for visit in create_store(tmp_path).list_newest_visits(9)] == [urgent.uid, cleared.uid]


def test_database_1_upgrade_supersedes_its_version_1_export(tmp_path):
    with closing(sqlite3.connect(tmp_path / "eyepost.sqlite")) as db:
        db.executescript((FIXTURES / "database-1.sql").read_text("utf-8"))
    make_service(create_store(tmp_path)).review_photo(3, Review("Clinician 2", 2, 0, True))
    directories = (export_results(tmp_path, tmp_path, None).directory, FIXTURES / "export-1-plain")
    visits = merge_exports(ArchiveReader(directory, None) for directory in directories).visits
    assert {(row.patient, row.outcome, row.conflict) for row in visits} == {
        ("007", "no_referral", False),
        ("Ñ-2", "refer", False),
    }


@pytest.mark.parametrize("source", ["database-2.sql", "database-3.sql", "journal"])
def test_store_versions_2_and_3_open_whole(tmp_path, source):
    if source != "journal":
        with closing(sqlite3.connect(tmp_path / "eyepost.sqlite")) as db:
            db.executescript((FIXTURES / source).read_text("utf-8"))
    else:
        shutil.copy(FIXTURES / "journal-2.jsonl", tmp_path / "journal.jsonl")
        (tmp_path / "eyepost.sqlite").write_bytes(b"damaged" * 999)
    repository = create_store(tmp_path)
    visits = {visit.patient: visit for visit in repository.list_newest_visits(9)}
    assert {patient: visit.state.outcome for patient, visit in visits.items()} == OUTCOMES
    assert (visits["007"].state.overread_first, visits["Ñ-2"].is_backdated, visits["Ñ-2"].day) == (
        True,
        True,
        "2026-02-08",
    )
    assert [photo.pending_confirmation for photo in repository.list_newest_photos(9)] == [
        "patient",
        "date",
        None,
        None,
        None,
        None,
    ]
    assert repository.get_photo(4).review == Review("Clinician 1", 3, None, True, False)
    assert_totals_match_rows(repository.db)


def test_export_2_merges_with_new_fields(tmp_path):
    run_cli("merge", FIXTURES / "export-2-plain", "--out", tmp_path)
    rows = [
        (row["patient"], row["overread_first"], row["referral_reasons"]) for row in read_csv(tmp_path / "visits.csv")
    ]
    assert rows == [("007", "1", ""), ("Ñ-2", "0", "retinopathy")]
    assert "2026-02-08" in [row["acquired_on"] for row in read_csv(tmp_path / "photos.csv")]


@pytest.mark.parametrize("export", ["export-1-plain", "export-1-encrypted"])
def test_export_1_merges_with_outcomes(export, tmp_path):
    run_cli("merge", FIXTURES / export, "--out", tmp_path, env={"EYEPOST_PASSPHRASE": "a long enough phrase"})
    assert {row["patient"]: row["outcome"] for row in read_csv(tmp_path / "visits.csv")} == OUTCOMES


def test_bundle_manifest_1_decodes():
    manifest = msgspec.json.decode((FIXTURES / "bundle-manifest-1.json").read_bytes(), type=Manifest)
    assert (manifest.networks["grader"].input_size, len(manifest.thresholds.grade_cutpoints)) == (640, 4)
