"""Metrics by patient, the three answers, the other-disease flag and answer reversals."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from eyepost.result import Result
from eyepost.rules.photo import grade_photo
from eyepost.rules.thresholds import Thresholds
from eyepost_calibration.datasets.labels import Label
from eyepost_calibration.evaluation.evaluator import EvaluationSample, evaluate_samples
from eyepost_calibration.evaluation.robustness import compute_robustness_metrics
from eyepost_calibration.evaluation.screening_metrics import simulate_visit
from support.cli import run_cli
from support.images import make_jpeg

THRESHOLDS = Thresholds(referral_threshold=0.05, combined=0.1, confident=0.3, other_disease=0.5)
LOGITS = {"clear": -6, "uncertain": -1.5, "refer": 3}


def make_result(answer, other_disease_logit=-5):
    if answer == "retake":
        return Result(file="", status="retake", reasons=("dark",))
    grading = grade_photo({"over_1": LOGITS[answer], "other_disease": other_disease_logit}, THRESHOLDS)
    return Result(file="", status="graded", macula_in_view=True, **vars(grading))


def make_visit(right, left, patient="p", grade=0):
    return [
        EvaluationSample(
            Label(Path(f"{eye}{index}"), "site", patient=patient, eye=eye, grade=grade), make_result(answer)
        )
        for eye, answers in (("right", right), ("left", left))
        for index, answer in enumerate(answers.split())
    ]


@pytest.mark.parametrize(
    ("right", "left", "expected"),
    [
        ("clear", "clear", {"cleared"}),
        ("clear", "", {"cleared"}),
        ("clear", "retake", {"unfinished"}),
        ("clear", "retake clear", {"cleared"}),
        ("clear", "retake retake retake", {"referred"}),
        ("refer", "retake", {"referred"}),
        ("refer clear", "clear", {"referred"}),
        ("uncertain", "clear", {"referred", "referred_uncertain", "second_photo_requested"}),
        ("uncertain", "", {"referred", "referred_uncertain", "second_photo_requested"}),
        ("uncertain clear", "clear", {"cleared", "second_photo_requested"}),
        ("uncertain uncertain", "clear", {"referred", "second_photo_requested"}),
    ],
)
def test_simulate_visit_photo_sequence_gives_expected_events(right, left, expected):
    assert simulate_visit(make_visit(right, left)) == expected


def test_evaluate_mixed_patients_reports_visits_and_answers():
    metrics = evaluate_samples(
        make_visit("clear", "clear", "a")
        + make_visit("clear", "retake", "b")
        + make_visit("uncertain", "refer", "c", grade=3)
        + make_visit("clear", "clear", "d", grade=2)
    )
    visits = metrics["visits"]
    assert [visits["other"][key] for key in ("n", "cleared", "referred", "unfinished")] == [2, 0.5, 0, 0.5]
    assert [(visits[name]["n"], visits[name]["cleared"]) for name in ("referable", "severe")] == [(2, 0.5), (1, 0)]
    assert visits["other"]["cleared_ci"][0] < 0.5 < visits["other"]["cleared_ci"][1]
    assert visits["all_photos_graded"]["other"]["cleared"] == 1
    assert [metrics["answers"]["referable"][key] for key in ("clear", "uncertain", "refer")] == [0.5, 0.25, 0.25]
    assert (metrics["answers"]["healthy"]["clear"], metrics["answers"]["healthy"]["not_graded"]) == (1, 0.25)


def test_evaluate_other_disease_labels_give_auc_and_flag_rates():
    rows = [(1, 4), (1, -1), (0, -3), (0, -4), (0, -2), (0, 1)]
    metrics = evaluate_samples(
        [
            EvaluationSample(Label(Path(str(index)), "site", grade=0, other_disease=truth), make_result("clear", logit))
            for index, (truth, logit) in enumerate(rows)
        ]
    )
    other_disease = metrics["other_disease"]
    assert (other_disease["positive"]["flagged"], other_disease["healthy"]["flagged"]) == (0.5, 0.25)
    assert other_disease["auc"] == other_disease["against_healthy"]["auc"] == 7 / 8
    assert metrics["visits"]["other"]["n"] == 4


def test_evaluate_predictions_without_laterality_give_visits_and_no_backend(tmp_path):
    (tmp_path / "truth.csv").write_text(
        "file,patient,grade,other_disease\na.jpg,1,0,no\nb.jpg,1,0,\nc.jpg,2,0,\nd.jpg,2,0,"
    )
    (tmp_path / "predicted.csv").write_text("file,grade\na.jpg,0\nb.jpg,0\nc.jpg,0\nd.jpg,")
    arguments = "evaluate", tmp_path / "truth.csv", "--predictions", tmp_path / "predicted.csv"
    metrics = json.loads(run_cli(*arguments, "--json").stdout)
    other_patients = metrics["visits"]["other"]
    assert (other_patients["cleared"], other_patients["unfinished"], metrics["backend"]) == (0.5, 0.5, None)


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ("clear", "uncertain", [1, 0, 0, 0]),
        ("uncertain", "refer", [0, 0, 0, 0]),
        ("clear", "refer", [1, 1, 1, 0]),
        ("refer", "clear", [1, 1, 0, 1]),
    ],
)
def test_compute_robustness_metrics_only_crossing_the_band_counts_as_reversed(
    tmp_path, monkeypatch, before, after, expected
):
    monkeypatch.setattr(
        "eyepost_calibration.evaluation.robustness._PERTURBATIONS", {"unchanged": (lambda photo: photo, 90)}
    )
    (path := tmp_path / "photo.jpg").write_bytes(make_jpeg())
    screener = SimpleNamespace(grade=lambda *_, **__: make_result(after))
    row = compute_robustness_metrics([EvaluationSample(Label(path, "site"), make_result(before))], screener)[
        "unchanged"
    ]
    assert [row[key] for key in ("flipped", "reversed", "clear_to_refer", "refer_to_clear")] == expected
