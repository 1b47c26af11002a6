"""The thresholds and calibration that convert a bundle's network outputs to decisions."""

from typing import Annotated

import msgspec

Probability = Annotated[float, msgspec.Meta(gt=0, lt=1)]


class Thresholds(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    fundus: Probability = 0.5
    gradable: Probability = 0.5
    # From here up to `gradable`, a photo is graded only if `p_referable` reaches `override_probability`.
    min_gradeability: Probability = msgspec.field(default=0.1, name="borderline")
    override_probability: Probability = msgspec.field(default=0.75, name="evident")
    # On the calibrated probability: clear below `referral_threshold`, uncertain from there up to `confident`.
    referral_threshold: Probability = msgspec.field(default=0.5, name="refer")
    confident: Probability | None = None  # None: no photo is uncertain
    # An uncertain eye is referred if its photos' mean reaches this; None: `referral_threshold`.
    combined: Probability | None = None
    other_disease: Probability | None = None  # None: the grader's `other_disease` output, if any, is not used
    # The weight of "any retinopathy" in the referable logit: on a new camera, a subtle grade 2 looks like a grade 1.
    any_dr_weight: Annotated[float, msgspec.Meta(ge=0, le=1)] = msgspec.field(default=0.0, name="blend")
    slope: Annotated[float, msgspec.Meta(gt=0)] = 1.0  # calibration of the referable logit
    intercept: float = 0.0
    prevalence: Probability | None = None  # the prior that `intercept` assumes; None: that of the validation photos
    # The severity at which each level above the lowest starts.
    grade_cutpoints: tuple[float, ...] = msgspec.field(default=(0.5, 1.5, 2.5, 3.5), name="levels")
    oedema: tuple[Probability, Probability] = (0.5, 0.5)
    lesion: Probability = 0.5
