"""Fail the first write, sync or rename, then a later one, and so on, in real processes.

EYEPOST_CAMPAIGN=1 fails every one in turn.
"""

import itertools
import os
import random
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
import requests

from eyepost.bundle import signing
from eyepost.bundle.archive import Bundle
from eyepost.exports.archive import ArchiveReader, find_archives
from eyepost.exports.merging import merge_exports
from eyepost.inference.bundle_store import BundleStore
from eyepost.store.database import Database
from eyepost.store.schema import MIGRATIONS
from support.bundles import make_bundle_variant
from support.images import make_dicom, make_jpeg
from support.polling import wait_until
from support.stores import add_visit, assert_store_integrity, create_store

pytestmark = pytest.mark.parametrize("mode", ["once", "full", "power cut"])
PASSPHRASE = "a long enough phrase"


def iterate_fault_points(disk, mode, stride, triggered):
    """Inject a fault at increasing call indices until one is not triggered; the caller appends to `triggered`."""
    call_index, rng = 0, random.Random(mode)
    for fault_count in itertools.count():
        disk.inject_fault(
            mode, call_index := call_index + (1 if os.environ.get("EYEPOST_CAMPAIGN") else rng.randint(1, stride))
        )
        yield call_index
        if not triggered.pop():
            assert fault_count, "no fault was triggered"
            print(f"{fault_count} faults")
            return


def run_command(disk, mode, triggered, *arguments):
    """Run Python with `arguments` on the faulty disk, and return whether it exited with 0."""
    process = subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        env=os.environ | disk.env | {"EYEPOST_PASSPHRASE": PASSPHRASE},
    )
    triggered.append(disk.clear_fault())
    assert "Traceback" not in process.stderr, process.stderr
    assert triggered[-1] or process.returncode == 0, process.stderr
    if mode == "power cut":
        disk.discard_unsynced_writes()
    return process.returncode == 0


def test_daemon_disk_fault_keeps_acknowledged_photos(appliance, disk, mode):
    appliance.data_directory, appliance.env, triggered, acknowledged = disk.root / "data", disk.env, [], {}
    disk.mark_all_synced()
    appliance.start("--dicom-port=0")
    patients = []

    def add_healthy_right_eye():
        patients.append(f"P{len(patients)}")
        appliance.write_and_wait(f"{patients[-1]}_R.jpg", make_jpeg(laterality="right"))

    add_healthy_right_eye()
    for call_index in iterate_fault_points(disk, mode, 16, triggered):
        kind, patient = ("sick", "healthy")[len(patients) % 2], patients[-1]
        is_disconnected = False
        try:
            if call_index % 3:
                is_stored = appliance.send_dicom(make_dicom(patient, kind=kind)) == 0
            else:
                is_stored = appliance.upload_photo(f"{patient}_L.jpg", make_jpeg(kind)).ok
            if is_stored:
                acknowledged[patient] = kind
            wait_until(lambda: (status := appliance.get_status())["fault"] or not status["pending"])
        except (requests.RequestException, ConnectionError):
            is_disconnected = True
        triggered.append(disk.clear_fault())
        assert not is_disconnected or (mode == "power cut" and triggered[-1]), appliance.read_log()
        if mode == "power cut":
            appliance.kill()
            disk.discard_unsynced_writes()
            appliance.start("--dicom-port=0")
        photos = appliance.wait_for_results(len(appliance.list_photos()))
        assert_store_integrity(appliance.data_directory)
        assert "rebuilt" not in appliance.get_status()["alerts"]
        for patient, kind in acknowledged.items():
            assert [photo["refer"] for photo in photos if (photo["patient"], photo["eye"]) == (patient, "left")] == [
                kind == "sick"
            ]
        add_healthy_right_eye()
    assert acknowledged
    cleared = {patient for patient, outcome in appliance.get_outcomes().items() if outcome == "no_referral"}
    assert cleared == {photo["patient"] for photo in photos if (photo["eye"], photo["refer"]) == ("left", False)}
    assert cleared >= {patient for patient, kind in acknowledged.items() if kind == "healthy"}
    assert cleared.isdisjoint(patient for patient, kind in acknowledged.items() if kind == "sick")


def test_export_disk_fault_marks_only_written_visits(disk, mode):
    data_directory, usb_drive, triggered = disk.root / "data", disk.root / "stick", []
    for call_index in iterate_fault_points(disk, mode, 14, triggered):
        shutil.rmtree(usb_drive, ignore_errors=True)
        shutil.rmtree(data_directory, ignore_errors=True)
        usb_drive.mkdir()
        add_visit(repository := create_store(data_directory), f"P{call_index}", 0, 3)
        repository.db.close()
        disk.mark_all_synced()
        succeeded = run_command(
            disk, mode, triggered, "-m", "eyepost", "usb-export", usb_drive, "--data", data_directory, "--photos"
        )
        assert_store_integrity(data_directory)
        exported_visits = merge_exports(
            ArchiveReader(directory, PASSPHRASE) for directory in find_archives(usb_drive)
        ).visits
        with closing(Database(data_directory)) as db:
            is_marked = db.fetch_scalar("SELECT exported FROM visits") > 0
        assert succeeded <= is_marked <= ([visit.outcome for visit in exported_visits] == ["refer_urgent"])


def test_bundle_install_disk_fault_leaves_old_or_new_bundle(disk, mode, tmp_path):
    bundle_store, triggered = BundleStore(disk.root), []
    bundle_store.trust_key(signing.generate_key(tmp_path / "key"))
    old, new = (
        make_bundle_variant(tmp_path / f"{name}.eyepost", tmp_path / "key", name=name) for name in ("old", "new")
    )
    bundle_store.install_bundle(old)
    shutil.copytree(disk.root / "bundles", tmp_path / "before")
    for _ in iterate_fault_points(disk, mode, 12, triggered):
        shutil.rmtree(disk.root / "bundles")
        shutil.copytree(tmp_path / "before", disk.root / "bundles")
        disk.mark_all_synced()
        succeeded = run_command(disk, mode, triggered, "-m", "eyepost", "bundle", "install", new, "--data", disk.root)
        assert (active_bundle := Bundle(bundle_store.list_candidates()[0])).read_members()
        assert active_bundle.manifest.name in (["new"] if succeeded else ["old", "new"])


MIGRATION_SCRIPT = """
import pathlib, sys
from eyepost.store import database
database.MIGRATIONS += ("ALTER TABLE visits ADD note; UPDATE visits SET note = 'migrated'",)
try:
    database.Database(pathlib.Path(sys.argv[1])).close()
except (database.StoreError, OSError) as error:
    sys.exit(str(error))
"""


def test_migration_disk_fault_is_atomic(disk, mode):
    data_directory, triggered = disk.root / "data", []
    for _ in iterate_fault_points(disk, mode, 5, triggered):
        shutil.rmtree(data_directory, ignore_errors=True)
        add_visit(repository := create_store(data_directory), "1", 0, 3)
        repository.db.close()
        disk.mark_all_synced()
        succeeded = run_command(disk, mode, triggered, "-c", MIGRATION_SCRIPT, data_directory)
        assert_store_integrity(data_directory)
        with closing(sqlite3.connect(data_directory / "eyepost.sqlite")) as db:
            version, visit = (
                db.execute("PRAGMA user_version").fetchone()[0],
                db.execute("SELECT * FROM visits").fetchone(),
            )
        assert (version, visit[-1] == "migrated") in [
            (len(MIGRATIONS) + 1, True),
            *([] if succeeded else [(len(MIGRATIONS), False)]),
        ]
