"""Fitting the gate's threshold, the uncertain band and the other-disease flag to synthetic logits."""

from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace

from eyepost.errors import EyepostError
from eyepost.result import EYES, classify_answer
from eyepost.rules.photo import Anatomy, ImageMetrics, compute_logit, grade_photo
from eyepost.rules.thresholds import Thresholds
from eyepost_calibration.band import raise_other_disease
from eyepost_calibration.datasets.labels import Label
from eyepost_calibration.evaluation.screening_metrics import compute_visit_metrics
from eyepost_calibration.gate_threshold import fit_gate
from eyepost_calibration.photo_outputs import PhotoOutputs
from eyepost_calibration.thresholds import fit_grader

pytestmark = pytest.mark.filterwarnings("error")


def make_row(source, patient, grade, logit, eye="right", field=0):
    label = Label(Path(f"{source}/{patient}_{eye}_{field}"), source, patient=str(patient), eye=eye, grade=grade)
    return label, {"over_1": logit - 10}


def make_source(source, shift=0.0, eyes=("right",), field_count=1, patient_count=200):
    """Half the patients are referable. The logits are far below 0, so the severity never refers by itself."""
    rng = np.random.default_rng(list(source.encode()))
    return [
        make_row(source, patient, 2 * (patient % 2), rng.normal(shift + 2.5 * (patient % 2)), eye, field)
        for patient in range(patient_count)
        for eye in eyes
        for field in range(field_count)
    ]


def list_answers(rows, thresholds):
    gradings = [grade_photo(logits, thresholds) for _, logits in rows]
    return [classify_answer(grading.refer, grading.uncertain) for grading in gradings]


def compute_answer_rate(rows, thresholds, grade, answer):
    return np.mean(np.array(list_answers([row for row in rows if row[0].grade == grade], thresholds)) == answer)


def make_outputs(label, grader_logits, gradable_probability=0.99):
    gate_logits = {"fundus": 9.0, "gradable": compute_logit(gradable_probability)}
    gate_logits |= dict.fromkeys(("blurred", "dark", "bright", "hazy", "obscured"), 0.0)
    anatomy = Anatomy(label.eye, "macula", True)
    return PhotoOutputs(label, ImageMetrics(True, 1000, 1, 100, 50, 0.6), anatomy, gate_logits, grader_logits)


def simulate_visits(rows, thresholds):
    return compute_visit_metrics([(row[0], make_outputs(*row).make_result(thresholds)) for row in rows])


def test_fit_grader_with_sensitivity_reaches_it_by_photo_on_every_source():
    sharp, soft = make_source("sharp", eyes=EYES), make_source("soft", -2, EYES)
    thresholds = fit_grader(Thresholds(), sharp + soft, 0.9)
    assert compute_answer_rate(sharp, thresholds, 2, "clear") < 0.1
    assert compute_answer_rate(soft, thresholds, 2, "clear") == 0.1


def test_fit_grader_by_default_bounds_cleared_patients_and_referred_healthy_photos_on_every_source():
    sharp, soft = make_source("sharp", eyes=EYES), make_source("soft", -2, EYES)
    thresholds = fit_grader(Thresholds(), sharp + soft)
    assert simulate_visits(soft, thresholds)["referable"]["cleared"] == 0.1
    assert compute_answer_rate(sharp, thresholds, 0, "refer") == 0.04
    assert compute_answer_rate(sharp, thresholds, 0, "uncertain") > 0.2
    assert thresholds.referral_threshold < thresholds.confident <= thresholds.override_probability


@pytest.mark.parametrize("sensitivity", [None, 0.5])
def test_fit_grader_low_scoring_severe_eye_is_not_cleared_but_its_other_field_may_be(sensitivity):
    severe_eye = [make_row("site", "severe", 3, logit, field=field) for field, logit in enumerate((-0.5, -3))]
    thresholds = fit_grader(Thresholds(), make_source("site") + severe_eye, sensitivity)
    assert list_answers(severe_eye, thresholds) == ["uncertain", "clear"]


@pytest.mark.parametrize(("fellow_logit", "expected"), [(6, "clear"), (-2, "uncertain")])
def test_fit_grader_severe_eye_among_healthy_scores_is_exempt_only_if_the_patient_is_referred(fellow_logit, expected):
    patient = [make_row("site", "severe", 3, -1, "right"), make_row("site", "severe", 0, fellow_logit, "left")]
    thresholds = fit_grader(Thresholds(), make_source("site") + patient)
    assert list_answers(patient, thresholds)[0] == expected
    assert simulate_visits(patient, thresholds)["severe"]["cleared"] == 0


def test_fit_grader_severe_eye_above_healthy_scores_is_not_cleared_whatever_its_fellow():
    rows = [(label, {"over_1": logits["over_1"] + 2 * label.grade}) for label, logits in make_source("site")]
    patient = [make_row("site", "severe", 3, 2, "right"), make_row("site", "severe", 3, 9, "left")]
    assert list_answers(patient, fit_grader(Thresholds(), rows))[0] == "clear"
    assert list_answers(patient, fit_grader(Thresholds(), rows + patient))[0] == "uncertain"


def test_fit_grader_prevalence_changes_probabilities_and_no_answer():
    rows = make_source("site", eyes=EYES, field_count=2)
    default, balanced = fit_grader(Thresholds(), rows), fit_grader(Thresholds(), rows, prevalence=0.5)
    assert (default.prevalence, balanced.prevalence) == (0.1, 0.5)
    assert list_answers(rows, default) == list_answers(rows, balanced)
    for thresholds in (default, balanced):
        weights = [thresholds.prevalence if label.referable else 1 - thresholds.prevalence for label, _ in rows]
        probabilities = [grade_photo(logits, thresholds).p_referable for _, logits in rows]
        assert np.average(probabilities, weights=weights) == pytest.approx(thresholds.prevalence, abs=0.01)
    evident_gap = compute_logit(balanced.override_probability) - compute_logit(default.override_probability)
    assert evident_gap == pytest.approx(balanced.intercept - default.intercept)


def test_fit_grader_combined_clears_more_healthy_patients_and_no_more_referable_ones():
    rows = make_source("site", eyes=EYES, field_count=2) + make_source("soft", -1.5)
    thresholds = fit_grader(Thresholds(), rows)
    assert thresholds.referral_threshold < thresholds.combined < thresholds.confident
    fitted = simulate_visits(rows, thresholds)
    baseline = simulate_visits(rows, replace(thresholds, combined=None))
    assert fitted["referable"]["cleared"] == baseline["referable"]["cleared"]
    assert fitted["other"]["cleared"] > baseline["other"]["cleared"]


def test_fit_grader_one_photo_for_each_eye_leaves_combined_unset():
    assert fit_grader(Thresholds(combined=0.9), make_source("site", eyes=EYES)).combined is None


def test_fit_grader_too_few_referable_photos_raises():
    with pytest.raises(EyepostError, match="need 10 referable"):
        fit_grader(Thresholds(), make_source("site", patient_count=18))


def make_other_disease_rows(positive_mean, positive_count=30):
    rng = np.random.default_rng(0)
    rows = [
        (label, logits | {"other_disease": rng.normal(shift)})
        for source, shift in (("quiet", -3), ("noisy", 0))
        for label, logits in make_source(source)
    ]
    positive = Label(Path("positive"), "other", other_disease=1)
    return rows + [
        (positive, {"over_1": -9, "other_disease": rng.normal(positive_mean)}) for _ in range(positive_count)
    ]


def compute_flag_rate(rows, thresholds, source):
    healthy = [logits for label, logits in rows if label.source == source and label.is_healthy]
    return np.mean(["other_disease" in grade_photo(logits, thresholds).referral_reasons for logits in healthy])


def test_fit_grader_other_disease_flags_two_percent_of_the_worst_source():
    thresholds = fit_grader(Thresholds(), rows := make_other_disease_rows(4))
    assert [compute_flag_rate(rows, thresholds, source) for source in ("quiet", "noisy")] == [0, 0.02]


@pytest.mark.parametrize(("positive_mean", "positive_count", "enabled"), [(4, 30, False), (4, 9, True), (-1, 30, True)])
def test_fit_grader_other_disease_disabled_or_unsupported_is_none(positive_mean, positive_count, enabled):
    rows = make_other_disease_rows(positive_mean, positive_count)
    assert fit_grader(Thresholds(other_disease=0.5), rows, use_other_disease=enabled).other_disease is None


def test_raise_other_disease_never_lowers_or_enables_the_flag():
    rows = make_other_disease_rows(0, positive_count=0)
    assert (raise_other_disease(None, rows), raise_other_disease(0.999, rows)) == (None, 0.999)
    assert compute_flag_rate(rows, Thresholds(other_disease=raise_other_disease(0.5, rows)), "noisy") == 0.02


def make_gate_photos(source, lowest, highest, **label_fields):
    label = Label(Path(source), source, grade=0, **label_fields)
    return [make_outputs(label, {"over_1": -9}, probability) for probability in np.linspace(lowest, highest, 200)]


def compute_pass_rate(photos, thresholds):
    return np.mean([photo.make_result(thresholds).status == "graded" for photo in photos])


def test_fit_gate_feasible_targets_are_met_on_every_source():
    quality_scored = make_gate_photos("scored", 0.35, 0.99, cells={"clarity": "6", "artifact": "6"})
    gradable, ungradable = (
        make_gate_photos("labelled", 0.6, 0.99, gradable=1),
        make_gate_photos("labelled", 0.01, 0.4, gradable=0),
    )
    thresholds = fit_gate(Thresholds(), quality_scored + gradable + ungradable)
    assert min(compute_pass_rate(quality_scored, thresholds), compute_pass_rate(gradable, thresholds)) >= 0.95
    assert compute_pass_rate(ungradable, thresholds) <= 0.2


def test_fit_gate_conflicting_targets_are_exceeded_by_the_same_ratio():
    gradable, ungradable = make_gate_photos("a", 0.3, 0.99, gradable=1), make_gate_photos("a", 0.01, 0.6, gradable=0)
    thresholds = fit_gate(Thresholds(), gradable + ungradable)
    retake_ratio = (1 - compute_pass_rate(gradable, thresholds)) / 0.05
    assert 1 < retake_ratio == pytest.approx(compute_pass_rate(ungradable, thresholds) / 0.2, abs=0.3)  # one grid step


@pytest.mark.parametrize(("lowest", "expected"), [(0.3, 0.33), (0.9, 0.5)])
def test_fit_gate_without_quality_labels_passes_graded_photos(lowest, expected):
    assert fit_gate(Thresholds(), make_gate_photos("graded", lowest, 0.99)).gradable == expected
