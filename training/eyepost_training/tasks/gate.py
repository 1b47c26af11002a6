"""Train the gate: fundus detection, gradability and its causes, and disc and fovea localization."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn

from eyepost.imaging.fundus_image import FIELD_CROP_SIZE
from eyepost.imaging.preprocessing import resize_crop
from eyepost.output_schema import QUALITY_DEFECTS
from eyepost_calibration.datasets.quality_labels import get_gradability
from eyepost_training.acceleration import DEVICE
from eyepost_training.augmentation.gate_augmentation import augment_example, fill_surround
from eyepost_training.dataset import TrainingExample
from eyepost_training.networks import make_cell_centres
from eyepost_training.tasks.protocol import Batch, collate_samples, compute_masked_bce_loss

log = logging.getLogger(__name__)

_VIEW_SOURCE_SIZE = FIELD_CROP_SIZE // 2  # the appliance halves its crop before it resizes it for the gate
_SCORE_WEIGHTS = (1.0, 2.0, *[0.4] * len(QUALITY_DEFECTS))


class GateTask:
    """Implements `Task`. A batch is the stacked results of `augment_example`."""

    def __init__(
        self, train_examples: Sequence[TrainingExample], val_examples: Sequence[TrainingExample], input_size: int
    ) -> None:
        self._train_examples, self._val_examples, self._input_size = train_examples, val_examples, input_size
        self._landmark_labelled = [example for example in train_examples if example.landmarks is not None]
        self._quality_labelled = [example for example in train_examples if get_gradability(example.label) is not None]
        self._padded_crops = {id(example): fill_surround(example.crop, _VIEW_SOURCE_SIZE) for example in train_examples}
        self.state = nn.Module()

    def __len__(self) -> int:
        return len(self._train_examples)

    @torch.no_grad()
    def pseudo_label_landmarks(self, network: nn.Module) -> None:
        """Pseudo-label missing landmarks, where the original and mirrored predictions and the laterality agree."""
        for example in self._train_examples:
            if example.landmarks is None and example.label.eye:
                pixels = torch.from_numpy(resize_crop(example.crop, self._input_size))
                original, mirrored = network(torch.stack([pixels, pixels.flip(1)]).to(DEVICE))[1].cpu().numpy()
                mirrored[:, 0] = 1 - mirrored[:, 0]
                points = (original + mirrored) / 2
                disc_offset = (points[0, 0] - points[1, 0]) * (1 if example.label.eye == "right" else -1)
                if np.abs(original - mirrored).max() < 0.05 and 0.24 < disc_offset < 0.46:
                    example.landmarks = points
        log.info(
            "%d of %d photos have landmarks",
            sum(e.landmarks is not None for e in self._train_examples),
            len(self._train_examples),
        )

    def sample_batch(self, batch_size: int, rng: Generator) -> Batch:
        """Draw `batch_size` augmented photos, oversampling those with landmark or quality labels."""
        pools = [
            (self._landmark_labelled if draw < 0.12 else self._quality_labelled if draw < 0.45 else None)
            or self._train_examples
            for draw in rng.random(batch_size)
        ]
        examples = [pool[int(rng.integers(len(pool)))] for pool in pools]
        return collate_samples(
            [augment_example(example, self._padded_crops[id(example)], self._input_size, rng) for example in examples]
        )

    def compute_loss(self, network: Any, batch: Batch) -> Tensor:
        """Return the weighted sum of the score, landmark and laterality losses."""
        return self._compute_loss(network.compute_outputs(batch[0]), batch[1:])

    def _compute_loss(self, outputs: Batch, all_targets: Batch) -> Tensor:
        (scores, landmarks, log_heatmaps), (targets, true_landmarks, direction) = outputs, all_targets
        has_landmark, true_landmarks = ~true_landmarks.isnan().any(2), true_landmarks.nan_to_num()
        distances = (
            (
                make_cell_centres(int(log_heatmaps.shape[2] ** 0.5), log_heatmaps.device)
                - true_landmarks.clamp(0, 1)[..., None]
            )
            .square()
            .sum(2)
        )
        heatmap_loss = -((-distances / (2 * 0.04**2)).softmax(2) * log_heatmaps).sum(2)
        landmark_loss = (
            (0.25 * heatmap_loss + 6 * (landmarks - true_landmarks).abs().sum(2)) * has_landmark
        ).sum() / has_landmark.sum().clamp(min=8)
        disc_offset = ((landmarks[:, 0] - landmarks[:, 1]) * direction).sum(1)
        laterality_loss = (torch.relu(0.24 - disc_offset) * direction.any(1)).mean()
        score_loss: Tensor = (
            (compute_masked_bce_loss(scores, targets) * scores.new_tensor(_SCORE_WEIGHTS)).sum(1).mean()
        )
        return score_loss + landmark_loss + 3 * laterality_loss

    @torch.no_grad()
    def validate_network(self, network: nn.Module) -> dict[str, float]:
        """Return, for each source, the gradability AUC, laterality accuracy and mean landmark error."""
        metrics = {}
        for source in sorted({example.label.source for example in self._val_examples}):
            examples = [example for example in self._val_examples if example.label.source == source]
            outputs = [
                network(torch.from_numpy(resize_crop(e.crop, self._input_size))[None].to(DEVICE)) for e in examples
            ]
            rows = [
                (e, scores[0].cpu().numpy(), points[0].cpu().numpy())
                for e, (scores, points) in zip(examples, outputs, strict=True)
            ]
            quality_labelled = [
                (gradability > 0.5, s[1]) for e, s, _ in rows if (gradability := get_gradability(e.label)) is not None
            ]
            if len({is_gradable for is_gradable, _ in quality_labelled}) == 2:
                metrics[f"{source} AUC"] = roc_auc_score(*zip(*quality_labelled, strict=True))
            if laterality_matches := [
                (p[0, 0] > p[1, 0]) == (e.label.eye == "right") for e, _, p in rows if e.label.eye
            ]:
                metrics[f"{source} side"] = np.mean(laterality_matches)
            if errors := [np.hypot(*(p - e.landmarks).T).mean() for e, _, p in rows if e.landmarks is not None]:
                metrics[f"{source} landmark error"] = np.mean(errors)
        return metrics
