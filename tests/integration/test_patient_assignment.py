"""Whose photo it is, and whom the Now page names."""

import pytest
from pydicom.encaps import get_frame

from eyepost.rules.review import Review
from eyepost.store import audit
from support.images import encode_dicom, make_dicom, make_zip
from support.station import make_content


def make_dicom_with_raw_id(raw_id):
    dataset = make_dicom("#" * len(raw_id))
    del dataset.SpecificCharacterSet
    return encode_dicom(dataset).replace(b"#" * len(raw_id), raw_id, 1)


@pytest.mark.parametrize(
    ("name", "make_file"),
    [
        ("HOSP12.jpg", make_content),
        ("smith_r_0042_OD.jpg", make_content),
        ("HOSP12/IMG_0001.jpg", make_content),
        ("1.2.3.4.5.dcm", lambda: encode_dicom(make_dicom("2027\\15"))),
        ("1.2.3.4.5.dcm", lambda: encode_dicom(make_dicom("", PatientName="Some^Body"))),
        ("1.2.3.4.5.dcm", lambda: make_dicom_with_raw_id("Ñandú1".encode())),
        ("1.2.3.4.5.dcm", lambda: make_dicom_with_raw_id("สมชายก".encode())),
    ],
)
def test_ingest_unusable_id_does_not_join_active_visit(station, name, make_file):
    station.scan("A")
    photo = station.add_photo(name, "left", content=make_file())
    assert (photo.patient, photo.pending_confirmation) == (None, "patient")
    assert station.get_now() == ("Whose photo is this?", None)


def test_ingest_unusable_name_equal_to_active_id_joins(station):
    station.scan("hosp12")
    photo = station.add_photo("HOSP12.jpg", "left")
    assert (photo.patient, photo.pending_confirmation) == ("hosp12", None)


def test_move_suggested_patient_takes_one_tap_and_resumes_visit(station):
    station.scan("A")
    photo = station.add_photo("x7731.jpg", "right")
    assert "It is A" in station.get_text()
    station.post(f"photos/{photo.id}/move", suggested_patient="A", patient="", eye="right")
    station.add_photo("IMG_2.jpg", "left")
    assert station.get_now() == ("No referral", "A")


@pytest.mark.parametrize("is_zip", [True, False])
def test_upload_of_several_unnamed_photos_does_not_join_active_visit(station, is_zip):
    station.scan("A")
    files = {"IMG_1.jpg": make_content(), "IMG_2.jpg": make_content()}
    station.upload({"card.zip": make_zip(files)} if is_zip else files)
    assert [photo.patient for photo in station.repository.list_newest_photos(9)] == [None, None]


def test_ingest_records_patient_source(station):
    station.scan("A")
    unnamed, named = station.add_photo("IMG_1.jpg", "right"), station.add_photo("B_R.jpg", "right")
    tagged = station.add_photo("x.dcm", "left", content=encode_dicom(make_dicom("C")))
    moved = station.service.move_photo(named.id, "D", "right")
    sources = [photo.to_dict()["patient_source"] for photo in (unnamed, named, tagged, moved)]
    assert sources == ["active_visit", "filename", "dicom_tag", "operator"]


@pytest.mark.parametrize("tag", ["PatientName", "PatientBirthDate", "IssuerOfPatientID"])
def test_ingest_same_id_with_other_demographics_holds_clearance(station, tag):
    station.add_photo("1.dcm", "right", content=encode_dicom(make_dicom("D1", "right", **{tag: "19600101"})))
    second = station.add_photo("2.dcm", "left", content=encode_dicom(make_dicom("D1", **{tag: "19750505"})))
    assert (second.pending_confirmation, station.get_outcomes()) == ("identity", [("D1", "incomplete")])
    assert "This photo names: 19750505. Earlier photos name: 19600101." in station.get_text()
    station.service.move_photo(second.id, "D1", "left")
    assert station.get_outcomes() == [("D1", "no_referral")]


def test_ingest_same_name_in_other_case_or_order_asks_nothing(station):
    for eye, name in (("right", "Peña^Ana"), ("left", "ANA PEÑA")):
        station.add_photo(f"{eye}.dcm", eye, content=encode_dicom(make_dicom("D1", eye, PatientName=name)))
    assert station.get_outcomes() == [("D1", "no_referral")]


def test_move_latest_photo_makes_corrected_patient_active(station):
    station.scan("WRONG1")
    station.service.move_photo(station.add_photo("IMG_1.jpg", "right").id, "RIGHT1", "right")
    assert station.get_now() == ("Photograph the left eye", "RIGHT1")
    station.add_photo("IMG_2.jpg", "left")
    assert station.get_outcomes() == [("RIGHT1", "no_referral")]


def test_move_to_nobody_keeps_now_and_next_photo_in_agreement(station):
    station.scan("A")
    station.service.move_photo(station.add_photo("IMG_1.jpg", "right").id, None, None)
    assert station.get_now() == ("Photograph the right eye", "A")
    assert station.add_photo("IMG_2.jpg", "right").patient == "A"


@pytest.mark.parametrize(("owner", "other"), [("A", "B"), ("B", "A")])
def test_move_duplicate_counts_for_one_patient(station, owner, other):
    content = make_content()
    for patient in "AB":
        station.add_photo(f"{patient}_R.jpg", "right")
        copy = station.add_photo(f"{patient}_L.jpg", "left", content=content)
    station.service.move_photo(copy.id, owner, "left")
    assert dict(station.get_outcomes()) == {owner: "no_referral", other: "incomplete"}
    assert (station.get_now()[1], station.repository.count_unconfirmed_photos()) == ("B", 0)


def test_move_duplicate_keeps_original_day_and_review(station):
    original = station.add_photo("A_L.jpg", "left", content=(content := make_content()))
    station.service.review_photo(original.id, Review("Dr 1", 4, 0, True))
    station.advance_clock(400 * 24)
    copy = station.service.move_photo(station.add_photo("B_L.jpg", "left", content=content).id, "B", "left")
    assert (station.get_outcomes(), station.get_visit(copy).day) == ([("B", "refer_urgent")], "2027-03-15")


def test_move_with_stale_revision_is_refused(station):
    photo = station.add_photo("IMG_1.jpg", "left")
    assert f'name="revision" value="{photo.revision}"' in station.get_html()
    first, second = (
        station.post(f"photos/{photo.id}/move", patient=patient, eye="left", revision=photo.revision)
        for patient in "AB"
    )
    assert (first.status_code, second.status_code, station.get_outcomes()) == (303, 422, [("A", "incomplete")])
    assert "changed after the page was shown" in second.text


def test_patient_ids_ignore_case_and_keep_leading_zeros(station):
    for name, eye in (("ab12", "right"), ("AB12", "left"), ("007", "right"), ("7", "left"), ("Ñandú", "left")):
        station.add_photo(f"{name}_{eye}.jpg", eye)
    assert station.get_outcomes()[:3] == [("ab12", "no_referral"), ("007", "incomplete"), ("7", "incomplete")]
    assert [visit.patient for visit in station.repository.search_visits("ñandú", 9)] == ["Ñandú"]
    assert not station.repository.search_visits("%", 9)


def test_ingest_day_first_names_and_report_make_one_patient(station):
    station.add_photo("0712_DEMO_ANA_15032027_085500_Color_R_001.jpg", "right")
    station.add_photo("0712_DEMO_ANA_15032027_085610_Color_L_001.jpg", "left")
    report_name = "0712_DEMO_ANA_15032027_085700_OCTReport_L_001.jpg"
    station.add_photo(report_name, None, None, status="not_fundus", reasons=("no_field",))
    assert (station.get_outcomes(), len(station.slips)) == ([("0712_DEMO_ANA", "no_referral")], 1)


def test_ingest_dicom_twin_claims_jpeg_from_previous_patient(station):
    station.add_visit("A")
    dataset = make_dicom("B")
    jpeg_twin = station.add_photo("IMG_7.jpg", "left", content=get_frame(dataset.PixelData, 0, number_of_frames=1))
    station.ingest_photo("IMG_7.dcm", encode_dicom(dataset))
    assert station.get_outcomes() == [("A", "no_referral"), ("B", "incomplete")]
    (entry,) = audit.list_entries(station.repository.db, jpeg_twin.id)
    assert (entry.actor, entry.after["patient"], station.get_now()[1]) == ("Eyepost", "B", "B")


@pytest.mark.parametrize(("answer", "expected"), [("yes", "refer_urgent"), ("no", "no_referral")])
def test_photo_after_finished_visit_asks_and_holds_clearance(station, answer, expected):
    station.scan("F1")
    for index, eye in enumerate(("right", "left")):
        station.add_photo(f"IMG_{index}.jpg", eye)
    assert station.get_now() == ("No referral", "F1")
    later = station.add_photo("IMG_3.jpg", "left", 3)
    assert station.get_now() == ("Is this still F1?", "F1")
    assert station.get_outcomes() != [("F1", "no_referral")]
    station.post(f"photos/{later.id}/same-patient", answer=answer)
    assert station.get_outcomes() == [("F1", expected)]
    assert station.repository.get_photo(later.id).pending_confirmation == (None if answer == "yes" else "patient")
    assert [slip.state.outcome for slip in station.slips] == list(dict.fromkeys(["no_referral", expected]))


@pytest.mark.parametrize("interruption", ["restart", "timeout", "other patient"])
def test_now_inactive_visit_asks_for_no_eye(station, interruption):
    station.scan("A")
    photo = station.add_photo("IMG_1.jpg", "right")
    {
        "restart": station.restart_daemon,
        "timeout": lambda: station.advance_clock(0.5),
        "other patient": lambda: station.scan("B"),
    }[interruption]()
    assert station.get_now()[1] != "A"
    assert "Photograph the left eye" not in station.get_text(f"visits/{photo.visit_id}")
    assert station.add_photo("IMG_2.jpg", "left").patient != "A"


def test_backlog_replaces_clear_verdict_of_rescanned_patient(station):
    station.add_visit("A")
    station.scan("A")
    station.grade(station.ingest_photo("B_L.jpg", is_backlog=True), "left", 2)
    assert station.get_now() == ("Refer to the eye clinic", "B")


def test_backlog_does_not_replace_scanned_patient(station):
    station.scan("A")
    station.grade(station.ingest_photo("OLD_L.jpg", is_backlog=True), "left", 0)
    assert station.get_now() == ("Photograph the right eye", "A")
