"""Compute the metrics of `eyepost evaluate`: by photo, by patient and by group, including the gate's rejections."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from eyepost.errors import EyepostError
from eyepost.metadata.filename_parser import strip_suffixes
from eyepost.output_schema import (
    is_urgent,
)
from eyepost.result import Result
from eyepost_calibration.datasets.labels import Label, read_labels
from eyepost_calibration.datasets.quality_labels import get_gradability
from eyepost_calibration.evaluation.metrics import (
    GRADE_COUNT,
    Metrics,
    clip_grades_to_ranges,
    compute_auc,
    compute_binary_metrics,
    compute_calibration_metrics,
    compute_grading_metrics,
    compute_proportion_with_ci,
    compute_two_proportion_p_value,
)
from eyepost_calibration.evaluation.screening_metrics import (
    compute_answer_metrics,
    compute_other_disease_metrics,
    compute_visit_metrics,
)


class EvaluationSample(NamedTuple):
    label: Label
    result: Result


class _BinaryTask(NamedTuple):
    is_positive: Callable[[Label], bool]
    is_flagged: Callable[[Result], bool]
    get_score: Callable[[Result], float | None]


def _get_min_grade(result: Result) -> int:
    return result.grade_range[0] if result.grade_range else 0


_BINARY_TASKS = {
    "any_dr": _BinaryTask(
        lambda label: bool(label.grade), lambda result: _get_min_grade(result) >= 1, lambda result: result.severity
    ),
    "referable": _BinaryTask(
        lambda label: bool(label.referable),
        lambda result: bool(result.refer),
        lambda result: result.severity if result.p_referable is None else result.p_referable,
    ),
    "vision_threatening": _BinaryTask(
        lambda label: is_urgent(label.grade, label.dme),
        lambda result: is_urgent(_get_min_grade(result), result.macular_risk),
        lambda result: result.severity,
    ),
}


def evaluate_samples(samples: Sequence[EvaluationSample], by: str | None = None) -> Metrics:
    """Return the metrics of `samples`, and under `groups` those of each value of the column `by`, or of each source.

    The top-level metrics cover the graded photos; `visits`, `rejected` and `screening` include the others.
    """
    labelled = [sample for sample in samples if sample.label.grade is not None]
    graded = [sample for sample in labelled if sample.result.status == "graded"]
    metrics = {
        "n": len(graded),
        "photos": len(samples),
        "labelled": len(labelled),
        "rejected": dict(Counter(sample.result.status for sample in labelled if sample.result.status != "graded")),
        "visits": compute_visit_metrics(samples),
        "answers": compute_answer_metrics(samples),
        **_compute_grade_metrics(graded),
        **{name: _compute_task_metrics(task, graded) for name, task in _BINARY_TASKS.items()},
        "by_patient": {
            name: _compute_task_metrics(task, graded, by_patient=True) for name, task in _BINARY_TASKS.items()
        },
        "screening": _compute_screening_metrics(labelled),
        "gate": _compute_gate_metrics(samples),
    }
    if len(ungated := [sample for sample in labelled if sample.result.refer is not None]) > len(graded):
        metrics["without_gate"] = {
            "n": len(ungated),
            **_compute_grade_metrics(ungated),
            "referable": _compute_task_metrics(_BINARY_TASKS["referable"], ungated),
        }
    if other_disease := compute_other_disease_metrics(samples):
        metrics["other_disease"] = other_disease
    if risk_matches := [
        label.dme == result.macular_risk for label, result in graded if None not in (label.dme, result.macular_risk)
    ]:
        metrics["macular_risk"] = {
            "n": len(risk_matches),
            **compute_proportion_with_ci("accuracy", sum(risk_matches), len(risk_matches)),
        }
    if probabilities := [
        (bool(label.referable), result.p_referable) for label, result in graded if result.p_referable is not None
    ]:
        metrics["calibration"] = compute_calibration_metrics(*zip(*probabilities, strict=True))
    groups = defaultdict(list)
    for sample in samples:
        groups[sample.label.cells.get(by, "") if by else sample.label.source].append(sample)
    if len(groups) > 1:
        metrics["groups"] = {name or "(empty)": evaluate_samples(group, by) for name, group in sorted(groups.items())}
    return metrics


def match_predictions(labels: Sequence[Label], path: Path) -> list[EvaluationSample]:
    """Pair `labels` with another system's grades, read from `path`.

    An empty grade is a rejected photo. A graded label with no matching row raises `EyepostError`.
    """
    rows = read_labels(path, require_photos=False)
    rows_by_path = {row.path: row for row in rows}
    rows_by_stem = defaultdict(list)
    for row in rows:
        rows_by_stem[strip_suffixes(row.path.name).lower()].append(row)
    stem_counts = Counter(strip_suffixes(label.path.name).lower() for label in labels)
    samples = []
    for label in labels:
        stem = strip_suffixes(label.path.name).lower()
        prediction = rows_by_path.get(label.path) or (
            rows_by_stem[stem][0] if len(rows_by_stem[stem]) == stem_counts[stem] == 1 else None
        )
        if prediction is None and label.grade is not None:
            raise EyepostError(f"{path} has no row for {label.path}. Leave its grade empty if it was rejected.")
        result = Result(file=str(label.path), status="retake")
        if prediction and (grade := prediction.grade) is not None:
            result = Result(
                file=result.file,
                status="graded",
                grade=grade,
                grade_range=(grade, grade),
                severity=grade,
                refer=prediction.referable,
                macular_risk=prediction.dme,
                macula_in_view=True,
            )
        samples.append(EvaluationSample(label, result))
    return samples


def _compute_grade_metrics(samples: Sequence[EvaluationSample]) -> Metrics:
    true_grades = [label.grade or 0 for label, _ in samples]
    ranges = [result.grade_range or (0, 0) for _, result in samples]
    predicted_grades = clip_grades_to_ranges(true_grades, ranges)
    metrics = compute_grading_metrics(true_grades, predicted_grades, [label.patient_key for label, _ in samples])
    return metrics | {
        "merged_grades": sorted({grade_range for grade_range in ranges if grade_range[0] != grade_range[1]})
    }


def _compute_task_metrics(task: _BinaryTask, samples: Sequence[EvaluationSample], by_patient: bool = False) -> Metrics:
    """With `by_patient`, compare each patient's most severe label with their most severe result."""
    units = defaultdict(list)
    for index, sample in enumerate(samples):
        units[sample.label.patient_key if by_patient else str(index)].append(sample)
    return compute_binary_metrics(
        [any(task.is_positive(label) for label, _ in unit) for unit in units.values()],
        [any(task.is_flagged(result) for _, result in unit) for unit in units.values()],
        [max(task.get_score(result) or 0.0 for _, result in unit) for unit in units.values()],
        [unit[0].label.patient_key for unit in units.values()],
    )


def _compute_screening_metrics(samples: Sequence[EvaluationSample]) -> Metrics:
    """Cover every labelled photo. An ungraded one counts as referred, as it is once the retakes are exhausted."""
    is_referred = [result.status != "graded" or bool(result.refer) for _, result in samples]
    severe_referred = [flag for flag, (label, _) in zip(is_referred, samples, strict=True) if label.is_severe]
    metrics = compute_binary_metrics([bool(label.referable) for label, _ in samples], is_referred, None, [])
    return metrics | compute_proportion_with_ci("severe_sent_on", sum(severe_referred), len(severe_referred))


def _compute_gate_metrics(samples: Sequence[EvaluationSample]) -> Metrics:
    def compute_pass_rate(group: Sequence[EvaluationSample]) -> Metrics:
        return {
            "n": len(group),
            **compute_proportion_with_ci("passed", sum(result.status == "graded" for _, result in group), len(group)),
        }

    quality_labelled = [
        (gradability > 0.5, sample) for sample in samples if (gradability := get_gradability(sample.label)) is not None
    ]
    good, poor = (
        [sample for is_gradable, sample in quality_labelled if is_gradable == expected] for expected in (True, False)
    )
    laterality_matches = [
        label.eye == result.anatomy_eye for label, result in samples if label.eye and result.centred_on
    ]
    grader_metrics = {
        name: _compute_task_metrics(
            _BINARY_TASKS["referable"],
            [sample for sample in group if None not in (sample.label.grade, sample.result.refer)],
        )
        for name, group in (("good", good), ("mixed", good + poor), ("poor", poor))
    }
    correct_counts = [
        grader_metrics[name]["counts"]["tp"] + grader_metrics[name]["counts"]["tn"] for name in ("good", "poor")
    ]
    return {
        **compute_pass_rate(samples),
        "auc": compute_auc(
            [is_gradable for is_gradable, _ in quality_labelled],
            [sample.result.gradeability for _, sample in quality_labelled],
        ),
        "gradable": compute_pass_rate(good),
        "ungradable": compute_pass_rate(poor),
        "by_grade": [
            compute_pass_rate([sample for sample in samples if sample.label.grade == grade])
            for grade in range(GRADE_COUNT)
        ],
        **compute_proportion_with_ci("side_right", sum(laterality_matches), len(laterality_matches)),
        "grader": grader_metrics,
        "good_against_poor_p": compute_two_proportion_p_value(
            correct_counts, [grader_metrics[name]["n"] for name in ("good", "poor")]
        ),
    }
