"""Distil gradability into the gate: a degraded photo is poor when a teacher no longer detects its lesions."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import cv2
import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn.functional import max_pool2d

from eyepost.array_types import FloatArray
from eyepost.errors import EyepostError
from eyepost.imaging import degradations
from eyepost.imaging.field_of_view import Crop, resize_image
from eyepost.imaging.fundus_image import FIELD_CROP_SIZE
from eyepost.imaging.preprocessing import normalize_illumination, resize_crop
from eyepost.output_schema import GATE_SCORES, QUALITY_DEFECTS
from eyepost_calibration.datasets.quality_labels import get_gradability
from eyepost_training.augmentation import image_transforms
from eyepost_training.augmentation.gate_augmentation import add_shadow
from eyepost_training.augmentation.lesion_copy_paste import LesionCopyPaste
from eyepost_training.dataset import TrainingExample
from eyepost_training.networks import Grader, make_cell_centres
from eyepost_training.tasks.gate import GateTask
from eyepost_training.tasks.protocol import Batch, collate_samples, compute_masked_bce_loss

_VIEWS_PER_PROBE = 6
_MACULA_RADIUS = 0.18  # of the field's diameter
_RECALL_RAMP = (0.3, 0.7)  # the lesion recall at which a photo is poor, and at which it is gradable
_PROBE_WEIGHT = 1.5


class GateDistillationTask(GateTask):
    """Adds probes to each batch: good photos with real or pasted lesions, before and after one degradation."""

    def __init__(
        self,
        train_examples: Sequence[TrainingExample],
        val_examples: Sequence[TrainingExample],
        input_size: int,
        teacher: Grader,
    ) -> None:
        super().__init__(train_examples, val_examples, input_size)
        self._teacher, self._copy_paste = teacher, LesionCopyPaste(train_examples, len(train_examples[0].crop.mask))
        self._probe_examples = [
            example
            for example in train_examples
            if example.label.grade in ((0, 1, 2) if self._copy_paste else (1, 2))
            and ((quality := get_gradability(example.label)) is None or quality > 0.7)
        ]
        if not self._probe_examples:
            raise EyepostError("No training photo has a lesion mask, or grade 1 or 2 and good quality.")

    def sample_batch(self, batch_size: int, rng: Generator) -> Batch:
        """Return the gate's batch, followed by the stacked results of `_make_probe`."""
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            probes = pool.map(self._make_probe, rng.spawn(-(-batch_size // _VIEWS_PER_PROBE)))
            return [*super().sample_batch(batch_size, rng), *collate_samples(list(probes))]

    def compute_loss(self, network: Any, batch: Batch) -> Tensor:
        """Return the gate's loss, plus the probes' cross-entropy against the teacher's lesion recall."""
        view_inputs, *view_targets, probe_inputs, clean, degraded = batch
        outputs = network.compute_outputs(torch.cat([view_inputs, probe_inputs]))
        scores, landmarks, _ = (output[len(view_inputs) :] for output in outputs)
        with torch.no_grad():
            before, after = self._teacher(torch.cat([clean, degraded]))[1].sigmoid().chunk(2)
            targets = compute_gradable_targets(before, after, landmarks[:, 1])
        probe_loss = compute_masked_bce_loss(scores[:, GATE_SCORES.index("gradable")], targets).mean()
        view_loss = self._compute_loss([output[: len(view_inputs)] for output in outputs], view_targets)
        return view_loss + _PROBE_WEIGHT * probe_loss

    def _make_probe(self, rng: Generator) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return the gate's input for the degraded photo, and the teacher's inputs before and after degradation."""
        example = self._probe_examples[rng.integers(len(self._probe_examples))]
        mask, image = example.crop.mask, image_transforms.jitter_colour(example.crop.pixels, rng)
        for _ in range(4 if self._copy_paste else 0):
            self._copy_paste.paste_lesions(image, np.zeros_like(mask), mask, rng)
        clean = Crop(cv2.copyTo(degradations.convert_to_uint8(image), mask), mask)
        if rng.random() < 0.2:
            image = add_shadow(image, rng.normal(0.5, 0.08, 2), rng.uniform(0.1, 0.35), rng.uniform(0.3, 1), rng)
        else:
            image = degradations.DEGRADATIONS[str(rng.choice(QUALITY_DEFECTS))](image, rng.uniform(0.05, 0.75), rng)
        noise = rng.standard_normal((*mask.shape, 1), np.float32) * rng.uniform(0.5, 1.5)
        degraded = Crop(cv2.copyTo(image_transforms.simulate_sensor(image + noise, rng, 1.5), mask), mask)
        appliance_crop = Crop(resize_image(degraded.pixels, FIELD_CROP_SIZE, FIELD_CROP_SIZE), mask)
        return (
            resize_crop(appliance_crop, self._input_size),
            normalize_illumination(clean, len(mask)),
            normalize_illumination(degraded, len(mask)),
        )


def compute_gradable_targets(before: Tensor, after: Tensor, fovea: Tensor) -> Tensor:
    """Map lesion recall to a gradeability from 0 to 1; NaN where the clean photo shows no lesion.

    `before` and `after` are lesion probabilities (N, kinds, C, C), and `fovea` (N, 2) holds fractions of the crop.
    Recall is taken over the whole field and around the macula, and the lower one counts.
    """
    present = before.amax(1, keepdim=True)
    present = present * (present > 0.4) * (present == max_pool2d(present, 3, 1, 1))  # each lesion counts once
    retained = torch.minimum(present, max_pool2d(after.amax(1, keepdim=True), 3, 1, 1)).flatten(1)
    present = present.flatten(1)
    distances = (make_cell_centres(before.shape[2], before.device) - fovea[..., None]).norm(dim=1)
    macula_weights = torch.exp(-((distances / _MACULA_RADIUS) ** 4))
    recall = retained.sum(1) / present.sum(1)
    # With no lesion near the macula, its recall falls back to the whole field's.
    macula_recall = ((retained * macula_weights).sum(1) + 0.3 * recall) / ((present * macula_weights).sum(1) + 0.3)
    poor, gradable = _RECALL_RAMP
    return ((torch.minimum(recall, macula_recall) - poor) / (gradable - poor)).clamp(0, 1)
