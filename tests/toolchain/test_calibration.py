"""Calibration set selection and activation clipping."""

import hashlib
import json
import shutil
from collections import Counter

import numpy as np

from eyepost_calibration.activation_ranges import find_entropy_cutoff, find_percentile_cutoff
from eyepost_calibration.calibration_set import list_candidates, select_calibration_set
from support.cli import run_cli


def test_calibrate_labelled_directory_gives_balanced_hashed_train_photos(label_file, tmp_path):
    run_cli("calibrate", label_file.parent, "--count=12", "--out", tmp_path / "set.json")
    photos = json.loads((tmp_path / "set.json").read_text())["photos"]
    assert Counter(photo["grade"] for photo in photos) == {0: 4, 3: 4, 4: 4}
    assert len({photo["brightness"] for photo in photos}) > 1
    for photo in photos:
        assert "/train/" in photo["file"]
        assert hashlib.sha256((label_file.parent / photo["file"]).read_bytes()).hexdigest() == photo["sha256"]
    assert (
        "test split"
        in run_cli("calibrate", label_file.parent / "test", "--out", tmp_path / "no.json", exit_code=1).stderr
    )


def test_select_calibration_set_unlabelled_directory_skips_test_and_unreadable_photos(label_file, tmp_path):
    shutil.copytree(
        label_file.parent, directory := tmp_path / "photos", ignore=shutil.ignore_patterns("*.csv", "train")
    )
    (directory / "broken.jpg").write_bytes(b"")
    samples = select_calibration_set(list_candidates(directory), 100)
    assert len(samples) == 36
    assert all("/val/" in sample.file for sample in samples)


def test_find_cutoff_clips_outliers_and_retains_a_uniform_histogram():
    values = np.abs(np.random.default_rng(0).normal(size=2_000_000))
    histogram = np.histogram([*values, *np.zeros(1_000_000), 30], 2048)[0].astype(float)
    for find_cutoff in (find_entropy_cutoff, find_percentile_cutoff):
        assert 3 < find_cutoff(histogram) * 30 / 2048 < 6
        assert find_cutoff(np.full(2048, 1000.0)) == 2048
