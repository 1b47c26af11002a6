"""Brightness, colour, coverage and sharpness statistics of a crop."""

import math

import cv2
import numpy as np

from eyepost.array_types import ImageArray
from eyepost.imaging.field_of_view import Crop, resize_image
from eyepost.rules.photo import ImageMetrics

_SHARPNESS_IMAGE_SIZE = 320
_EDGE_FRACTION = 0.03


def compute_image_metrics(crop: Crop, has_round_field: bool, diameter: float) -> ImageMetrics:
    """Measure `crop`. `diameter` is the field's, in pixels of the original file."""
    mask = np.ascontiguousarray(crop.mask[::8, ::8])
    blue, green, red = cv2.split(subsampled := np.ascontiguousarray(crop.pixels[::8, ::8]))
    max_channel = cv2.max(cv2.max(blue, green), red)
    coverage, sharpness = cv2.countNonZero(mask) / (mask.size * np.pi / 4), _compute_sharpness(crop)
    appearance = {**_compute_lighting_features(subsampled, mask), "coverage": coverage, "sharpness": sharpness}
    return ImageMetrics(
        has_round_field=has_round_field,
        diameter=diameter,
        coverage=coverage,
        brightness=cv2.mean(max_channel, mask)[0],
        colourfulness=cv2.mean(max_channel - cv2.min(cv2.min(blue, green), red), mask)[0],
        sharpness=sharpness,
        appearance={name: round(value, 3) for name, value in appearance.items()} if has_round_field else None,
    )


def _compute_lighting_features(subsampled: ImageArray, mask: ImageArray) -> dict[str, float]:
    """Exposure, tint and vignetting, which depend more on the camera than on the eye."""
    blue, green, red = (level + 1 for level in cv2.mean(subsampled, mask)[:3])
    middle = np.s_[len(subsampled) // 4 : -len(subsampled) // 4]
    centre = cv2.mean(subsampled[middle, middle])[2] + 1
    return {"light": math.log(red), "green": green / red, "blue": blue / red, "vignette": math.log(centre / red)}


def _compute_sharpness(crop: Crop) -> float:
    """The ratio of two difference-of-Gaussians bands at the strongest edges. Exposure, contrast and noise cancel out.

    The gate's input is too small to show the blur that first hides microaneurysms.
    """
    green = resize_image(cv2.extractChannel(crop.pixels, 1), _SHARPNESS_IMAGE_SIZE, _SHARPNESS_IMAGE_SIZE).astype(
        np.float32
    )
    is_interior = (
        cv2.erode(
            resize_image(crop.mask, _SHARPNESS_IMAGE_SIZE // 2, _SHARPNESS_IMAGE_SIZE // 2),
            np.ones((13, 13), np.uint8),
            borderValue=(0,),
        )
        == 255
    )
    finest, middle, coarsest = (
        cv2.GaussianBlur(green, (0, 0), sigma)[::2, ::2][is_interior] for sigma in (0.7, 1.4, 2.8)
    )
    fine_band, coarse_band = finest - middle, middle - coarsest
    if not coarse_band.size:
        return 0.0
    edge_indices = np.argpartition(np.abs(coarse_band), first_index := int(coarse_band.size * (1 - _EDGE_FRACTION)))[
        first_index:
    ]
    return float(
        (fine_band[edge_indices] * coarse_band[edge_indices]).sum()
        / (np.square(coarse_band[edge_indices]).sum() + 1e-9)
    )
