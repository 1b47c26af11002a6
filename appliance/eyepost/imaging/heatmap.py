"""Heatmaps: class activation maps of disease from the grader, or of poor quality from the gate."""

import math

import cv2
import numpy as np

from eyepost.array_types import FloatArray, ImageArray
from eyepost.result import Result

_GRID_SIZE = 16
_LESION_LOGIT_WEIGHT = 8  # about the logit difference between a healthy eye and a clearly diseased one
_MIN_VISIBLE_LEVEL, _MAX_OPACITY = 3, 0.55
_COLOUR = (255, 210, 0)  # BGR: a blue that no retina has


def add_lesion_activations(activation_map: FloatArray, lesion_logits: FloatArray) -> FloatArray:
    """Add `lesion_logits` (kinds, C, C), which the grader's head also reads, to `activation_map` (H, W)."""
    lesion_probabilities = cv2.dilate(0.5 + 0.5 * np.tanh(lesion_logits.max(0) / 2), np.ones((5, 5), np.uint8))
    return activation_map + _LESION_LOGIT_WEIGHT * cv2.resize(
        lesion_probabilities, activation_map.shape[::-1], interpolation=cv2.INTER_AREA
    )


def encode_heatmap(activation_map: FloatArray, logit: float, max_baseline: float = math.inf) -> str:
    """Encode a class activation map of shape (H, W) as 256 digits, 0 to 9: a 16x16 grid in row-major order.

    `activation_map` is shifted so that its mean equals `logit`. Digit 0 is the smaller of its median and
    `max_baseline`; with `max_baseline=0`, a uniformly positive map gives non-zero digits everywhere.
    """
    grid = cv2.resize(
        activation_map - activation_map.mean() + logit, (_GRID_SIZE, _GRID_SIZE), interpolation=cv2.INTER_AREA
    )
    grid = cv2.GaussianBlur(grid, (0, 0), 0.7)
    baseline = min(float(np.median(grid)), max_baseline)
    peak = max(float(grid.max()), 1, baseline + 1)
    return (np.clip(9.99 * (grid - baseline) / (peak - baseline), 0, 9).astype(np.uint8) + ord("0")).tobytes().decode()


def render_heatmap(digits: str, size: int) -> ImageArray:
    """Render the output of `encode_heatmap` as a BGRA overlay of shape (size, size, 4)."""
    levels = (np.frombuffer(digits.encode(), np.uint8) - ord("0")).reshape(math.isqrt(len(digits)), -1)
    upsampled = cv2.resize(levels.astype(np.float32), (size, size), interpolation=cv2.INTER_CUBIC)
    field_mask = cv2.circle(np.zeros((size, size), np.uint8), (size // 2, size // 2), size // 2, (1,), cv2.FILLED)
    layer = np.full((size, size, 4), (*_COLOUR, 0), np.uint8)
    layer[..., 3] = np.interp(upsampled, (_MIN_VISIBLE_LEVEL, 9), (0, 255 * _MAX_OPACITY)) * field_mask
    return layer


def draw_heatmap(photo: ImageArray, result: Result) -> ImageArray:
    """Return the BGR `photo` blended with the heatmap of `result`, if it has one."""
    if result.heat is None or result.field is None:
        return photo
    (height, width), size = photo.shape[:2], 16 * _GRID_SIZE
    left, top, right, bottom = np.multiply(result.field, (width, height, width, height))
    affine_matrix = np.array([[(right - left) / size, 0, left], [0, (bottom - top) / size, top]])
    opacity = cv2.warpAffine(render_heatmap(result.heat, size)[..., 3], affine_matrix, (width, height))[..., None] / 255
    return (photo * (1 - opacity) + opacity * _COLOUR).astype(np.uint8)
