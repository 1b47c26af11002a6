"""Convert a crop to a network's input: uint8 BGR of shape (size, size, 3). Training and the appliance share this."""

from collections.abc import Callable

import cv2
import numpy as np

from eyepost.array_types import ImageArray
from eyepost.imaging.field_of_view import Crop, resize_image

ILLUMINATION_GRID_SIZE = 80  # the illumination is estimated on a square grid of this size
CHANNEL_FLOORS = (32.0, 12.0, 12.0)  # added before dividing, so that noise in a dark channel is not amplified
TYPICAL_CONTRAST = 0.03
BASE_GAIN = 300.0
_STRIP_ROWS = 64


def resize_crop(crop: Crop, size: int) -> ImageArray:
    """Only resize `crop`: the gate must see poor exposure and colour."""
    return resize_image(crop.pixels, size, size)


def apply_median_filter(crop: Crop, size: int) -> ImageArray:
    """Apply a 3x3 median filter, then resize."""
    return resize_image(cv2.medianBlur(crop.pixels, 3), size, size)


def normalize_illumination(crop: Crop, size: int) -> ImageArray:
    """Divide by the local mean colour, and normalize the contrast. Background retina becomes grey 128."""
    pixels, mask = crop.pixels, crop.mask
    if mask.shape != (size, size) or pixels.shape[:2] != (size, size):
        pixels, mask = resize_image(pixels, size, size), resize_image(mask, size, size)
    downscaled = resize_image(pixels, 2 * ILLUMINATION_GRID_SIZE, 2 * ILLUMINATION_GRID_SIZE).astype(np.float32)
    weight = resize_image(mask, 2 * ILLUMINATION_GRID_SIZE, 2 * ILLUMINATION_GRID_SIZE).astype(np.float32) / 255
    illumination = _apply_low_pass(downscaled) / np.maximum(_apply_low_pass(weight), 1e-3)[..., None] + np.array(
        CHANNEL_FLOORS, np.float32
    )
    green = (downscaled[..., 1] + CHANNEL_FLOORS[1]) / resize_image(
        illumination[..., 1], 2 * ILLUMINATION_GRID_SIZE, 2 * ILLUMINATION_GRID_SIZE
    ) - 1
    deviations = np.abs(green[weight > 0.99])
    contrast = float(np.median(deviations)) if deviations.size else TYPICAL_CONTRAST
    gain = BASE_GAIN * min(2.0, max(0.6, (TYPICAL_CONTRAST / max(contrast, 1e-4)) ** 0.7))
    scale = cv2.resize(gain / illumination, (size, size))
    output, floor_row = (
        np.full((size, size, 3), 128, np.uint8),
        np.tile(np.array(CHANNEL_FLOORS, np.float32), (size, 1)),
    )
    # A strip's float32 temporaries stay in the cache; full-size ones would page-fault on every call.
    for start in range(0, size, _STRIP_ROWS):
        rows = slice(start, start + _STRIP_ROWS)
        ratio = pixels[rows].astype(np.float32)
        ratio += floor_row
        ratio *= scale[rows]
        cv2.copyTo(cv2.addWeighted(ratio, 1, ratio, 0, 128 - gain, dtype=cv2.CV_8U), mask[rows], output[rows])
    return output


def _apply_low_pass(downscaled: ImageArray) -> ImageArray:
    return cv2.GaussianBlur(
        resize_image(downscaled, ILLUMINATION_GRID_SIZE, ILLUMINATION_GRID_SIZE),
        (0, 0),
        ILLUMINATION_GRID_SIZE / 28,
        borderType=cv2.BORDER_CONSTANT,
    )


PREPROCESSORS: dict[str, Callable[[Crop, int], ImageArray]] = {
    "plain": resize_crop,
    "even": normalize_illumination,
    "median": apply_median_filter,
}
