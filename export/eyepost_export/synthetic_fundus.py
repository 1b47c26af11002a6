"""Synthetic fundus images, for where a network needs an input and no patient's photo may be stored."""

import cv2
import numpy as np

from eyepost.array_types import ImageArray
from eyepost.bundle.manifest import Network
from eyepost.imaging.field_of_view import Crop, make_retina_mask
from eyepost.imaging.fundus_image import FIELD_CROP_SIZE
from eyepost.imaging.preprocessing import PREPROCESSORS


def make_synthetic_inputs(network: Network) -> ImageArray:
    """Return a healthy right eye and a diseased left eye, preprocessed for `network`: uint8 of shape (2, S, S, 3)."""
    crops = [draw_retina(seed, lesion_count, is_right_eye=seed == 0) for seed, lesion_count in enumerate((0, 70))]
    return np.stack([PREPROCESSORS[network.preprocessing](crop, network.input_size) for crop in crops])


def draw_retina(seed: int, lesion_count: int, is_right_eye: bool) -> Crop:
    """Draw a seeded BGR fundus crop with a disc, a fovea, vessels and `lesion_count` lesions."""
    size, rng = FIELD_CROP_SIZE, np.random.default_rng(seed)
    y, x = np.mgrid[:size, :size] / size
    shading = (1 - 1.1 * ((x - 0.5) ** 2 + (y - 0.5) ** 2)) * (
        1 - 0.4 * np.exp(-((x - 0.48) ** 2 + (y - 0.52) ** 2) / 0.004)
    )
    shading *= 1 + 0.03 * cv2.resize(rng.standard_normal((60, 60)), (size, size))
    disc = np.clip((0.065 - np.hypot(x - 0.83, y - 0.48)) * 70, 0, 1)
    image = (shading[..., None] * [45, 95, 190] + disc[..., None] * [70, 110, 70]).astype(np.uint8)
    vessels = np.zeros((size, size), np.uint8)
    for angle, curvature in ((1.7, 0.1), (1.35, 0.11), (0.8, 0), (0.25, 0), (2.4, 0.07)):
        for sign in (1, -1):
            _draw_vessel(vessels, np.array([0.83, 0.48]) * size, sign * angle, sign * curvature, 5.0, rng)
    for lesion_index in range(lesion_count):
        colour = (70, 190, 235) if lesion_index % 3 == 0 else (30, 45, 130)
        cv2.circle(image, (rng.uniform(0.2, 0.75, 2) * size).astype(int).tolist(), int(rng.integers(2, 8)), colour, -1)
    pixels = cv2.GaussianBlur((image * (1 - vessels[..., None] / 255 * [0.25, 0.38, 0.15])).astype(np.uint8), (0, 0), 1)
    mask = make_retina_mask(size, 0, 0, size, size)
    return Crop(cv2.copyTo(pixels if is_right_eye else cv2.flip(pixels, 1), mask), mask)


def _draw_vessel(
    canvas: ImageArray, start: ImageArray, angle: float, curvature: float, width: float, rng: np.random.Generator
) -> None:
    while width > 0.9:
        angle += curvature * width / 4 + rng.normal(0, 0.12)
        end = start + 16 * np.array([np.cos(angle), np.sin(angle)])
        cv2.line(
            canvas,
            start.astype(int).tolist(),
            end.astype(int).tolist(),
            (int(min(255, 90 * width)),),
            round(width),
            cv2.LINE_AA,
        )
        if rng.random() < 0.13:
            _draw_vessel(canvas, end, angle + rng.choice([-0.9, 0.9]), 0, width * 0.5, rng)
        start, width = end, width * 0.955
