import pytest
from hypothesis import given
from hypothesis import strategies as st

from eyepost.output_schema import GRADER_SCORES
from eyepost.rules.photo import GateResult, classify_anatomy, grade_photo, is_grade_accepted
from eyepost.rules.thresholds import Thresholds

logits = st.fixed_dictionaries(dict.fromkeys(GRADER_SCORES, st.floats(-30, 30)))


@given(logits, st.floats(0, 10), st.floats(0.01, 0.99))
def test_grade_photo_is_monotonic_in_logits(scores, increase, referral_threshold):
    thresholds = Thresholds(referral_threshold=referral_threshold)
    low, high = (
        grade_photo({name: value + shift for name, value in scores.items()}, thresholds) for shift in (0, increase)
    )
    assert all(getattr(high, name) >= getattr(low, name) for name in ("grade", "p_referable", "refer", "macular_risk"))
    assert low.refer or (low.grade < 2 and low.macular_risk < 2)


@given(logits, st.floats(0, 1), st.booleans())
def test_is_grade_accepted_failed_gate_never_clears(scores, gradeability, is_borderline):
    grade_result = grade_photo(scores, Thresholds())
    if is_grade_accepted(GateResult("retake", ("dark",), gradeability, is_borderline), grade_result, Thresholds()):
        assert is_borderline
        assert grade_result.refer


@pytest.mark.parametrize(("logit", "expected"), [(-4, False), (-0.5, False), (3, True)])
def test_is_grade_accepted_borderline_photo_needs_confident_referral(logit, expected):
    thresholds = Thresholds(referral_threshold=0.1, override_probability=0.2, confident=0.6)
    grade_result = grade_photo({"over_0": logit, "over_1": logit, "over_2": -9}, thresholds)
    assert (
        is_grade_accepted(GateResult("retake", ("dark",), 0.3, is_borderline=True), grade_result, thresholds)
        == expected
    )


@pytest.mark.parametrize(
    ("changed_logits", "expected"),
    [
        ({"over_1": -4}, (False, False, ())),
        ({}, (True, True, ("retinopathy",))),
        ({"over_1": 2}, (True, False, ("retinopathy",))),
        ({"over_0": 9, "over_1": 0.3, "over_2": 9}, (True, False, ("retinopathy",))),
        ({"oedema_over_1": 0.1}, (True, False, ("macular_oedema",))),
        ({"other_disease": 3}, (True, False, ("retinopathy", "other_disease"))),
        ({"over_1": -4, "other_disease": 3}, (True, False, ("other_disease",))),
    ],
)
def test_grade_photo_with_band_gives_expected_answer_and_reasons(changed_logits, expected):
    scores = dict.fromkeys(GRADER_SCORES, -9) | {"over_1": -1} | changed_logits
    grade_result = grade_photo(scores, Thresholds(referral_threshold=0.1, confident=0.6, other_disease=0.9))
    assert (grade_result.refer, grade_result.uncertain, grade_result.referral_reasons) == expected


@given(logits)
def test_grade_photo_format_1_thresholds_never_give_uncertain_or_other_disease(scores):
    grade_result = grade_photo(scores, Thresholds(referral_threshold=0.1))
    assert (grade_result.uncertain, grade_result.p_other_disease) == (False, None)
    assert grade_result.refer == (
        grade_result.grade >= 2 or grade_result.macular_risk == 2 or grade_result.p_referable >= 0.1
    )


def test_grade_photo_fewer_levels_gives_grade_range():
    any_disease = grade_photo({"over_0": 4}, Thresholds())
    assert (any_disease.grade, any_disease.grade_range, any_disease.p_referable, any_disease.refer) == (
        None,
        (1, 4),
        None,
        True,
    )
    referable = grade_photo({"over_1": -4}, Thresholds())
    assert (referable.grade, referable.grade_range, referable.refer, referable.macular_risk) == (
        None,
        (0, 1),
        False,
        None,
    )
    assert grade_photo({"over_0": 9, "over_1": 9, "over_2": 9}, Thresholds()).grade_range == (3, 4)


@pytest.mark.parametrize(
    ("disc", "fovea", "expected"),
    [
        ((0.85, 0.48), (0.5, 0.5), ("right", "macula", True)),
        ((0.5, 0.5), (0.85, 0.52), ("left", "disc", False)),
        ((0.34, 0.5), (0.69, 0.5), ("left", "disc", True)),
        ((0.4, 0.92), (0.75, 0.95), ("left", "other", False)),
        ((0.5, 0.15), (0.52, 0.5), (None, "macula", True)),
    ],
)
def test_classify_anatomy_landmarks_give_laterality_and_centring(disc, fovea, expected):
    anatomy = classify_anatomy(disc, fovea)
    assert (anatomy.eye, anatomy.centred_on, anatomy.macula_in_view) == expected
