"""The networks' outputs, each declared once. The rules, the toolchain, the page and the exports read these."""

from dataclasses import dataclass

from eyepost.result import ReferralReason

# Self-test tolerances. Two INT8 runtimes round differently, and the differences grow from layer to layer. A wrong
# engine, a stale buffer or swapped channels are off by whole logits.
SCORE_TOLERANCE = 0.4
TENSOR_TOLERANCES = {"landmarks": 0.03, "lesions": 1.5}


@dataclass(frozen=True)
class GraderOutput:
    """An ordinal finding with levels 0 to `max_level`. The grader gives one logit for each "level > k"."""

    name: str  # the field of a clinician's review, and of the page's form
    title: str
    score_names: tuple[str, ...]  # stored in manifests; index k is the logit of "level > k"
    label_columns: tuple[str, ...]  # the column in a label file, then its aliases
    referral_level: int
    urgent_level: int | None
    referral_reason: ReferralReason
    tolerance: float = SCORE_TOLERANCE  # on each logit, in the self-test

    @property
    def max_level(self) -> int:
        return len(self.score_names)

    @property
    def levels(self) -> range:
        return range(self.max_level + 1)

    @property
    def code(self) -> str:
        """The local code of the FHIR component that reports the level."""
        return self.name.replace("_", "-")

    @property
    def label_column(self) -> str:
        return self.label_columns[0]

    @property
    def referral_score(self) -> str:
        """The name of the logit of "level >= `referral_level`"."""
        return self.score_names[self.referral_level - 1]

    def is_referable(self, level: int | None) -> bool:
        """Return whether `level` refers. None means not assessed, and gives False."""
        return level is not None and level >= self.referral_level

    def is_urgent(self, level: int | None) -> bool:
        """Return whether `level` refers urgently. None means not assessed, and gives False."""
        return level is not None and self.urgent_level is not None and level >= self.urgent_level


GRADE = GraderOutput(
    name="grade",
    title="Diabetic retinopathy severity",  # the ICDR scale
    score_names=("over_0", "over_1", "over_2", "over_3"),
    label_columns=("grade", "level", "retinopathy_grade", "dr_grade", "dr_level", "icdr"),
    referral_level=2,
    urgent_level=3,
    referral_reason="retinopathy",
)
MACULAR_RISK = GraderOutput(
    name="macular_risk",
    title="Macular-oedema risk",  # 1: hard exudates; 2: hard exudates near the fovea
    score_names=("oedema_over_0", "oedema_over_1"),
    label_columns=("dme", "risk_of_macular_edema", "risk_of_macular_oedema"),
    referral_level=2,
    urgent_level=2,
    referral_reason="macular_oedema",
)
OTHER_DISEASE = GraderOutput(
    name="other_disease",
    title="Retinal disease other than diabetic retinopathy",
    score_names=("other_disease",),
    label_columns=("other_disease",),
    referral_level=1,
    urgent_level=None,
    referral_reason="other_disease",
)
GRADER_OUTPUTS = (GRADE, MACULAR_RISK, OTHER_DISEASE)

# Each score's output and boundary k, in the order of the grader's `scores` tensor.
SCORE_BOUNDARIES = {name: (output, k) for output in GRADER_OUTPUTS for k, name in enumerate(output.score_names)}
GRADER_SCORES = tuple(SCORE_BOUNDARIES)
ANY_DR_SCORE = GRADE.score_names[0]

QUALITY_DEFECTS = ("blurred", "dark", "bright", "hazy", "obscured")
GATE_SCORES = ("fundus", "gradable", *QUALITY_DEFECTS)
LESIONS = ("microaneurysm", "haemorrhage", "hard_exudate", "soft_exudate")


def derive_referral_reasons(
    grade: int | None, macular_risk: int | None, other_disease: int | None = None
) -> tuple[ReferralReason, ...]:
    """Return the reason code of each level that refers; empty if none does."""
    levels = zip(GRADER_OUTPUTS, (grade, macular_risk, other_disease), strict=True)
    return tuple(output.referral_reason for output, level in levels if output.is_referable(level))


def is_urgent(grade: int | None, macular_risk: int | None) -> bool:
    """Return whether the levels are vision-threatening."""
    return GRADE.is_urgent(grade) or MACULAR_RISK.is_urgent(macular_risk)
