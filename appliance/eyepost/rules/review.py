"""How a clinician's decision replaces the model's for one photo."""

from typing import Annotated

import msgspec

from eyepost.output_schema import (
    GRADE,
    MACULAR_RISK,
    OTHER_DISEASE,
    derive_referral_reasons,
)
from eyepost.rules.visit import Finding


class Review(msgspec.Struct, frozen=True):
    """A clinician's reading. `grade=None` means ungradable; None in a later field means not assessed."""

    actor: str = msgspec.field(name="who")
    grade: Annotated[int, msgspec.Meta(ge=0, le=GRADE.max_level)] | None = None
    macular_risk: Annotated[int, msgspec.Meta(ge=0, le=MACULAR_RISK.max_level)] | None = None
    macula_in_view: bool = False
    other_disease: bool | None = None


def apply_review(finding: Finding, review: Review) -> Finding:
    """Return the model's `finding` with what `review` assessed replaced; the rest of the model's answer stands.

    "Ungradable" is no decision against a referral: a photo that the model referred still refers.
    """
    reviewed = Finding(finding.eye, is_unresolved=finding.is_unresolved, is_reviewed=True)
    if review.grade is None:
        return (
            msgspec.structs.replace(reviewed, refer=True, referral_reasons=("ungradable",))
            if finding.refer
            else reviewed
        )
    macular_risk = finding.macular_risk if review.macular_risk is None else review.macular_risk
    model_found_other_disease = OTHER_DISEASE.referral_reason in finding.referral_reasons
    other_disease = model_found_other_disease if review.other_disease is None else review.other_disease
    reasons = derive_referral_reasons(review.grade, macular_risk, other_disease)
    return msgspec.structs.replace(
        reviewed,
        refer=bool(reasons),
        grade=review.grade,
        macular_risk=macular_risk,
        macula_in_view=review.macula_in_view,
        referral_reasons=reasons,
    )
