"""Fit thresholds, and optionally a logit correction, to a site's photos; cross-validate the fit by patient."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from eyepost.array_types import FloatArray
from eyepost.result import Result
from eyepost.rules.photo import GradeResult, Logits, grade_photo
from eyepost.rules.thresholds import Thresholds
from eyepost_calibration.band import raise_other_disease
from eyepost_calibration.datasets.folds import assign_folds
from eyepost_calibration.datasets.labels import Label
from eyepost_calibration.evaluation.metrics import (
    Metrics,
    clip_grades_to_ranges,
    compute_binary_metrics,
    compute_grading_metrics,
)
from eyepost_calibration.evaluation.screening_metrics import compute_answer_metrics
from eyepost_calibration.thresholds import fit_grader
from eyepost_training.adapt.last_layer import (
    LogitCorrection,
    compute_cross_entropy,
    fit_correction,
    make_ordinal_targets,
)

FOLD_COUNT = 5
_L2_PENALTIES = (0.03, 0.1, 0.3, 1.0, 3.0)
_FALSE_NEGATIVE_COST = 5  # of each point of sensitivity below the target, in points of specificity
_MAX_AUC_LOSS = 0.01


@dataclass(frozen=True)
class SiteDataset:
    """Graded photos that passed the gate, with the grader's INT8 outputs."""

    labels: Sequence[Label]
    score_names: Sequence[str]
    logits: FloatArray  # (photos, scores)
    features: FloatArray | None  # (photos, features), if the output layer is to be fine-tuned

    def select_rows(self, row_mask: FloatArray) -> "SiteDataset":
        """Return the photos for which the boolean array `row_mask` is true."""
        labels = [label for label, is_selected in zip(self.labels, row_mask, strict=True) if is_selected]
        return SiteDataset(
            labels, self.score_names, self.logits[row_mask], None if self.features is None else self.features[row_mask]
        )

    def name_logits(self, logits: FloatArray) -> list[Logits]:
        """Convert `logits` of shape (photos, scores) to one mapping by score name for each photo."""
        return [dict(zip(self.score_names, row, strict=True)) for row in logits.tolist()]


@dataclass(frozen=True)
class SiteFit:
    thresholds: Thresholds
    correction: LogitCorrection | None = None

    def grade_photos(self, site: SiteDataset) -> list[GradeResult]:
        """Return the decision for each photo of `site`, after any correction."""
        logit_offsets = self.correction(site.features) if self.correction and site.features is not None else 0
        return [grade_photo(logits, self.thresholds) for logits in site.name_logits(site.logits + logit_offsets)]


def fit_site(site: SiteDataset, thresholds: Thresholds, sensitivity: float, prevalence: float | None = None) -> SiteFit:
    """Fit the grader's thresholds for the target `sensitivity`, and a correction if `site` has features.

    The correction's L2 penalty is chosen by cross-validation. `site` must hold referable photos.
    """
    logits, correction = site.logits, None
    if site.features is not None:
        features, targets, folds = (
            site.features,
            make_ordinal_targets(site.labels, site.score_names),
            assign_folds(site.labels, FOLD_COUNT),
        )

        def predict_out_of_fold(l2_penalty: float) -> FloatArray:
            corrected_logits = site.logits.copy()
            for is_held_out in (folds == fold for fold in range(FOLD_COUNT)):
                corrected_logits[is_held_out] += fit_correction(
                    features[~is_held_out], site.logits[~is_held_out], targets[~is_held_out], l2_penalty
                )(features[is_held_out])
            return corrected_logits

        # The thresholds must be fitted on out-of-fold logits.
        l2_penalty, logits = min(
            ((l2_penalty, predict_out_of_fold(l2_penalty)) for l2_penalty in _L2_PENALTIES),
            key=lambda candidate: compute_cross_entropy(candidate[1], targets),
        )
        correction = fit_correction(features, site.logits, targets, l2_penalty)
    # Target half a standard error higher; otherwise half of all sites would miss `sensitivity` on new patients.
    referable_count = sum(bool(label.referable) for label in site.labels)
    target_sensitivity = min(1.0, sensitivity + math.sqrt(sensitivity * (1 - sensitivity) / referable_count) / 2)
    labelled_logits = list(zip(site.labels, site.name_logits(logits), strict=True))
    fitted = fit_grader(
        thresholds, labelled_logits, target_sensitivity, prevalence or thresholds.prevalence, use_other_disease=False
    )
    return SiteFit(
        replace(fitted, other_disease=raise_other_disease(thresholds.other_disease, labelled_logits)), correction
    )


def compute_cross_validated_metrics(site: SiteDataset, fit_fold: Callable[[SiteDataset], SiteFit]) -> Metrics:
    """Return metrics in which each photo is graded by `fit_fold` of the other folds' patients."""
    folds = assign_folds(site.labels, FOLD_COUNT)
    labels: list[Label] = []
    gradings: list[GradeResult] = []
    for is_held_out in (folds == fold for fold in range(FOLD_COUNT)):
        held_out_site = site.select_rows(is_held_out)
        labels += held_out_site.labels
        gradings += fit_fold(site.select_rows(~is_held_out)).grade_photos(held_out_site)
    patient_keys, true_grades = [label.patient_key for label in labels], [label.grade or 0 for label in labels]
    referable_metrics = compute_binary_metrics(
        [bool(label.referable) for label in labels],
        [grading.refer for grading in gradings],
        [grading.severity if grading.p_referable is None else grading.p_referable for grading in gradings],
        patient_keys,
    )
    predicted_grades = clip_grades_to_ranges(true_grades, [grading.grade_range for grading in gradings])
    metrics = compute_grading_metrics(true_grades, predicted_grades, patient_keys) | referable_metrics
    results = [Result(file="", status="graded", **vars(grading)) for grading in gradings]
    return {
        **{key: metrics[key] for name in ("sensitivity", "specificity", "auc", "qwk") for key in (name, f"{name}_ci")},
        "answers": compute_answer_metrics(list(zip(labels, results, strict=True))),
    }


def get_regression_reason(before: Metrics, after: Metrics, sensitivity: float, is_fine_tuned: bool) -> str | None:
    """Return why the metrics `after` are worse than `before` at the target `sensitivity`, or None if they are not."""

    def compute_utility(metrics: Metrics) -> float:
        return metrics["specificity"] - _FALSE_NEGATIVE_COST * max(0, sensitivity - metrics["sensitivity"])

    if is_fine_tuned and after["auc"] < before["auc"] - _MAX_AUC_LOSS:
        return "it ranks eyes worse"
    if (after["answers"]["severe"]["clear"] or 0) < (before["answers"]["severe"]["clear"] or 0):
        return None  # clearing fewer severe eyes justifies a loss of specificity
    if compute_utility(after) < compute_utility(before) or (
        compute_utility(after) == compute_utility(before) and after["sensitivity"] < before["sensitivity"]
    ):
        return "its balance of missed and needless referrals is worse"
    return None
