"""Copy-paste augmentation: extract masked lesions, and paste them, often faintly, into healthy eyes."""

from collections.abc import Iterable

import cv2
import numpy as np
from numpy.random import Generator

from eyepost.array_types import FloatArray, ImageArray
from eyepost.output_schema import LESIONS
from eyepost_training.dataset import TrainingExample

_MARGIN_PIXELS = 7
_MAX_LESION_PIXELS = 90


class LesionCopyPaste:
    """Collects the lesions of `examples`, scaled for crops of `size` pixels. Falsy if any lesion type is absent."""

    def __init__(self, examples: Iterable[TrainingExample], size: int) -> None:
        # For each lesion type: each lesion's relative change of the background, and its mask.
        self._bank: list[list[tuple[FloatArray, ImageArray]]] = [[] for _ in LESIONS]
        for example in examples:
            if example.lesions is not None:
                self._extract_lesions(example, example.lesions, size / len(example.lesions))

    def _extract_lesions(self, example: TrainingExample, lesions: ImageArray, scale: float) -> None:
        pixels = example.crop.pixels.astype(np.float32) + 8
        is_background = (cv2.dilate(lesions, np.ones((5, 5), np.uint8)) == 0).astype(np.float32)
        background = cv2.GaussianBlur(pixels * is_background[..., None], (0, 0), 6) + 1e-3 * pixels
        ratio = pixels / (background / (cv2.GaussianBlur(is_background, (0, 0), 6)[..., None] + 1e-3))
        for kind, bank in enumerate(self._bank):
            _, components, boxes, _ = cv2.connectedComponentsWithStats(lesions >> kind & 1)
            for index, (x, y, width, height, _) in enumerate(boxes[1:], 1):
                box = np.s_[
                    y - _MARGIN_PIXELS : y + height + _MARGIN_PIXELS, x - _MARGIN_PIXELS : x + width + _MARGIN_PIXELS
                ]
                if (
                    max(width, height) > _MAX_LESION_PIXELS
                    or min(x, y) < _MARGIN_PIXELS
                    or not example.crop.mask[box].all()
                ):
                    continue
                mask = (components[box] == index).astype(np.float32)
                feather = cv2.GaussianBlur(cv2.dilate(mask, np.ones((5, 5), np.uint8)), (0, 0), 1.3)[..., None]
                change = cv2.resize((ratio[box] - 1) * feather, None, fx=scale, fy=scale)
                if np.abs(change[..., 1]).max() > 0.07:  # fainter ones vanish in another camera's noise
                    bank.append((change, (cv2.resize(mask, None, fx=scale, fy=scale) > 0.2).astype(np.uint8)))

    def __bool__(self) -> bool:
        return all(self._bank)

    def paste_lesions(self, image: FloatArray, lesions: ImageArray, mask: ImageArray, rng: Generator) -> None:
        """Add a few lesions to float BGR `image` and to its bit mask `lesions`, in place, inside `mask`."""
        size, strength, blur_sigma = len(image), rng.uniform(0.7, 1.3), rng.uniform(0.2, 0.9)
        for kind, count in enumerate(_sample_lesion_counts(rng)):
            centre, std = (rng.uniform(0.3, 0.7, 2), 0.035) if kind == 2 else (np.full(2, 0.5), 0.2)
            for _ in range(count):
                change, lesion_mask = self._bank[kind][rng.integers(len(self._bank[kind]))]
                quarter_turns = int(rng.integers(4))
                zoom = rng.uniform(0.9, 1.3)
                change = cv2.GaussianBlur(
                    cv2.resize(np.rot90(change, quarter_turns), None, fx=zoom, fy=zoom), (0, 0), blur_sigma
                )
                lesion_mask = np.asarray(
                    cv2.resize(np.rot90(lesion_mask, quarter_turns), change.shape[1::-1]), np.uint8
                )
                x, y = np.clip(rng.normal(centre, std) * size, 0, size - max(lesion_mask.shape)).astype(int)
                box = np.s_[y : y + lesion_mask.shape[0], x : x + lesion_mask.shape[1]]
                if mask[box].all():
                    image[box] *= np.maximum(1 + strength * change, 0.1)
                    lesions[box] |= lesion_mask << kind


def _sample_lesion_counts(rng: Generator) -> list[int]:
    """Return a count for each of `LESIONS`. Counts are low: the eyes that screening misses have one or two lesions."""
    draw = rng.random()
    if draw < 0.08:  # exudates without haemorrhages
        return [int(rng.integers(0, 3)), 0, int(rng.integers(1, 6)), 0]
    if draw < 0.22:  # mild retinopathy
        return [int(rng.integers(1, 5)), 0, 0, 0]
    exudate_count = 0 if rng.random() < 0.7 else int(rng.integers(2, 10))
    return [int(rng.integers(0, 6)), int(rng.geometric(0.4)), exudate_count, int(rng.random() < 0.12)]
