"""`eyepost evaluate` and its statistics."""

import json

import cv2
import numpy as np
import pytest
from sklearn.metrics import cohen_kappa_score

from eyepost_calibration.evaluation.metrics import compute_proportion_with_ci, compute_two_proportion_p_value
from support.cli import run_cli
from support.images import make_image, make_jpeg

# The two tables of the Spanish DLA study (Romero-Aroca and others): rows are the specialists' level.
TABLES = {
    "own": ([[11816, 11, 0, 0], [36, 732, 10, 0], [9, 32, 940, 3], [4, 13, 64, 516]], [97.92, 99.91, 96.33, 99.92]),
    "messidor": ([[610, 35, 0, 0], [13, 143, 7, 0], [2, 15, 116, 10], [0, 4, 7, 238]], [97.30, 94.57, 94.64, 99.13]),
}


def evaluate_predictions(directory, pairs, *options, **keywords):
    for name, column in (("truth.csv", 0), ("predicted.csv", 1)):
        (directory / name).write_text(
            "file,grade\n" + "".join(f"{n}.jpg,{pair[column]}\n" for n, pair in enumerate(pairs))
        )
    return run_cli(
        "evaluate", directory / "truth.csv", "--predictions", directory / "predicted.csv", *options, **keywords
    )


@pytest.mark.parametrize("table", TABLES)
def test_evaluate_published_confusion_matrix_reproduces_its_metrics(table, tmp_path):
    counts, expected = TABLES[table]
    pairs = [cell for cell, count in np.ndenumerate(counts) for _ in range(count)]
    metrics = json.loads(evaluate_predictions(tmp_path, pairs, "--json").stdout)
    actual = [100 * metrics[task][name] for task in ("any_dr", "referable") for name in ("sensitivity", "specificity")]
    assert actual == pytest.approx(expected, abs=0.006)
    assert (metrics["n"], [row[:4] for row in metrics["confusion"][:4]]) == (len(pairs), counts)
    assert metrics["qwk"] == pytest.approx(cohen_kappa_score(*zip(*pairs, strict=True), weights="quadratic"))
    assert metrics["qwk_ci"][0] < metrics["qwk"] < metrics["qwk_ci"][1]
    assert metrics["classes"][1]["overestimation"] == pytest.approx(counts[1][2] / sum(counts[1]))


def test_evaluate_empty_prediction_counts_as_rejected(tmp_path):
    metrics = json.loads(
        evaluate_predictions(
            tmp_path, [(0, 0), (0, ""), (3, ""), (2, 0)], "--json", "--report", tmp_path / "r.html"
        ).stdout
    )
    assert (metrics["n"], metrics["labelled"], metrics["rejected"]) == (2, 4, {"retake": 2})
    assert metrics["screening"]["counts"] == {"tp": 1, "fn": 1, "fp": 1, "tn": 1}
    assert "0 of 1 labelled" in evaluate_predictions(tmp_path, [(0, "")], "--report", tmp_path / "r.html").stdout


def test_wilson_interval_and_two_proportion_test_match_reference_values():
    assert compute_proportion_with_ci("p", 81, 263)["p_ci"] == pytest.approx([0.2553, 0.3662], abs=1e-4)
    assert compute_two_proportion_p_value([45, 30], [100, 100]) == pytest.approx(0.02846, abs=1e-5)


def test_evaluate_shipped_bundle_writes_groups_and_self_contained_report(label_file, tmp_path):
    metrics = json.loads(
        run_cli("evaluate", label_file, "--split=test", "--by=grade", "--json", "--report", tmp_path / "r.html").stdout
    )
    assert (metrics["labelled"], list(metrics["groups"])) == (18, ["0", "3", "4"])
    assert metrics["referable"]["auc"] == 1
    report = (tmp_path / "r.html").read_text()
    assert report.count('src="data:image/png') == 3
    assert 'src="http' not in report


def test_evaluate_masks_and_steadiness_give_lesion_and_robustness_metrics(tmp_path):
    difference = make_image("sick")[..., 1].astype(int) - make_image()[..., 1]
    cv2.imwrite(str(tmp_path / "mask.png"), np.uint8(2 * (difference < -12) + 4 * (difference > 12)))
    (tmp_path / "sick.jpg").write_bytes(make_jpeg("sick"))
    (tmp_path / "labels.csv").write_text("file,grade,mask\nsick.jpg,3,mask.png")
    metrics = json.loads(run_cli("evaluate", tmp_path / "labels.csv", "--steadiness", "--json").stdout)
    assert min(metrics["marks"]["haemorrhage"][name] for name in ("precision", "sensitivity")) > 0.4
    assert metrics["marks"]["soft_exudate"]["lesions"] == 0
    assert [(row["flipped"], row["reversed"]) for row in metrics["steadiness"].values()] == [(0, 0)] * 6
    assert metrics["backend"] == "onnxruntime-cpu int8"
