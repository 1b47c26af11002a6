"""Knowledge distillation: the grader sees degraded views, and learns its teachers' outputs for the clean one."""

from collections.abc import Sequence
from typing import Any

import torch
from numpy.random import Generator
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, mse_loss

from eyepost_training.acceleration import autocast_bf16
from eyepost_training.augmentation.batched_preprocessing import normalize_illumination
from eyepost_training.dataset import TrainingExample
from eyepost_training.networks import Grader
from eyepost_training.recipes import Recipe
from eyepost_training.tasks.grader import GraderTask
from eyepost_training.tasks.grader_losses import SCORE_WEIGHTS, compute_lesion_loss, compute_score_losses
from eyepost_training.tasks.protocol import Batch
from eyepost_training.trunk import Trunk

_VIEW_FLIPS = ((), (2,), (3,), (2, 3))  # the flipped dimensions of each view; one teacher pass serves all views
_MIX_PROBABILITY = 0.4
_TEMPERATURE = 1.5
_SUPERVISED_WEIGHT, _LESION_MAP_WEIGHT, _FEATURE_WEIGHT = 0.3, 15.0, 2.0


class DistillationTask(GraderTask):
    """Matches the teachers' mean scores and lesion maps, and, through learnt projections, their feature maps."""

    def __init__(
        self,
        train_examples: Sequence[TrainingExample],
        val_examples: Sequence[TrainingExample],
        recipe: Recipe,
        teachers: Sequence[Grader],
    ) -> None:
        super().__init__(train_examples, val_examples, recipe)
        self._teachers = teachers
        self._projections = nn.ModuleList(
            nn.Conv2d(Trunk.widths[level], sum(teacher.trunk.widths[level] for teacher in teachers), 1)
            for level in (1, 2)
        )
        self.state["projections"] = self._projections

    @torch.no_grad()
    def sample_batch(self, batch_size: int, rng: Generator) -> Batch:
        """Return four degraded views of each of `batch_size` / 4 photos, their labels and the teachers' outputs."""
        indices, samples = self._compose_samples(-(-batch_size // len(_VIEW_FLIPS)), _MIX_PROBABILITY, rng)
        clean_inputs = normalize_illumination(samples.pixels, samples.mask).permute(0, 2, 3, 1).contiguous()
        scores, lesions, *features = zip(
            *(teacher.compute_outputs(clean_inputs) for teacher in self._teachers), strict=True
        )
        pixels, mask = map(_stack_views, self._resize_to_input(samples.pixels, samples.mask))
        return (
            self._camera.simulate_camera(pixels, mask, _stack_views(samples.is_sharp), rng),
            indices,
            samples.is_original,
            *map(_stack_views, (samples.targets, samples.weights, samples.lesions)),
            _stack_views(torch.stack(scores).mean(0)),
            _stack_views(torch.stack(lesions).sigmoid().mean(0)),
            *(_stack_views(torch.cat(level, 1)) for level in features),
        )

    def compute_loss(self, network: Any, batch: Batch) -> Tensor:
        """Return the distillation and supervised losses' sum, and record each example's loss for mining."""
        inputs, indices, is_original, targets, weights, lesion_targets = batch[:6]
        teacher_scores, teacher_lesions, *teacher_features = batch[6:]
        scores, lesions, *features = network.compute_outputs(inputs)
        supervised_loss = compute_score_losses(scores, targets, weights).mean()
        supervised_loss = supervised_loss + compute_lesion_loss(lesions, lesion_targets)

        score_losses = _compute_score_divergence(scores, teacher_scores)
        self._sampler.record_losses(indices, score_losses.view(len(_VIEW_FLIPS), -1).mean(0), is_original)
        entropy = binary_cross_entropy_with_logits(lesions, teacher_lesions, reduction="none")
        lesion_loss = (entropy * (1 + 4 * torch.maximum(teacher_lesions, lesions.detach().sigmoid()))).mean()
        with autocast_bf16(network, inputs):
            projected = [projection(level) for projection, level in zip(self._projections, features, strict=True)]
        feature_loss = sum(
            mse_loss(student.float(), teacher) for student, teacher in zip(projected, teacher_features, strict=True)
        )
        distillation_loss = score_losses.mean() + _LESION_MAP_WEIGHT * lesion_loss + _FEATURE_WEIGHT * feature_loss
        return _SUPERVISED_WEIGHT * supervised_loss + distillation_loss


def _stack_views(batch: Tensor) -> Tensor:
    """Repeat `batch` once for each view. Maps of shape (N, C, H, W) are flipped as the view is."""
    return torch.cat([batch.flip(dims) if batch.ndim == 4 else batch for dims in _VIEW_FLIPS])


def _compute_score_divergence(logits: Tensor, teacher_logits: Tensor) -> Tensor:
    """Return each sample's weighted Kullback-Leibler divergence from the teacher, at the distillation temperature."""
    soft_targets = (teacher_logits / _TEMPERATURE).sigmoid()
    student_entropy, teacher_entropy = (
        binary_cross_entropy_with_logits(values / _TEMPERATURE, soft_targets, reduction="none")
        for values in (logits, teacher_logits)
    )
    return _TEMPERATURE**2 * (student_entropy - teacher_entropy).clamp(min=0) @ logits.new_tensor(SCORE_WEIGHTS)
