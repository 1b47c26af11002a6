"""Clinic-level metrics: visit outcomes by patient, the three answers by photo, and the other-disease flag."""

from collections import Counter
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from eyepost.config import VisitConfig
from eyepost.output_schema import (
    OTHER_DISEASE,
)
from eyepost.result import ANSWERS, EYES, Eye, Result, classify_answer
from eyepost.rules.visit import REFERRAL_OUTCOMES, Finding, compute_visit_state, make_finding
from eyepost_calibration.datasets.grouping import group_by_patient, group_by_source
from eyepost_calibration.datasets.labels import Label
from eyepost_calibration.evaluation.metrics import (
    Metrics,
    compute_binary_metrics,
    compute_fractions,
    compute_proportion_with_ci,
)

LabelledResults = Sequence[tuple[Label, Result]]

VISIT_EVENTS = ("cleared", "referred", "unfinished", "second_photo_requested", "referred_uncertain")
MAX_ATTEMPTS = VisitConfig().max_attempts
_MAX_REPLAYED_FINDINGS = 32  # bounds the quadratic replay if a label file gives one patient thousands of photos
_PHOTO_CLASSES: dict[str, Callable[[Label], bool]] = {
    "healthy": lambda label: label.is_healthy,
    "non_referable": lambda label: label.needs_no_referral,
    "referable": lambda label: bool(label.referable),
    "severe": lambda label: label.is_severe,
}


def compute_visit_metrics(samples: LabelledResults) -> Metrics:
    """Run each labelled patient's photos through the visit rules as one visit, retakes included.

    `cleared`, `referred` and `unfinished` sum to 1. `referred_uncertain` is the part of `referred` that another
    photo could still clear. `all_photos_graded` repeats the metrics for the patients who had no retake.
    """
    simulated = [(visit, simulate_visit(visit)) for visit in group_by_patient(samples)]
    without_retakes = [row for row in simulated if all(result.status == "graded" for _, result in row[0])]
    return _summarize_visits(simulated) | {"all_photos_graded": _summarize_visits(without_retakes)}


def compute_source_metrics(samples: LabelledResults) -> dict[str, Metrics]:
    """Return each source's visit outcomes and answers without intervals, small enough for a bundle's manifest."""

    def drop_intervals(groups: Metrics) -> Metrics:
        return {
            name: {key: round(value, 4) for key, value in row.items() if not key.endswith("_ci")}
            for name, row in groups.items()
            if row.get("n")
        }

    return {
        rows[0][0].source: {
            "visits": drop_intervals(compute_visit_metrics(rows)),
            "answers": drop_intervals(compute_answer_metrics(rows)),
        }
        for rows in group_by_source(samples)
    }


def simulate_visit(visit: LabelledResults) -> set[str]:
    """Return the `VISIT_EVENTS` of one patient whose photos arrive in the order of `visit`.

    If the label file has only one of the patient's eyes, that eye decides the visit.
    """
    findings = _make_findings(visit)
    if len({label.eye for label, _ in visit}) == 1 and (len(visit) == 1 or visit[0][0].eye):
        findings = [replace(finding, eye=eye) for finding in findings for eye in EYES]
    prefix_lengths = [*range(1, min(len(findings), _MAX_REPLAYED_FINDINGS)), len(findings)]
    states = [compute_visit_state(findings[:length], MAX_ATTEMPTS) for length in prefix_lengths]
    final_state = states[-1]
    referring_eyes = [state for state in (final_state.right, final_state.left) if state.outcome in REFERRAL_OUTCOMES]
    events = {
        "cleared": final_state.outcome == "no_referral",
        "referred": final_state.outcome in REFERRAL_OUTCOMES,
        "unfinished": final_state.outcome == "incomplete",
        "second_photo_requested": any(
            eye.outcome == "refer" and eye.needs_photo for state in states for eye in (state.right, state.left)
        ),
        "referred_uncertain": bool(referring_eyes) and all(state.needs_photo for state in referring_eyes),
    }
    return {event for event, occurred in events.items() if occurred}


def compute_answer_metrics(samples: LabelledResults) -> Metrics:
    """For each class of photo, the fraction of its graded photos with each answer, and the fraction not graded."""
    answer_metrics = {}
    for name, is_member in _PHOTO_CLASSES.items():
        results = [result for label, result in samples if is_member(label)]
        counts = Counter(classify_answer(r.refer, r.uncertain) for r in results if r.status == "graded")
        answer_metrics[name] = {
            "n": counts.total(),
            **compute_fractions(ANSWERS, counts, counts.total()),
            **compute_proportion_with_ci("not_graded", len(results) - counts.total(), len(results)),
        }
    return answer_metrics


def compute_other_disease_metrics(samples: LabelledResults) -> Metrics | None:
    """Flag rates among graded photos, and AUCs; None if the model reports no `p_other_disease`."""
    graded = [sample for sample in samples if sample[1].status == "graded" and sample[1].p_other_disease is not None]
    if not graded:
        return None
    positives = [sample for sample in graded if sample[0].other_disease]
    healthy = [sample for sample in graded if sample[0].is_healthy]

    def compute_flag_rate(group: LabelledResults) -> Metrics:
        flagged_count = sum(OTHER_DISEASE.referral_reason in result.referral_reasons for _, result in group)
        return {"n": len(group), **compute_proportion_with_ci("flagged", flagged_count, len(group))}

    def compute_auc_with_ci(group: LabelledResults) -> Metrics:
        binary_metrics = compute_binary_metrics(
            [bool(label.other_disease) for label, _ in group],
            [OTHER_DISEASE.referral_reason in result.referral_reasons for _, result in group],
            [result.p_other_disease or 0.0 for _, result in group],
            [label.patient_key for label, _ in group],
        )
        return {key: binary_metrics.get(key) for key in ("auc", "auc_ci")}

    return {
        **compute_flag_rate(graded),
        **compute_auc_with_ci([sample for sample in graded if sample[0].other_disease is not None]),
        "positive": compute_flag_rate(positives),
        "healthy": compute_flag_rate(healthy),
        "against_healthy": compute_auc_with_ci(positives + healthy),
    }


def _make_findings(visit: LabelledResults) -> list[Finding]:
    """A photo whose laterality neither its label nor its result gives goes to the eye with fewer photos."""
    known_eyes = [label.eye or result.eye for label, result in visit]
    photo_counts = Counter(known_eyes)
    findings = []
    for known_eye, (_, result) in zip(known_eyes, visit, strict=True):
        eye: Eye = next((eye for eye in EYES if eye == known_eye), min(EYES, key=photo_counts.__getitem__))
        photo_counts[eye] += known_eye is None
        findings.append(replace(make_finding(result), eye=eye))
    return findings


def _summarize_visits(simulated: Sequence[tuple[LabelledResults, set[str]]]) -> Metrics:
    groups: dict[str, list[set[str]]] = {"referable": [], "severe": [], "other": []}
    for visit, events in simulated:
        labels = [label for label, _ in visit]
        if any(label.is_severe for label in labels):
            groups["severe"].append(events)
        if any(label.referable for label in labels):
            groups["referable"].append(events)
        elif any(label.grade is not None for label in labels) and not any(label.other_disease for label in labels):
            groups["other"].append(events)
    return {
        name: {
            "n": len(group),
            **compute_fractions(VISIT_EVENTS, Counter(e for row in group for e in row), len(group)),
        }
        for name, group in groups.items()
    }
