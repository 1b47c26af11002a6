"""Synthetic image degradations, for the demo, the tests and training.

Each function takes float32 BGR pixels of a square crop, a strength from 0 to 1 and a random generator.
Up to about `MILD` the photo can still be graded; from `SEVERE` it cannot.
"""

from collections.abc import Callable

import cv2
import numpy as np
from numpy.random import Generator

from eyepost.array_types import FloatArray, ImageArray

MILD, SEVERE = 0.35, 0.6


def apply_blur(image: FloatArray, strength: float, generator: Generator) -> FloatArray:
    """Apply a slightly anisotropic Gaussian blur, as defocus does."""
    sigma = len(image) * 0.017 * strength**1.5 + 0.01
    return cv2.GaussianBlur(
        image, (0, 0), sigma * generator.uniform(0.8, 1.2), sigmaY=sigma * generator.uniform(0.8, 1.2)
    )


def apply_underexposure(image: FloatArray, strength: float, generator: Generator) -> FloatArray:
    """Scale the image towards black."""
    return image * min(1.0, (generator.uniform(2.2, 3.2) / _compute_green_median(image)) ** strength)


def apply_overexposure(image: FloatArray, strength: float, generator: Generator) -> FloatArray:
    """Scale the image into saturation."""
    gain = (generator.uniform(520, 650) / _compute_green_median(image)) ** strength
    return np.minimum(image * gain + 70 * strength**2 * generator.random(), 255)


def apply_haze(image: FloatArray, strength: float, generator: Generator) -> FloatArray:
    """Blur the image and blend it with a uniform veiling glare, as a cataract does."""
    veiling_glare = generator.uniform(70, 210) * generator.uniform([0.55, 0.7, 0.85], 1.05)
    transmission = (1 - 0.92 * strength) ** 2
    return np.asarray(
        apply_blur(image, strength * 0.45, generator) * transmission
        + (veiling_glare * (1 - transmission)).astype(np.float32)
    )


def apply_occlusion(image: FloatArray, strength: float, generator: Generator) -> FloatArray:
    """Overlay a small pupil's shadow, an eyelid, or glare from one edge."""
    y, x = np.mgrid[-1:1:48j, -1:1:48j]
    angle = generator.uniform(0, 2 * np.pi)
    projection = x * np.cos(angle) + y * np.sin(angle)
    occlusion_type = generator.integers(3)
    if occlusion_type == 0:
        depth = 1.15 * strength - np.hypot(x - generator.uniform(-0.4, 0.4), y - generator.uniform(-0.25, 0.25))
    else:
        depth = projection - (1.2 - 1.85 * strength) + generator.uniform(0, 0.35) * (x * x + y * y - projection**2)
    opacity = np.clip(depth / generator.uniform(0.2, 0.6) + 0.5, 0, 1) * min(1.0, 0.1 + 1.45 * strength)
    opacity = cv2.resize((opacity * opacity * (3 - 2 * opacity)).astype(np.float32), image.shape[1::-1])[..., None]
    colour = (
        generator.uniform(150, 255) * generator.uniform([0.6, 0.85, 0.85], 1.1)
        if occlusion_type == 2
        else generator.uniform(0, 8, 3)
    )
    return np.asarray(image + opacity * (colour.astype(np.float32) - image))


def convert_to_uint8(image: FloatArray) -> ImageArray:
    """Round `image` and saturate it to 0..255."""
    return cv2.addWeighted(image, 1, image, 0, 0, dtype=cv2.CV_8U)


def _compute_green_median(image: FloatArray) -> float:
    quarter = len(image) // 4
    return max(1.0, float(np.median(image[quarter:-quarter:4, quarter:-quarter:4, 1])))


# Keyed by the reason code that the gate gives for each defect.
DEGRADATIONS: dict[str, Callable[[FloatArray, float, Generator], FloatArray]] = {
    "blurred": apply_blur,
    "dark": apply_underexposure,
    "bright": apply_overexposure,
    "hazy": apply_haze,
    "obscured": apply_occlusion,
}
