"""`eyepost adapt`."""

import json
from pathlib import Path

import click

from eyepost.commands import OUTPUT_FILE, bundle_option, json_option
from eyepost.commands.passphrase import find_exports, make_archive_opener, passphrases_option
from eyepost.errors import EyepostError
from eyepost_calibration.commands import PREVALENCE, photos_option


@click.command()
@click.argument("sources", metavar="LABELS...", type=click.Path(exists=True, path_type=Path), nargs=-1, required=True)
@click.option("--out", type=OUTPUT_FILE, required=True, help="The bundle to write.")
@click.option("--sensitivity", type=click.FloatRange(0.5, 1), default=0.9, help="To reach on referable photos.")
@click.option(
    "--prevalence",
    type=PREVALENCE,
    help="The fraction of screened eyes that are referable, for `p_referable`; by default the bundle's, or 0.1.",
)
@click.option("--fine-tune", is_flag=True, help="Also retrain the grader's output layer.")
@click.option("--name", help="The model's name in every result; by default the bundle's file name.")
@click.option("--version", default="1", help="The model's version.")
@bundle_option
@photos_option
@passphrases_option
@json_option
def adapt(
    sources: tuple[Path, ...],
    out: Path,
    sensitivity: float,
    prevalence: float | None,
    fine_tune: bool,
    name: str | None,
    version: str,
    bundle: Path | None,
    photos: Path | None,
    passphrase_files: tuple[Path, ...],
    as_json: bool,
) -> None:
    """Fit the model to a site's own graded photos.

    Each of LABELS is a label file, or a directory of exports that hold photos and clinicians' grades.
    """
    import tempfile

    from eyepost.bundle.archive import Bundle
    from eyepost.result import ANSWERS
    from eyepost_calibration.datasets.labels import read_label_files
    from eyepost_calibration.evaluation.html_report import format_metric
    from eyepost_export.bundling.bundle_builder import validate_manifest
    from eyepost_training.adapt.adaptation import Adaptation
    from eyepost_training.adapt.fitting import FOLD_COUNT
    from eyepost_training.adapt.reviews import read_reviews

    base, name = Bundle(bundle), name or out.stem
    if out.exists() and any(out.samefile(path) for path in (base.path, *sources)):
        raise EyepostError(f"{out} is one of the inputs, which are left alone. Give another --out.")
    validate_manifest(name, version, base.manifest.networks)
    exports = [source for source in sources if source.is_dir() or source.suffix.lower() == ".zip"]
    with tempfile.TemporaryDirectory() as temporary_directory:
        labels = read_label_files((source for source in sources if source not in exports), photos)
        if directories := find_exports(exports):
            labels += read_reviews(
                directories, make_archive_opener(directories, passphrase_files), Path(temporary_directory)
            )
        adaptation = Adaptation(base, labels, sensitivity, fine_tune, prevalence)
        metrics = adaptation.metrics
        if as_json:
            click.echo(json.dumps(metrics))
        else:
            click.echo(
                f"{metrics['photos']} photos passed the gate and {metrics['rejected']} did not. "
                f"Each was evaluated with its patient held out, in {FOLD_COUNT} folds."
            )
            before, after = metrics["before"], metrics["after"]
            titles = {"sensitivity": "Sensitivity", "specificity": "Specificity", "auc": "AUC", "qwk": "Kappa"}
            rows = [(title, format_metric(before, key), format_metric(after, key)) for key, title in titles.items()]
            for group, title in (("non_referable", "Non-referable"), ("referable", "Referable")):
                rows += [
                    (
                        f"{title}: {answer}",
                        format_metric(before["answers"][group], answer),
                        format_metric(after["answers"][group], answer),
                    )
                    for answer in ANSWERS
                ]
            for title, before_text, after_text in [("", "Before", "After"), *rows]:
                click.echo(f"{title:26}{before_text:28}{after_text}")
        site_bundle = adaptation.write_site_bundle(out, name, version)
    click.echo(f"Wrote {out} ({site_bundle.id}). Sign it before installing it.", err=as_json)
