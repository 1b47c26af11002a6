"""Per-image augmentation with OpenCV: geometry, aperture, colour, noise and compression."""

import cv2
import numpy as np
from numpy.random import Generator

from eyepost.array_types import FloatArray, ImageArray
from eyepost.imaging import degradations
from eyepost.imaging.field_of_view import make_retina_mask


def make_affine_matrix(
    source_size: int, output_size: int, degrees: float, zoom: float, shift: FloatArray, mirror: bool
) -> FloatArray:
    """Return the (2, 3) matrix that rotates, zooms and mirrors a crop; `shift` is a fraction of `output_size`."""
    centre = (source_size - 1) / 2
    matrix = cv2.getRotationMatrix2D((centre, centre), degrees, zoom * output_size / source_size)
    matrix[:, 2] += (output_size - 1) / 2 - centre + shift * output_size
    if mirror:
        matrix[0] = [0, 0, output_size - 1] - matrix[0]
    return np.asarray(matrix)


def sample_aperture_mask(output_size: int, rng: Generator) -> ImageArray:
    """Return a uint8 field mask (S, S): a full circle, or one truncated at the top and the bottom."""
    top, bottom = (rng.uniform(0.02, 0.13) + rng.uniform(-0.02, 0.02, 2)) * output_size * (rng.random() < 0.3)
    return make_retina_mask(output_size, 0, round(top), output_size, output_size - round(bottom))


def warp_mask(mask: ImageArray, matrix: FloatArray, output_size: int, rng: Generator) -> ImageArray:
    """Warp `mask` by `matrix`, erode it, and intersect it with a random aperture."""
    is_inside = (cv2.warpAffine(mask, matrix, (output_size, output_size)) == 255) * np.uint8(255)
    return cv2.erode(is_inside, np.ones((7, 7), np.uint8)) & sample_aperture_mask(output_size, rng)


def jitter_colour(pixels: ImageArray, rng: Generator) -> FloatArray:
    """Return float32 BGR `pixels` with a random gain, gamma and saturation, as from another sensor and flash."""
    gamma = np.exp(rng.normal(0, 0.16) + rng.normal(0, 0.05, 3))
    gain = np.exp(rng.normal(0, 0.17) + rng.normal(0, [0.2, 0.1, 0.07]))
    curve = 110 * (np.arange(256)[:, None] / 110) ** gamma * gain
    saturation = rng.uniform(0.6, 1.15)
    mixing = saturation * np.eye(3) + (1 - saturation) * np.array([[0.25, 0.55, 0.2]])
    return np.minimum(cv2.transform(cv2.LUT(pixels, curve.astype(np.float32)[None]), mixing), 255)


def simulate_sensor(image: FloatArray, rng: Generator, max_noise: float) -> ImageArray:
    """Add sensor noise of up to `max_noise` grey levels, round to uint8, and compress as JPEG half of the time."""
    if rng.random() < 0.55:
        noise: FloatArray = rng.standard_normal((*image.shape[:2], 1), np.float32)
        if rng.random() < 0.5:
            noise = 2 * cv2.GaussianBlur(noise, (0, 0), 0.7)[..., None]
        if rng.random() < 0.3:  # chromatic noise: each channel gets a differently flipped copy
            noise = np.dstack([noise, noise[::-1], noise[:, ::-1]])
        image = image + noise * (max_noise * rng.uniform(0.15, 1))
    pixels = degradations.convert_to_uint8(image)
    if rng.random() < 0.5:
        encoded = cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(70, 97))])[1]
        return np.asarray(cv2.imdecode(encoded, cv2.IMREAD_COLOR))
    return pixels
