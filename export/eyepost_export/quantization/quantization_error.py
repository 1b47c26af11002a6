"""Quantization error: INT8 against FP32 decisions and AUC, on the same photos with the same thresholds."""

import msgspec
import numpy as np

from eyepost.rules.photo import compute_referable_logit
from eyepost.rules.thresholds import Thresholds
from eyepost_calibration.datasets.quality_labels import get_gradability
from eyepost_calibration.evaluation.metrics import (
    clip_grades_to_ranges,
    compute_auc,
    compute_confusion_matrix,
    compute_quadratic_kappa,
)
from eyepost_export.quantization.validation_set import OutputsByRole, ValidationSet

MAX_CHANGED_REFERRALS = 0.01
MAX_CHANGED_CONFIDENCE = 0.02  # between uncertain and refer: this adds or saves a photo, and both answers refer
MAX_CHANGED_GATE_DECISIONS = 0.02
MAX_AUC_LOSS = 0.005


class QuantizationMetrics(msgspec.Struct, frozen=True):
    """One target's changed decisions, as photo counts, and its accuracy. The manifest stores these fields."""

    photo_count: int = msgspec.field(name="photos")
    newly_referred: int
    no_longer_referred: int
    confidence_changed: int  # photos that are uncertain in one graph and a confident referral in the other
    newly_passed: int
    newly_refused: int
    qwk: float | None
    auc: float | None
    gate_auc: float | None

    def list_grader_violations(self, reference: "QuantizationMetrics") -> list[str]:
        """Describe each grader limit that these metrics exceed; `reference` holds the FP32 metrics."""
        changed_fraction = (self.newly_referred + self.no_longer_referred) / self.photo_count
        return [
            *_list_violations("referral", changed_fraction, MAX_CHANGED_REFERRALS, reference.auc, self.auc),
            *_list_violations(
                "uncertain-or-refer", self.confidence_changed / self.photo_count, MAX_CHANGED_CONFIDENCE, None, None
            ),
        ]

    def list_gate_violations(self, reference: "QuantizationMetrics") -> list[str]:
        """Describe each gate limit that these metrics exceed; `reference` holds the FP32 metrics."""
        changed_fraction = (self.newly_passed + self.newly_refused) / self.photo_count
        return _list_violations("gate", changed_fraction, MAX_CHANGED_GATE_DECISIONS, reference.gate_auc, self.gate_auc)


def compute_quantization_metrics(
    validation_set: ValidationSet, reference: OutputsByRole, outputs: OutputsByRole, thresholds: Thresholds
) -> QuantizationMetrics:
    """Compare `outputs` with the FP32 `reference`.

    Referrals are compared on every photo, whether or not it passes the gate. An uncertain photo counts as referred.
    """
    labels, gradings = validation_set.labels, validation_set.apply_grader(outputs, thresholds)
    both_gradings = validation_set.apply_grader(reference, thresholds), gradings
    was_referred, is_referred = (np.array([result.refer for result in rows]) for rows in both_gradings)
    was_uncertain, is_uncertain = (np.array([result.uncertain for result in rows]) for rows in both_gradings)
    was_passed, is_passed = (
        np.array([result.status == "passed" for result in validation_set.apply_gate(role_outputs, thresholds)])
        for role_outputs in (reference, outputs)
    )
    graded_indices = [index for index, label in enumerate(labels) if label.grade is not None]
    true_grades = [labels[index].grade or 0 for index in graded_indices]
    predicted_grades = clip_grades_to_ranges(true_grades, [gradings[index].grade_range for index in graded_indices])
    quality_labelled = [
        (gradability > 0.5, logits["gradable"])
        for label, logits in zip(labels, validation_set.get_gate_logits(outputs), strict=True)
        if (gradability := get_gradability(label)) is not None
    ]
    return QuantizationMetrics(
        photo_count=len(labels),
        newly_referred=int((is_referred & ~was_referred).sum()),
        no_longer_referred=int((was_referred & ~is_referred).sum()),
        confidence_changed=int((was_referred & is_referred & (was_uncertain != is_uncertain)).sum()),
        newly_passed=int((is_passed & ~was_passed).sum()),
        newly_refused=int((was_passed & ~is_passed).sum()),
        qwk=compute_quadratic_kappa(
            compute_confusion_matrix(np.array(true_grades, int), np.array(predicted_grades, int))
        ),
        auc=compute_auc(
            [bool(labels[index].referable) for index in graded_indices],
            [compute_referable_logit(outputs["grader"][index].logits, thresholds) for index in graded_indices],
        ),
        gate_auc=compute_auc(
            [is_gradable for is_gradable, _ in quality_labelled], [score for _, score in quality_labelled]
        ),
    )


def _list_violations(
    decision_name: str, changed_fraction: float, max_fraction: float, float_auc: float | None, auc: float | None
) -> list[str]:
    violations = (
        [f"changes {changed_fraction:.1%} of {decision_name} decisions (at most {max_fraction:.0%})"]
        if changed_fraction > max_fraction
        else []
    )
    if float_auc is not None and auc is not None and float_auc - auc > MAX_AUC_LOSS:
        violations.append(f"loses {float_auc - auc:.4f} of {decision_name} AUC (at most {MAX_AUC_LOSS})")
    return violations
