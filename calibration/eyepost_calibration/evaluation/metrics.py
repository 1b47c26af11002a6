"""Statistics of a screening test. A metric that is undefined for the data is None."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from scipy import stats
from sklearn.calibration import calibration_curve
from sklearn.metrics import brier_score_loss, confusion_matrix, roc_auc_score, roc_curve

from eyepost.array_types import FloatArray

Metrics = dict[str, Any]
GRADE_COUNT = 5
_RESAMPLE_COUNT = 1000


def divide_or_none(count: float, total: float) -> float | None:
    """Return `count / total`, or None if `total` is 0."""
    return float(count / total) if total else None


def compute_proportion_with_ci(name: str, count: int, total: int) -> Metrics:
    """Return `count / total` under the key `name`, and its 95% Wilson interval under `{name}_ci`."""
    interval = stats.binomtest(int(count), int(total)).proportion_ci(method="wilson") if total else None
    return {name: divide_or_none(count, total), f"{name}_ci": interval and [float(interval.low), float(interval.high)]}


def compute_fractions[Name: str](names: Iterable[Name], counts: Mapping[Name, int], total: int) -> Metrics:
    """Return `counts[name] / total` with its interval, for each of `names`."""
    return {
        key: value for name in names for key, value in compute_proportion_with_ci(name, counts[name], total).items()
    }


def compute_auc(is_positive: Sequence[bool] | FloatArray, scores: Sequence[float] | FloatArray) -> float | None:
    """Return the area under the ROC curve, or None unless `is_positive` holds both classes."""
    return float(roc_auc_score(is_positive, scores)) if 0 < np.sum(is_positive) < len(is_positive) else None


def compute_quadratic_kappa(confusion: FloatArray) -> float | None:
    """Return quadratic weighted kappa of a (K, K) confusion matrix; counts keep the bootstrap's resamples fast."""
    weights = np.subtract.outer(np.arange(len(confusion)), np.arange(len(confusion))) ** 2
    expected_disagreement = (weights * np.outer(confusion.sum(1), confusion.sum(0))).sum()
    return (
        float(1 - (weights * confusion).sum() * confusion.sum() / expected_disagreement)
        if expected_disagreement
        else None
    )


def compute_confusion_matrix(true_grades: FloatArray, predicted_grades: FloatArray) -> FloatArray:
    """Return the (5, 5) counts of integer grades 0 to 4; rows are true grades, columns are predicted ones."""
    return np.bincount(true_grades * GRADE_COUNT + predicted_grades, minlength=GRADE_COUNT**2).reshape(
        GRADE_COUNT, GRADE_COUNT
    )


def clip_grades_to_ranges(true_grades: Sequence[int], ranges: Sequence[tuple[int, int]]) -> list[int]:
    """Return the grade in each inclusive predicted range that is nearest to the true grade.

    A model with fewer levels is thus scored on its own levels: any grade within its range counts as correct.
    """
    return [min(max(grade, low), high) for grade, (low, high) in zip(true_grades, ranges, strict=True)]


def compute_bootstrap_ci(
    patient_keys: Sequence[str], statistic: Callable[[FloatArray], float | None]
) -> list[float] | None:
    """Return the 95% percentile interval of `statistic` from a seeded bootstrap clustered by patient.

    `patient_keys` has one entry for each row; `statistic` receives the row indices of each resample.
    """
    if not patient_keys:
        return None
    patient_indices = np.unique(patient_keys, return_inverse=True)[1]
    rng, rows, patient_count = np.random.default_rng(0), np.arange(len(patient_keys)), patient_indices.max() + 1
    draws = (
        np.bincount(rng.integers(patient_count, size=patient_count), minlength=patient_count)[patient_indices]
        for _ in range(_RESAMPLE_COUNT)
    )
    values = [value for repeat_counts in draws if (value := statistic(np.repeat(rows, repeat_counts))) is not None]
    return np.percentile(values, [2.5, 97.5]).tolist() if values else None


def compute_grading_metrics(
    true_grades: Sequence[int], predicted_grades: Sequence[int], patient_keys: Sequence[str]
) -> Metrics:
    """Return accuracy, quadratic kappa, the confusion matrix and per-class metrics for grades 0 to 4."""
    actual, predicted = np.array(true_grades, int), np.array(predicted_grades, int)
    confusion = (
        confusion_matrix(actual, predicted, labels=range(GRADE_COUNT))
        if len(actual)
        else np.zeros((GRADE_COUNT, GRADE_COUNT), int)
    )
    classes = [
        {
            "grade": grade,
            "n": int(row.sum()),
            "sensitivity": divide_or_none(row[grade], row.sum()),
            "precision": divide_or_none(row[grade], confusion[:, grade].sum()),
            "dice": divide_or_none(2 * row[grade], row.sum() + confusion[:, grade].sum()),
            "overestimation": divide_or_none(row[grade + 1 :].sum(), row.sum()),
            "underestimation": divide_or_none(row[:grade].sum(), row.sum()),
        }
        for grade, row in enumerate(confusion)
    ]
    weighted = {
        f"weighted_{name}": divide_or_none(sum((row[name] or 0) * (row["n"] or 0) for row in classes), len(actual))
        for name in ("sensitivity", "precision", "dice")
    }
    return {
        **compute_proportion_with_ci("accuracy", np.trace(confusion), len(actual)),
        # As in multi-label papers: each grade is a binary test, and true negatives count as correct.
        "label_accuracy": divide_or_none(
            GRADE_COUNT * len(actual) - 2 * (actual != predicted).sum(), GRADE_COUNT * len(actual)
        ),
        "qwk": compute_quadratic_kappa(confusion),
        "qwk_ci": compute_bootstrap_ci(
            patient_keys, lambda rows: compute_quadratic_kappa(compute_confusion_matrix(actual[rows], predicted[rows]))
        ),
        "confusion": confusion.tolist(),
        "classes": classes,
        **weighted,
    }


def compute_binary_metrics(
    is_positive: Sequence[bool], is_flagged: Sequence[bool], scores: Sequence[float] | None, patient_keys: Sequence[str]
) -> Metrics:
    """Return sensitivity, specificity, predictive values and, given `scores`, AUC and the ROC curve.

    All sequences have one entry for each case; `patient_keys` is read only for the AUC's interval.
    """
    actual, predicted = np.array(is_positive, bool), np.array(is_flagged, bool)
    tp, fn, fp, tn = (
        int(cell.sum()) for cell in (actual & predicted, actual & ~predicted, ~actual & predicted, ~actual & ~predicted)
    )
    metrics = {
        "n": len(actual),
        "counts": {"tp": tp, "fn": fn, "fp": fp, "tn": tn},
        **compute_proportion_with_ci("sensitivity", tp, tp + fn),
        **compute_proportion_with_ci("specificity", tn, tn + fp),
        **compute_proportion_with_ci("ppv", tp, tp + fp),
        **compute_proportion_with_ci("npv", tn, tn + fn),
        **compute_proportion_with_ci("accuracy", tp + tn, len(actual)),
        "type_i_error": divide_or_none(fp, fp + tn),
        "type_ii_error": divide_or_none(fn, fn + tp),
        "auc": None if scores is None else compute_auc(actual, scores),
    }
    if scores is not None and metrics["auc"] is not None:
        values = np.array(scores)
        metrics["auc_ci"] = compute_bootstrap_ci(
            patient_keys, lambda rows: _compute_rank_auc(actual[rows], values[rows])
        )
        metrics["roc"] = np.round(roc_curve(actual, values)[:2], 4).tolist()
    return metrics


def compute_calibration_metrics(is_positive: Sequence[bool], probabilities: Sequence[float]) -> Metrics:
    """Return the Brier score, the mean calibration error, and a reliability curve of up to 10 quantile bins."""
    bin_count = min(10, max(1, len(is_positive) // 20))
    observed, predicted = calibration_curve(
        is_positive, probabilities, pos_label=True, n_bins=bin_count, strategy="quantile"
    )
    return {
        "brier": float(brier_score_loss(is_positive, probabilities, pos_label=True)),
        "error": float(np.abs(observed - predicted).mean()),
        "predicted": predicted.tolist(),
        "observed": observed.tolist(),
    }


def compute_two_proportion_p_value(success_counts: Sequence[int], totals: Sequence[int]) -> float | None:
    """Return the two-sided p-value of the pooled z-test: the chi-squared test without continuity correction."""
    table = np.array([success_counts, np.subtract(totals, success_counts)])
    return (
        float(stats.chi2_contingency(table, correction=False).pvalue)
        if table.sum(0).all() and table.sum(1).all()
        else None
    )


def _compute_rank_auc(is_positive: FloatArray, scores: FloatArray) -> float | None:
    positive_count, negative_count = is_positive.sum(), (~is_positive).sum()
    return divide_or_none(
        stats.rankdata(scores)[is_positive].sum() - positive_count * (positive_count + 1) / 2,
        positive_count * negative_count,
    )
