"""Ground-truth gradability, from a `gradable` column or from DeepDRiD's quality scores.

DeepDRiD's own `overall_quality` fails half its photos, many of them sharp, so it is not used.
"""

import numpy as np

from eyepost_calibration.datasets.labels import Label


def get_clarity(label: Label) -> float | None:
    """Map DeepDRiD's `clarity` score to [0, 1], where 1 is sharp; None if the label has none."""
    return _interpolate_score(label, "clarity", (1, 4, 6, 8), (0.0, 0.15, 0.8, 1.0))


def get_visibility(label: Label) -> float | None:
    """Map DeepDRiD's `artifact` score to [0, 1], where 1 is unobscured; None if the label has none."""
    return _interpolate_score(label, "artifact", (4, 6, 8, 10), (1.0, 0.9, 0.45, 0.1))


def get_gradability(label: Label) -> float | None:
    """Return the soft gradability label in [0, 1], or None if `label` has no quality information."""
    if label.gradable is not None:
        return float(label.gradable)
    known_scores = [score for score in (get_clarity(label), get_visibility(label)) if score is not None]
    return float(np.prod(known_scores)) if known_scores else None


def _interpolate_score(label: Label, column: str, scores: tuple[int, ...], values: tuple[float, ...]) -> float | None:
    cell = label.cells.get(column)
    return float(np.interp(float(cell), scores, values)) if cell else None
