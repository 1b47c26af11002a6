"""Fit the grader's decision thresholds: `refer`, `confident`, `combined` and `other_disease`.

The referral thresholds are fitted as log-likelihood ratios (calibrated log-odds minus the prior's), so the stated
prevalence changes `p_referable` and no decision.
"""

import math
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from eyepost.output_schema import (
    OTHER_DISEASE,
)
from eyepost.result import Result
from eyepost.rules.photo import Logits, compute_logit, compute_referable_logit, grade_photo, sigmoid
from eyepost.rules.thresholds import Thresholds
from eyepost_calibration.datasets.grouping import group_by_eye, group_by_patient, group_by_source
from eyepost_calibration.datasets.labels import Label
from eyepost_calibration.evaluation.metrics import compute_auc
from eyepost_calibration.evaluation.screening_metrics import simulate_visit

LabelledLogits = Sequence[tuple[Label, Logits]]
_Ratios = Sequence[tuple[Label, float]]

MIN_CASE_COUNT = 10
PATIENT_SENSITIVITY = 0.9
MAX_HEALTHY_REFERRED = 0.04
MAX_HEALTHY_FLAGGED = 0.02
_MAX_REFER_RATIO = 0.0  # a photo, or the mean of an eye's photos, whose evidence favours disease never clears
_MIN_CONFIDENT_RATIO = math.log(3)
_EVIDENT_RATIO = math.log(9)  # at a prevalence of 10%, more likely referable than not
_MIN_BAND_WIDTH = 1.5  # wider than the change that mirroring, recompression or exposure causes in most photos
_HEALTHY_QUANTILE = 0.9
_SEVERE_MARGIN = 0.1  # below the lowest severe eye, so that another INT8 runtime does not clear it
_MAX_LOGIT = 13.0  # keeps a threshold strictly between 0 and 1
_COMBINED_STEPS = 20
_MIN_HEALTHY_FOR_FLAG = 50  # fewer photos cannot show a rate of 2%
_MIN_OTHER_DISEASE_AUC = 0.8


def fit_band(thresholds: Thresholds, labelled_logits: LabelledLogits, sensitivity: float | None) -> Thresholds:
    """Set `refer`, `confident`, `evident` and `combined`. `thresholds` must be calibrated, with its `prevalence`."""
    prior = compute_logit(thresholds.prevalence or 0.5)
    ratios = [
        (label, thresholds.slope * compute_referable_logit(logits, thresholds) + thresholds.intercept - prior)
        for label, logits in labelled_logits
    ]
    lower = min(_MAX_REFER_RATIO, _find_sensitivity_bound(ratios, sensitivity), _find_severe_bound(ratios))
    upper = max(_MIN_CONFIDENT_RATIO, lower + _MIN_BAND_WIDTH, _find_healthy_bound(ratios, MAX_HEALTHY_REFERRED))
    thresholds = replace(
        thresholds,
        referral_threshold=_to_probability(prior + lower),
        confident=_to_probability(prior + upper),
        override_probability=_to_probability(prior + max(upper, _EVIDENT_RATIO)),
        combined=None,
    )
    max_combined = min(_MAX_REFER_RATIO, (lower + upper) / 2)
    candidates = np.linspace(prior + max_combined, prior + lower, _COMBINED_STEPS, endpoint=False)
    return replace(
        thresholds, combined=_find_combined(thresholds, labelled_logits, list(map(_to_probability, candidates)))
    )


def fit_other_disease(labelled_logits: LabelledLogits) -> float | None:
    """Return the flag's threshold, or None if the photos are too few or the output does not separate them."""
    rows = [
        (label, logits[OTHER_DISEASE.referral_score])
        for label, logits in labelled_logits
        if OTHER_DISEASE.referral_score in logits
    ]
    positive_logits = [logit for label, logit in rows if label.other_disease]
    healthy_logits = [logit for label, logit in rows if label.is_healthy]
    if len(positive_logits) < MIN_CASE_COUNT or len(healthy_logits) < _MIN_HEALTHY_FOR_FLAG:
        return None
    auc = (
        compute_auc([True] * len(positive_logits) + [False] * len(healthy_logits), positive_logits + healthy_logits)
        or 0.0
    )
    bound = _find_healthy_bound(rows, MAX_HEALTHY_FLAGGED, min_source_size=1)
    return _to_probability(max(0.0, bound)) if auc >= _MIN_OTHER_DISEASE_AUC and bound < _MAX_LOGIT else None


def raise_other_disease(threshold: float | None, labelled_logits: LabelledLogits) -> float | None:
    """Raise `threshold` if it flags too many of the healthy photos in `scored`, which need hold no positives."""
    if threshold is None:
        return None
    rows = [
        (label, logits[OTHER_DISEASE.referral_score])
        for label, logits in labelled_logits
        if OTHER_DISEASE.referral_score in logits
    ]
    return max(threshold, _to_probability(_find_healthy_bound(rows, MAX_HEALTHY_FLAGGED, min_source_size=1)))


def _find_sensitivity_bound(ratios: _Ratios, sensitivity: float | None) -> float:
    """With `sensitivity`, that fraction of each source's referable photos; else 90% of its referable patients."""
    bounds = []
    for rows in (ratios, *group_by_source(ratios)):
        units = [[row] for row in rows] if sensitivity else group_by_patient(rows)
        scores = [max(ratio for _, ratio in unit) for unit in units if any(label.referable for label, _ in unit)]
        if len(scores) >= MIN_CASE_COUNT:
            bounds.append(_find_threshold_at_recall(scores, sensitivity or PATIENT_SENSITIVITY))
    return min(bounds, default=math.inf)


def _find_severe_bound(ratios: _Ratios) -> float:
    """Return the highest threshold that clears no severe patient, and no severe eye that differs from healthy ones.

    An eye's grade applies to all its fields, and one may not show the lesion, so its highest photo counts. A severe
    eye that scores among the healthy photos is mislabelled or shows no lesion: a threshold below it would make most
    healthy eyes uncertain. It is exempt only while the patient's other eye keeps the patient from being cleared.
    """
    patients = [rows for rows in group_by_patient(ratios) if any(label.is_severe for label, _ in rows)]
    patient_scores = [max(ratio for _, ratio in rows) for rows in patients]
    eye_scores = [max(ratio for _, ratio in rows) for rows in group_by_eye(row for row in ratios if row[0].is_severe)]
    healthy_scores = [ratio for label, ratio in ratios if label.is_healthy]
    outlier_limit = float(np.quantile(healthy_scores, _HEALTHY_QUANTILE)) if healthy_scores else -math.inf
    binding_scores = patient_scores + [score for score in eye_scores if score > outlier_limit]
    return min(binding_scores, default=math.inf) - _SEVERE_MARGIN


def _find_healthy_bound(rows: _Ratios, max_fraction: float, min_source_size: int = MIN_CASE_COUNT) -> float:
    """Return a threshold that at most `max_fraction` of each source's healthy photos reach."""
    healthy = [row for row in rows if row[0].is_healthy]
    bounds = [
        -_find_threshold_at_recall([-score for _, score in source], 1 - max_fraction)
        for source in (healthy, *group_by_source(healthy))
        if len(source) >= min_source_size
    ]
    return max(bounds, default=-math.inf)


def _find_combined(
    thresholds: Thresholds, labelled_logits: LabelledLogits, candidates: Sequence[float]
) -> float | None:
    """Return the first of the descending `candidates` at which the visit rules clear no further referable patient.

    Only patients with several photos of an eye show what the mean does. With too few of them the result is None,
    which applies `refer` to the mean. Every photo is taken to show the macula, the case in which most are cleared.
    """
    patients = [
        patient
        for patient in group_by_patient(labelled_logits)
        if any(label.referable for label, _ in patient) and any(len(eye) > 1 for eye in group_by_eye(patient))
    ]
    if len(patients) < MIN_CASE_COUNT:
        return None

    def count_cleared(combined: float | None) -> int:
        candidate_thresholds = replace(thresholds, combined=combined)
        visits = (
            [(label, _make_graded_result(logits, candidate_thresholds)) for label, logits in patient]
            for patient in patients
        )
        return sum("cleared" in simulate_visit(visit) for visit in visits)

    baseline_count = count_cleared(None)
    return next((candidate for candidate in candidates if count_cleared(candidate) <= baseline_count), None)


def _make_graded_result(logits: Logits, thresholds: Thresholds) -> Result:
    return Result(file="", status="graded", macula_in_view=True, **vars(grade_photo(logits, thresholds)))


def _find_threshold_at_recall(scores: Sequence[float], recall: float) -> float:
    """Return a threshold that at least `recall` of `scores` reach: between two scores, or just below the lowest."""
    sorted_scores = sorted(scores)
    missed_count = int(len(sorted_scores) * (1 - recall) + 1e-9)
    highest_missed = max(
        (score for score in sorted_scores[:missed_count] if score < sorted_scores[missed_count]), default=None
    )
    return (
        sorted_scores[missed_count] - 0.1
        if highest_missed is None
        else (sorted_scores[missed_count] + highest_missed) / 2
    )


def _to_probability(logit: float) -> float:
    return sigmoid(min(max(logit, -_MAX_LOGIT), _MAX_LOGIT))
