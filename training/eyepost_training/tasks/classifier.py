"""Train a plain classifier with its recipe's classes, losses and augmentation."""

from bisect import bisect_right
from collections.abc import Sequence

import cv2
import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, one_hot

from eyepost.array_types import FloatArray, ImageArray
from eyepost.errors import EyepostError
from eyepost.imaging.degradations import convert_to_uint8
from eyepost.imaging.field_of_view import Crop
from eyepost.imaging.preprocessing import PREPROCESSORS
from eyepost_calibration.datasets.labels import Label
from eyepost_calibration.datasets.quality_labels import get_gradability
from eyepost_calibration.evaluation.metrics import compute_auc, compute_confusion_matrix, compute_quadratic_kappa
from eyepost_training.acceleration import DEVICE
from eyepost_training.augmentation import image_transforms
from eyepost_training.dataset import TrainingExample
from eyepost_training.recipes import Recipe
from eyepost_training.tasks.protocol import Batch, collate_samples


class ClassifierTask:
    """Implements `Task`. A batch is uint8 pixels (N, S, S, 3) and class indices (N,)."""

    def __init__(
        self, train_examples: Sequence[TrainingExample], val_examples: Sequence[TrainingExample], recipe: Recipe
    ) -> None:
        self._recipe, self._preprocess = recipe, PREPROCESSORS[recipe.preprocessing]
        self.state = nn.Module()
        self._train_examples, self._val_examples = (
            [example for example in split if self._get_class_index(example.label) is not None]
            for split in (train_examples, val_examples)
        )
        if not self._train_examples:
            raise EyepostError(f"No training photo has a {'grade' if recipe.grades else 'quality label'}.")
        if recipe.patience and not self._val_examples:
            raise EyepostError("Early stopping needs labelled photos in the split 'val'.")

    def __len__(self) -> int:
        return len(self._train_examples)

    def sample_batch(self, batch_size: int, rng: Generator) -> Batch:
        """Draw `batch_size` photos uniformly, and apply the recipe's augmentations."""
        return collate_samples(
            [
                self._augment_example(self._train_examples[index], rng)
                for index in rng.integers(len(self), size=batch_size)
            ]
        )

    def compute_loss(self, network: nn.Module, batch: Batch) -> Tensor:
        """Return the sum of the recipe's losses."""
        return self._compute_loss(network(batch[0]), batch[1])

    @torch.no_grad()
    def validate_network(self, network: nn.Module) -> dict[str, float]:
        """Return the validation loss, accuracy, kappa and AUC; nothing if there are no validation photos."""
        if not self._val_examples:
            return {}
        inputs = (
            torch.from_numpy(self._preprocess(example.crop, self._recipe.input_size))[None]
            for example in self._val_examples
        )
        logits = torch.cat([network(pixels.to(DEVICE)).cpu() for pixels in inputs])
        targets = torch.tensor([self._get_class_index(example.label) for example in self._val_examples])
        probabilities = self._compute_probabilities(logits)
        predicted, first_positive_class = probabilities.argmax(1), 2 if probabilities.shape[1] > 2 else 1
        metrics = {
            "validation loss": float(self._compute_loss(logits, targets)),
            "accuracy": float((predicted == targets).float().mean()),
            "kappa": compute_quadratic_kappa(compute_confusion_matrix(targets.numpy(), predicted.numpy())),
            "AUC": compute_auc(
                (targets >= first_positive_class).numpy(), probabilities[:, first_positive_class:].sum(1).numpy()
            ),
        }
        if self._recipe.output == "multi-label":  # each sigmoid is scored as a separate binary test
            predicted_labels, one_hot_targets = logits > 0, one_hot(targets, logits.shape[1]).bool()
            metrics["label accuracy"] = float((predicted_labels == one_hot_targets).float().mean())
            metrics["Dice"] = float(
                2 * (predicted_labels & one_hot_targets).sum() / (predicted_labels.sum() + one_hot_targets.sum())
            )
        return {name: value for name, value in metrics.items() if value is not None}

    def _get_class_index(self, label: Label) -> int | None:
        if self._recipe.grades is None:
            return None if (gradability := get_gradability(label)) is None else int(gradability > 0.5)
        return None if label.grade is None else bisect_right(self._recipe.grades, label.grade) - 1

    def _compute_probabilities(self, logits: Tensor) -> Tensor:
        if self._recipe.output == "softmax":
            return logits.softmax(1)
        sigmoids = (torch.cat([-logits, logits], 1) if self._recipe.output == "binary" else logits).sigmoid()
        return sigmoids / sigmoids.sum(1, keepdim=True)

    def _compute_loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        probabilities = self._compute_probabilities(logits)
        one_hot_targets = one_hot(targets, probabilities.shape[1]).float()
        entropy = (
            cross_entropy(logits, targets)
            if self._recipe.output == "softmax"
            else binary_cross_entropy_with_logits(logits, one_hot_targets[:, -logits.shape[1] :])
        )
        losses = {"entropy": entropy, "kappa": compute_kappa_loss(probabilities, one_hot_targets)}
        return torch.stack([losses[name] for name in self._recipe.losses]).sum()

    def _augment_example(self, example: TrainingExample, rng: Generator) -> tuple[ImageArray, FloatArray]:
        size, augmentations = len(example.crop.mask), self._recipe.augmentations
        degrees = rng.uniform(0, 360 if "turn" in augmentations else 90 if "quarter-turn" in augmentations else 0)
        zoom, shift = (
            (rng.uniform(1, 1.15), rng.uniform(-0.04, 0.04, 2)) if "crop" in augmentations else (1, np.zeros(2))
        )
        is_mirrored, is_inverted = (rng.random(2) < 0.5) & ("flip" in augmentations)
        matrix = image_transforms.make_affine_matrix(
            size, size, degrees + 180 * is_inverted, zoom, shift, bool(is_mirrored)
        )
        pixels, mask = (
            cv2.warpAffine(layer, matrix, (size, size)) for layer in (example.crop.pixels, example.crop.mask)
        )
        if "camera" in augmentations:
            mask = image_transforms.warp_mask(example.crop.mask, matrix, size, rng)
            pixels = image_transforms.simulate_sensor(image_transforms.jitter_colour(pixels, rng), rng, 1.5)
        if "jitter" in augmentations:
            pixels = convert_to_uint8(image_transforms.jitter_colour(pixels, rng))
        if "brighten" in augmentations:
            pixels = cv2.convertScaleAbs(pixels, alpha=rng.uniform(0.8, 1.6))
        if "clahe" in augmentations and rng.random() < 0.3:
            lab = cv2.cvtColor(pixels, cv2.COLOR_BGR2LAB)
            lab[..., 0] = cv2.createCLAHE(rng.uniform(1, 3)).apply(lab[..., 0])
            pixels = cv2.cvtColor(lab, cv2.COLOR_LAB2BGR)
        preprocessed = self._preprocess(Crop(cv2.copyTo(pixels, mask), mask), self._recipe.input_size)
        return preprocessed, np.array(self._get_class_index(example.label), np.int64)


def compute_kappa_loss(probabilities: Tensor, one_hot_targets: Tensor) -> Tensor:
    """Return one minus the soft quadratic kappa of `probabilities` against `one_hot_targets`, both (N, classes)."""
    levels = torch.arange(probabilities.shape[1], device=probabilities.device)
    weights = (levels[:, None] - levels).square()
    expected_counts = torch.outer(one_hot_targets.sum(0), probabilities.sum(0)) / len(probabilities)
    return (weights * (one_hot_targets.T @ probabilities)).sum() / ((weights * expected_counts).sum() + 1e-6)
