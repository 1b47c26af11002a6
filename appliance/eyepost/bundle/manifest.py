"""The schema of a bundle's `manifest.json`."""

from typing import Annotated, Any, Literal

import msgspec

from eyepost.output_schema import (
    ANY_DR_SCORE,
    GATE_SCORES,
    GRADE,
    GRADER_SCORES,
)
from eyepost.rules.drift import DriftBaseline
from eyepost.rules.thresholds import Thresholds

FORMAT = 2  # format 1 lacks the thresholds `confident`, `combined`, `other_disease` and `prevalence`
# "quality" is an optional gradeability network, whose score replaces the gate's.
Role = Literal["gate", "quality", "grader"]
Preprocessing = Literal["plain", "even", "median"]
Target = Literal["cpu", "tensorrt", "fp16", "float"]
TARGETS: tuple[Target, ...] = ("cpu", "tensorrt", "fp16", "float")
PRECISIONS: dict[Target, str] = {"cpu": "int8", "tensorrt": "int8", "fp16": "fp16", "float": "float32"}
Identifier = Annotated[str, msgspec.Meta(pattern=r"^[A-Za-z0-9][\w.-]{0,63}\Z")]


class Network(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Its input is `pixels`: uint8, (1, input_size, input_size, 3), BGR. Its output `scores` holds the named logits."""

    input_size: Annotated[int, msgspec.Meta(ge=32, le=2048)] = msgspec.field(name="side")
    preprocessing: Preprocessing = msgspec.field(name="preparation")
    scores: tuple[str, ...]
    float_layers: dict[Target, tuple[str, ...]] = {}  # kept in FP32 because quantizing them changed decisions
    provenance: dict[str, Any] = {}


class Manifest(msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    format: int = FORMAT
    name: Identifier
    version: Identifier
    networks: dict[Role, Network]
    thresholds: Thresholds
    # The cameras that the grader was trained on or adapted to.
    drift_baselines: dict[str, DriftBaseline] = msgspec.field(default_factory=dict, name="sources")
    metrics: dict[str, Any] = msgspec.field(default_factory=dict, name="figures")
    hashes: dict[str, str] = {}  # SHA-256 of every other member

    def __post_init__(self) -> None:
        if not {"gate", "grader"} <= set(self.networks):
            raise ValueError("it needs a gate and a grader")
        if self.networks["gate"].scores != GATE_SCORES:
            raise ValueError(f"its gate must give the scores {', '.join(GATE_SCORES)}")
        if "quality" in self.networks and self.networks["quality"].scores != ("gradable",):
            raise ValueError("its quality network must give the one score `gradable`")
        scores = set(self.networks["grader"].scores)
        if not scores <= set(GRADER_SCORES) or not scores & {ANY_DR_SCORE, GRADE.referral_score}:
            raise ValueError(
                f"its grader must give {ANY_DR_SCORE} or {GRADE.referral_score}, and only {', '.join(GRADER_SCORES)}"
            )
        if len(self.thresholds.grade_cutpoints) < len(scores.intersection(GRADE.score_names)):
            raise ValueError("its grader has more levels than thresholds")


def get_graph_member_name(role: Role, target: Target) -> str:
    """Return the ZIP member that holds the ONNX graph of `role` for `target`."""
    return f"{role}/{target}.onnx"


def get_vectors_member_name(role: Role) -> str:
    """Return the ZIP member that holds the self-test vectors of `role`."""
    return f"{role}/selftest.npz"
