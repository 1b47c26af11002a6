"""Which visit a file joins when it appears slowly, late or in bulk, through the real daemon."""

import os
import time

import pytest

from support.images import make_jpeg
from support.polling import wait_until


@pytest.mark.parametrize("file_events", ["true", "false"])
def test_file_started_before_scan_never_joins_next_patient(appliance, file_events):
    appliance.settings = f"[inbox]\nfile_events = {file_events}\npatience_seconds = 1\n"
    appliance.start().post("visits", patient="A")
    contents = {"IMG_1.jpg": make_jpeg(laterality="right"), "IMG_2.jpg.part": make_jpeg()}
    for name, content in contents.items():
        appliance.write_to_inbox(name, content[:9000])
    appliance.wait_for_results(2)  # both are recorded as cut off
    appliance.post("visits", patient="B")
    appliance.write_to_inbox("IMG_1.jpg", contents["IMG_1.jpg"])
    appliance.write_to_inbox("IMG_2.jpg.part", contents["IMG_2.jpg.part"])
    (appliance.inbox / "IMG_2.jpg.part").rename(appliance.inbox / "IMG_2.jpg")
    graded = wait_until(
        lambda: len(photos := [p for p in appliance.list_photos() if p["status"] == "graded"]) == 2 and photos
    )
    assert {(photo["patient"], photo["question"]) for photo in graded} == {("A", "same_patient")}
    assert appliance.get_outcomes() == {"A": "incomplete", "B": "incomplete"}
    assert appliance.write_and_wait("IMG_3.jpg", make_jpeg())["patient"] == "B"


def test_returning_inbox_replaces_clear_verdict_with_newest_patient(running_appliance):
    running_appliance.post("visits", patient="WELL")
    for index, laterality in enumerate(("right", "left")):
        running_appliance.write_and_wait(f"IMG_{index}.jpg", make_jpeg(laterality=laterality))
    assert running_appliance.get_next_action() == "No referral"
    moved_inbox = running_appliance.inbox.rename(running_appliance.root / "away")
    wait_until(lambda: "inbox_missing" in running_appliance.get_status()["alerts"])
    for age, name, content in (
        (20, "Z_R.jpg", make_jpeg(laterality="right")),
        (10, "Z_L.jpg", make_jpeg()),
        (0, "ILL_L.jpg", make_jpeg("sick")),
    ):
        (moved_inbox / name).write_bytes(content)
        os.utime(moved_inbox / name, (time.time() - age,) * 2)
    moved_inbox.rename(running_appliance.inbox)
    running_appliance.wait_for_results(5)
    assert running_appliance.get_next_action().startswith("Refer")


def test_bulk_copy_does_not_join_active_visit(running_appliance):
    running_appliance.post("visits", patient="A")
    (card := running_appliance.root / "DCIM").mkdir()
    for index in range(12):
        (card / f"IMG_{index}.jpg").write_bytes(make_jpeg(laterality=("right", "left")[index % 2]))
    card.rename(running_appliance.inbox / "DCIM")
    assert any(photo["question"] for photo in running_appliance.wait_for_results(12))
    assert running_appliance.get_outcomes().get("A") != "no_referral"
