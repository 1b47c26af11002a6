"""When a patient is next due: for screening if cleared, or at the eye clinic if referred."""

from typing import Protocol

from eyepost.output_schema import (
    GRADE,
)
from eyepost.rules.visit import REFERRAL_OUTCOMES, EyeState, Outcome, VisitState

DAYS_PER_MONTH = 365 / 12
_MACULAR_RISK_MONTHS = 3  # exudates away from the fovea, as in the ICO guidelines
_UNCERTAIN_MONTHS = 6


class Intervals(Protocol):
    """The site's `[visits]` settings."""

    @property
    def recall_months(self) -> int: ...
    @property
    def recall_months_mild(self) -> int: ...
    @property
    def refer_days(self) -> int: ...
    @property
    def urgent_days(self) -> int: ...
    @property
    def ungradable_days(self) -> int: ...


def compute_days_until_due(state: VisitState, intervals: Intervals) -> int | None:
    """Return the shortest interval that either eye calls for, or None for an incomplete visit."""
    eyes = (state.right, state.left)
    if state.outcome == "incomplete":
        return None
    if state.outcome == "no_referral":
        return round(DAYS_PER_MONTH * min(_get_recall_months(eye, intervals) for eye in eyes))
    days: dict[Outcome, int] = {
        "refer_urgent": intervals.urgent_days,
        "refer": intervals.refer_days,
        "ungradable": intervals.ungradable_days,
    }
    outcomes = [state.outcome, *(eye.outcome for eye in eyes if eye.outcome in REFERRAL_OUTCOMES)]
    if any(eye.grade_range and GRADE.is_urgent(eye.grade_range[1]) for eye in eyes):
        outcomes.append("refer_urgent")  # a model with fewer levels cannot rule it out
    return min(days[outcome] for outcome in outcomes)


def _get_recall_months(eye: EyeState, intervals: Intervals) -> int:
    months = [intervals.recall_months if eye.grade == 0 else intervals.recall_months_mild]
    if eye.macular_risk:
        months.append(_MACULAR_RISK_MONTHS)
    if eye.cleared_after_uncertain:
        months.append(_UNCERTAIN_MONTHS)
    return min(months)
