"""Stratified, patient-grouped cross-validation folds."""

import warnings
from collections.abc import Sequence

import numpy as np
from sklearn.model_selection import StratifiedGroupKFold

from eyepost.array_types import FloatArray
from eyepost.errors import EyepostError
from eyepost_calibration.datasets.labels import Label


def assign_folds(labels: Sequence[Label], fold_count: int, seed: int = 0) -> FloatArray:
    """Return each label's fold index in [0, `fold_count`), stratified by grade; a patient's photos share one fold.

    Raises `EyepostError` if there are fewer than five patients for each fold.
    """
    patient_keys, folds = [label.patient_key for label in labels], np.zeros(len(labels), int)
    if len(set(patient_keys)) < 5 * fold_count:
        raise EyepostError(
            f"{fold_count} folds need at least {5 * fold_count} patients; there are {len(set(patient_keys))}."
        )
    grades = [-1 if label.grade is None else label.grade for label in labels]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # a grade may be too rare to be in every fold
        splits = StratifiedGroupKFold(fold_count, shuffle=True, random_state=seed).split(folds, grades, patient_keys)
        for fold, (_, indices) in enumerate(splits):
            folds[indices] = fold
    return folds
