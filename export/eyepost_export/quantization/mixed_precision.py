"""Mixed-precision search: keep the most sensitive layers in FP32 until the quantization error is within limits."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field

from eyepost.bundle.archive import Bundle
from eyepost.bundle.manifest import Role, Target, get_graph_member_name
from eyepost.errors import EyepostError
from eyepost.rules.thresholds import Thresholds
from eyepost_calibration.thresholds import GraderFit, fit_thresholds
from eyepost_export.quantization.quantization_error import QuantizationMetrics, compute_quantization_metrics
from eyepost_export.quantization.quantizer import Quantizer
from eyepost_export.quantization.validation_set import NetworkOutput, ValidationSet

log = logging.getLogger(__name__)

INT8_TARGETS: tuple[Target, ...] = ("cpu", "tensorrt")
_MAX_FLOAT_LAYER_FRACTION = 0.75  # beyond this, the graph is hardly INT8


@dataclass
class QuantizationCandidate:
    """One target's current graphs, their validation outputs, and the limits that they violate."""

    graphs: dict[Role, bytes] = field(default_factory=dict)
    outputs: dict[Role, list[NetworkOutput]] = field(default_factory=dict)
    float_layers: dict[Role, list[str]] = field(default_factory=dict)
    history: list[tuple[int, QuantizationMetrics]] = field(default_factory=list)  # by FP32 layer count
    violations: list[str] = field(default_factory=list)

    @property
    def metrics(self) -> QuantizationMetrics:
        """The quantization metrics of the current graphs."""
        return self.history[-1][1]


def search_mixed_precision(
    quantizers: Mapping[Role, Quantizer],
    reused_networks: Mapping[Role, Bundle],
    validation_set: ValidationSet,
    thresholds: Thresholds,
    fit_grader: GraderFit,
    fp32_fallback: bool,
) -> tuple[dict[Target, QuantizationCandidate], Thresholds]:
    """Quantize each network and, with `fp32_fallback`, move its most sensitive layers to FP32 until the limits hold.

    Networks in `reused_networks` are copied from their bundle. Returns one candidate per target and the fitted
    thresholds; a candidate with non-empty `violations` must not be exported.
    """
    candidates: dict[Target, QuantizationCandidate] = {
        target: QuantizationCandidate() for target in ("float", *INT8_TARGETS)
    }

    def update_candidate(target: Target, role: Role, float_layers: list[str]) -> None:
        candidate = candidates[target]
        candidate.graphs[role] = quantizers[role].build_graph(target, float_layers).SerializeToString()
        candidate.float_layers[role] = float_layers
        candidate.outputs[role] = validation_set.run_inference(role, target, candidate.graphs[role])

    # Reused networks are already validated. All targets share their CPU outputs, so they add no quantization error.
    reused_outputs = {
        role: validation_set.run_inference(role, "cpu", base.read_member(get_graph_member_name(role, "cpu")))
        for role, base in reused_networks.items()
    }
    for target, candidate in candidates.items():
        candidate.outputs |= reused_outputs
        for role in quantizers:
            update_candidate(target, role, [])
    while True:
        try:
            thresholds = _fit_candidate_thresholds(
                thresholds, quantizers, validation_set, candidates["cpu"], fit_grader
            )
        except EyepostError:  # INT8 outputs may be unusable; FP32's thresholds then expose the error, or raise too
            thresholds = _fit_candidate_thresholds(
                thresholds, quantizers, validation_set, candidates["float"], fit_grader
            )
        failing_graphs = []
        for target, candidate in candidates.items():
            float_count = sum(map(len, candidate.float_layers.values()))
            metrics = compute_quantization_metrics(
                validation_set, candidates["float"].outputs, candidate.outputs, thresholds
            )
            candidate.history = [
                *(step for step in candidate.history if step[0] != float_count),
                (float_count, metrics),
            ]
            violations = {
                role: (metrics.list_grader_violations if role == "grader" else metrics.list_gate_violations)(
                    candidates["float"].metrics
                )
                for role in quantizers
            }
            candidate.violations = [
                f"The {target} graph {violation}." for messages in violations.values() for violation in messages
            ]
            failing_graphs += [(target, role) for role, messages in violations.items() if messages]
        steps = [
            (target, role, _get_next_float_count(quantizers[role], candidates[target].float_layers[role]))
            for target, role in failing_graphs
        ]
        if not fp32_fallback or not steps or not all(float_count for _, _, float_count in steps):
            return candidates, thresholds
        for target, role, float_count in steps:
            log.info(
                "%s Trying the %s with %d of its layers in float.",
                " ".join(candidates[target].violations),
                role,
                float_count,
            )
            update_candidate(target, role, quantizers[role].rank_layers_by_sensitivity(target)[:float_count])


def _get_next_float_count(quantizer: Quantizer, float_layers: list[str]) -> int:
    """Double the FP32 layer count, adding at most an eighth of all layers; return 0 once the maximum is reached."""
    float_count, max_count = len(float_layers), int(len(quantizer.layers) * _MAX_FLOAT_LAYER_FRACTION)
    increment = max(1, min(float_count, len(quantizer.layers) // 8))
    return 0 if float_count >= max_count else min(max_count, float_count + increment)


def _fit_candidate_thresholds(
    thresholds: Thresholds,
    quantizers: Mapping[Role, Quantizer],
    validation_set: ValidationSet,
    candidate: QuantizationCandidate,
    fit_grader: GraderFit,
) -> Thresholds:
    photos = validation_set.collect_outputs(candidate.outputs)
    has_new_gate = bool(quantizers.keys() - {"grader"})
    return fit_thresholds(thresholds, photos, has_new_gate, fit_grader if "grader" in quantizers else None)
