import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from eyepost.result import EYES, Result
from eyepost.rules.visit import OUTCOMES, REFERRAL_OUTCOMES, Finding, compute_visit_state, make_finding


def make_graded(eye, grade, risk=0, macula=True, is_unresolved=False, margin=-2.0):
    refer = grade >= 2 or risk == 2
    return Finding(eye, refer, grade, risk, macula, is_unresolved, referral_margin=5.0 if refer else margin)


def make_uncertain(eye, margin=1.0, macula=True, is_unresolved=False):
    finding = Finding(eye, True, 2, 0, macula, is_unresolved, referral_reasons=("retinopathy",))
    return replace(finding, uncertain=True, referral_margin=margin)


eyes = st.sampled_from([*EYES, None])
failures = st.builds(Finding, eye=eyes, is_unresolved=st.booleans())
gradings = st.builds(make_graded, eyes, st.integers(0, 4), st.integers(0, 2), st.booleans(), st.booleans())
uncertainties = st.builds(make_uncertain, eyes, st.floats(0, 4), st.booleans(), st.booleans())
visits = st.lists(gradings | failures | uncertainties, max_size=7)
RIGHT_CLEAR = make_graded("right", 0)


def get_outcome(*findings):
    return compute_visit_state(findings, 3).outcome


@pytest.mark.parametrize(
    ("findings", "expected"),
    [
        ([], "incomplete"),
        ([RIGHT_CLEAR], "incomplete"),
        ([RIGHT_CLEAR, make_graded("left", 1, risk=1)], "no_referral"),
        ([make_graded("right", 2)], "refer"),
        ([make_graded("right", 3)], "refer_urgent"),
        ([make_graded("right", 1, risk=2)], "refer_urgent"),
        ([RIGHT_CLEAR, make_graded("left", 0), make_graded("left", 2, macula=False)], "refer"),
        ([RIGHT_CLEAR, make_graded("left", 0, macula=False)], "incomplete"),
        ([RIGHT_CLEAR, *[Finding("left")] * 2], "incomplete"),
        ([RIGHT_CLEAR, *[Finding("left")] * 3], "ungradable"),
        ([RIGHT_CLEAR, *[Finding("right")] * 3], "incomplete"),
        ([RIGHT_CLEAR, *[Finding(None)] * 3], "incomplete"),
        ([RIGHT_CLEAR, *[Finding("left")] * 3, make_graded("left", 0)], "no_referral"),
        ([make_graded("right", 2), *[Finding("left")] * 3], "refer"),
        ([RIGHT_CLEAR, make_graded("left", 0), Finding(is_unresolved=True)], "incomplete"),
        ([make_graded(None, 2, is_unresolved=True)], "refer"),
    ],
)
def test_compute_visit_state_examples_give_expected_outcome(findings, expected):
    assert get_outcome(*findings) == expected


@pytest.mark.parametrize(
    ("others", "expected_outcome", "expected_needs_photo"),
    [
        ([], "refer", True),
        ([Finding("left")] * 2, "refer", True),
        ([Finding("left")] * 3, "refer", False),
        ([make_graded("left", 0)], "no_referral", False),
        ([make_graded("left", 0, macula=False)], "no_referral", False),
        ([make_graded("left", 0, margin=-1.0)], "refer", False),
        ([make_graded("left", 0, is_unresolved=True)], "refer", True),
        ([make_uncertain("left")], "refer", False),
        ([make_graded("left", 2), make_graded("left", 0, margin=-30.0)], "refer", False),
    ],
)
def test_compute_visit_state_uncertain_photo_is_decided_by_mean(others, expected_outcome, expected_needs_photo):
    state = compute_visit_state([RIGHT_CLEAR, make_uncertain("left"), *others], 3)
    assert (state.outcome, state.left.needs_photo) == (expected_outcome, expected_needs_photo)
    assert state.overread_first == (expected_outcome == "no_referral")
    assert state.referral_reasons == (("retinopathy",) if expected_outcome == "refer" else ())


def test_compute_visit_state_low_mean_without_macula_view_still_refers():
    findings = [RIGHT_CLEAR, make_uncertain("left", macula=False), make_graded("left", 0, macula=False)]
    state = compute_visit_state(findings, 3)
    assert (state.outcome, state.get_requested_eye()) == ("refer", "left")


def test_compute_visit_state_closed_with_uncertain_photo_finishes_as_refer():
    state = compute_visit_state([RIGHT_CLEAR, make_uncertain("left")], 3, is_closed=True)
    assert (state.outcome, state.finished) == ("refer", True)


@pytest.mark.parametrize(
    ("status", "reason", "expected"),
    [
        ("retake", "blurred", "ungradable"),
        ("retake", "multiple_fields", "incomplete"),
        ("not_fundus", "not_colour", "incomplete"),
        ("unreadable", "unsupported", "incomplete"),
    ],
)
def test_make_finding_only_poor_fundus_photos_use_attempts(status, reason, expected):
    finding = make_finding(Result(file="", status=status, reasons=(reason,)), requested_eye="left")
    state = compute_visit_state([finding] * 3, 3)
    assert (state.left.outcome, state.right.outcome) == (expected, "incomplete")


@given(visits, st.randoms())
def test_compute_visit_state_any_order_gives_same_state(findings, random):
    assert compute_visit_state(random.sample(findings, len(findings)), 3) == compute_visit_state(findings, 3)


@given(visits, gradings, st.integers(0, 4), st.integers(0, 2))
def test_compute_visit_state_worse_photo_never_gives_milder_outcome(others, photo, grade, risk):
    worse = make_graded(
        photo.eye, max(grade, photo.grade), max(risk, photo.macular_risk), photo.macula_in_view, photo.is_unresolved
    )
    assert OUTCOMES.index(get_outcome(*others, worse)) >= OUTCOMES.index(get_outcome(*others, photo))


@given(visits)
def test_compute_visit_state_cleared_eye_has_macula_view_and_no_referable_grade(findings):
    state = compute_visit_state(findings, 3)
    for eye in EYES:
        if "no_referral" in (state.outcome, state.get_eye_state(eye).outcome):
            graded = [f for f in findings if f.eye == eye and f.grade is not None and not f.is_unresolved]
            assert any(finding.macula_in_view for finding in graded)
            assert state.get_eye_state(eye).grade_range[1] < 2


@given(visits, gradings)
def test_compute_visit_state_confident_referral_always_refers(others, photo):
    assert get_outcome(*others, replace(photo, refer=True)) in REFERRAL_OUTCOMES
