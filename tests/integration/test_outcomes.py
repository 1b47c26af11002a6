"""Eyes, attempts, clinicians' grades and due dates, and their agreement across page, letter, slip and export."""

import json

import pytest

from eyepost.devices.slip import render_slip
from eyepost.exports.results import export_results
from eyepost.result import LesionAnnotation
from eyepost.rules.review import Review
from eyepost.store import audit
from support.cli import read_csv
from support.station import UNCERTAIN


def export_station(station):
    return export_results(station.data_directory, station.data_directory.parent, None, include_exported=True).directory


def list_fhir_resources(directory, resource_type):
    entries = json.loads((directory / "fhir.json").read_text())["entry"]
    return [entry["resource"] for entry in entries if entry["resource"]["resourceType"] == resource_type]


def test_multiple_fields_never_clears_and_uses_no_attempt(station):
    station.add_photo("A_R.jpg", "right")
    for index in range(3):
        station.add_photo(f"A_L_{index}.jpg", None, None, reasons=("multiple_fields",))
    assert (station.get_outcomes(), station.get_now()[0]) == ([("A", "incomplete")], "Retake the left eye")
    assert "more than one photo" in station.get_text()


@pytest.mark.parametrize("is_pending", [True, False])
def test_move_before_doubt_is_shown_does_not_confirm_eye(station, is_pending):
    station.add_photo("A_L.jpg", "left")
    photo = station.ingest_photo("B_L.jpg")
    if not is_pending:
        station.grade(photo, "left", 0)
    station.service.move_photo(photo.id, "A", "right")
    if is_pending:
        station.grade(photo, "left", 0)
    assert (station.get_outcomes(), station.get_now()[0]) == ([("A", "incomplete")], "Which eye is this?")
    station.service.move_photo(photo.id, "A", "right")
    assert station.get_outcomes() == [("A", "no_referral")]


def test_unreadable_anatomy_asks_for_the_eye(station):
    assert station.add_photo("A_L.jpg", None).pending_confirmation == "eye"


def test_non_fundus_files_use_no_attempt(station):
    for index, (status, reason) in enumerate([("not_fundus", "not_colour"), ("unreadable", "unsupported")] * 3):
        station.add_photo(f"M1_R_{index}.jpg", None, None, status=status, reasons=(reason,))
    station.add_photo("M1_R_visible.jpg", None, None)
    assert station.get_outcomes() == [("M1", "incomplete")]
    assert "Try 2 of 3" in station.get_text()


def test_poor_unnamed_photos_count_for_the_requested_eye_only(station):
    station.scan("A")
    for index in range(3):
        photo = station.add_photo(f"IMG_{index}.jpg", None, None)
    state = station.get_visit(photo).state
    assert (state.right.outcome, state.left.outcome, state.left.failed_attempt_count) == ("ungradable", "incomplete", 0)
    assert "Left eye No photo yet" in station.get_text(f"visits/{photo.visit_id}/letter")
    assert "Photograph the left eye" in station.get_text()


def test_reopened_ungradable_visit_can_finish(station):
    station.scan("A")
    for index in range(6):
        station.add_photo(f"IMG_{index}.jpg", None, None)
    station.scan("A")
    assert "Retake the right eye" in station.get_text()
    for index, (eye, grade) in enumerate([(None, None), ("right", 0), ("left", 0)]):
        assert station.add_photo(f"IMG_1{index}.jpg", eye, grade).pending_confirmation is None
    assert station.get_now() == ("No referral", "A")
    assert [visit.state.outcome for visit in station.slips] == ["ungradable", "no_referral"]


def test_review_ungradable_keeps_referral_even_beside_a_clear_photo(station):
    station.add_visit("A")
    diseased = station.add_photo("A_L_2.jpg", "left", 4)
    station.post(f"photos/{diseased.id}/review", who="Dr 1", grade="ungradable")
    assert station.get_outcomes() == [("A", "ungradable")]
    entries = audit.list_entries(station.repository.db, visit_id=diseased.visit_id)
    assert [(entry.actor, entry.after["outcome"]) for entry in entries] == [
        ("Eyepost", "no_referral"),
        ("Eyepost", "incomplete"),
        ("Eyepost", "refer_urgent"),
        ("Dr 1", "ungradable"),
    ]
    assert "Dr 1 Refer urgently to the eye clinic Refer: an eye" in station.get_text(f"visits/{diseased.visit_id}")


def test_review_records_only_what_the_clinician_assessed(station):
    station.add_photo("A_R.jpg", "right")
    marks = (LesionAnnotation("hard_exudate", 0.5, 0.5, 0.01),)
    reasons = ("retinopathy", "macular_oedema", "other_disease")
    photo = station.add_photo("A_L.jpg", "left", 2, macular_risk=2, marks=marks, aspect=1.0, referral_reasons=reasons)
    letter_path = f"visits/{photo.visit_id}/letter"
    assert "<polygon" in station.get_html(letter_path)
    assert " selected" not in station.get_html(f"photos/{photo.id}")
    form = {"who": "Dr 1", "grade": "0", "macula_in_view": "on"}
    station.post(f"photos/{photo.id}/review", **form, macular_risk="", other_disease="")
    assert station.repository.get_photo(photo.id).review == Review("Dr 1", 0, None, True, None)
    assert station.get_visit(photo).state.referral_reasons == ("macular_oedema", "other_disease")
    assert "<polygon" not in station.get_html(letter_path)
    assert "Grade 0, by Dr 1 The risk of oedema is the model's." in station.get_text(letter_path)
    station.post(f"photos/{photo.id}/review", **form, macular_risk="0", other_disease="false")
    assert station.get_outcomes() == [("A", "no_referral")]


@pytest.mark.parametrize(
    ("right", "left_fields", "expected_days"),
    [
        (0, {"grade": 0}, 365),
        (0, {"grade": 1, "macular_risk": 1}, 91),
        (0, {"grade": 2}, 90),
        (None, {"grade": 0}, 30),
        (None, {"grade": 2}, 30),
        (0, {"grade": 2, "grade_range": (2, 4)}, 30),
    ],
)
def test_due_date_takes_shortest_interval(station, right, left_fields, expected_days):
    for index in range(3):
        station.add_photo(f"A_R_{index}.jpg", "right", right)
    assert station.get_visit(station.add_photo("A_L.jpg", "left", **left_fields)).days_until_due == expected_days


@pytest.mark.parametrize(
    ("fields", "expected_text", "expected_code"),
    [
        ({"grade": 2, "grade_range": (2, 4)}, "Moderate retinopathy or worse", "possible-referable-disease"),
        ({"grade": 0, "grade_range": (0, 1)}, "No referable disease", "no-referable-disease"),
        ({"grade": 0, "refer": True}, "Possible retinopathy: needs a closer look", "possible-referable-disease"),
        ({"grade": 1, "refer": True}, "Possible retinopathy: needs a closer look", "possible-referable-disease"),
        (
            {"grade": 0, "refer": True, "referral_reasons": ("other_disease",)},
            "Possible other eye disease: needs a closer look",
            "possible-referable-disease",
        ),
        ({"grade": 3}, "Severe retinopathy", "LA18646-2"),
    ],
)
def test_eye_result_agrees_on_page_letter_slip_and_exports(station, fields, expected_text, expected_code):
    station.add_photo("A_R.jpg", "right", 1)
    visit = station.get_visit(station.add_photo("A_L.jpg", "left", **fields))
    directory = export_station(station)
    slip_text = render_slip(visit, station.appliance.config).decode("cp850").replace("\n", " ")
    for text in (station.get_text(), station.get_text(f"visits/{visit.id}/letter"), slip_text):
        assert expected_text in text
        assert "No apparent" not in text
    (row,) = read_csv(directory / "visits.csv")
    assert (row["left_result"], row["referral_reasons"]) == (expected_text, " ".join(visit.state.referral_reasons))
    value = list_fhir_resources(directory, "Observation")[1]["valueCodeableConcept"]
    assert (value["coding"][0]["code"], value["text"]) == (expected_code, expected_text)
    assert (expected_text in (directory / "summary.html").read_text()) == (visit.state.outcome != "no_referral")


def test_letter_is_withheld_while_a_question_is_open(station):
    photo = station.add_photo("A_R.jpg", "left", 3)
    assert "Referral letter" not in station.get_text()
    assert "Signature" not in station.get_text(f"visits/{photo.visit_id}/letter")
    assert list_fhir_resources(export_station(station), "DiagnosticReport")[0]["status"] == "preliminary"
    station.service.move_photo(photo.id, "A", "left")
    assert "Reasons: signs of retinopathy." in station.get_text(f"visits/{photo.visit_id}/letter")


def test_uncertain_photo_asks_for_second_then_clears_with_early_recall(station):
    station.scan("A")
    station.add_photo("IMG_1.jpg", "right", 2, **UNCERTAIN)
    assert (station.get_now()[0], station.get_outcomes()) == ("Take one more photo of the right eye", [("A", "refer")])
    assert station.appliance.health.get_lamp_signal()[0] == "retake"
    station.add_photo("IMG_2.jpg", "right")
    assert (station.get_now()[0], station.appliance.health.get_lamp_signal()[0]) == ("Photograph the left eye", "good")
    station.add_photo("IMG_3.jpg", "left")
    text = station.get_text()
    assert "Come back in 6 months" in text
    assert not any(phrase in text for phrase in ("Moderate", "Grade 2"))
    assert "First in line for over-reading" in station.get_text("today")
    assert "Clear 67% 2 Uncertain 33% 1 Refer 0% 0" in station.get_text("figures")
    directory = export_station(station)
    (row,) = read_csv(directory / "visits.csv")
    assert (row["outcome"], row["overread_first"], row["right_grade"]) == ("no_referral", "1", "")
    assert [row["uncertain"] for row in read_csv(directory / "photos.csv")] == ["1", "0", "0"]
    assert "over-reading, cleared after an uncertain photo: 1" in (directory / "summary.html").read_text()
    assert len(station.slips) == 1


@pytest.mark.parametrize("ending", ["finish", "attempts", "next patient"])
def test_uncertain_photo_without_second_ends_in_refer(station, ending):
    station.scan("A")
    station.add_photo("IMG_1.jpg", "right")
    photo = station.add_photo("IMG_2.jpg", "left", 2, **UNCERTAIN)
    assert not station.slips
    if ending == "finish":
        assert "No more photos: refer" in station.get_text()
        station.post(f"visits/{photo.visit_id}/finish")
    elif ending == "attempts":
        for index in range(3):
            station.add_photo(f"IMG_1{index}.jpg", None, None)
    else:
        station.scan("B")
    state = station.get_visit(photo).state
    assert (state.outcome, state.finished) == ("refer", True)
    assert len(station.slips) == (station.get_now()[0] == "Refer to the eye clinic") == (ending != "next patient")


def test_unfinished_visit_is_on_recall_list_until_screened(station):
    station.add_photo("HALF_R.jpg", "right")
    station.advance_clock(48)
    assert "call back: their visit was not finished Patient Outcome Date HALF" in station.get_text("today")
    assert "call back, whose visit was not finished: 1" in (export_station(station) / "summary.html").read_text()
    station.add_visit("half")
    assert "call back" not in station.get_text("today") + (export_station(station) / "summary.html").read_text()


def test_recall_list_longer_than_preview_links_to_all(station):
    for index in range(12):
        station.add_photo(f"P{index}_R.jpg", "right")
    station.advance_clock(48)
    assert "Show all" in station.get_text("today")
    assert station.get_text("today?recalls=all").count("Not finished") == 12
