"""Visits, in the store and through the daemon."""

import pytest

from eyepost.rules.review import Review
from eyepost.store import audit
from support.images import make_jpeg
from support.stores import add_photo, add_visit, create_store, make_service, make_timestamp


@pytest.fixture
def repository(tmp_path):
    return create_store(tmp_path / "data")


def list_outcomes(repository):
    return [(visit.patient, visit.state.outcome) for visit in reversed(repository.list_newest_visits(99))]


@pytest.mark.parametrize(
    ("later", "is_same_visit"),
    [
        (make_timestamp(11), True),
        (make_timestamp(13), False),
        (make_timestamp(2, daemon_run_id="second"), True),
        (make_timestamp(24, daemon_run_id="second"), False),
        (make_timestamp(0, daemon_run_id="second", clock_valid=False), False),
    ],
    ids=["same day", "next day", "after a restart", "restart next day", "restart with a lost clock"],
)
def test_find_visit_photos_far_apart_are_separate_visits(repository, later, is_same_visit):
    add_photo(repository, "7", "right", 0)
    add_photo(repository, "7", "left", 0, later)
    assert list_outcomes(repository) == ([("7", "no_referral")] if is_same_visit else [("7", "incomplete")] * 2)


def test_move_photo_recomputes_both_visits_and_is_audited(repository):
    _, diseased = add_visit(repository, "A", 0, 3)
    add_visit(repository, "B", 0, 0)
    make_service(repository, make_timestamp(30)).move_photo(diseased.id, "B", "left", "nurse")
    assert list_outcomes(repository) == [("A", "incomplete"), ("B", "refer_urgent")]
    (entry,) = audit.list_entries(repository.db, diseased.id)
    assert entry[2:] == ("nurse", {"patient": "A", "eye": "left"}, {"patient": "B", "eye": "left"})


def test_review_photo_replaces_the_grade_and_keeps_the_models(repository):
    right, left = add_visit(repository, "A", 0, None)
    service = make_service(repository)
    service.review_photo(left.id, Review("Dr 1", 1, 0, True))
    assert list_outcomes(repository) == [("A", "no_referral")]
    assert service.review_photo(right.id, Review("Dr 1", 2, 0, True)).result.grade == 0
    assert list_outcomes(repository) == [("A", "refer")]
    service.review_photo(right.id, Review("Dr 2"))
    assert list_outcomes(repository) == [("A", "ungradable")]
    assert len(audit.list_entries(repository.db, right.id)) == 2


def test_visit_three_failed_attempts_is_ungradable_and_settings_apply(appliance):
    appliance.settings = "[visits]\nrecall_months = 24\n[inbox]\nname_pattern = 'p(?P<patient>\\d+)(?P<eye>[rl]).*'\n"
    appliance.start().write_and_wait("p01r.jpg", make_jpeg(laterality="right"))
    assert appliance.get_next_action() == "Photograph the left eye"
    for attempt, cause in enumerate(("blurred", "dark", "hazy")):
        assert appliance.get_outcomes() == {"01": "incomplete"}
        appliance.write_and_wait(f"p01l{attempt}.jpg", make_jpeg(cause))
    assert appliance.get_outcomes() == {"01": "ungradable"}
    assert appliance.get_next_action().startswith("Refer")
    appliance.write_and_wait("p01l9.jpg", make_jpeg())
    assert "Come back in 24 months" in appliance.get().text


def test_active_visit_takes_unnamed_photos_until_finished_then_asks(running_appliance):
    running_appliance.post("visits", patient=" 007 ")
    assert running_appliance.get_outcomes() == {"007": "incomplete"}
    photos = [
        running_appliance.write_and_wait(f"IMG_{n}.jpg", make_jpeg(laterality=laterality))
        for n, laterality in enumerate(("right", "left", "left"))
    ]
    assert [(photo["patient"], photo["question"]) for photo in photos] == [
        ("007", None),
        ("007", None),
        ("007", "same_patient"),
    ]
    running_appliance.post("visits", patient="008")
    running_appliance.write_and_wait("009_L.jpg", make_jpeg())
    photo = running_appliance.write_and_wait("IMG_9.jpg", make_jpeg())
    assert (photo["patient"], photo["question"], running_appliance.get_next_action()) == (
        "009",
        "same_patient",
        "Is this still 009?",
    )


def test_visit_laterality_mismatch_raises_question_and_stays_incomplete(running_appliance):
    running_appliance.write_and_wait("1_L.jpg", make_jpeg())
    photo = running_appliance.write_and_wait("1_R.jpg", make_jpeg())
    assert (running_appliance.get_outcomes(), running_appliance.get_next_action()) == (
        {"1": "incomplete"},
        "Which eye is this?",
    )
    assert running_appliance.post(f"photos/{photo['id']}/move", patient="1").status_code == 422
    running_appliance.post(f"photos/{photo['id']}/move", patient="1", eye="left")
    assert running_appliance.get_next_action() == "Photograph the right eye"
