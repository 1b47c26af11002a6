"""`eyepost evaluate`, and the options shared by commands that read label files."""

import json
import sys
from pathlib import Path

import click

from eyepost.commands import INPUT_DIRECTORY, INPUT_FILE, OUTPUT_FILE, backend_option, json_option, threads_option
from eyepost.errors import EyepostError

photos_option = click.option(
    "--photos", type=INPUT_DIRECTORY, help="Where the photos are, if not beside the label file."
)
PREVALENCE = click.FloatRange(0.001, 0.999)


@click.command()
@click.argument("label_files", metavar="LABELS...", type=INPUT_FILE, nargs=-1, required=True)
@click.option("--bundle", "bundles", type=INPUT_FILE, multiple=True, help="A model bundle; give two to compare them.")
@click.option("--predictions", type=INPUT_FILE, help="Score this table of `file` and `grade`, and open no photo.")
@click.option("--split", type=click.Choice(["train", "val", "test"]), help="Only this split.")
@click.option("--by", help="Also give the metrics for each value of this column.")
@click.option("--report", type=OUTPUT_FILE, help="Write a self-contained HTML report with plots.")
@click.option(
    "--steadiness", "measure_robustness", is_flag=True, help="Also regrade each photo mirrored, resized and relit."
)
@photos_option
@json_option
@backend_option
@threads_option
def evaluate(
    label_files: tuple[Path, ...],
    bundles: tuple[Path, ...],
    predictions: Path | None,
    split: str | None,
    by: str | None,
    report: Path | None,
    measure_robustness: bool,
    photos: Path | None,
    as_json: bool,
    backend: str,
    threads: int | None,
) -> None:
    """Measure accuracy on labelled photos."""
    from tqdm import tqdm

    from eyepost.inference.batch import grade_files
    from eyepost.inference.screener import Screener
    from eyepost_calibration.datasets.labels import read_labels
    from eyepost_calibration.evaluation import evaluator
    from eyepost_calibration.evaluation.lesion_metrics import compute_lesion_metrics
    from eyepost_calibration.evaluation.robustness import compute_robustness_metrics
    from eyepost_calibration.evaluation.text_report import format_evaluation

    if predictions and (bundles or measure_robustness):
        raise click.UsageError("--predictions runs no model, so it takes neither --bundle nor --steadiness.")
    labels = [
        label
        for path in label_files
        for label in read_labels(path, photos, not predictions)
        if split in (None, label.split)
    ]
    if not labels:
        raise EyepostError(f"No photo is in the split '{split}'.")
    if by and not any((by := by.lower().replace(" ", "_")) in label.cells for label in labels):
        raise EyepostError(f"There is no column '{by}'; the columns are {', '.join(labels[0].cells)}.")
    runs = []
    for bundle in bundles or [None]:
        if predictions:
            samples = evaluator.match_predictions(labels, predictions)
        else:
            results = grade_files([str(label.path) for label in labels], bundle, backend, threads, grade_all=True)
            samples = list(
                map(
                    evaluator.EvaluationSample,
                    labels,
                    tqdm(results, total=len(labels), unit="photo", leave=False, disable=None),
                )
            )
        model_name = predictions.name if predictions else samples[0].result.model
        backend_names = ", ".join(sorted({sample.result.backend for sample in samples})) or None
        metrics = {"model": model_name, "backend": backend_names, **evaluator.evaluate_samples(samples, by)}
        if not predictions and (lesion_metrics := compute_lesion_metrics(samples)):
            metrics["marks"] = lesion_metrics
        if measure_robustness:
            with Screener(bundle, backend, 1) as screener:
                metrics["steadiness"] = compute_robustness_metrics(samples, screener)
        runs.append((model_name, metrics, [] if predictions else samples))
    if report:
        from eyepost_calibration.evaluation.evaluation_report import write_report

        write_report(report, runs)
    if as_json:
        click.echo(json.dumps(runs[0][1] | ({"compared": [run[1] for run in runs[1:]]} if runs[1:] else {})))
    for model_name, metrics, _ in [] if as_json else runs:
        click.echo("\n".join(format_evaluation(model_name, metrics)))
    unreadable = [sample.result for sample in runs[0][2] if sample.result.status == "unreadable"]
    for result in unreadable:
        click.echo(f"{result.file}: {result.message}", err=True)
    sys.exit(1 if unreadable else 0)
