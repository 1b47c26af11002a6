"""`merge` after a restore, a second live copy or a rebuild."""

import sqlite3
from contextlib import closing
from datetime import UTC, datetime

import pytest
from msgspec.structs import replace

from eyepost.exports.archive import ArchiveReader, find_archives
from eyepost.exports.conflict_resolution import Version, resolve_versions
from eyepost.exports.merging import merge_exports, write_merged
from eyepost.exports.results import export_results
from eyepost.rules.review import Review
from support.cli import read_csv
from support.stores import add_photo, add_visit, create_store, make_service


@pytest.fixture
def repository(tmp_path):
    (tmp_path / "exports").mkdir()
    add_visit(store := create_store(tmp_path / "data"), "A", 0, 0)
    return store


def export_store(repository, include_exported=False):
    return export_results(
        repository.db.data_directory, repository.db.data_directory.parent / "exports", None, include_exported
    ).directory


def merge_all(tmp_path, reverse=False):
    directories = sorted(find_archives(tmp_path / "exports"), reverse=reverse)
    return merge_exports(ArchiveReader(directory, None) for directory in directories)


def get_merged_outcomes(tmp_path):
    forward, backward = (
        [(row.patient, row.outcome, row.conflict) for row in merge_all(tmp_path, reverse).visits]
        for reverse in (False, True)
    )
    assert forward == backward
    return forward


def copy_store(repository):
    (directory := repository.db.data_directory.with_name("copy")).mkdir()
    with closing(sqlite3.connect(repository.db.data_directory / "eyepost.sqlite")) as connection:
        connection.execute("VACUUM INTO ?", [str(directory / "eyepost.sqlite")])
    return create_store(directory)


def review_left_eye(repository, *grades):
    for grade in grades:
        make_service(repository).review_photo(2, Review("Dr 1", grade, 0, True))


def test_merge_linear_history_keeps_latest_decision(repository, tmp_path):
    review_left_eye(repository, 4)
    export_store(repository)
    review_left_eye(restarted := create_store(repository.db.data_directory), 0)
    export_store(restarted)
    assert get_merged_outcomes(tmp_path) == [("A", "no_referral", False)]


@pytest.mark.parametrize("is_copy_worse", [True, False])
def test_merge_diverged_copies_keeps_worse_outcome_and_flags(repository, tmp_path, is_copy_worse):
    restored = copy_store(repository)
    worse, milder = (restored, repository) if is_copy_worse else (repository, restored)
    review_left_eye(milder, 1, 0, 1, 0)
    review_left_eye(worse, 4)
    for store in (repository, restored):
        export_store(store)
    assert get_merged_outcomes(tmp_path) == [("A", "refer_urgent", True)]
    write_merged(merge_all(tmp_path), tmp_path / "all")
    assert [row["clinician_grade"] for row in read_csv(tmp_path / "all" / "photos.csv")].count("4") == 1
    assert "records conflict" in (tmp_path / "all" / "summary.html").read_text()


def test_merge_unchanged_restore_does_not_undo_later_decision(repository, tmp_path):
    restored = copy_store(repository)
    review_left_eye(repository, 4)
    for store in (repository, restored):
        export_store(store)
    assert get_merged_outcomes(tmp_path) == [("A", "refer_urgent", False)]


def test_merge_after_rebuild_lists_patient_once_and_follows_later_decisions(repository, tmp_path):
    review_left_eye(repository, 3)
    export_store(repository)
    repository.db.close()
    (tmp_path / "data" / "eyepost.sqlite").write_bytes(b"damaged" * 999)
    export_store(rebuilt := create_store(tmp_path / "data"))
    assert get_merged_outcomes(tmp_path) == [("A", "refer_urgent", False)]
    assert len(merge_all(tmp_path).drift) == 1  # one device
    review_left_eye(rebuilt, 0)
    export_store(rebuilt)
    assert get_merged_outcomes(tmp_path) == [("A", "no_referral", False)]


def test_resolve_versions_version_1_restore_and_rebuild_keep_the_referral(repository, tmp_path):
    export_store(repository)
    records = merge_all(tmp_path)
    cleared, photo = (
        replace(next(iter(records.visits)), history="", revision=9),
        replace(next(iter(records.photos)), history=""),
    )
    referred = replace(cleared, outcome="refer_urgent", revision=5)
    first, second = (datetime(2027, 1, day, tzinfo=UTC).isoformat() for day in (1, 2))

    (after_restore,), _ = resolve_versions([Version(cleared, first), Version(referred, second)], [])
    assert (after_restore.outcome, after_restore.conflict) == ("refer_urgent", True)

    (two_copies,), _ = resolve_versions(
        [Version(referred, first), Version(cleared, second)],
        [Version(replace(photo, clinician_grade=4), first)],
    )
    assert (two_copies.outcome, two_copies.conflict) == ("refer_urgent", True)

    (after_rebuild,), _ = resolve_versions(
        [Version(referred, first), Version(replace(cleared, visit="new"), second)],
        [Version(photo, first), Version(replace(photo, visit="new", revision=1002), second)],
    )
    assert (after_rebuild.outcome, after_rebuild.conflict) == ("refer_urgent", True)


def test_export_omits_visit_withdrawn_before_any_export(repository):
    make_service(repository).move_photo(add_photo(repository, "TYPO", "left", 0).id, "A", "left")
    for include_exported in (False, True):
        assert [row["patient"] for row in read_csv(export_store(repository, include_exported) / "visits.csv")] == ["A"]
    assert repository.get_totals()["unexported_visits"] == 0
