"""K-fold cross-validation by patient."""

import csv
import dataclasses
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from eyepost_calibration.datasets.folds import assign_folds
from eyepost_calibration.datasets.labels import Label
from eyepost_training import curves, distributed
from eyepost_training.recipes import Recipe
from eyepost_training.run import RunSettings, train_recipe


def cross_validate(
    recipe: Recipe, labels: Sequence[Label], settings: RunSettings, fold_count: int
) -> dict[str, tuple[float, float]]:
    """Return the mean and sample standard deviation, over the folds, of each final validation metric.

    Fold n is trained in `fold-n` under `settings.runs_directory`. The test split is excluded.
    """
    pool = [label for label in labels if label.split != "test"]
    folds, rows = assign_folds(pool, fold_count, settings.seed), []
    for fold_index in range(fold_count):
        fold_labels = [
            dataclasses.replace(label, split="val" if fold == fold_index else "train")
            for label, fold in zip(pool, folds, strict=True)
        ]
        directory = train_recipe(
            recipe,
            fold_labels,
            dataclasses.replace(settings, runs_directory=settings.runs_directory / f"fold-{fold_index + 1}"),
        )
        distributed.run_on_rank_zero(partial(_write_validation_labels, directory / "val.csv", fold_labels))
        rows.append(distributed.run_on_rank_zero(partial(curves.read_curve, directory))[-1])
    common_names = [name for name in rows[0] if name != "step" and all(name in row for row in rows)]
    columns = {name: [row[name] for row in rows] for name in common_names}
    return {name: (float(np.mean(values)), float(np.std(values, ddof=1))) for name, values in columns.items()}


def _write_validation_labels(path: Path, labels: Sequence[Label]) -> None:
    """Write the fold's validation photos as a label file for `eyepost export`."""
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["file", "grade", "dme", "gradable", "split"])
        writer.writerows(
            [label.path.resolve(), label.grade, label.dme, label.gradable, "val"]
            for label in labels
            if label.split == "val"
        )
