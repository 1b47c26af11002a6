"""Fit a bundle's thresholds to its networks' outputs on validation photos."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from msgspec.structs import replace
from sklearn.linear_model import LogisticRegression

from eyepost.errors import EyepostError
from eyepost.output_schema import (
    MACULAR_RISK,
)
from eyepost.rules.photo import (
    compute_logit,
    compute_referable_logit,
    compute_severity,
    get_ordinal_boundaries,
    sigmoid,
)
from eyepost.rules.thresholds import Thresholds
from eyepost_calibration.band import MIN_CASE_COUNT, LabelledLogits, fit_band, fit_other_disease
from eyepost_calibration.datasets.grouping import group_by_source
from eyepost_calibration.evaluation.metrics import compute_auc, compute_confusion_matrix, compute_quadratic_kappa
from eyepost_calibration.gate_threshold import fit_gate
from eyepost_calibration.photo_outputs import PhotoOutputs

GraderFit = Callable[[Thresholds, LabelledLogits], Thresholds]

DEFAULT_PREVALENCE = 0.1
_ANY_DR_WEIGHTS = (0.0, 0.25, 0.5, 0.75)
_CUTPOINT_L2_PENALTY = 0.06  # the kappa or accuracy that a cutpoint shift of 1 must gain: validation sets are small


def fit_thresholds(
    thresholds: Thresholds, photos: Sequence[PhotoOutputs], has_new_gate: bool, grader_fit: GraderFit | None
) -> Thresholds:
    """Fit the gate's threshold if `has_new_gate`, and the grader's with `grader_fit` on the photos that pass.

    The gate's pass rates depend on the grader's `evident`, so fitting both takes a second iteration.
    """
    for _ in range(2 if has_new_gate and grader_fit else 1):
        if has_new_gate:
            thresholds = fit_gate(thresholds, photos)
        if grader_fit:
            passed = [photo for photo in photos if photo.apply_gate(thresholds).status == "passed"]
            thresholds = grader_fit(thresholds, [(photo.label, photo.grader_logits) for photo in passed])
    return thresholds


def fit_grader(
    thresholds: Thresholds,
    labelled_logits: LabelledLogits,
    sensitivity: float | None = None,
    prevalence: float | None = None,
    use_other_disease: bool = True,
) -> Thresholds:
    """Calibrate `p_referable` for `prevalence` on all sources together, then fit every threshold of the grader."""
    other_disease = fit_other_disease(labelled_logits) if use_other_disease else None
    labelled_logits = [(label, logits) for label, logits in labelled_logits if label.grade is not None]
    thresholds = replace(
        _calibrate_probability(thresholds, labelled_logits, prevalence or DEFAULT_PREVALENCE),
        grade_cutpoints=_fit_levels(labelled_logits),
        oedema=(_fit_oedema(labelled_logits, 0), _fit_oedema(labelled_logits, 1)),
        other_disease=other_disease,
    )
    return fit_band(thresholds, labelled_logits, sensitivity)


def _calibrate_probability(thresholds: Thresholds, labelled_logits: LabelledLogits, prevalence: float) -> Thresholds:
    """Platt scaling, with the intercept moved from the prevalence of `scored` to `prevalence`."""
    is_referable = np.array([label.referable for label, _ in labelled_logits], bool)
    if min(is_referable.sum(), (~is_referable).sum()) < MIN_CASE_COUNT:
        raise EyepostError(
            f"Thresholds need {MIN_CASE_COUNT} referable and {MIN_CASE_COUNT} other validation photos "
            f"that pass the gate; there are {is_referable.sum()} and {(~is_referable).sum()}."
        )
    thresholds = max(
        (replace(thresholds, any_dr_weight=any_dr_weight) for any_dr_weight in _ANY_DR_WEIGHTS),
        key=lambda candidate: _compute_mean_auc(labelled_logits, candidate),
    )
    raw_logits = np.array([compute_referable_logit(logits, thresholds) for _, logits in labelled_logits])
    std = max(float(raw_logits.std()), 1e-9)
    regression = LogisticRegression(alpha=0.1).fit(raw_logits[:, None] / std, is_referable)
    if (slope := float(regression.coef_[0, 0]) / std) <= 0:
        raise EyepostError(
            f'Calibration slope={slope:.3f} is not positive; check "output" and "grades" in the model config.'
        )
    prior_shift = compute_logit(prevalence) - compute_logit(float(is_referable.mean()))
    intercept = float(regression.intercept_[0]) + prior_shift
    return replace(thresholds, slope=slope, intercept=intercept, prevalence=prevalence)


def _compute_mean_auc(labelled_logits: LabelledLogits, thresholds: Thresholds) -> float:
    aucs = [
        compute_auc(
            [bool(label.referable) for label, _ in rows],
            [compute_referable_logit(logits, thresholds) for _, logits in rows],
        )
        for rows in group_by_source(labelled_logits)
    ]
    return float(np.mean([value or 0.0 for value in aucs]))


def _fit_levels(labelled_logits: LabelledLogits) -> tuple[float, ...]:
    """Return the severity cutpoints that maximize quadratic kappa, averaged over sources with weights sqrt(size)."""
    boundaries = get_ordinal_boundaries(labelled_logits[0][1])
    groups = [
        (
            np.array([sum((label.grade or 0) > k for k in boundaries) for label, _ in rows]),
            np.array([compute_severity(s) for _, s in rows]),
        )
        for rows in group_by_source(labelled_logits)
    ]
    groups = [(true_levels, scores) for true_levels, scores in groups if len(set(true_levels)) > 1]
    cutpoints = [level + 0.5 for level in range(len(boundaries))]

    def compute_mean_kappa(level: int, cutpoint: float) -> float:
        candidate = [*cutpoints[:level], cutpoint, *cutpoints[level + 1 :]]
        if not 0 < cutpoint < len(cutpoints) or candidate != sorted(candidate):
            return -1
        kappas = [
            compute_quadratic_kappa(compute_confusion_matrix(t, np.digitize(s, candidate))) or 0 for t, s in groups
        ]
        return float(np.average(kappas, weights=[len(true_levels) ** 0.5 for true_levels, _ in groups]))

    for radius in (
        (0.4, 0.8) if groups else ()
    ):  # a small radius first, so that adjacent cutpoints do not block each other
        for level in range(len(cutpoints)):
            cutpoints[level] = _search_cutpoint(level + 0.5, radius, partial(compute_mean_kappa, level))
    return tuple(sorted(cutpoints))


def _fit_oedema(labelled_logits: LabelledLogits, boundary: int) -> float:
    name = MACULAR_RISK.score_names[boundary]
    rows = [
        (label.dme > boundary, sigmoid(logits[name]))
        for label, logits in labelled_logits
        if label.dme is not None and name in logits
    ]
    if len(rows) < 2 * MIN_CASE_COUNT:
        return 0.5
    return _search_cutpoint(
        0.5, 0.2, lambda cutpoint: float(np.mean([truth == (score >= cutpoint) for truth, score in rows]))
    )


def _search_cutpoint(default: float, radius: float, objective: Callable[[float], float]) -> float:
    """Grid-search `default` ± `radius` for the maximum of the smoothed `objective`, with an L2 penalty on the shift."""
    candidates = default + np.linspace(-radius, radius, 33)
    smoothed = np.convolve(
        np.pad([objective(cutpoint) for cutpoint in candidates], 1, "edge"), [0.25, 0.5, 0.25], "valid"
    )
    return round(float(candidates[np.argmax(smoothed - _CUTPOINT_L2_PENALTY * (candidates - default) ** 2)]), 3)
