"""Lesion-level precision and recall of the grader's annotations against the masks in a label file."""

from collections import Counter
from collections.abc import Sequence

import cv2
import numpy as np

from eyepost.imaging.decode import read_photo
from eyepost.output_schema import LESIONS
from eyepost_calibration.evaluation.evaluator import EvaluationSample
from eyepost_calibration.evaluation.metrics import Metrics, compute_proportion_with_ci


def compute_lesion_metrics(samples: Sequence[EvaluationSample]) -> dict[str, Metrics]:
    """Return counts, precision and sensitivity for each lesion type, over the samples that have a mask.

    An annotation is a true positive if its circle overlaps a lesion of its type, and that lesion counts as detected.
    """
    counts_by_kind: dict[str, Counter[str]] = {kind: Counter() for kind in LESIONS}
    for label, result in samples:
        if label.mask_path is None:
            continue
        bits = read_photo(label.mask_path)[..., 0]
        height, width = bits.shape
        for bit, (kind, counts) in enumerate(counts_by_kind.items()):
            component_count, components = cv2.connectedComponents(bits >> bit & 1)
            overlaps = []
            for mark in (mark for mark in result.marks if mark.kind == kind):
                centre, radius = (round(mark.x * width), round(mark.y * height)), round(mark.radius * width)
                overlaps.append(
                    set(components[cv2.circle(np.zeros_like(bits), centre, radius, (1,), cv2.FILLED) > 0]) - {0}
                )
            counts.update(
                photos=1,
                marks=len(overlaps),
                right=sum(map(bool, overlaps)),
                lesions=component_count - 1,
                found=len(set().union(*overlaps)),
            )
    return {
        kind: {
            **counts,
            **compute_proportion_with_ci("precision", counts["right"], counts["marks"]),
            **compute_proportion_with_ci("sensitivity", counts["found"], counts["lesions"]),
        }
        for kind, counts in counts_by_kind.items()
        if counts["photos"]
    }
