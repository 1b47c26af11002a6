"""Kills at random moments, and a burst. EYEPOST_CAMPAIGN=1 runs both at full length."""

import itertools
import os
import random
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import requests

from eyepost.bundle import signing
from eyepost.exports.archive import ArchiveReader, find_archives
from eyepost.exports.merging import merge_exports
from eyepost.inference.bundle_store import BundleStore
from eyepost.store.database import Database
from support.bundles import make_bundle_variant
from support.hardware import FakeUsbDrive
from support.images import make_dicom, make_jpeg
from support.polling import wait_until
from support.stores import assert_store_integrity

CAMPAIGN = bool(os.environ.get("EYEPOST_CAMPAIGN"))
EXPECTED_REFER_BY_KIND = {"healthy": False, "sick": True, "blurred": None}


def test_daemon_random_kills_store_each_photo_once(appliance, tmp_path):
    rng, indices, acknowledged, usb_drive = random.Random(0), itertools.count(), {}, FakeUsbDrive(appliance.root)
    appliance.env, appliance.settings = usb_drive.env, "[export]\nallow_unencrypted = true\n"
    BundleStore(appliance.data_directory).trust_key(signing.generate_key(tmp_path / "key"))
    make_bundle_variant(usb_drive.directory / "other.eyepost", tmp_path / "key")

    def send_photos(stop):
        while not stop.is_set():
            index = next(indices)
            name, kind = f"P{index}_L.jpg", list(EXPECTED_REFER_BY_KIND)[index % 3]
            appliance.write_to_inbox(f"P{index}_R.jpg", make_jpeg(laterality="right"))
            acknowledged[f"P{index}_R.jpg"] = "healthy"
            with suppress(requests.RequestException):
                if index % 2:
                    appliance.write_to_inbox(name, make_jpeg(kind))
                if index % 2 or appliance.upload_photo(name, make_jpeg(kind)).ok:
                    acknowledged[name] = kind
            stop.wait(0.2)

    for round_index in range(500 if CAMPAIGN else 8):
        if round_index % 4 == 0:  # during startup, which in the first round includes creating the database
            appliance.launch()
            time.sleep(rng.uniform(0.1, 0.8))
            appliance.kill()
            continue
        appliance.start()
        (sender := threading.Thread(target=send_photos, args=[stop := threading.Event()])).start()
        if round_index % 4 > 1:
            appliance.post(("export", "device/bundle")[round_index % 2], usb_drive="/dev/stick1", plain="on")
        time.sleep(rng.uniform(0.02, 0.9 if round_index % 2 else 0.3))
        appliance.kill()
        stop.set()
        sender.join()
        assert_store_integrity(appliance.data_directory)
    appliance.start()
    wait_until(lambda: {photo["file"] for photo in appliance.list_photos()} >= set(acknowledged))
    photos = appliance.wait_for_results(len(appliance.list_photos()))
    assert len({photo["file"] for photo in photos}) == len(photos)
    verdicts = {photo["file"]: photo["refer"] for photo in photos}
    assert {name: verdicts[name] for name in acknowledged} == {
        name: EXPECTED_REFER_BY_KIND[kind] for name, kind in acknowledged.items()
    }
    visits = appliance.get("api/visits?limit=100000").json()
    cleared = {visit["patient"] for visit in visits if visit["outcome"] == "no_referral"}
    assert cleared == {
        name.removesuffix("_L.jpg") for name, refer in verdicts.items() if "_L" in name and refer is False
    }
    assert cleared
    assert not {"bundle_fallback", "rebuilt"} & set(appliance.get_status()["alerts"])
    exported_photos = merge_exports(
        ArchiveReader(directory, None) for directory in find_archives(usb_drive.directory)
    ).photos
    with closing(Database(appliance.data_directory)) as db:
        assert {row[0] for row in db.fetch_all("SELECT uid FROM photos WHERE exported")} <= {
            row.photo for row in exported_photos
        }
    print(f"{len(acknowledged)} photos acknowledged, {len(exported_photos)} exported")


def test_daemon_dicom_burst_with_ten_pages_grades_all(appliance):
    photo_count, stop = 500 if CAMPAIGN else 40, threading.Event()
    appliance.start("--dicom-port=0")

    def poll_page():
        state_version, update_count = "", 0
        with requests.Session() as browser:
            browser.trust_env = False
            while not stop.is_set():
                (response := browser.get(f"{appliance.url}?since={state_version}", timeout=3)).raise_for_status()
                if response.text:
                    state_version, update_count = (
                        re.search(r'data-state-version="(\w+)"', response.text)[1],
                        update_count + 1,
                    )
        return update_count

    def send_dicom_range(start):
        return {
            appliance.send_dicom(make_dicom(f"P{n}", kind=list(EXPECTED_REFER_BY_KIND)[n % 3]))
            for n in range(start, photo_count, 2)
        }

    with ThreadPoolExecutor(12) as pool:
        pages = [pool.submit(poll_page) for _ in range(10)]
        try:
            assert list(pool.map(send_dicom_range, (0, 1))) == [{0}, {0}]
            photos = appliance.wait_for_results(photo_count)
        finally:
            stop.set()
    assert all(page.result() > 5 for page in pages)
    assert {p["patient"]: p["refer"] for p in photos} == {
        f"P{n}": list(EXPECTED_REFER_BY_KIND.values())[n % 3] for n in range(photo_count)
    }
    assert_store_integrity(appliance.data_directory)
