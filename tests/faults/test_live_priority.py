"""A live photo is graded while batch work is unfinished, and the daemon decodes no pixels."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from eyepost.imaging import samples
from eyepost.workflow.live_priority import LivePriority
from support.images import encode_dicom, make_dicom, make_image, make_jpeg, make_zip
from support.polling import wait_until

BATCH_COUNT = 4999 if os.environ.get("EYEPOST_CAMPAIGN") else 400


def find_photo(appliance, patient_id):
    return next((photo for photo in appliance.list_photos() if photo["patient"] == patient_id), {})


@pytest.mark.parametrize("route", ["inbox ZIP", "uploaded ZIP", "bulk copy"])
def test_live_photo_during_batch_is_graded_first_and_joins_active_visit(running_appliance, route):
    appliance = running_appliance
    content = samples.encode_jpeg(samples.place_in_frame(make_image(), 0.3))  # 4,999 must fit the ZIP size limit
    files = {f"old{index}_L.jpg": content + b"%d" % index for index in range(BATCH_COUNT)}
    with ThreadPoolExecutor(1) as executor:
        if route == "bulk copy":
            (card := appliance.root / "card").mkdir()
            for name, file_content in files.items():
                (card / name).write_bytes(file_content)
            card.rename(appliance.inbox / "card")
        elif route == "inbox ZIP":
            appliance.write_to_inbox("batch.zip", make_zip(files))
        else:
            upload = executor.submit(appliance.upload_photo, "batch.zip", make_zip(files))
        wait_until(lambda: appliance.get_status()["photos"] > (BATCH_COUNT - 1 if route == "bulk copy" else 10), 120)
        if route == "bulk copy":
            time.sleep(2)  # a file that follows a bulk copy sooner is taken for part of it
        appliance.post("visits", patient="LIVE")
        before = appliance.get_status()
        appliance.write_to_inbox("IMG_1.jpg", make_jpeg("sick"))
        wait_until(lambda: find_photo(appliance, "LIVE").get("refer"))
        after = appliance.get_status()
        assert after["pending"] or after["photos"] <= BATCH_COUNT
        assert (after["photos"] - after["pending"]) - (before["photos"] - before["pending"]) < 20
        assert after["ok"]
        wait_until(lambda: appliance.get_status()["photos"] == BATCH_COUNT + 1, 240)
        assert route != "uploaded ZIP" or upload.result().ok
    assert appliance.get_next_action().startswith("Refer")


def test_zip_interrupted_by_kill_is_completed_without_duplicates(running_appliance):
    content = make_jpeg()
    running_appliance.write_to_inbox(
        "a.zip", make_zip({f"{index}_L.jpg": content + b"%d" % index for index in range(200)})
    )
    wait_until(lambda: running_appliance.get_status()["photos"] > 5)
    running_appliance.kill()
    running_appliance.start()
    wait_until(lambda: len({photo["patient"] for photo in running_appliance.list_photos()}) == 200, 60)
    assert running_appliance.get_status()["photos"] == 200


def test_twin_comparison_hung_does_not_block_live_photo(running_appliance):
    appliance = running_appliance
    appliance.write_and_wait("shot1.jpg", make_jpeg())
    appliance.write_to_inbox("shot1.dcm", encode_dicom(make_dicom("T1")))
    wait_until(lambda: find_photo(appliance, "T1"))
    (worker,) = (
        child for child in psutil.Process(appliance.process.pid).children() if "function" in child.cmdline()[-2]
    )
    appliance.write_and_wait("shot2.jpg", make_jpeg("sick"))
    worker.send_signal(signal.SIGSTOP)
    try:
        appliance.write_to_inbox("shot2.dcm", encode_dicom(make_dicom("T2", kind="sick")))
        assert appliance.write_and_wait("LIVE_R.jpg", make_jpeg(laterality="right"))["patient"] == "LIVE"
    finally:
        worker.send_signal(signal.SIGCONT)
    wait_until(lambda: find_photo(appliance, "T2"))
    assert appliance.get_status()["photos"] == 3
    appliance.process.kill()
    appliance.process.wait()
    wait_until(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)


def test_daemon_previews_and_twins_decode_only_in_workers(appliance):
    (appliance.root / "sitecustomize.py").write_text(
        "import sys\n"
        "if 'serve' in sys.orig_argv:\n"
        "    from eyepost.imaging import decode\n"
        "    decode.decode_image = None\n"
    )
    appliance.env = {"PYTHONPATH": os.pathsep.join(filter(None, [str(appliance.root), os.environ.get("PYTHONPATH")]))}
    photo = appliance.start().write_and_wait("shot.jpg", make_jpeg())
    appliance.write_to_inbox("shot.dcm", encode_dicom(make_dicom("T1")))
    assert wait_until(lambda: find_photo(appliance, "T1"))["id"] == photo["id"]
    assert appliance.get(f"photos/{photo['id']}/preview.jpg").content.startswith(b"\xff\xd8")


def test_get_next_photo_id_prefers_sender_with_shortest_queue():
    priority = LivePriority()
    for photo_id, sender in enumerate(("archive", "camera", "archive", "archive")):
        priority.enqueue_photo(photo_id, sender)
    order = []
    while (photo_id := priority.get_next_photo_id()) is not None:
        order.append(photo_id)
        priority.remove_photo(photo_id)
    assert order == [1, 3, 2, 0]
