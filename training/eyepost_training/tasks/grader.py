"""Train a grader, or a teacher, on grades and lesion masks."""

from collections.abc import Sequence
from itertools import batched
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from sklearn.metrics import average_precision_score
from torch import Tensor, nn
from torch.nn.functional import interpolate

from eyepost.errors import EyepostError
from eyepost.output_schema import LESIONS
from eyepost_training.augmentation.batched_preprocessing import normalize_illumination
from eyepost_training.augmentation.camera_simulation import CameraSimulator
from eyepost_training.augmentation.grader_augmentation import ComposedSamples, SampleComposer, pool_lesion_bits
from eyepost_training.dataset import TrainingExample
from eyepost_training.device_dataset import DeviceDataset, is_labelled_healthy, make_score_targets
from eyepost_training.networks import LESION_CELL_COUNT
from eyepost_training.recipes import Recipe
from eyepost_training.sampling import HardExampleSampler
from eyepost_training.tasks.grader_losses import compute_lesion_loss, compute_score_losses
from eyepost_training.tasks.protocol import Batch, compute_source_grading_metrics

CROP_SIZE = 768  # photos are kept larger than the grader's input, so that zooming in does not soften them
_MAX_OVERLAY_COUNT = 1024
_VALIDATION_BATCH_SIZE = 8


class GraderTask:
    """Implements `Task`. The `lesions` task samples only photos with known lesion maps, and pastes more lesions."""

    def __init__(
        self, train_examples: Sequence[TrainingExample], val_examples: Sequence[TrainingExample], recipe: Recipe
    ) -> None:
        lesions_only = recipe.task == "lesions"
        if not any(e.lesions is not None if lesions_only else e.label.grade is not None for e in train_examples):
            raise EyepostError(f"No training photo has a {'lesion mask' if lesions_only else 'grade'}.")
        self._examples = [
            example
            for example in train_examples
            if example.lesions is not None
            or (is_labelled_healthy(example.label) if lesions_only else make_score_targets(example.label)[1].any())
        ]
        self._input_size, self._paste_probability = recipe.input_size, 0.7 if lesions_only else 0.22
        overlay_count = min(_MAX_OVERLAY_COUNT, recipe.steps)
        dataset = DeviceDataset(self._examples, CROP_SIZE)
        self._composer = SampleComposer(dataset, self._examples, LESION_CELL_COUNT, overlay_count)
        self._camera = CameraSimulator(recipe.input_size, overlay_count)
        self._sampler = HardExampleSampler(self._examples)
        self._val_examples, self._val_dataset = val_examples, DeviceDataset(val_examples, CROP_SIZE)
        self.state = nn.ModuleDict({"sampler": self._sampler})

    def __len__(self) -> int:
        return len(self._examples)

    def sample_batch(self, batch_size: int, rng: Generator) -> Batch:
        """Return inputs (N, S, S, 3), score targets and weights, lesion targets, example indices and `is_original`."""
        indices, samples = self._compose_samples(batch_size, 0, rng)
        inputs = self._camera.simulate_camera(
            *self._resize_to_input(samples.pixels, samples.mask), samples.is_sharp, rng
        )
        return inputs, samples.targets, samples.weights, samples.lesions, indices, samples.is_original

    def compute_loss(self, network: nn.Module, batch: Batch) -> Tensor:
        """Return the score and lesion losses' sum, and record each example's loss for hard-example mining."""
        inputs, targets, weights, lesion_targets, indices, is_original = batch
        scores, lesions = network(inputs)
        score_losses = compute_score_losses(scores, targets, weights)
        self._sampler.record_losses(indices, score_losses, is_original)
        return score_losses.mean() + compute_lesion_loss(lesions, lesion_targets)

    @torch.no_grad()
    def validate_network(self, network: Any) -> dict[str, float]:
        """Return kappa and referable AUC for each source, and average precision for each lesion type."""
        grade_probabilities: list[Tensor] = []
        lesion_maps: list[Tensor] = []
        for indices in batched(range(len(self._val_examples)), _VALIDATION_BATCH_SIZE):
            samples = self._val_dataset.get_samples(indices)
            inputs = normalize_illumination(*self._resize_to_input(samples.pixels.float(), samples.mask))
            scores, lesions = network(inputs.permute(0, 2, 3, 1).contiguous())
            grade_probabilities.extend(scores[:, :4].sigmoid().cpu())
            pairs = torch.stack([pool_lesion_bits(samples.lesion_bits, LESION_CELL_COUNT), lesions], 1).cpu()
            lesion_maps += [p for i, p in zip(indices, pairs, strict=True) if self._val_examples[i].lesions is not None]
        metrics = compute_source_grading_metrics(
            [(e.label, p) for e, p in zip(self._val_examples, grade_probabilities, strict=True)]
        )
        for kind, name in enumerate(LESIONS if lesion_maps else ()):
            targets, predicted = np.concatenate([pair[:, kind].flatten(1).numpy() for pair in lesion_maps], 1)
            if targets.any():
                metrics[f"{name} AP"] = average_precision_score(targets, predicted)
        return metrics

    def _compose_samples(self, count: int, mix_probability: float, rng: Generator) -> tuple[Tensor, ComposedSamples]:
        indices = self._sampler.sample_indices(count, rng)
        samples = self._composer.compose_samples(indices, self._paste_probability, mix_probability, rng)
        return torch.tensor(indices, device=samples.pixels.device), samples

    def _resize_to_input(self, pixels: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        if self._input_size == CROP_SIZE:
            return pixels, mask
        resized_mask = (interpolate(mask, self._input_size, mode="bilinear") > 0.99).float()
        return interpolate(pixels, self._input_size, mode="bicubic").clamp(0, 255), resized_mask
