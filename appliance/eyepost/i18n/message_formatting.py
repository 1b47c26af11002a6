"""Sentences about a photo, an eye or a visit, shared by the page, the letter, the slip and the exports."""

from collections.abc import Sequence
from typing import Protocol

from eyepost.config import Config
from eyepost.i18n import messages
from eyepost.i18n.translation import Translate
from eyepost.output_schema import (
    GRADE,
)
from eyepost.result import ReferralReason
from eyepost.rules.follow_up import DAYS_PER_MONTH, compute_days_until_due
from eyepost.rules.visit import EyeState, Finding, VisitState


class DatedVisit(Protocol):
    """The attributes of a stored visit that `format_next_step` reads."""

    @property
    def state(self) -> VisitState: ...
    @property
    def is_backdated(self) -> bool: ...
    @property
    def due_on(self) -> str | None: ...
    @property
    def days_until_due(self) -> int | None: ...


def format_grading(
    grade_range: tuple[int, int], macular_risk: int | None, reasons: Sequence[ReferralReason], _: Translate
) -> str:
    """Describe a grading. A referred eye never reads as healthy, nor `grade_range` as its lower bound."""
    lower, upper = grade_range
    sentences = []
    if GRADE.is_referable(lower):
        grade = _(messages.GRADES[lower])
        sentences.append(grade if lower == upper else _("%(grade)s or worse") % {"grade": grade})
    elif "retinopathy" in reasons:
        sentences.append(_("Possible retinopathy: needs a closer look"))
    elif lower == upper and (lower or not reasons):
        sentences.append(_(messages.GRADES[lower]))
    elif not reasons:
        sentences.append(_("No referable disease"))
    if macular_risk:
        sentences.append(_(messages.MACULAR_RISKS[macular_risk]))
    if "other_disease" in reasons:
        sentences.append(_("Possible other eye disease: needs a closer look"))
    return ". ".join(sentences)


def format_photo_result(finding: Finding, _: Translate) -> str:
    if finding.grade is None:
        return _("Not graded")
    if finding.uncertain:
        return _("Uncertain from this photo alone")
    grade_range = (finding.grade, finding.max_grade or finding.grade)
    return format_grading(grade_range, finding.macular_risk, finding.referral_reasons, _)


def format_eye_result(state: EyeState, _: Translate) -> str:
    if state.outcome == "ungradable":
        return _("Could not be graded")
    if state.outcome == "incomplete":
        return _("Not graded")
    if state.needs_photo:
        return _("Possible retinopathy: needs a closer look")
    grade_range = state.grade_range or (state.grade or 0, state.grade or 0)  # a version 1 state has only `grade`
    reasons = state.referral_reasons or (() if state.outcome == "no_referral" else ("retinopathy",))
    return format_grading(grade_range, state.macular_risk, reasons, _)


def format_next_step(visit: DatedVisit, config: Config, _: Translate) -> str:
    """Return the follow-up advice. It uses the stored due date, so it matches the exports after a settings change."""
    days = visit.days_until_due or compute_days_until_due(visit.state, config.visits)
    if days is None:
        return _("Both eyes need a gradable photo.")
    if visit.state.outcome == "no_referral":
        if visit.is_backdated:
            return _("The next screening is due on %(date)s.") % {"date": visit.due_on}
        return _("Come back in %(months)d months.") % {"months": round(days / DAYS_PER_MONTH)}
    if visit.is_backdated:
        text = _("See an eye specialist by %(date)s, or at once if that has passed.") % {"date": visit.due_on}
    else:
        text = _("See an eye specialist within %(days)d days.") % {"days": days}
    return f"{text} {config.site.refer_to}".strip()
