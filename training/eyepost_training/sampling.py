"""Training sample selection: class balancing across sources, and hard-example mining."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn

from eyepost.array_types import FloatArray
from eyepost_training.dataset import TrainingExample

_CLASS_FRACTIONS = {0: 0.46, 1: 0.1, 2: 0.23, 3: 0.13, 4: 0.08, None: 0.2}  # by grade
_MIN_GROUP_SIZE = 20
_LESION_MASK_FRACTION = 0.1
_LOSS_MOMENTUM = 0.7
_DIFFICULTY_RANGE = (0.5, 2.0)  # bounded, since the highest losses belong to wrong labels


def compute_sampling_probabilities(examples: Sequence[TrainingExample]) -> FloatArray:
    """Draw every source with the same mix of grades, so that a camera's appearance says nothing about disease.

    Small sources are drawn more often, though not to equality, and a few photos never stand for a whole grade.
    Photos with lesion masks get a fixed extra fraction of the draws.
    """
    keys = [(example.label.source, example.label.grade) for example in examples]
    sources, groups = Counter(source for source, _ in keys), Counter(keys)
    weights = np.array(
        [sources[key[0]] ** 0.8 * _CLASS_FRACTIONS[key[1]] / max(groups[key], _MIN_GROUP_SIZE) for key in keys]
    )
    has_mask = np.array([example.lesions is not None for example in examples])
    weights = weights / weights.sum() + _LESION_MASK_FRACTION * has_mask / max(1, has_mask.sum())
    return np.asarray(weights / weights.sum())


class HardExampleSampler(nn.Module):
    """Draws photos with a high running loss more often. A module, so that checkpoints hold the running losses."""

    running_losses: Tensor

    def __init__(self, examples: Sequence[TrainingExample]) -> None:
        super().__init__()
        self._base_probabilities = compute_sampling_probabilities(examples)
        self.register_buffer("running_losses", torch.ones(len(examples)))

    def sample_indices(self, count: int, rng: Generator) -> list[int]:
        """Draw `count` indices of examples, with replacement."""
        losses = self.running_losses.cpu().numpy()
        weights = self._base_probabilities * np.sqrt(losses / (losses.mean() + 1e-9)).clip(*_DIFFICULTY_RANGE)
        return rng.choice(len(weights), count, p=weights / weights.sum()).tolist()

    def record_losses(self, indices: Tensor, losses: Tensor, is_valid: Tensor) -> None:
        """Update the running loss of each example in `indices` for which `is_valid` is true."""
        previous = self.running_losses[indices]
        self.running_losses[indices] = torch.where(is_valid, losses.detach().lerp(previous, _LOSS_MOMENTUM), previous)
