"""Fit the gate's threshold to the targets for needless retakes and for ungradable photos that pass."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from eyepost.rules.photo import grade_photo, is_grade_accepted
from eyepost.rules.thresholds import Thresholds
from eyepost_calibration.datasets.grouping import group_by_source
from eyepost_calibration.datasets.quality_labels import get_gradability
from eyepost_calibration.photo_outputs import PhotoOutputs

MAX_GRADABLE_RETAKEN, MAX_UNGRADABLE_PASSED = 0.05, 0.2
_MIN_GROUP_SIZE = 10
_CANDIDATES = np.linspace(0.15, 0.85, 71).round(2).tolist()


def fit_gate(thresholds: Thresholds, photos: Sequence[PhotoOutputs]) -> Thresholds:
    """Minimise the largest ratio of an error rate to its target, over both error rates of every source.

    This meets all targets when one threshold can, and otherwise divides the excess between them. The rates come
    from the real decisions, so a borderline photo with evident disease counts as passed. With no ungradable photos
    to measure, the threshold is the highest, up to 0.5, that meets the retake target.
    """
    gradable = [photo for photo in photos if (get_gradability(photo.label) or 0) > 0.5]
    if len(gradable) < _MIN_GROUP_SIZE:  # with no quality labels, a photo that has a grade was gradable
        gradable = [photo for photo in photos if photo.label.grade is not None and photo.label.gradable != 0]
    # A low clarity or artifact score does not say that a photo cannot be graded; `gradable` = 0 does.
    ungradable = [photo for photo in photos if photo.label.gradable == 0]
    retake_ratios = [(1 - rates) / MAX_GRADABLE_RETAKEN for rates in _compute_pass_rates(gradable, thresholds)]
    pass_ratios = [rates / MAX_UNGRADABLE_PASSED for rates in _compute_pass_rates(ungradable, thresholds)]
    worst_ratio = np.max([np.zeros(len(_CANDIDATES)), *retake_ratios, *pass_ratios], axis=0)
    tolerated_ratio = worst_ratio.min() if pass_ratios else max(1.0, worst_ratio.min())
    best_values = [
        value for value, ratio in zip(_CANDIDATES, worst_ratio, strict=True) if ratio <= tolerated_ratio + 1e-9
    ]
    return replace(thresholds, gradable=min(best_values, key=lambda value: abs(value - 0.5)))


def _compute_pass_rates(photos: Sequence[PhotoOutputs], thresholds: Thresholds) -> list[np.ndarray]:
    """For each source with enough photos, the fraction that is graded at each of `_CANDIDATES`."""
    candidate_thresholds = [replace(thresholds, gradable=value) for value in _CANDIDATES]

    def compute_passes(photo: PhotoOutputs) -> list[bool]:
        grading = grade_photo(photo.grader_logits, thresholds)
        return [
            is_grade_accepted(photo.apply_gate(candidate), grading, candidate) for candidate in candidate_thresholds
        ]

    sources = group_by_source((photo.label, compute_passes(photo)) for photo in photos)
    return [np.mean([passes for _, passes in rows], axis=0) for rows in sources if len(rows) >= _MIN_GROUP_SIZE]
