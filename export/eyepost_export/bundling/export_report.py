"""The export's HTML report: the decisions and logits that each INT8 graph changed."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from eyepost.bundle.manifest import Role, Target
from eyepost.rules.photo import compute_referable_logit
from eyepost.rules.thresholds import Thresholds
from eyepost_calibration.evaluation.html_report import create_plot, embed_plot, write_html_report
from eyepost_export.quantization.mixed_precision import INT8_TARGETS, QuantizationCandidate
from eyepost_export.quantization.quantization_error import MAX_CHANGED_REFERRALS
from eyepost_export.quantization.quantizer import Quantizer
from eyepost_export.quantization.validation_set import ValidationSet


def write_report(
    path: Path,
    candidates: Mapping[Target, QuantizationCandidate],
    quantizers: Mapping[Role, Quantizer],
    validation_set: ValidationSet,
    thresholds: Thresholds,
) -> None:
    """Write the report to `path`. `candidates` must hold "float" and every INT8 target."""
    plots = list(_render_plots(candidates, validation_set, thresholds))
    write_html_report(
        path,
        "eyepost_export",
        "export.html",
        candidates=candidates,
        quantizers=quantizers,
        thresholds=thresholds,
        plots=plots,
    )


def _render_plots(
    candidates: Mapping[Target, QuantizationCandidate], validation_set: ValidationSet, thresholds: Thresholds
) -> Iterator[dict[str, str]]:
    for target in INT8_TARGETS:
        output_pair = [candidates["float"].outputs, candidates[target].outputs]
        panels = {
            "Referable logit": (
                [
                    [compute_referable_logit(output.logits, thresholds) for output in outputs["grader"]]
                    for outputs in output_pair
                ],
                [
                    [grading.refer for grading in validation_set.apply_grader(outputs, thresholds)]
                    for outputs in output_pair
                ],
            ),
            "Gradable logit": (
                [[logits["gradable"] for logits in validation_set.get_gate_logits(outputs)] for outputs in output_pair],
                [
                    [gating.status == "passed" for gating in validation_set.apply_gate(outputs, thresholds)]
                    for outputs in output_pair
                ],
            ),
        }
        for title, (logits, decisions) in panels.items():
            axes, is_changed = (
                create_plot(f"{title}, {target}", "Float", "INT8 minus float"),
                np.not_equal(decisions[0], decisions[1]),
            )
            float_logits, int8_logits = np.array(logits)
            axes.scatter(
                float_logits[~is_changed],
                (int8_logits - float_logits)[~is_changed],
                8,
                alpha=0.5,
                label="same decision",
            )
            axes.scatter(
                float_logits[is_changed],
                (int8_logits - float_logits)[is_changed],
                40,
                "crimson",
                marker="x",
                label=f"changed: {is_changed.sum()}",
            )
            axes.legend()
            yield embed_plot(axes)
    if any(len(candidate.history) > 1 for candidate in candidates.values()):
        axes = create_plot("Mixed-precision search", "Layers kept in float", "Referrals changed, %")
        for target in INT8_TARGETS:
            steps = [
                (count, 100 * (metrics.newly_referred + metrics.no_longer_referred) / metrics.photo_count)
                for count, metrics in candidates[target].history
            ]
            axes.plot(*zip(*steps, strict=True), "o-", label=target)
        axes.axhline(100 * MAX_CHANGED_REFERRALS, color="grey", linestyle=":", label="limit")
        axes.legend()
        yield embed_plot(axes)
