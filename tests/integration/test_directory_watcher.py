"""The watched inbox, through the real daemon."""

import os
import time

import pytest

from support.cli import run_cli
from support.images import encode_dicom, encode_image, make_dicom, make_image, make_jpeg, make_zip
from support.polling import wait_until

POLLING = "[inbox]\nfile_events = false\n"


def read_directory_snapshot(directory):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize("settings", ["", POLLING], ids=["events", "polling"])
def test_watcher_restart_ingests_each_file_once(appliance, settings):
    appliance.settings = settings
    appliance.write_to_inbox("old/007_R.jpg", make_jpeg(laterality="right"))
    appliance.write_to_inbox("Thumbs.db", b"not a photo")
    appliance.start().wait_for_results(1)
    photo = appliance.write_and_wait("new/deep/007_L.no-suffix", make_jpeg())
    assert (photo["patient"], photo["eye"], photo["status"], photo["backend"]) == (
        "007",
        "left",
        "graded",
        "onnxruntime-cpu int8",
    )
    assert photo["gate_latency_ms"] < photo["latency_ms"]
    assert appliance.get_outcomes() == {"007": "no_referral"}
    before, files = appliance.list_photos(), read_directory_snapshot(appliance.inbox)
    appliance.kill()
    appliance.write_to_inbox("8_L.jpg", make_jpeg("sick"))
    assert appliance.start().wait_for_results(3)[1:] == before
    assert files.items() <= read_directory_snapshot(appliance.inbox).items()
    assert (
        appliance.write_and_wait("8_L.jpg", make_jpeg("blurred"))["status"] == "retake"
    )  # the camera overwrote its last file
    assert "007" not in appliance.read_log()


def test_watcher_slowly_written_files_are_graded_once(appliance):
    appliance.settings = "[inbox]\npatience_seconds = 1.5\n"
    appliance.start()
    files = {
        "1_L.jpg": make_jpeg(),
        "2_L.tif": encode_image(".tif", make_image()),
        "x.dcm": encode_dicom(make_dicom("3")),
        "4_L.png": encode_image(".png", make_image()),
    }
    for fraction in (0, 0.3, 0.6):
        for name, content in files.items():
            appliance.write_to_inbox(name, content[: int(len(content) * fraction)])
        time.sleep(0.3)
    assert {photo["status"] for photo in appliance.wait_for_results(4)} == {"unreadable"}
    for name, content in files.items():
        appliance.write_to_inbox(name, content)
    wait_until(lambda: [photo["status"] for photo in appliance.list_photos()] == ["graded"] * 4)
    assert set(appliance.get_outcomes()) == {"1", "2", "3", "4"}


def test_watcher_renamed_temporary_file_is_one_photo(running_appliance):
    running_appliance.write_to_inbox("5_L.jpg.part", make_jpeg())
    time.sleep(0.5)
    (running_appliance.inbox / "5_L.jpg.part").rename(running_appliance.inbox / "5_L.jpg")
    assert running_appliance.wait_for_results(1)[0]["file"] == "5_L.jpg"


def test_watcher_missing_inbox_alerts_and_recovers(running_appliance):
    running_appliance.write_and_wait("1_L.jpg", make_jpeg())
    moved_inbox = running_appliance.inbox.rename(running_appliance.root / "away")
    wait_until(lambda: "inbox_missing" in running_appliance.get_status()["alerts"])
    assert "cannot be reached" in running_appliance.get().text
    os.utime(moved_inbox / "1_L.jpg", (1, 1))
    (moved_inbox / "2_L.jpg").write_bytes(make_jpeg())
    moved_inbox.rename(running_appliance.inbox)
    wait_until(lambda: running_appliance.get_status()["ok"])
    running_appliance.wait_for_results(2)
    running_appliance.write_and_wait("3_L.jpg", make_jpeg())
    assert sorted(photo["patient"] for photo in running_appliance.wait_for_results(3)) == ["1", "2", "3"]


def test_watcher_same_photo_for_second_patient_raises_question(running_appliance):
    left = make_jpeg()
    first = running_appliance.write_and_wait("A_L.jpg", left)
    running_appliance.write_to_inbox("copies/A_L_2.jpg", left)
    running_appliance.write_and_wait("B_R.jpg", make_jpeg(laterality="right"))
    second = running_appliance.write_and_wait("B_L.jpg", left)
    assert (second["question"], second["duplicate_of"]) == ("duplicate", first["id"])
    assert running_appliance.get_outcomes()["B"] == "incomplete"
    assert "seen before" in running_appliance.get_next_action()


def test_watcher_dicom_and_jpeg_twin_count_once(running_appliance):
    running_appliance.write_and_wait("shot1.jpg", make_jpeg())
    running_appliance.write_to_inbox("shot1.dcm", encode_dicom(make_dicom("T1")))
    wait_until(lambda: running_appliance.list_photos()[0]["patient"] == "T1")
    running_appliance.write_and_wait("shot2.dcm", encode_dicom(make_dicom("T2", kind="sick")))
    running_appliance.write_to_inbox("shot2.jpg", make_jpeg("sick"))
    running_appliance.write_and_wait("T3_R.jpg", make_jpeg(laterality="right"))
    assert [photo["patient"] for photo in running_appliance.wait_for_results(3)] == ["T3", "T2", "T1"]


def test_zip_members_get_session_patient_and_limits_apply(running_appliance):
    session = {
        "Ana_de_Sá_0042_2026-01-02/fop/1.jpg": make_jpeg(),
        "Ana_de_Sá_0042_2026-01-02/fop/2.jpg": make_jpeg(laterality="right"),
        "report.pdf": b"%PDF-",
    }
    running_appliance.write_to_inbox("a.zip", make_zip(session))
    running_appliance.wait_for_results(2)
    assert running_appliance.get_outcomes() == {"0042": "no_referral"}
    assert running_appliance.get("api/visits").json()[0]["day"] == "2026-01-02"
    running_appliance.upload_photo(
        "b.zip", make_zip({"../../9_L.jpg": make_jpeg("sick"), "cut_L.jpg": make_jpeg()[:9000]})
    )
    assert [photo["status"] for photo in running_appliance.wait_for_results(4)[:2]] == ["unreadable", "graded"]
    assert not list(running_appliance.root.parent.glob("9_L.jpg"))
    running_appliance.upload_photo("many.zip", make_zip({f"{index}.jpg": b"" for index in range(5001)}))
    assert running_appliance.wait_for_results(5)[0]["reasons"] == ["too_large"]


def test_watcher_live_photo_is_graded_before_backlog(appliance):
    for index in range(60):
        appliance.write_to_inbox(f"old{index}_L.jpg", make_jpeg())
    appliance.start().write_to_inbox("fresh_L.jpg", make_jpeg("sick"))
    photos = wait_until(
        lambda: (now := appliance.list_photos()) and any(p["patient"] == "fresh" and p["refer"] for p in now) and now
    )
    assert sum(photo["status"] == "graded" for photo in photos) < 50
    appliance.wait_for_results(61)
    assert appliance.get_next_action().startswith("Refer")


def test_ingest_below_free_space_limit_refuses_and_retries_later(appliance):
    appliance.settings = "[disk]\nrefuse_mb = 10_000_000\n"
    appliance.write_to_inbox("1_L.jpg", make_jpeg())
    appliance.start("--dicom-port=0")
    assert appliance.send_dicom(make_dicom()) == 0xA700
    assert "disk is full" in appliance.upload_photo("2_L.jpg", make_jpeg()).text
    assert (appliance.list_photos(), appliance.get_status()["ok"]) == ([], False)
    appliance.stop()
    appliance.settings = "[disk]\nwarn_mb = 10_000_000\n"
    assert appliance.start().wait_for_results(1)[0]["status"] == "graded"
    assert appliance.get_status()["alerts"] == ["disk_low"]


def test_serve_locked_directory_or_used_port_exits_with_error(running_appliance):
    assert (
        "already running"
        in run_cli("serve", "--data", running_appliance.data_directory, "--port=0", exit_code=1).stderr
    )
    port = running_appliance.url.strip("/").rpartition(":")[2]
    assert (
        "cannot be served"
        in run_cli("serve", "--data", running_appliance.root / "other", "--port", port, exit_code=1).stderr
    )
