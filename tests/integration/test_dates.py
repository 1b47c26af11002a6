"""The day of a photo, the camera's clock and the device's."""

import io
from datetime import datetime

import pytest
from PIL import Image

from eyepost.store import audit
from eyepost.store.clock import SystemClock
from support.images import encode_dicom, make_dicom
from support.station import START_TIME

TODAY, OLD_DAY = "2027-03-15", "2026-02-08"
OLD_TIME = datetime.fromisoformat(f"{OLD_DAY} 10:00").timestamp()


def make_exif_image(image_format):
    exif = Image.Exif()
    exif[0x0132] = "2026:02:08 10:00:00"
    Image.new("RGB", (8, 8)).save(buffer := io.BytesIO(), image_format, exif=exif)
    return buffer.getvalue()


def get_days(station):
    return [(visit.day, visit.state.outcome) for visit in reversed(station.repository.list_newest_visits(99))]


def set_clock(station, unix_time, **form):
    return station.post("device/clock", time=datetime.fromtimestamp(unix_time).isoformat(), **form)


@pytest.mark.parametrize(
    ("name", "make_fields"),
    [
        ("007_R.dcm", lambda: {"content": encode_dicom(make_dicom("007", "right", StudyDate="20260208"))}),
        ("007_R.jpg", lambda: {"content": make_exif_image("JPEG")}),
        ("007_R.png", lambda: {"content": make_exif_image("PNG")}),
        ("007_R.tif", lambda: {"content": make_exif_image("TIFF")}),
        ("007_20260208_R.jpg", dict),
        ("007_R.jpg", lambda: {"modified_at": OLD_TIME, "is_backlog": True}),
        ("007_R.jpg", lambda: {"modified_at": OLD_TIME}),
    ],
)
def test_old_photo_and_new_photo_do_not_clear_together(station, name, make_fields):
    old = station.grade(station.ingest_photo(name, **make_fields()), "right", 0)
    new = station.add_photo("007_L.jpg", "left")
    assert get_days(station) == [(OLD_DAY, "incomplete"), (TODAY, "incomplete")]
    assert [photo.to_dict()["acquired_on"] for photo in (old, new)] == [OLD_DAY, None]


@pytest.mark.parametrize("is_backlog", [True, False])
def test_resent_archive_stays_overdue(station, is_backlog):
    for eye in ("right", "left"):
        photo = station.grade(station.ingest_photo(f"007_20260208_{eye}.jpg", is_backlog=is_backlog), eye, 0)
    if not is_backlog:
        assert station.get_now()[0] == "Was this photo taken today?"
        station.post(f"photos/{photo.id}/date", day=OLD_DAY)
    assert (get_days(station), station.get_visit(photo).due_on) == ([(OLD_DAY, "no_referral")], "2027-02-08")
    assert (station.get_now()[0], station.slips) == (f"Old photos, from {OLD_DAY}", [])
    assert "007" in station.get_text("today")


def test_pages_open_question_agree_on_an_urgent_referral(station):
    station.grade(station.ingest_photo("007_20260208_R.jpg"), "right", 3)
    assert "Waiting for your answer" in station.get_text("")
    assert "Not graded" not in station.get_text("")
    assert "Refer to the eye clinic" not in station.get_text("today")


@pytest.mark.parametrize("camera_year", [2000, 2026, 2031])
def test_wrong_camera_clock_asks_once(station, camera_year):
    for eye in ("right", "left"):
        photo = station.add_photo(f"A_{camera_year}0101_{eye}.jpg", eye)
    assert station.get_outcomes() == [("A", "incomplete")]
    station.post(f"photos/{photo.id}/date", on_arrival="")
    assert station.get_now() == ("No referral", "A")
    station.reboot_device(hours_off=24)
    for eye in ("right", "left"):
        station.add_photo(f"B_{camera_year}0102_{eye}.jpg", eye)
    assert get_days(station) == [(TODAY, "no_referral"), ("2027-03-16", "no_referral")]
    assert station.add_photo(f"C_{camera_year - 1}0601_R.jpg", "right").pending_confirmation == "date"


def test_wrong_camera_clock_in_batch_is_corrected_in_one_tap(station):
    for eye in ("right", "left"):
        photo = station.grade(station.ingest_photo(f"A_20200101_{eye}.jpg", is_batch=True), eye, 0)
    assert "Taken today" in station.get_text()
    station.post(f"photos/{photo.id}/date", on_arrival="")
    assert (get_days(station), station.get_now()) == ([(TODAY, "no_referral")], ("No referral", "A"))


def test_old_unnamed_photo_leaves_the_active_patient(station):
    station.scan("A")
    photo = station.add_photo("IMG_1.jpg", "right", content=make_exif_image("JPEG"))
    assert photo.pending_confirmation == "date"
    assert station.post(f"photos/{photo.id}/date", day="2030-01-01").status_code == 422
    station.post(f"photos/{photo.id}/date", day=OLD_DAY)
    assert (station.get_outcomes(), station.get_now()) == ([], ("Whose photo is this?", None))


def test_visit_across_midnight_stays_one(station):
    station.advance_clock(14.99)
    station.add_photo("A_20270315_R.jpg", "right")
    station.advance_clock(0.02)
    station.add_photo("A_20270316_L.jpg", "left")
    assert get_days(station) == [(TODAY, "no_referral")]


def test_set_clock_redates_records_since_boot(station):
    earlier = station.add_photo("OLD_R.jpg", "right")
    station.reboot_device(hours_off=24, clock_reads=86400.0)
    urgent = station.add_photo("A_R.jpg", "right", 4)
    dated = station.add_photo("B_20270316_R.jpg", "right")
    assert (station.get_visit(urgent).due_on, dated.pending_confirmation) == (None, "date")
    set_clock(station, station.system_clock.true_time)
    visit = station.get_visit(urgent)
    assert (visit.day, visit.due_on, station.get_visit(earlier).day) == ("2027-03-16", "2027-04-15", TODAY)
    assert station.repository.get_photo(urgent.id).to_dict()["received_at"].startswith("2027-03-16T09:00")
    assert station.repository.get_photo(dated.id).pending_confirmation is None
    assert "Refer urgently" in station.get_text("today")
    assert {entry.recorded_at.year for entry in audit.list_entries(station.repository.db, visit_id=visit.id)} == {2027}


def test_network_time_redates_records_since_boot(station):
    station.reboot_device(clock_reads=86400.0)
    urgent = station.add_photo("A_R.jpg", "right", 4)
    station.system_clock.error_seconds, station.system_clock.is_synchronized = 0, True
    station.advance_clock(0.1)
    station.appliance.health.check_health()
    assert station.get_visit(urgent).due_on == "2027-04-14"


@pytest.mark.parametrize(
    ("hours_off", "expected"),
    [(0, [(TODAY, "no_referral")]), (72, [(TODAY, "incomplete"), ("2027-03-18", "incomplete")])],
)
def test_stale_clock_is_queried_and_joins_no_visit_until_confirmed(station, hours_off, expected):
    station.add_photo("A_R.jpg", "right")
    assert "Is today" not in station.get_text()
    station.reboot_device(hours_off, clock_reads=station.system_clock.true_time)
    station.add_photo("A_L.jpg", "left")
    assert f"Is today {TODAY}?" in station.get_text()
    assert get_days(station) == [(TODAY, "incomplete")] * 2
    if hours_off:
        set_clock(station, station.system_clock.true_time)
    else:
        station.post("device/clock/confirm", day=TODAY)
    assert get_days(station) == expected
    station.restart_daemon()
    assert "Is today" not in station.get_text()


def test_set_clock_years_ahead_needs_confirmation(station):
    station.add_visit("A")
    mistyped = datetime(2072, 3, 15, 9).timestamp()
    assert "Check the year" in set_clock(station, mistyped).text
    assert station.appliance.clock.get_timestamp().day == TODAY
    set_clock(station, mistyped, confirmed="")
    assert station.appliance.clock.get_timestamp().day == "2072-03-15"
    set_clock(station, START_TIME)
    assert get_days(station) == [(TODAY, "no_referral")]


def test_system_clock_years_ahead_is_queried(station):
    station.add_visit("A")
    station.reboot_device(hours_off=24 * 365 * 9)
    station.add_visit("B")
    assert "Is today 2036" in station.get_text()


def test_has_time_source_needs_running_rtc_or_network_time(tmp_path):
    system = SystemClock(tmp_path)
    (rtc_path := tmp_path / "sys/class/rtc/rtc0/since_epoch").parent.mkdir(parents=True)
    rtc_path.write_text(f"{int(system.get_unix_time())}\n")
    assert system.has_time_source()
    rtc_path.write_text("42\n")
    assert not system.has_time_source()
    (marker := tmp_path / "run/systemd/timesync/synchronized").parent.mkdir(parents=True)
    marker.touch()
    assert system.has_time_source()


def test_earlier_visits_are_ordered_by_day(station):
    today = station.add_photo("A_R.jpg", "right")
    for day in ("20250101", "20260101"):
        old = station.grade(station.ingest_photo(f"A_{day}_R.jpg", is_backlog=True), "right", 0)
    assert "2026-01-01 A Not finished 2025-01-01" in station.get_text(f"visits/{today.visit_id}")
    assert TODAY not in station.get_text(f"visits/{old.visit_id}").partition("Earlier visits")[2]
