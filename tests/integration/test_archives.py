"""Concurrent and interrupted transfers, passphrases, bad exports in a merge, and streaming."""

import json
import signal
import sqlite3
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import openpyxl
import pytest
from msgspec.structs import replace

from eyepost.exports import archive_writer, row_buffer
from eyepost.exports.archive import ArchiveManifest, ArchiveReader, find_archives
from eyepost.exports.backups import create_backup
from eyepost.exports.formats import workbook
from eyepost.exports.merging import merge_exports, write_merged
from eyepost.exports.results import export_results
from eyepost.exports.rows import PhotoRow, Records
from eyepost.store import secrets
from eyepost.store.diagnostics import replicate_first_visit
from support.cli import read_csv, run_cli
from support.environment import REPOSITORY_ROOT, require_program
from support.stores import add_photo, add_visit, create_store

PASSPHRASE = "a long enough phrase"
FIXTURES = REPOSITORY_ROOT / "tests" / "fixtures"
STOP_BEFORE_VERIFICATION = """
import os, sys
from eyepost.cli import main
from eyepost.exports import archive_writer
signal_number = int(sys.argv.pop(1))
archive_writer._sync_and_evict = lambda path: os.kill(os.getpid(), signal_number)
main()
"""


@pytest.fixture
def data_directory(tmp_path):
    add_visit(store := create_store(tmp_path / "data"), "A", 0, 3)
    store.db.close()
    (tmp_path / "drive").mkdir()
    return tmp_path / "data"


def test_export_concurrent_to_one_destination_each_holds_what_it_reports(data_directory, tmp_path):
    def run_export(include_photos):
        return export_results(data_directory, tmp_path / "drive", None, True, include_photos)

    with ThreadPoolExecutor(4) as executor:
        results = list(executor.map(run_export, [True, False] * 2))
    assert len({result.directory for result in results}) == 4
    assert [len(list(result.directory.glob("photos/*"))) for result in results] == [2, 0] * 2


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
def test_backup_stopped_leaves_no_database_copy(data_directory, tmp_path, signal_number):
    arguments = [str(signal_number.value), "backup", tmp_path / "drive", "--data", data_directory, "--plain"]
    assert subprocess.run([sys.executable, "-c", STOP_BEFORE_VERIFICATION, *arguments]).returncode
    assert list(data_directory.glob("*/eyepost.sql*")) == []
    assert len(list((tmp_path / "drive").iterdir())) == (signal_number == signal.SIGKILL)
    (legacy_directory := data_directory / "tmpab12cd34").mkdir()
    (legacy_directory / "eyepost.sqlite").touch()
    directory = create_backup(data_directory, tmp_path / "drive", None)
    assert list((tmp_path / "drive").iterdir()) == [directory]
    assert not legacy_directory.exists()


def test_restore_version_1_backup_opens(tmp_path):
    with closing(sqlite3.connect(tmp_path / "old.sqlite")) as connection:
        connection.executescript((FIXTURES / "database-1.sql").read_text("utf-8"))
    manifest = ArchiveManifest(format=1, kind="backup", device="d", site="", created_at="2027-01-01")
    directory = archive_writer.write_archive(tmp_path, manifest, [("eyepost.sqlite", tmp_path / "old.sqlite")], None)
    run_cli("restore", directory, "--data", tmp_path / "new")
    assert create_store(tmp_path / "new").get_totals()["photos"] == 5


def test_restore_version_2_fixture_opens(tmp_path):
    run_cli("restore", FIXTURES / "backup-2-plain", "--data", tmp_path / "new")
    store = create_store(tmp_path / "new")
    assert {visit.patient: visit.state.outcome for visit in store.list_newest_visits(9)} == {
        "007": "no_referral",
        "Ñ-2": "refer_urgent",
    }
    assert (add_photo(store, "B", "left", 0).id, store.get_totals()["photos"]) == (7, 7)


def test_passphrase_every_accepted_character_at_maximum_length_opens_in_7zip(data_directory, tmp_path):
    passphrase = "".join(map(chr, range(32, 127))).ljust(99, "x")
    run_cli("passphrase", "export", "--data", data_directory, env={"EYEPOST_PASSPHRASE": passphrase})
    for command in ("usb-export", "backup"):
        run_cli(command, tmp_path / "drive", "--data", data_directory)
    paths = list((tmp_path / "drive").glob("*/part-1.zip"))
    assert len(paths) == 2
    for path in paths:
        subprocess.run([require_program("7zz", "7z"), "t", f"-p{passphrase}", path], capture_output=True, check=True)


@pytest.mark.parametrize("passphrase", ["x" * 100, "mañana mañana"])
def test_passphrase_not_portable_is_refused_unless_already_stored(data_directory, tmp_path, passphrase):
    env, arguments = {"EYEPOST_PASSPHRASE": passphrase}, ("usb-export", tmp_path / "drive", "--data", data_directory)
    assert "7-Zip" in run_cli("passphrase", "export", "--data", data_directory, env=env, exit_code=1).stderr
    assert "7-Zip" in run_cli(*arguments, env=env, exit_code=1).stderr
    secrets.write_secret(data_directory, "export-passphrase", passphrase)
    assert "7-Zip may not open" in run_cli(*arguments).stderr
    assert "Visits: 1" in run_cli("merge", tmp_path / "drive", "--out", tmp_path / "all", env=env).stdout


def test_merge_bad_exports_names_each_and_merges_the_rest(data_directory, tmp_path):
    wrong_passphrase, truncated, modified, _ = (
        export_results(data_directory, tmp_path / "drive", passphrase, True).directory
        for passphrase in (PASSPHRASE + "x", PASSPHRASE, None, PASSPHRASE)
    )
    (truncated / "part-1.zip").write_bytes((truncated / "part-1.zip").read_bytes()[:500])
    (modified / "records.json").write_text("{}")
    (empty := tmp_path / "empty").mkdir()
    env = {"EYEPOST_PASSPHRASE": PASSPHRASE}
    stderr = run_cli("merge", empty, tmp_path / "drive", "--out", tmp_path / "all", env=env, exit_code=1).stderr
    assert all(str(directory) in stderr for directory in (wrong_passphrase, truncated, modified, empty))
    assert [row["patient"] for row in read_csv(tmp_path / "all" / "referrals.csv")] == ["A"]
    assert "nothing was written" in run_cli("merge", modified, "--out", tmp_path / "all", exit_code=1).stderr
    assert len(read_csv(tmp_path / "all" / "referrals.csv")) == 1


def test_workbook_special_text_and_long_table_round_trip(tmp_path, monkeypatch):
    monkeypatch.setattr(workbook, "_MAX_SHEET_ROW_COUNT", 3)
    row = next(iter(merge_exports([ArchiveReader(FIXTURES / "export-2-plain", None)]).photos))
    names = [" <a>&amp; ", "नाम\n", "a\x01b", "_x0041_"]
    write_merged(Records(photos=row_buffer.RowBuffer(PhotoRow, (replace(row, file=name) for name in names))), tmp_path)
    book = openpyxl.load_workbook(tmp_path / "results.xlsx")
    rows = [values for name in ("photos", "photos 2") for values in list(book[name].values)[1:]]
    assert [openpyxl.utils.escape.unescape(values[2]) for values in rows] == names
    assert rows[0][PhotoRow.__struct_fields__.index("macula_in_view")] is row.macula_in_view


def test_export_and_merge_memory_grows_under_1_kb_per_photo(tmp_path, monkeypatch):
    monkeypatch.setattr(row_buffer, "_SORT_RUN_ROW_COUNT", 1000)
    peaks = []
    for photo_count in (1200, 4200):
        add_visit(store := create_store(root := tmp_path / str(photo_count)), "A", 3, 3)
        replicate_first_visit(store.db, photo_count, {})
        tracemalloc.start()
        try:
            result = export_results(root, root, None, include_exported=True)
            write_merged(merge_exports([ArchiveReader(result.directory, None)]), root / "merged")
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
        assert len(read_csv(root / "merged" / "photos.csv")) == result.photo_count >= photo_count
        entries = json.loads((find_archives(root)[0] / "fhir.json").read_bytes())["entry"]
        assert sum(entry["resource"]["resourceType"] == "DiagnosticReport" for entry in entries) == result.visit_count
    assert (peaks[1] - peaks[0]) / 3000 < 1000
