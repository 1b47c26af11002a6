"""The grader's photos and targets as tensors on the training device."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from eyepost.array_types import FloatArray
from eyepost.output_schema import (
    GRADE,
    GRADER_OUTPUTS,
    GRADER_SCORES,
    MACULAR_RISK,
    OTHER_DISEASE,
    SCORE_BOUNDARIES,
)
from eyepost_calibration.datasets.labels import Label
from eyepost_training.acceleration import DEVICE
from eyepost_training.dataset import TrainingExample

_ASSUMED_LABEL_WEIGHT = 0.25


class Samples(NamedTuple):
    """One photo's tensors, or a batch of them with a leading dimension."""

    pixels: Tensor  # uint8 (3, S, S), BGR
    mask: Tensor  # (1, S, S), 1 on retina
    lesion_bits: Tensor  # uint8 (1, S, S); bit k is LESIONS[k]
    targets: Tensor  # (len(GRADER_SCORES),)
    weights: Tensor  # of each target; 0 where it is unknown
    fovea: Tensor  # (2, 1, 1): x and y from -1 to 1, or NaN
    is_healthy: Tensor  # (1, 1, 1), as are the following
    has_lesion_mask: Tensor  # a healthy eye's mask is known to be empty
    is_sharp: Tensor  # the original has more pixels than the crop


class DeviceDataset:
    """All crops must have the same size. On a CPU the tensors share the examples' memory."""

    def __init__(self, examples: Sequence[TrainingExample], size: int) -> None:
        self.size = size
        self._no_lesions = torch.zeros(1, size, size, dtype=torch.uint8, device=DEVICE)
        self._samples = [self._upload_example(example) for example in examples]

    def get_samples(self, indices: Sequence[int]) -> Samples:
        """Return the photos at `indices` as one batch."""
        batch = Samples(*map(torch.stack, zip(*(self._samples[index] for index in indices), strict=True)))
        return batch._replace(mask=(batch.mask > 0).float())

    def _upload_example(self, example: TrainingExample) -> Samples:
        is_healthy = is_labelled_healthy(example.label)
        fovea = np.full(2, np.nan) if example.landmarks is None else 2 * example.landmarks[1] - 1
        flags = np.array([is_healthy, is_healthy or example.lesions is not None, example.field_diameter > self.size])
        values = (*make_score_targets(example.label), fovea.reshape(2, 1, 1), *flags.reshape(3, 1, 1, 1))
        return Samples(
            torch.from_numpy(example.crop.pixels).to(DEVICE).permute(2, 0, 1),
            torch.from_numpy(example.crop.mask[None]).to(DEVICE),
            self._no_lesions if example.lesions is None else torch.from_numpy(example.lesions[None]).to(DEVICE),
            *(torch.tensor(value, dtype=torch.float32, device=DEVICE) for value in values),
        )


def is_labelled_healthy(label: Label) -> bool:
    """Return whether the label says grade 0 and names no other disease."""
    return label.grade == 0 and not label.other_disease


def make_score_targets(label: Label) -> tuple[FloatArray, FloatArray]:
    """Return the targets for `GRADER_SCORES` and their weights, which are 0 where the label does not say.

    A photo graded in a set with no `other_disease` column is assumed to show none, at a low weight.
    """
    output_levels = {output: label.get_level(output) for output in GRADER_OUTPUTS}
    if label.dme is None and label.grade is not None and not GRADE.is_referable(label.grade):
        output_levels[MACULAR_RISK] = 0
    levels = np.array([output_levels[output] for output, _ in SCORE_BOUNDARIES.values()], float)
    if label.grade is None and (any_dr := label.cells.get("any_dr")):
        levels[0] = float(any_dr)
    weights = np.isfinite(levels).astype(np.float32)
    if label.grade is not None and OTHER_DISEASE.label_column not in label.cells:
        weights[GRADER_SCORES.index(OTHER_DISEASE.referral_score)] = _ASSUMED_LABEL_WEIGHT
    return (levels > [boundary for _, boundary in SCORE_BOUNDARIES.values()]).astype(np.float32), weights
