"""Drift detection: a camera that is unfamiliar or has changed."""

import json
import random

import numpy as np
import pytest

from eyepost.bundle.archive import Bundle
from eyepost.exports.results import export_results
from eyepost.rules.drift import RECENT_WINDOW_SIZE, DriftSample, compute_baseline, find_drift
from eyepost_calibration.datasets.labels import filter_by_split, read_labels
from support.cli import read_csv, run_cli
from support.environment import PHOTOS_DIRECTORY, requires_photos
from support.polling import wait_until
from support.stores import add_photo, create_store


def make_samples(count, light=5.0, retake_rate=0.1, referral_rate=0.15, seed=0):
    generator = np.random.default_rng(seed)
    return [
        DriftSample(
            {"light": generator.normal(light, 0.2)},
            retake,
            None if retake else bool(generator.random() < referral_rate),
        )
        for retake in (generator.random(count) < retake_rate).tolist()
    ]


TRAINING_SAMPLES = make_samples(400, referral_rate=0.47, seed=1)
BASELINES = [compute_baseline((sample.appearance for sample in TRAINING_SAMPLES), TRAINING_SAMPLES)]


@pytest.mark.parametrize(
    ("newest_first", "expected"),
    [
        (make_samples(20, light=3), []),
        (make_samples(60, light=4), ["unfamiliar"]),
        (make_samples(300, light=4), ["unfamiliar"]),
        (make_samples(60, light=4) + make_samples(240), ["unfamiliar", "changed"]),
        (make_samples(60) + make_samples(240, light=4), ["changed"]),
        (make_samples(60, retake_rate=0.6), ["retakes"]),
        (make_samples(60, referral_rate=0.65) + make_samples(240), ["referrals"]),
        (make_samples(60, referral_rate=0) + make_samples(240, referral_rate=0.45), ["referrals"]),
        (make_samples(60, referral_rate=0.95), ["referrals"]),
    ],
)
def test_find_drift_shifted_input_returns_expected_codes(newest_first, expected):
    assert find_drift(newest_first, BASELINES) == expected


def test_find_drift_stationary_input_returns_empty():
    samples = make_samples(3000)
    assert not any(find_drift(samples[start:], BASELINES) for start in range(0, len(samples), 10))


def test_daemon_unfamiliar_camera_is_reported_on_page_and_in_export(appliance, tmp_path):
    repository = create_store(appliance.data_directory)
    for index in range(RECENT_WINDOW_SIZE):
        add_photo(repository, str(index), "left", 0, appearance={"light": 2.0})
    appliance.start()
    wait_until(lambda: "unfamiliar" in appliance.get_status()["alerts"])
    assert "unlike those that the model learnt from" in appliance.get().text
    appliance.post("device/drift")
    appliance.stop()
    status = appliance.start().get_status()
    assert ("unfamiliar" in status["alerts"], status["drift"]) == (False, ["unfamiliar"])
    directory = export_results(appliance.data_directory, tmp_path, None).directory
    assert "unlike those that the model learnt from" in (directory / "summary.html").read_text()
    run_cli("merge", directory, "--out", tmp_path / "all")
    assert read_csv(tmp_path / "all" / "posts.csv")[0]["drift"] == "unfamiliar"


@requires_photos
@pytest.mark.parametrize(
    ("source", "expected"), [("idrid", False), ("deepdrid", False), ("hrf", True), ("mfiddr", True)]
)
def test_find_drift_public_source_is_unfamiliar_only_if_unseen(source, expected):
    labels = filter_by_split(read_labels(PHOTOS_DIRECTORY / source / "labels.csv"), "val")
    files = [label.path for label in random.Random(0).sample(labels, min(RECENT_WINDOW_SIZE, len(labels)))]
    results = map(json.loads, run_cli("grade", "--json", *files).stdout.splitlines())
    samples = [DriftSample(result["appearance"], result["status"] == "retake", result["refer"]) for result in results]
    assert ("unfamiliar" in find_drift(samples, list(Bundle().manifest.drift_baselines.values()))) == expected
