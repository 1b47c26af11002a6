"""Exports, merging, and backups."""

import hashlib
import json
import re
import subprocess

import openpyxl
import pytest
from fhir.resources.R4B.bundle import Bundle

from eyepost.errors import EyepostError
from eyepost.exports import archive_writer
from eyepost.exports.results import export_results
from support.cli import read_csv, run_cli
from support.environment import require_program
from support.hardware import FakeUsbDrive
from support.polling import wait_until
from support.stores import add_photo, add_visit, create_store, make_service

PASSPHRASE_ENV = {"EYEPOST_PASSPHRASE": "a long enough phrase"}
FORMULA = '=HYPERLINK("x")'


@pytest.fixture
def repository(tmp_path):
    store = create_store(tmp_path / "data", 'Río: <b>"1"')
    add_visit(store, "007", 0, 1)
    add_visit(store, FORMULA, 4, 0)
    add_visit(store, "{=Ñ,1}", 0, None)
    for _ in range(3):
        add_photo(store, "SECRET-4", "left", None)
    add_photo(store, None, "left", 3)
    return store


def run_export(repository, destination, *options, **keywords):
    completed_process = run_cli("usb-export", destination, "--data", repository.db.data_directory, *options, **keywords)
    return destination / re.search(r"eyepost-export-[\w-]+", completed_process.stdout)[0]


def test_export_plain_writes_every_format_with_matching_hashes(repository, tmp_path):
    directory = run_export(repository, tmp_path / "stick", "--plain", "--photos")
    assert [(row["patient"], row["outcome"]) for row in read_csv(directory / "visits.csv")] == [
        ("007", "no_referral"),
        ("'" + FORMULA, "refer_urgent"),
        ("{=Ñ,1}", "incomplete"),
        ("SECRET-4", "ungradable"),
    ]
    photos = read_csv(directory / "photos.csv")
    assert len(photos) == 10
    assert all((directory / row["image"]).is_file() for row in photos)
    cells = [row[0] for row in openpyxl.load_workbook(directory / "results.xlsx")["visits"]][1:4]
    assert [(cell.value, cell.data_type) for cell in cells] == [("007", "s"), (FORMULA, "s"), ("{=Ñ,1}", "s")]
    summary = (directory / "summary.html").read_text()
    assert "Patients to refer: 2" in summary
    assert "with no patient: 1" in summary
    assert "<b>" not in summary
    files = {
        path.relative_to(directory).as_posix(): path for path in directory.rglob("*.*") if path.name != "manifest.json"
    }
    assert json.loads((directory / "manifest.json").read_text())["hashes"] == {
        name: hashlib.sha256(path.read_bytes()).hexdigest() for name, path in files.items()
    }
    assert all(re.fullmatch(r"[A-Za-z0-9/.-]+", name) for name in (directory.name, *files))


def test_fhir_ungraded_eye_is_valid_and_has_no_value(repository, tmp_path):
    text = (run_export(repository, tmp_path / "stick", "--plain") / "fhir.json").read_text()
    bundle = Bundle.model_validate_json(text)
    assert set(re.findall(r'"reference":"(.*?)"', text)) <= {entry.fullUrl for entry in bundle.entry}
    eyes = [entry.resource for entry in bundle.entry if entry.resource.get_resource_type() == "Observation"]
    assert all(bool(eye.valueCodeableConcept) != bool(eye.dataAbsentReason) for eye in eyes)
    codes = [
        (eye.code.coding[0].code, (eye.valueCodeableConcept or eye.dataAbsentReason).coding[0].code) for eye in eyes
    ]
    assert codes[:3] == [("71491-5", "LA18643-9"), ("71490-7", "LA18644-7"), ("71491-5", "LA18648-8")]
    assert codes[-2:] == [("71491-5", "not-performed"), ("71490-7", "unknown")]


def test_export_by_default_is_encrypted_and_opens_in_7zip(repository, tmp_path):
    assert (
        "--plain"
        in run_cli("usb-export", tmp_path / "stick", "--data", repository.db.data_directory, exit_code=2).stderr
    )
    (part_path,) = run_export(repository, tmp_path / "stick", "--photos", env=PASSPHRASE_ENV).iterdir()
    assert b"SECRET-4" not in part_path.read_bytes()
    command = [require_program("7zz", "7z"), "x", f"-o{tmp_path / 'opened'}", "-y", part_path]
    assert subprocess.run([*command, "-pwrong"], capture_output=True).returncode
    subprocess.run([*command, f"-p{PASSPHRASE_ENV['EYEPOST_PASSPHRASE']}"], capture_output=True, check=True)
    assert read_csv(tmp_path / "opened" / "visits.csv")[3]["patient"] == "SECRET-4"


def test_merge_incremental_exports_keeps_latest_rows(repository, tmp_path):
    drives = tmp_path / "sticks"
    run_export(repository, drives, "--plain")
    add_photo(repository, "{=Ñ,1}", "left", 2)
    for photo in repository.list_photos_by_visit(2):
        make_service(repository).move_photo(photo.id, "0008", photo.reported_eye, "nurse")
    assert [
        (row["outcome"], row["photos"]) for row in read_csv(run_export(repository, drives, "--plain") / "visits.csv")
    ] == [
        ("incomplete", "0"),
        ("refer", "3"),
        ("refer_urgent", "2"),
    ]
    assert read_csv(run_export(repository, drives, "--plain") / "photos.csv") == []
    assert len(read_csv(run_export(repository, drives, "--plain", "--all") / "photos.csv")) == 11
    other = create_store(tmp_path / "other", "Lake")
    add_visit(other, "007", 2, 0)
    run_export(other, drives / "lake", env=PASSPHRASE_ENV)
    assert (
        "passphrase does not open"
        in run_cli("merge", drives, "--out", tmp_path / "all", env={"EYEPOST_PASSPHRASE": "no"}, exit_code=1).stderr
    )
    run_cli("merge", *sorted(drives.iterdir(), reverse=True), drives, "--out", tmp_path / "all", env=PASSPHRASE_ENV)
    assert sorted(row["patient"] for row in read_csv(tmp_path / "all" / "referrals.csv")) == [
        "0008",
        "007",
        "SECRET-4",
        "{=Ñ,1}",
    ]
    assert [(row["visits"], row["photos"]) for row in read_csv(tmp_path / "all" / "posts.csv")] == [
        ("1", "2"),
        ("4", "11"),
    ]


def test_merge_modified_export_reports_hash_mismatch(repository, tmp_path):
    records = run_export(repository, tmp_path / "stick", "--plain") / "records.json"
    records.write_text(records.read_text().replace("refer_urgent", "no_referral"))
    assert (
        "does not match its hash" in run_cli("merge", tmp_path / "stick", "--out", tmp_path / "all", exit_code=1).stderr
    )


def test_export_row_changed_meanwhile_stays_unexported(repository, tmp_path):
    export_results(
        repository.db.data_directory, tmp_path, None, unmount_drive=lambda: add_photo(repository, "007", "left", 3)
    )
    assert (repository.get_totals()["unexported_visits"], repository.get_totals()["unexported_photos"]) == (1, 1)


def test_export_data_lost_by_drive_fails_verification(repository, tmp_path, monkeypatch):
    monkeypatch.setattr(
        archive_writer, "_sync_and_evict", lambda path: path.name == "visits.csv" and path.write_bytes(b"")
    )
    with pytest.raises(EyepostError, match="does not match its hash"):
        export_results(repository.db.data_directory, tmp_path, None)
    assert repository.get_totals()["unexported_visits"] == 4
    assert [path.name for path in tmp_path.iterdir()] == ["data"]


def test_export_over_part_size_is_split(repository, tmp_path, monkeypatch):
    monkeypatch.setattr(archive_writer, "_MAX_PART_BYTES", 2000)
    directory = export_results(
        repository.db.data_directory, tmp_path, PASSPHRASE_ENV["EYEPOST_PASSPHRASE"], include_photos=True
    ).directory
    assert len(list(directory.glob("part-*.zip"))) > 2
    assert "Visits: 4" in run_cli("merge", directory, "--out", tmp_path / "all", env=PASSPHRASE_ENV).stdout


def test_export_page_unmount_failure_marks_nothing(repository, appliance):
    usb_drive = FakeUsbDrive(appliance.root)
    appliance.env = usb_drive.env
    html = appliance.start().get("export").text
    assert "/dev/stick1" in html
    assert "/dev/internal" not in html
    assert not usb_drive.is_mounted

    def submit_form(**form):
        appliance.post(
            "export",
            **{"usb_drive": "/dev/stick1"}
            | dict.fromkeys(("passphrase", "passphrase_confirmation"), PASSPHRASE_ENV["EYEPOST_PASSPHRASE"])
            | form,
        )
        return wait_until(lambda: "Working" not in (text := appliance.get("export?job=1").text) and text)

    assert "not plugged in" in submit_form(usb_drive="/dev/internal")
    (appliance.root / "pulled").touch()
    assert "Nothing was marked as exported" in submit_form()
    assert appliance.get_status()["unexported_visits"] == 4
    (appliance.root / "pulled").unlink()
    assert "safe to remove" in submit_form()
    assert (usb_drive.is_mounted, appliance.get_status()["unexported_visits"]) == (False, 0)
    assert "safe to remove" in submit_form(scope="backup")
    assert "safe to remove" not in appliance.get("export").text
    assert {path.name for path in usb_drive.directory.glob("*/*")} == {"part-1.zip"}


def test_usb_export_mounts_device_and_rejects_unmounted_path(repository, tmp_path):
    usb_drive = FakeUsbDrive(tmp_path)
    assert (
        "safe to remove"
        in run_cli(
            "usb-export", "/dev/stick1", "--data", repository.db.data_directory, "--plain", env=usb_drive.env
        ).stdout
    )
    assert not usb_drive.is_mounted
    assert (
        "No USB drive is mounted"
        in run_cli(
            "usb-export", "/media/none/out", "--data", repository.db.data_directory, "--plain", exit_code=1
        ).stderr
    )


@pytest.mark.parametrize("options", [[], ["--plain"]])
def test_restore_backup_reproduces_records_and_photos(repository, tmp_path, options):
    run_cli("passphrase", "export", "--data", repository.db.data_directory, env=PASSPHRASE_ENV)
    run_cli("backup", tmp_path / "stick", "--data", repository.db.data_directory, *options)
    assert (
        "not empty"
        in run_cli(
            "restore", tmp_path / "stick", "--data", repository.db.data_directory, env=PASSPHRASE_ENV, exit_code=1
        ).stderr
    )
    run_cli("restore", tmp_path / "stick", "--data", tmp_path / "new", env=PASSPHRASE_ENV)
    restored = create_store(tmp_path / "new")
    assert (restored.list_newest_photos(99), restored.list_newest_visits(99)) == (
        repository.list_newest_photos(99),
        repository.list_newest_visits(99),
    )
    for photo in restored.list_newest_photos(99):
        assert (tmp_path / "new" / photo.ingest_metadata.blob_path).read_bytes() == (
            repository.db.data_directory / photo.ingest_metadata.blob_path
        ).read_bytes()
    assert (tmp_path / "new" / "secrets").exists() == (not options)


def test_restore_path_traversal_in_manifest_is_rejected(repository, tmp_path):
    run_cli("backup", tmp_path / "stick", "--data", repository.db.data_directory, "--plain")
    (manifest,) = (tmp_path / "stick").glob("*/manifest.json")
    manifest.write_text(manifest.read_text().replace('"journal.jsonl"', '"../journal.jsonl"'))
    assert "damaged" in run_cli("restore", tmp_path / "stick", "--data", tmp_path / "new", exit_code=1).stderr
    assert not (tmp_path / "new").exists()
