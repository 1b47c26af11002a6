"""Quantize and validate networks, then write them as a bundle."""

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec
import onnx

from eyepost.bundle.archive import Bundle, write_bundle
from eyepost.bundle.manifest import TARGETS, Manifest, Network, Role, get_graph_member_name, get_vectors_member_name
from eyepost.errors import EyepostError
from eyepost.inference.backends.cpu import CpuBackend
from eyepost.inference.self_test import run_self_test
from eyepost.rules.drift import DriftBaseline, update_rates
from eyepost.rules.thresholds import Thresholds
from eyepost_calibration.datasets.labels import Label
from eyepost_calibration.drift_baselines import compute_drift_baselines
from eyepost_calibration.evaluation.screening_metrics import compute_source_metrics
from eyepost_calibration.thresholds import GraderFit
from eyepost_export.bundling.export_report import write_report
from eyepost_export.bundling.test_vectors import record_test_vectors
from eyepost_export.quantization.mixed_precision import INT8_TARGETS, search_mixed_precision
from eyepost_export.quantization.quantizer import Quantizer
from eyepost_export.quantization.tensorrt_lint import lint_tensorrt_graph
from eyepost_export.quantization.validation_set import ValidationSet

RANGES_FILE_NAME = "ranges.json"


@dataclasses.dataclass(frozen=True)
class ExportConfig:
    """What to export, and where."""

    name: str
    version: str
    output_path: Path
    report_path: Path
    base: Path | None  # supplies the networks that are not given; the shipped bundle if None
    fit_grader: GraderFit
    fp32_fallback: bool = True
    drift_baselines: Mapping[str, DriftBaseline] = dataclasses.field(default_factory=dict)  # inherited by a new grader
    metrics: Mapping[str, object] = dataclasses.field(default_factory=dict)


def validate_manifest(name: str, version: str, networks: Mapping[Role, Network]) -> None:
    """Raise `EyepostError` for an invalid name, version or network spec, before the slow validation starts."""
    try:
        draft = Manifest(name=name, version=version, networks=dict(networks), thresholds=Thresholds())
        msgspec.convert(msgspec.to_builtins(draft), Manifest)
    except ValueError as error:
        raise EyepostError(f"This would not be a valid bundle: {error}") from error


def build_bundle(
    networks: Sequence[Quantizer], labels: Sequence[Label], train_labels: Sequence[Label], config: ExportConfig
) -> Bundle:
    """Validate `networks` on `labels` and write the bundle; `train_labels` give a new grader's drift baselines.

    The report is written even if a graph violates a limit. In that case `EyepostError` is raised, and no bundle is
    written.
    """
    quantizers = {quantizer.network.role: quantizer for quantizer in networks}
    specs = {role: quantizer.network.spec for role, quantizer in quantizers.items()}
    reused_networks: dict[Role, Bundle] = {}
    thresholds = Thresholds()
    if not {"gate", "grader"} <= set(specs):
        base = Bundle(config.base)
        replaced_roles = {*specs, *(["quality"] if "gate" in specs else [])}
        reused_networks = {role: base for role in base.manifest.networks if role not in replaced_roles}
        specs |= {role: base.manifest.networks[role] for role in reused_networks}
        thresholds = base.manifest.thresholds
    validate_manifest(config.name, config.version, specs)
    validation_set = ValidationSet(labels, specs)
    candidates, thresholds = search_mixed_precision(
        quantizers, reused_networks, validation_set, thresholds, config.fit_grader, config.fp32_fallback
    )
    for role in quantizers:
        candidates["tensorrt"].violations += [
            f"The {role}'s TensorRT graph: {violation}."
            for violation in lint_tensorrt_graph(onnx.load_from_string(candidates["tensorrt"].graphs[role]))
        ]
    write_report(config.report_path, candidates, quantizers, validation_set, thresholds)
    if violations := [violation for candidate in candidates.values() for violation in candidate.violations]:
        raise EyepostError("\n".join(["No bundle was written.", *violations, f"See {config.report_path}."]))

    members = {
        name: base.read_member(name)
        for role, base in reused_networks.items()
        for name in base.manifest.hashes
        if name.startswith(f"{role}/")
    }
    for role, quantizer in quantizers.items():
        graphs = {
            target: candidates[target].graphs[role]
            if target in candidates
            else quantizer.build_graph(target).SerializeToString()
            for target in TARGETS
        }
        members |= {get_graph_member_name(role, target): graph for target, graph in graphs.items()}
        # FP16's reference is the FP32 output, since a CPU cannot reproduce a GPU's half precision.
        members[get_vectors_member_name(role)] = record_test_vectors(
            role, specs[role], graphs | {"fp16": graphs["float"]}
        )
        members[f"{role}/{RANGES_FILE_NAME}"] = msgspec.json.encode(quantizer.calibration_table)
        specs[role] = msgspec.structs.replace(
            specs[role],
            float_layers={target: tuple(candidates[target].float_layers[role]) for target in INT8_TARGETS},
            provenance=specs[role].provenance
            | {
                "calibration": {
                    "method": quantizer.calibration_table.method,
                    "photos": quantizer.calibration_table.photo_count,
                }
            },
        )
    metrics: dict[str, object] = {
        "validation_photos": Counter(label.source for label in labels),
        "screening": compute_source_metrics(
            [
                (photo.label, photo.make_result(thresholds))
                for photo in validation_set.collect_outputs(candidates["cpu"].outputs)
            ]
        ),
        **config.metrics,
        **{str(target): msgspec.to_builtins(candidate.metrics) for target, candidate in candidates.items()},
    }
    if "grader" in reused_networks:
        drift_baselines = reused_networks["grader"].manifest.drift_baselines
    else:
        samples = validation_set.get_drift_samples(candidates["cpu"].outputs, thresholds)
        drift_baselines = {
            name: update_rates(baseline, samples[name]) if name in samples else baseline
            for name, baseline in config.drift_baselines.items()
        } | compute_drift_baselines(train_labels, samples)
    manifest = Manifest(
        name=config.name,
        version=config.version,
        networks=specs,
        thresholds=thresholds,
        drift_baselines=drift_baselines,
        metrics=metrics,
    )
    staging_path = config.output_path.with_name(config.output_path.name + ".unchecked")
    try:
        bundle = write_bundle(staging_path, manifest, members)
        for target in TARGETS:
            graphs_by_role = {role: members[get_graph_member_name(role, target)] for role in specs}
            with CpuBackend(graphs_by_role, target) as backend:
                run_self_test(backend, bundle)
        return Bundle(staging_path.replace(config.output_path))
    finally:
        staging_path.unlink(missing_ok=True)
