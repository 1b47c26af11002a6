"""Stored network outputs of a labelled photo, from which its result follows for any thresholds."""

from dataclasses import dataclass

from eyepost.result import Result
from eyepost.rules.photo import Anatomy, GateResult, ImageMetrics, Logits, gate_photo, grade_photo, is_grade_accepted
from eyepost.rules.thresholds import Thresholds
from eyepost_calibration.datasets.labels import Label


@dataclass(frozen=True)
class PhotoOutputs:
    """One photo's label, and everything that the decision rules read."""

    label: Label
    image_metrics: ImageMetrics
    anatomy: Anatomy
    gate_logits: Logits
    grader_logits: Logits

    def apply_gate(self, thresholds: Thresholds) -> GateResult:
        """Return the gate's decision under `thresholds`."""
        return gate_photo(self.image_metrics, self.gate_logits, self.anatomy, thresholds)

    def make_result(self, thresholds: Thresholds) -> Result:
        """Return the decisions of `Screener.grade(path, grade_all=True)`, without its marks and messages."""
        gating, grading = self.apply_gate(thresholds), grade_photo(self.grader_logits, thresholds)
        is_graded = is_grade_accepted(gating, grading, thresholds)
        return Result(
            file=str(self.label.path),
            status="graded" if is_graded or gating.status == "passed" else gating.status,
            reasons=() if is_graded else gating.reasons,
            gradeability=gating.gradeability,
            eye=self.anatomy.eye if is_graded else None,
            macula_in_view=self.anatomy.macula_in_view if is_graded else None,
            **(vars(grading) if gating.status != "not_fundus" else {}),
        )
