"""Adapting a bundle to a site."""

import json
from pathlib import Path

import cv2
import numpy as np
import pytest
from msgspec.structs import replace

from eyepost import Screener
from eyepost.bundle.archive import Bundle, write_bundle
from eyepost.exports.results import export_results
from eyepost.imaging import samples
from eyepost.rules.review import Review
from eyepost.rules.thresholds import Thresholds
from eyepost_calibration.datasets.folds import assign_folds
from eyepost_calibration.datasets.labels import Label
from eyepost_training.adapt import fitting
from eyepost_training.adapt.last_layer import make_ordinal_targets
from support.cli import run_cli
from support.images import add_lesions, make_image
from support.stores import add_photo, create_store, make_service


@pytest.fixture(scope="module")
def site_label_file(tmp_path_factory):
    directory, retina = (
        tmp_path_factory.mktemp("site"),
        cv2.resize(make_image(), (700, 700), interpolation=cv2.INTER_AREA),
    )
    rows = ["file,patient,grade,split", "held.jpg,held,0,test"]
    (directory / "held.jpg").write_bytes(b"")  # opening it would fail
    for index in range(60):
        grade, exposed = 3 * (index % 2), cv2.convertScaleAbs(retina, alpha=0.7 + index / 200)
        (directory / f"{index}.jpg").write_bytes(samples.encode_jpeg(add_lesions(exposed, 30 * grade, index)))
        rows.append(f"{index}.jpg,p{index},{grade},")
    (directory / "labels.csv").write_text("\n".join(rows))
    return directory / "labels.csv"


@pytest.mark.parametrize("options", [[], ["--fine-tune"]])
def test_adapt_overgrading_bundle_restores_specificity(site_label_file, tmp_path, options):
    manifest, base, output_path = Bundle().manifest, tmp_path / "base.eyepost", tmp_path / "site.eyepost"
    write_bundle(
        base,
        replace(manifest, thresholds=replace(manifest.thresholds, referral_threshold=1e-6)),
        Bundle().read_members(),
    )
    original = base.read_bytes()
    metrics = json.loads(
        run_cli("adapt", site_label_file, "--bundle", base, "--out", output_path, "--json", *options).stdout
    )
    assert metrics["before"]["specificity"] < 0.5
    assert min(metrics["after"]["sensitivity"], metrics["after"]["specificity"]) >= 0.9
    assert metrics["after"]["sensitivity_ci"][0] < metrics["after"]["sensitivity"]
    assert metrics["after"]["answers"]["healthy"]["clear"] == metrics["after"]["specificity"]
    screener = Screener(output_path)
    assert screener.bundle.manifest.thresholds.confident > screener.bundle.manifest.thresholds.referral_threshold
    assert np.mean([screener.grade(site_label_file.parent / f"{n}.jpg").refer == bool(n % 2) for n in range(20)]) >= 0.9
    assert {*Bundle().manifest.drift_baselines, site_label_file.parent.name} == set(
        screener.bundle.manifest.drift_baselines
    )
    assert base.read_bytes() == original


def test_adapt_export_directory_uses_clinician_grades(site_label_file, tmp_path):
    repository, output_path = create_store(tmp_path / "data"), tmp_path / "site.eyepost"
    for index in range(60):
        photo = add_photo(repository, f"p{index}", "left", 2)
        (repository.db.data_directory / photo.ingest_metadata.blob_path).write_bytes(
            (site_label_file.parent / f"{index}.jpg").read_bytes()
        )
        make_service(repository).review_photo(photo.id, Review("clinician", 3 * (index % 2), 0))
    add_photo(repository, "unreviewed", "left", 0)
    (usb_drive := tmp_path / "stick").mkdir()
    env = {"EYEPOST_PASSPHRASE": "a long enough phrase"}
    export_results(repository.db.data_directory, usb_drive, env["EYEPOST_PASSPHRASE"])
    assert "--all --photos" in run_cli("adapt", usb_drive, "--out", output_path, env=env, exit_code=1).stderr
    export_results(
        repository.db.data_directory, usb_drive, env["EYEPOST_PASSPHRASE"], include_exported=True, include_photos=True
    )
    assert (
        "Referable: uncertain" in run_cli("adapt", usb_drive, "--out", output_path, "--prevalence=0.2", env=env).stdout
    )
    assert Bundle(output_path).manifest.thresholds.prevalence == 0.2
    adapted = Bundle(output_path).manifest.metrics["adapted"]
    assert adapted["photos"] + adapted["rejected"] == 60


def test_adapt_too_few_patients_or_output_over_input_fails(site_label_file, tmp_path):
    (short_label_file := tmp_path / "few.csv").write_text("\n".join(site_label_file.read_text().splitlines()[:30]))
    output_path = tmp_path / "site.eyepost"
    assert (
        "have 14 and 14"
        in run_cli(
            "adapt", short_label_file, "--photos", site_label_file.parent, "--out", output_path, exit_code=1
        ).stderr
    )
    assert not output_path.exists()
    write_bundle(output_path, replace(Bundle().manifest, name="mine"), {})
    assert (
        "left alone"
        in run_cli("adapt", site_label_file, "--bundle", output_path, "--out", output_path, exit_code=1).stderr
    )


def make_site_dataset(shift, features=None):
    rng = np.random.default_rng(0)
    labels = [Label(Path(str(n)), "site", patient=str(n // 2), grade=2 * (n // 2 % 2)) for n in range(400)]
    logits = np.array([[3 * label.grade - 3 + shift + rng.normal(0, 1.5)] for label in labels])
    return fitting.SiteDataset(labels, ("over_1",), logits, features)


def cross_validate_fit(site):
    return [
        fitting.compute_cross_validated_metrics(site, fit_fold)
        for fit_fold in (
            lambda _: fitting.SiteFit(Thresholds()),
            lambda fold: fitting.fit_site(fold, Thresholds(), 0.9),
        )
    ]


def test_cross_validation_patient_identifying_features_gain_no_auc():
    site = make_site_dataset(0, np.random.default_rng(1).normal(size=(200, 300)).repeat(2, 0))
    folds = assign_folds(site.labels, 5)
    assert (folds[::2] == folds[1::2]).all()
    site.logits[:] = np.random.default_rng(2).normal(site.logits / 6, 1)
    before, after = cross_validate_fit(site)
    assert after["auc"] < before["auc"] + 0.02


def test_get_regression_reason_worse_metrics_give_a_reason():
    before, after = cross_validate_fit(make_site_dataset(-3))
    assert before["sensitivity"] < 0.6 < 0.9 < after["sensitivity"]
    assert fitting.get_regression_reason(before, after, 0.9, False) is None
    assert "balance" in fitting.get_regression_reason(after, before, 0.9, False)
    assert "ranks" in fitting.get_regression_reason(before, after | {"auc": 0.9}, 0.9, True)


def test_get_regression_reason_fewer_severe_eyes_cleared_outweighs_specificity():
    def make_metrics(specificity, severe_cleared):
        return {"sensitivity": 0.95, "specificity": specificity, "answers": {"severe": {"clear": severe_cleared}}}

    assert fitting.get_regression_reason(make_metrics(0.9, 0.1), make_metrics(0.8, 0), 0.9, False) is None
    assert "balance" in fitting.get_regression_reason(make_metrics(0.9, 0), make_metrics(0.8, 0), 0.9, False)


def test_make_ordinal_targets_other_disease_score_is_unknown():
    targets = make_ordinal_targets(
        [Label(Path("a"), "site", grade=2)], ("over_1", "over_2", "oedema_over_1", "other_disease")
    )
    np.testing.assert_array_equal(targets, [[1, 0, np.nan, np.nan]])
