"""From a visit's photos to each eye's state and the patient's outcome. The photos' order never matters."""

import math
from collections.abc import Iterable, Sequence
from typing import Literal, get_args

import msgspec

from eyepost.output_schema import (
    GRADE,
    derive_referral_reasons,
    is_urgent,
)
from eyepost.result import EYES, Eye, ReferralReason, Result

Outcome = Literal["no_referral", "incomplete", "ungradable", "refer", "refer_urgent"]
OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)  # mildest first
REFERRAL_OUTCOMES: tuple[Outcome, ...] = ("refer_urgent", "refer", "ungradable")

# Retake reasons that describe the file, not the eye: they use up no attempt.
_FILE_REASONS = {"multiple_fields", "too_small"}


class Finding(msgspec.Struct, frozen=True):
    """What one photo contributes to its visit. `refer` is None unless the photo was graded."""

    eye: Eye | None = None
    refer: bool | None = None
    grade: int | None = None  # the lower bound, if the model has fewer levels
    macular_risk: int | None = None
    macula_in_view: bool = False
    is_unresolved: bool = msgspec.field(default=False, name="unsettled")  # queued, or has an open question
    max_grade: int | None = None  # the upper bound; None means equal to `grade`
    uncertain: bool = False
    referral_margin: float | None = None
    referral_reasons: tuple[ReferralReason, ...] = ()
    is_attempt: bool = True  # False for a file that says nothing about the eye, such as an infrared frame
    is_reviewed: bool = False  # a clinician's decision; with no `grade`, that decision is "ungradable"


class EyeState(msgspec.Struct, frozen=True):
    """One eye's result. `grade` is None if the eye has no grade, or if `grade_range` spans several."""

    outcome: Outcome
    grade: int | None
    macular_risk: int | None
    failed_attempt_count: int = msgspec.field(name="tries")  # fundus photos that gave no gradable macula view
    grade_range: tuple[int, int] | None = None
    referral_reasons: tuple[ReferralReason, ...] = ()
    needs_photo: bool = False
    cleared_after_uncertain: bool = False


class VisitState(msgspec.Struct, frozen=True):
    """A visit's result. It is `finished` when neither eye needs a photo and no finding is unresolved."""

    outcome: Outcome
    right: EyeState
    left: EyeState
    finished: bool
    referral_reasons: tuple[ReferralReason, ...] = ()
    overread_first: bool = False  # cleared after an uncertain photo

    def get_eye_state(self, eye: Eye) -> EyeState:
        """Return the state of `eye`."""
        return self.right if eye == "right" else self.left

    def get_requested_eye(self) -> Eye | None:
        """Return the eye to photograph next: one that is under way before one that is not, then right before left."""
        candidates = [eye for eye in EYES if self.get_eye_state(eye).needs_photo]
        return min(candidates, key=lambda eye: not _is_started(self.get_eye_state(eye)), default=None)


def make_finding(result: Result, requested_eye: Eye | None = None, is_unresolved: bool = False) -> Finding:
    """Convert `result` to a finding. An ungraded photo with no laterality is an attempt at `requested_eye`."""
    is_unresolved = is_unresolved or result.status == "pending"
    if result.status != "graded" or result.grade_range is None:
        is_attempt = result.status == "retake" and _FILE_REASONS.isdisjoint(result.reasons)
        return Finding(result.eye or requested_eye, is_unresolved=is_unresolved, is_attempt=is_attempt)
    return Finding(
        eye=result.eye,
        refer=result.refer,
        grade=result.grade_range[0],
        max_grade=result.grade_range[1],
        macular_risk=result.macular_risk,
        macula_in_view=bool(result.macula_in_view),
        is_unresolved=is_unresolved,
        uncertain=bool(result.uncertain),
        referral_margin=result.referral_margin,
        referral_reasons=result.referral_reasons or _infer_referral_reasons(result),
    )


def get_photo_outcome(finding: Finding) -> Outcome:
    """Return the referral level of `finding` alone. Grade 3 or 4, or exudates near the fovea, is urgent."""
    if not finding.refer:
        return "no_referral"
    if finding.grade is None:
        return "ungradable"
    return "refer_urgent" if is_urgent(finding.grade, finding.macular_risk) else "refer"


def get_worst_outcome(outcomes: Iterable[Outcome]) -> Outcome:
    """Return the most severe of `outcomes`, or "no_referral" if there are none."""
    return max(outcomes, key=OUTCOMES.index, default="no_referral")


def compute_eye_state(eye: Eye, findings: Sequence[Finding], max_attempts: int, is_closed: bool = False) -> EyeState:
    """Combine the resolved `findings` of `eye`, each of which must be a distinct photo.

    A confident referral always refers. An uncertain photo refers unless the eye has a macula view and the mean
    `referral_margin` of two or more photos is below 0. `is_closed` (the operator has finished the visit) and
    `max_attempts` both end the request for that second photo.
    """
    resolved = [finding for finding in findings if finding.eye == eye and not finding.is_unresolved]
    graded = [finding for finding in resolved if finding.grade is not None]
    failed_count = sum(f.is_attempt and (f.grade is None or not f.macula_in_view) for f in resolved)
    has_macula_view = any(finding.macula_in_view for finding in graded)
    outcome = get_worst_outcome(get_photo_outcome(finding) for finding in resolved if not finding.uncertain)
    needs_photo = is_cleared_by_mean = False
    if outcome in ("no_referral", "ungradable") and any(finding.uncertain for finding in graded):
        is_below_threshold = _is_mean_below_threshold(graded)
        if is_below_threshold and has_macula_view and outcome == "no_referral":
            is_cleared_by_mean = True
        else:
            can_be_cleared = outcome == "no_referral" and (is_below_threshold or len(graded) < 2)
            outcome, needs_photo = "refer", can_be_cleared and not is_closed and failed_count < max_attempts
    elif outcome == "no_referral" and not has_macula_view:
        is_exhausted = failed_count >= max_attempts or any(f.is_reviewed and f.grade is None for f in resolved)
        outcome = "ungradable" if is_exhausted else "incomplete"
    if outcome == "ungradable":
        return EyeState(outcome, None, None, failed_count, referral_reasons=("ungradable",))
    if outcome == "incomplete":
        return EyeState(outcome, None, None, failed_count, needs_photo=True)
    min_grade, max_grade = _combine_grades(graded, is_cleared_by_mean)
    return EyeState(
        outcome,
        grade=min_grade if min_grade == max_grade else None,
        macular_risk=max((f.macular_risk for f in graded if f.macular_risk is not None), default=None),
        failed_attempt_count=failed_count,
        grade_range=(min_grade, max_grade),
        referral_reasons=() if outcome == "no_referral" else _merge_reasons(graded),
        needs_photo=needs_photo,
        cleared_after_uncertain=is_cleared_by_mean,
    )


def compute_visit_state(findings: Sequence[Finding], max_attempts: int, is_closed: bool = False) -> VisitState:
    """The worse eye decides. A finding that is unresolved, or of an unknown eye, can refer but never clear."""
    right, left = (compute_eye_state(eye, findings, max_attempts, is_closed) for eye in EYES)
    unattributed = [finding for finding in findings if finding.is_unresolved or finding.eye is None]
    has_unresolved = any(finding.is_unresolved for finding in findings)
    outcome = get_worst_outcome(
        [
            right.outcome,
            left.outcome,
            "incomplete" if has_unresolved else "no_referral",
            *map(get_photo_outcome, unattributed),
        ]
    )
    return VisitState(
        outcome,
        right,
        left,
        finished=not (right.needs_photo or left.needs_photo or has_unresolved),
        referral_reasons=_merge_reasons([right, left, *unattributed]),
        overread_first=outcome == "no_referral" and (right.cleared_after_uncertain or left.cleared_after_uncertain),
    )


def _infer_referral_reasons(result: Result) -> tuple[ReferralReason, ...]:
    """For a stored result that predates `referral_reasons`."""
    reasons = derive_referral_reasons(result.grade_range[1] if result.grade_range else 0, result.macular_risk)
    return (reasons or ("retinopathy",)) if result.refer else ()


def _is_started(state: EyeState) -> bool:
    return state.failed_attempt_count > 0 or state.outcome != "incomplete"


def _is_mean_below_threshold(graded: Sequence[Finding]) -> bool:
    """A clinician's non-referable grade of a macula view outweighs any uncertain photo of the same eye."""
    if any(finding.is_reviewed and finding.macula_in_view for finding in graded):
        return True
    margins = [finding.referral_margin for finding in graded if finding.referral_margin is not None]
    return len(margins) >= 2 and math.fsum(margins) < 0


def _combine_grades(graded: Sequence[Finding], is_cleared_by_mean: bool) -> tuple[int, int]:
    """Return the bounds of the worst grade. In a cleared eye, a referable grade counts as "0 or 1"."""
    ranges = [(finding.grade or 0, finding.max_grade or finding.grade or 0) for finding in graded]
    if is_cleared_by_mean:
        ranges = [(0, GRADE.referral_level - 1) if GRADE.is_referable(bounds[1]) else bounds for bounds in ranges]
    return max(lower for lower, _ in ranges), max(upper for _, upper in ranges)


def _merge_reasons(sources: Sequence[Finding | EyeState]) -> tuple[ReferralReason, ...]:
    reasons = {reason for source in sources for reason in source.referral_reasons}
    return tuple(reason for reason in get_args(ReferralReason) if reason in reasons)
