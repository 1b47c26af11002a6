"""Convert the networks' logits to one photo's status and grade."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from eyepost import limits
from eyepost.output_schema import (
    ANY_DR_SCORE,
    GRADE,
    MACULAR_RISK,
    OTHER_DISEASE,
    QUALITY_DEFECTS,
    derive_referral_reasons,
)
from eyepost.result import Centre, Eye, Point, ReferralReason
from eyepost.rules.thresholds import Thresholds

Logits = Mapping[str, float]

# Distances are fractions of the field's diameter. The disc is about 0.13 across, and 0.35 from the fovea.
_MAX_FOVEA_OFFSET = 0.25  # from the centre: leaves two disc diameters of retina around the fovea
_MAX_CENTRED_DISC_OFFSET = 0.22
_MAX_DISC_OFFSET = 0.54
_MIN_LATERALITY_OFFSET = 0.12  # horizontal, from fovea to disc; below it the laterality is unknown
_MIN_COVERAGE = 0.62  # of the whole circle; cameras that cut off top and bottom keep over 0.7
_BLURRED_SHARPNESS, _FOCUSED_SHARPNESS = 0.35, 0.47
_MIN_BRIGHTNESS, _SATURATED_BRIGHTNESS, _MIN_COLOUR_RATIO = 10.0, 245.0, 0.04


@dataclass(frozen=True)
class ImageMetrics:
    """Image statistics that need no network."""

    has_round_field: bool
    diameter: float  # pixels across the field in the file
    coverage: float  # the fraction of the circle that is inside the photo
    brightness: float  # the mean of the brightest channel, 0 to 255
    colourfulness: float  # the mean of the maximum channel minus the minimum, 0 to 255
    sharpness: float  # about 0.6 in focus, and 0.4 when blurred by 0.6% of the field
    appearance: dict[str, float] | None = None  # features for drift detection; no rule here reads them
    multiple_fields: bool = False  # the file holds more than one fundus field, page or frame


@dataclass(frozen=True)
class Anatomy:
    eye: Eye | None
    centred_on: Centre
    macula_in_view: bool


@dataclass(frozen=True)
class GateResult:
    status: Literal["passed", "retake", "not_fundus"]
    reasons: tuple[str, ...]
    gradeability: float
    is_borderline: bool = False  # a retake, unless the grader gives a confident referral


@dataclass(frozen=True)
class GradeResult:
    grade: int | None
    grade_range: tuple[int, int]
    severity: float
    p_referable: float | None
    refer: bool
    uncertain: bool
    referral_margin: float
    referral_reasons: tuple[ReferralReason, ...]
    p_other_disease: float | None
    macular_risk: int | None


def sigmoid(logit: float) -> float:
    """Return the probability for `logit`, without overflow."""
    return 0.5 * (1 + math.tanh(logit / 2))


def compute_logit(probability: float) -> float:
    """Return the log-odds of `probability`, which must be strictly between 0 and 1."""
    return math.log(probability / (1 - probability))


def classify_anatomy(disc: Point, fovea: Point) -> Anatomy:
    """Infer laterality and centring from landmarks, given as fractions of the crop.

    A right eye has its disc to the right of its fovea.
    """
    horizontal_offset = disc[0] - fovea[0]
    eye: Eye | None = (
        None if abs(horizontal_offset) < _MIN_LATERALITY_OFFSET else "right" if horizontal_offset > 0 else "left"
    )
    disc_offset, fovea_offset = math.dist(disc, (0.5, 0.5)), math.dist(fovea, (0.5, 0.5))
    is_macula_in_view = fovea_offset <= _MAX_FOVEA_OFFSET and disc_offset <= _MAX_DISC_OFFSET
    if is_macula_in_view and fovea_offset <= disc_offset:
        return Anatomy(eye, "macula", is_macula_in_view)
    return Anatomy(
        eye, "disc" if is_macula_in_view or disc_offset <= _MAX_CENTRED_DISC_OFFSET else "other", is_macula_in_view
    )


def gate_photo(image_metrics: ImageMetrics, logits: Logits, anatomy: Anatomy, thresholds: Thresholds) -> GateResult:
    """Decide whether a photo goes to the grader. `logits` are the gate's, by score name."""
    if image_metrics.multiple_fields:
        return GateResult("retake", ("multiple_fields",), 0.0)
    if image_metrics.brightness < _MIN_BRIGHTNESS:
        return GateResult("retake", ("dark",), 0.0)
    if not image_metrics.has_round_field:
        return GateResult("not_fundus", ("no_field",), 0.0)
    if (
        image_metrics.colourfulness < _MIN_COLOUR_RATIO * image_metrics.brightness
        and image_metrics.brightness < _SATURATED_BRIGHTNESS
    ):
        return GateResult("not_fundus", ("not_colour",), 0.0)
    if sigmoid(logits["fundus"]) < thresholds.fundus:
        return GateResult("not_fundus", ("not_retina",), 0.0)
    if image_metrics.diameter < limits.MIN_FIELD_DIAMETER:
        return GateResult("retake", ("too_small",), 0.0)
    if image_metrics.coverage < _MIN_COVERAGE:
        return GateResult("retake", ("obscured",), 0.0)
    p_gradable = sigmoid(logits["gradable"])
    gradeability = min(
        p_gradable, max(0.0, (image_metrics.sharpness - _BLURRED_SHARPNESS) / (_FOCUSED_SHARPNESS - _BLURRED_SHARPNESS))
    )
    is_borderline = gradeability >= thresholds.min_gradeability
    if p_gradable < thresholds.gradable:
        top_defect, *other_defects = sorted(QUALITY_DEFECTS, key=lambda defect: -logits[defect])
        return GateResult(
            "retake",
            (top_defect, *(defect for defect in other_defects if logits[defect] > 0)),
            gradeability,
            is_borderline,
        )
    if gradeability < thresholds.gradable:
        return GateResult("retake", ("blurred",), gradeability, is_borderline)
    if anatomy.centred_on == "other":
        return GateResult("retake", ("off_centre",), gradeability, is_borderline)
    return GateResult("passed", (), gradeability)


def is_grade_accepted(gate_result: GateResult, grade_result: GradeResult, thresholds: Thresholds) -> bool:
    """Return whether `grade_result` is reported.

    Disease resembles poor quality, so a borderline photo can give a confident referral. One that is clear or
    uncertain stays a retake.
    """
    is_confident_referral = (
        grade_result.refer
        and not grade_result.uncertain
        and (grade_result.p_referable or 0) >= thresholds.override_probability
    )
    return gate_result.status == "passed" or (gate_result.is_borderline and is_confident_referral)


def get_ordinal_boundaries(logits: Logits) -> list[int]:
    """Return the grades k for which `logits` has the score of "grade > k"."""
    return [k for k, name in enumerate(GRADE.score_names) if name in logits]


def compute_severity(logits: Logits) -> float:
    """Return the expected level: with all five ICDR levels, the expected grade."""
    return sum(sigmoid(logits[name]) for name in GRADE.score_names if name in logits)


def compute_referable_logit(logits: Logits, thresholds: Thresholds) -> float:
    """Return the uncalibrated logit of a referable grade or macular risk.

    A model that has only the score for "any retinopathy" refers on that.
    """
    grade_logit = logits[GRADE.referral_score if GRADE.referral_score in logits else ANY_DR_SCORE]
    blended_logit = grade_logit + thresholds.any_dr_weight * (logits.get(ANY_DR_SCORE, grade_logit) - grade_logit)
    return max(blended_logit, logits.get(MACULAR_RISK.referral_score, -math.inf))


def grade_photo(logits: Logits, thresholds: Thresholds) -> GradeResult:
    """Convert the grader's `logits`, by score name, to a grade, a calibrated probability and a referral decision."""
    severity = compute_severity(logits)
    level_starts = [0, *(k + 1 for k in get_ordinal_boundaries(logits)), GRADE.max_level + 1]
    level = sum(severity >= cutpoint for cutpoint in thresholds.grade_cutpoints[: len(level_starts) - 2])
    min_grade, max_grade = level_starts[level], level_starts[level + 1] - 1
    macular_risk = _classify_macular_risk(logits, thresholds)
    calibrated_logit = thresholds.slope * compute_referable_logit(logits, thresholds) + thresholds.intercept
    p_referable = sigmoid(calibrated_logit)
    p_other_disease, has_other_disease = None, False
    if thresholds.other_disease is not None and OTHER_DISEASE.referral_score in logits:
        p_other_disease = sigmoid(logits[OTHER_DISEASE.referral_score])
        has_other_disease = p_other_disease >= thresholds.other_disease
    reasons = derive_referral_reasons(max_grade, macular_risk, has_other_disease)
    if p_referable >= thresholds.referral_threshold and not derive_referral_reasons(max_grade, macular_risk):
        reasons = (GRADE.referral_reason, *reasons)
    is_below_confident = thresholds.confident is not None and p_referable < thresholds.confident
    return GradeResult(
        grade=min_grade if min_grade == max_grade else None,
        grade_range=(min_grade, max_grade),
        severity=severity,
        p_referable=p_referable if GRADE.referral_score in logits else None,
        refer=bool(reasons),
        uncertain=reasons == (GRADE.referral_reason,) and not GRADE.is_urgent(min_grade) and is_below_confident,
        referral_margin=calibrated_logit - compute_logit(thresholds.combined or thresholds.referral_threshold),
        referral_reasons=reasons,
        p_other_disease=p_other_disease,
        macular_risk=macular_risk,
    )


def _classify_macular_risk(logits: Logits, thresholds: Thresholds) -> int | None:
    """Return the highest level whose score reaches its threshold; None if the model has no such output."""
    if MACULAR_RISK.referral_score not in logits:
        return None
    boundaries = enumerate(zip(MACULAR_RISK.score_names, thresholds.oedema, strict=True))
    return max((k + 1 for k, (name, threshold) in boundaries if sigmoid(logits[name]) >= threshold), default=0)
