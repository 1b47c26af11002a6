"""The interface between the training loop and a task, and helpers that tasks share."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from eyepost.array_types import FloatArray
from eyepost_calibration.datasets.labels import Label
from eyepost_calibration.evaluation.metrics import compute_auc, compute_confusion_matrix, compute_quadratic_kappa

Batch = Sequence[Tensor]  # the pixels, then the targets; NaN in a target means unknown


class Task(Protocol):
    @property
    def state(self) -> nn.Module:
        """The task's own parameters and buffers, which the loop optimizes and checkpoints with the network's."""
        ...

    def __len__(self) -> int: ...

    def sample_batch(self, batch_size: int, rng: Generator) -> Batch:
        """Draw and augment training photos; the result depends only on `rng`, torch's seed and `state`."""
        ...

    def compute_loss(self, network: nn.Module, batch: Batch) -> Tensor:
        """Run `network` on a result of `sample_batch`, on the training device, and return the scalar loss."""
        ...

    def validate_network(self, network: nn.Module) -> dict[str, float]:
        """Return the metrics of `network`, which must be in eval mode, on the validation photos."""
        ...


def collate_samples(samples: Sequence[Sequence[FloatArray]]) -> Batch:
    """Stack each field of `samples` into a tensor with a leading batch dimension."""
    return [torch.from_numpy(np.stack(column)) for column in zip(*samples, strict=True)]


def compute_masked_bce_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the elementwise binary cross-entropy, which is zero where `targets` is NaN."""
    return binary_cross_entropy_with_logits(logits, targets.nan_to_num(), reduction="none") * ~targets.isnan()


def compute_source_grading_metrics(rows: Sequence[tuple[Label, Tensor]]) -> dict[str, float]:
    """Return kappa and referable AUC for each source. Each row's tensor (4,) holds P(grade > k) for k = 0 to 3."""
    metrics = {}
    for source in sorted({label.source for label, _ in rows}):
        source_rows = [
            (label, probabilities)
            for label, probabilities in rows
            if label.source == source and label.grade is not None
        ]
        pairs = np.array(
            [(label.grade, round(float(probabilities.sum()))) for label, probabilities in source_rows], int
        ).reshape(-1, 2)
        metrics[f"{source} kappa"] = compute_quadratic_kappa(compute_confusion_matrix(*pairs.T))
        metrics[f"{source} AUC"] = compute_auc(
            [bool(label.referable) for label, _ in source_rows],
            [float(probabilities[1]) for _, probabilities in source_rows],
        )
    return {name: value for name, value in metrics.items() if value is not None}
