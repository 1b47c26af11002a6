"""The Export and Device pages' jobs, and their errors in Spanish."""

import errno
import re
import sqlite3
from contextlib import closing

import pytest
from playwright.sync_api import expect

from eyepost.bundle import signing
from eyepost.exports.archive import ArchiveReader, find_archives
from eyepost.inference.bundle_store import BundleStore
from eyepost.store import secrets
from eyepost.store.database import StoreError
from support.bundles import make_bundle_variant
from support.hardware import FakeUsbDrive
from support.polling import wait_until
from support.station import Station

PASSPHRASE = "a long enough phrase"
FORM = {"usb_drive": "/dev/stick1", "passphrase": PASSPHRASE, "passphrase_confirmation": PASSPHRASE}


@pytest.fixture
def usb_drive(tmp_path, monkeypatch):
    drive = FakeUsbDrive(tmp_path)
    monkeypatch.setenv("PATH", drive.env["PATH"])
    return drive


def run_job(station, path="export", **form):
    """Submit a form, wait for its job, and return the text of the page that it redirects to."""
    response = station.post(path, **FORM | form)
    assert response.status_code == 303, response.text
    wait_until(lambda: not (state := station.appliance.jobs.state) or state.phase != "running")
    return station.get_text(response.location[1:])


def test_export_page_unencrypted_by_default_is_refused(station, usb_drive):
    station.add_visit("A")
    secrets.write_secret(station.data_directory, "export-passphrase", PASSPHRASE)
    assert 'name="plain"' not in station.get_html("export")
    for scope in ("new", "all", "backup"):
        assert station.post("export", **FORM, scope=scope, plain="on").status_code == 403
    assert list(usb_drive.directory.iterdir()) == []
    assert station.repository.get_totals()["unexported_visits"] == 1


def test_export_page_unencrypted_with_setting_is_written_and_audited(tmp_path, usb_drive):
    with closing(Station(tmp_path / "data", export={"allow_unencrypted": True})) as station:
        station.add_visit("A")
        assert 'name="plain"' in station.get_html("export")
        assert "Visits: 1" in run_job(station, plain="on")
    assert len(list(usb_drive.directory.glob("*/visits.csv"))) == 1
    with closing(sqlite3.connect(tmp_path / "data" / "eyepost.sqlite")) as connection:
        sql = "SELECT who, before ->> 'encrypted', after ->> 'phase', after ->> 'visits' FROM audit WHERE action = ?"
        actor = "operator at 127.0.0.1"
        assert connection.execute(sql, ["export"]).fetchall() == [(actor, 0, "started", None), (actor, 0, "done", 1)]


@pytest.mark.parametrize(
    ("passphrase", "confirmation", "expected"),
    [
        (PASSPHRASE, PASSPHRASE + "x", "differ"),
        ("x" * 100, "x" * 100, "at most 99"),
        ("mañana" * 3, "mañana" * 3, "7-Zip"),
    ],
)
def test_export_page_invalid_passphrase_starts_no_job(station, usb_drive, passphrase, confirmation, expected):
    station.add_visit("A")
    response = station.post("export", **FORM | {"passphrase": passphrase, "passphrase_confirmation": confirmation})
    assert (response.status_code, station.appliance.jobs.state) == (422, None)
    assert expected in response.text
    assert len(re.findall('type="password"', station.get_html("export"))) == 2


def test_export_page_stored_legacy_passphrase_works_with_warning(station, usb_drive):
    station.add_visit("A")
    secrets.write_secret(station.data_directory, "export-passphrase", "mañana" * 20)
    assert re.search("Visits: 1.*7-Zip may not open", run_job(station))
    with ArchiveReader(find_archives(usb_drive.directory)[0], "mañana" * 20) as archive:
        archive.copy_member("records.json", None)


@pytest.mark.parametrize("scope", ["new", "all", "backup"])
def test_export_page_double_tap_writes_one_archive(station, usb_drive, scope):
    station.add_visit("A")
    assert "No backup is on record" in station.get_text("export")
    station.post("export", **FORM, scope=scope, form_id="first")
    for _ in range(2):  # while the job runs, and after it has ended
        text = run_job(station, scope=scope, form_id="first")
        assert ("safe to remove. eyepost-backup" if scope == "backup" else "safe to remove. Visits: 1") in text
    assert ("Last backup: 20" in text) == (scope == "backup")
    assert len(find_archives(usb_drive.directory)) == 1
    assert ("no new results" in run_job(station, scope=scope, form_id="second")) == (scope == "new")
    assert len(find_archives(usb_drive.directory)) == (1 if scope == "new" else 2)


def test_job_failure_stays_on_every_page_until_dismissed_or_retried(station, usb_drive):
    station.add_visit("A")
    (usb_drive.root / "pulled").touch()
    for scope in ("new", "backup"):
        assert "safe to remove" not in run_job(station, scope=scope)
    for path in ("", "today", "device", "export"):
        assert re.search("The export failed.*The backup failed", station.get_text(path))
    assert "No backup is on record" in station.get_text("export")
    station.post("jobs/dismiss", kind="backup")
    (usb_drive.root / "pulled").unlink()
    assert "failed" not in run_job(station)


def test_job_interrupted_by_restart_is_shown_as_failure(station, usb_drive):
    station.appliance.jobs.start_job("backup", lambda: wait_until(lambda: usb_drive.is_mounted), None)
    station.restart_daemon()
    assert "The backup failed. It had not succeeded" in station.get_text()
    station.post("jobs/dismiss", kind="backup")
    station.restart_daemon()
    assert "failed" not in station.get_text()
    (usb_drive.root / "mounted").touch()


def test_errors_on_spanish_page_are_spanish(station, usb_drive, tmp_path, monkeypatch):
    station.add_visit("A")
    station.client.set_cookie("language", "es")
    assert "No hay un modelo anterior" in run_job(station, "device/rollback")
    assert "exactly one" not in run_job(station, "device/bundle")
    (bundle_path := usb_drive.directory / "a.eyepost").write_bytes(b"not a ZIP")
    assert "El archivo del modelo está dañado" in run_job(station, "device/bundle")
    BundleStore(station.data_directory).trust_key(signing.generate_key(tmp_path / "trusted"))
    signing.generate_key(tmp_path / "other")
    make_bundle_variant(bundle_path, tmp_path / "other")
    assert "El modelo no está firmado" in run_job(station, "device/bundle")
    (usb_drive.root / "pulled").touch()
    assert "No se pudo leer o escribir" in (text := run_job(station))
    assert "device has gone" not in text
    assert "No se entendió la solicitud" in station.client.get("/upload").text
    monkeypatch.setattr(type(station.appliance.supervisor), "fallback_reason", "the CUDA probe failed")
    assert "Los detalles técnicos" in (text := station.get_text("device"))
    assert "CUDA" not in text
    for error in (StoreError("English text"), OSError(errno.EIO, "English text"), KeyError("English text")):
        monkeypatch.setattr(
            station.repository, "get_daily_statistics", lambda _, error=error: (_ for _ in ()).throw(error)
        )
        response = station.client.get("/figures")
        assert response.status_code >= 500
        assert "English text" not in response.text


def test_export_page_in_browser_confirms_passphrase_and_keeps_failure(appliance, page):
    usb_drive = FakeUsbDrive(appliance.root)
    appliance.env = usb_drive.env
    (appliance.root / "pulled").touch()
    page.goto(appliance.start().url + "export")
    page.get_by_label("What to write").select_option("backup")
    for label in ("Passphrase for the files", "Type it again"):
        page.get_by_label(label).fill(PASSPHRASE)
    page.get_by_role("button", name="Write to the stick").dblclick()
    page.get_by_role("link", name="Now").click()
    expect(page.locator("#alerts")).to_contain_text("The backup failed.", timeout=30_000)
    page.get_by_role("button", name="I have seen this").click()
    expect(page.locator("#alerts")).not_to_contain_text("failed")
