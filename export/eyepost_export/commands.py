"""`eyepost calibrate` and `eyepost export`. Both need a network in ONNX form, which this package provides."""

from collections import Counter
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

from eyepost.commands import INPUT_FILE, OUTPUT_FILE
from eyepost.errors import EyepostError
from eyepost.output_schema import (
    OTHER_DISEASE,
)
from eyepost_calibration.commands import PREVALENCE, photos_option

if TYPE_CHECKING:
    from eyepost_export.model_import.loader import FloatNetwork

_EXISTING_PATH = click.Path(exists=True, path_type=Path)
_MODEL_HELP = "a directory from `eyepost train`, an ONNX or safetensors file with its model config, or a bundle."
_gate_option = click.option("--gate", type=_EXISTING_PATH, help=f"The gate: {_MODEL_HELP}")
_grader_option = click.option("--grader", type=_EXISTING_PATH, help=f"The grader: {_MODEL_HELP}")


@click.command()
@click.argument("sources", metavar="FOLDER_OR_LABELS...", type=_EXISTING_PATH, nargs=-1, required=True)
@click.option("--out", type=OUTPUT_FILE, required=True, help="The JSON file to write.")
@click.option("--count", type=click.IntRange(1, 5000), default=64, help="How many photos to pick.")
@click.option(
    "--method",
    type=click.Choice(["minmax", "percentile", "halfway", "entropy"]),
    help="By default, the one with the least error.",
)
@_gate_option
@_grader_option
@photos_option
def calibrate(
    sources: tuple[Path, ...],
    out: Path,
    count: int,
    method: str | None,
    gate: Path | None,
    grader: Path | None,
    photos: Path | None,
) -> None:
    """Pick a calibration set, and collect activation ranges."""
    from eyepost_calibration.calibration_set import STRATA, list_candidates, select_calibration_set
    from eyepost_export.quantization.calibration_file import Calibration

    if method and not (gate or grader):
        raise click.UsageError("--method needs a --gate or a --grader to collect ranges for.")
    networks = _load_networks(gate, grader)
    calibration = Calibration(
        photos=select_calibration_set([label for source in sources for label in list_candidates(source, photos)], count)
    )
    click.echo(f"Picked {len(calibration.photos)} photos.")
    for stratum in STRATA:
        counts = Counter(
            "unknown" if (value := getattr(sample, stratum)) is None else str(value) for sample in calibration.photos
        )
        click.echo(
            f"  {stratum}: {', '.join(f'{value} ({photo_count})' for value, photo_count in sorted(counts.items()))}"
        )
    for network in networks:
        table = calibration.get_quantizer(network, method).calibration_table
        errors = ", ".join(f"{name} {error:.4f}" for name, error in table.errors.items())
        click.echo(f"The {network.role} uses {table.method}. Logit error: {errors}")
    calibration.write_json(out)


@click.command()
@click.argument("label_files", metavar="LABELS...", type=INPUT_FILE, nargs=-1, required=True)
@click.option("--calibration", "calibration_file", type=INPUT_FILE, required=True, help="From `eyepost calibrate`.")
@click.option("--out", type=OUTPUT_FILE, required=True, help="The bundle to write.")
@_gate_option
@_grader_option
@click.option(
    "--base", type=INPUT_FILE, help="The bundle that supplies a network not given; by default the shipped one."
)
@click.option("--name", help="The model's name in every result; by default the bundle's file name.")
@click.option("--version", default="1", help="The model's version.")
@click.option(
    "--sensitivity",
    type=click.FloatRange(0.5, 1),
    help="To reach on every source's referable photos; by default 0.9 of its referable patients.",
)
@click.option(
    "--prevalence",
    type=PREVALENCE,
    help="The fraction of screened eyes that are referable, for `p_referable`; by default 0.1.",
)
@click.option(
    "--other-disease/--no-other-disease",
    default=True,
    help="Use the grader's `other_disease` output, if it has one and the validation photos support it.",
)
@click.option(
    "--mend/--no-mend",
    "fp32_fallback",
    default=True,
    help="Keep the most sensitive layers in FP32 if INT8 is inaccurate.",
)
@click.option("--report", type=OUTPUT_FILE, help="The HTML report; by default beside the bundle.")
@photos_option
def export(
    label_files: tuple[Path, ...],
    calibration_file: Path,
    out: Path,
    gate: Path | None,
    grader: Path | None,
    base: Path | None,
    name: str | None,
    version: str,
    sensitivity: float | None,
    prevalence: float | None,
    other_disease: bool,
    fp32_fallback: bool,
    report: Path | None,
    photos: Path | None,
) -> None:
    """Make an INT8 bundle, checked on the `val` split of LABELS."""
    from eyepost.bundle.archive import SUFFIX, Bundle
    from eyepost_calibration.datasets.labels import filter_by_split, read_label_files
    from eyepost_calibration.thresholds import fit_grader
    from eyepost_export.bundling.bundle_builder import ExportConfig, build_bundle
    from eyepost_export.quantization.calibration_file import read_calibration

    if not (gate or grader):
        raise click.UsageError("Give a --gate, a --grader or both.")
    if not grader and (prevalence or not other_disease):
        raise click.UsageError("--prevalence and --no-other-disease need a --grader, whose thresholds they set.")
    if not filter_by_split(labels := read_label_files(label_files, photos), "val"):
        raise EyepostError("The label files have no validation photos. A test split is never used.")
    train_labels, known_baselines = filter_by_split(labels, "train"), {}
    if grader and grader.suffix == SUFFIX:  # its weights have seen no new camera
        train_labels, known_baselines = [], Bundle(grader).manifest.drift_baselines
    config = ExportConfig(
        name or out.stem,
        version,
        out,
        report or out.with_suffix(".html"),
        base,
        partial(fit_grader, sensitivity=sensitivity, prevalence=prevalence, use_other_disease=other_disease),
        fp32_fallback,
        known_baselines,
        metrics={"target_sensitivity": sensitivity},
    )
    quantizers = list(map(read_calibration(calibration_file).get_quantizer, _load_networks(gate, grader)))
    bundle = build_bundle(quantizers, filter_by_split(labels, "val"), train_labels, config)
    click.echo(f"Wrote {out} ({bundle.id}) and {config.report_path}.")
    for target in ("cpu", "tensorrt"):
        target_metrics = bundle.manifest.metrics[target]
        click.echo(
            f"  {target}: of {target_metrics['photos']} photos, {target_metrics['newly_referred']} newly referred, "
            f"{target_metrics['no_longer_referred']} no longer referred, "
            f"{target_metrics['confidence_changed']} moved between uncertain and refer, "
            f"{target_metrics['newly_passed'] + target_metrics['newly_refused']} gate decisions changed"
        )
    for source, source_metrics in bundle.manifest.metrics["screening"].items():
        cleared = [f"{row['cleared']:.1%} of {row['n']} {name}" for name, row in source_metrics["visits"].items()]
        severe_photos = source_metrics["answers"].get("severe")
        severe_note = (
            f"; {severe_photos['clear']:.1%} of {severe_photos['n']} severe photos are clear" if severe_photos else ""
        )
        click.echo(f"  {source}: patients cleared: {', '.join(cleared) or '-'}{severe_note}")
    if OTHER_DISEASE.referral_score in bundle.manifest.networks["grader"].scores:
        threshold = bundle.manifest.thresholds.other_disease
        click.echo(f"  other_disease: {'unused' if threshold is None else f'flagged from {threshold:.4f}'}")


def _load_networks(gate: Path | None, grader: Path | None) -> list["FloatNetwork"]:
    from eyepost_export.model_import.loader import load_network

    return [load_network(path, as_gate) for path, as_gate in ((gate, True), (grader, False)) if path]
