"""The evaluation as terminal text."""

from collections.abc import Iterable, Iterator

from eyepost.result import ANSWERS
from eyepost_calibration.evaluation.html_report import format_metric
from eyepost_calibration.evaluation.metrics import Metrics

_BINARY_TASKS = {
    "any_dr": "any retinopathy",
    "referable": "referable",
    "screening": "referable, with rejected photos sent on",
}


def format_evaluation(model_name: str, evaluation: Metrics) -> Iterator[str]:
    """Yield the lines for all photos, then for each group, then for each perturbation."""
    for group_name, row in {model_name: evaluation, **evaluation.get("groups", {})}.items():
        yield f"{group_name}: {row['n']} of {row['labelled']} labelled photos graded"
        yield from format_visit_metrics(row["visits"])
        for name, answers in row["answers"].items():
            if answers["n"]:
                yield f"  {answers['n']} {name.replace('_', '-')} photos: {_format_values(answers, ANSWERS)}"
        yield f"  accuracy {format_metric(row, 'accuracy')}, quadratic kappa {format_metric(row, 'qwk')}"
        for key, title in _BINARY_TASKS.items():
            yield f"  {title}: {_format_values(row[key], ('sensitivity', 'specificity', 'auc'))}"
        if other_disease := row.get("other_disease"):
            yield (
                f"  other disease: {_format_values(other_disease, ('flagged', 'auc'))}; "
                f"healthy photos flagged {format_metric(other_disease['healthy'], 'flagged')}"
            )
    for perturbation, row in evaluation.get("steadiness", {}).items():
        yield (
            f"{perturbation}: referral flipped {format_metric(row, 'flipped')}, "
            f"clear to refer or back {format_metric(row, 'reversed')}, "
            f"no longer graded {format_metric(row, 'refused')}"
        )


def format_visit_metrics(visit_metrics: Metrics) -> Iterator[str]:
    """Yield one line for each non-empty patient group in the result of `compute_visit_metrics`."""
    for name in ("referable", "severe", "other"):
        if (row := visit_metrics[name])["n"]:
            events = _format_values(row, ("cleared", "referred", "unfinished", "second_photo_requested"))
            yield f"  {row['n']} {name} patients: {events}"


def _format_values(row: Metrics, keys: Iterable[str]) -> str:
    return (
        ", ".join(f"{key.replace('_', ' ')} {format_metric(row, key)}" for key in keys if row[key] is not None) or "-"
    )
