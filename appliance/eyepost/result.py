"""One photo's result: the public record that the command line, the API and the store all use."""

from typing import Any, Literal

import msgspec

Eye = Literal["left", "right"]
EYES: tuple[Eye, Eye] = ("right", "left")
Status = Literal["graded", "retake", "not_fundus", "unreadable", "pending"]
Answer = Literal["clear", "uncertain", "refer"]
ANSWERS: tuple[Answer, ...] = ("clear", "uncertain", "refer")
Centre = Literal["macula", "disc", "other"]
ReferralReason = Literal["retinopathy", "macular_oedema", "other_disease", "ungradable", "low_acuity", "manual"]
Point = tuple[float, float]  # fractions of the upright photo's width and height


class LesionAnnotation(msgspec.Struct, frozen=True, array_like=True):
    kind: str
    x: float
    y: float
    radius: float  # a fraction of the photo's width


class Timings(msgspec.Struct, frozen=True):
    """Stage durations in milliseconds."""

    decode: float = 0.0  # reading, decoding, field-of-view detection and cropping
    gate: float = 0.0
    grade: float = 0.0
    total: float = 0.0


class Result(msgspec.Struct, frozen=True, kw_only=True):
    file: str
    status: Status
    reasons: tuple[str, ...] = ()
    gradeability: float = 0.0
    eye: Eye | None = None
    grade: int | None = None
    severity: float | None = None
    p_referable: float | None = None
    refer: bool | None = None
    macular_risk: int | None = None
    ms: Timings = Timings()
    model: str = ""
    backend: str = ""
    uncertain: bool | None = None  # this photo alone cannot decide; `refer` is then true
    referral_margin: float | None = None  # log-odds above the threshold for the mean of an eye's photos
    referral_reasons: tuple[ReferralReason, ...] = ()
    p_other_disease: float | None = None
    backend_note: str | None = None  # why the fastest backend did not run
    message: str | None = None  # why there is no grade, and what to do
    grade_range: tuple[int, int] | None = None  # wider than one grade if the model has fewer levels
    anatomy_eye: Eye | None = None
    centred_on: Centre | None = None
    macula_in_view: bool | None = None
    disc: Point | None = None
    fovea: Point | None = None
    field: tuple[float, float, float, float] | None = None  # left, top, right, bottom
    aspect: float | None = None  # the upright photo's width over its height
    marks: tuple[LesionAnnotation, ...] = ()
    heat: str | None = None  # see `encode_heatmap`: disease if graded, poor quality if a retake
    appearance: dict[str, float] | None = None  # colour and exposure features, for drift detection

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as JSON-compatible built-in types."""
        return msgspec.to_builtins(self)


def classify_answer(refer: bool | None, uncertain: bool | None) -> Answer:
    """Map a graded photo's `refer` and `uncertain` to one answer; "refer" is a confident referral."""
    return "uncertain" if uncertain else "refer" if refer else "clear"
