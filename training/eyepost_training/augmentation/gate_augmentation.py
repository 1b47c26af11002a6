"""The gate's augmentation: synthetic degradations and out-of-distribution images, with soft targets."""

import cv2
import numpy as np
from numpy.random import Generator

from eyepost.array_types import FloatArray, ImageArray
from eyepost.imaging import degradations
from eyepost.imaging.field_of_view import Crop
from eyepost.output_schema import GATE_SCORES, QUALITY_DEFECTS
from eyepost_calibration.datasets.quality_labels import get_clarity, get_gradability, get_visibility
from eyepost_training.augmentation import hard_negatives, image_transforms
from eyepost_training.augmentation.ood_samples import generate_ood_sample
from eyepost_training.dataset import TrainingExample

# For each degradation, the strengths between which gradability falls from 1 to 0. Blur hides small lesions early.
_DEGRADATION_RAMPS = {
    "blurred": (0.26, 0.46),
    "dark": (0.25, 0.48),
    "bright": (0.38, 0.62),
    "hazy": (0.3, 0.55),
    "obscured": (0.3, 0.55),
}
_SHADOW_RAMP = (0.42, 0.62)
_EXPOSURE_RAMPS = {"dark": ((12, 35), (1, 0)), "bright": ((140, 200), (0, 1))}  # by the mean green
_REFERENCE_CONTRAST = 0.026
_UNKNOWN_LANDMARKS = np.full((2, 2), np.nan, np.float32)


def augment_example(
    example: TrainingExample, padded_crop: ImageArray, input_size: int, rng: Generator
) -> tuple[ImageArray, FloatArray, FloatArray, FloatArray]:
    """Return an augmented uint8 input (S, S, 3), score targets, landmarks (2, 2) and the fovea-to-disc direction (2,).

    `padded_crop` is the result of `fill_surround`. Unknown targets and landmarks are NaN; an unknown direction is zero.
    """
    source_size = len(padded_crop)
    is_recentred = example.landmarks is not None and rng.random() < 0.4  # another field of the same eye
    degrees, mirror = rng.normal(0, 9) + 180 * (rng.random() < 0.3), rng.random() < 0.5
    zoom, shift = (
        (rng.uniform(0.9, 1.35), rng.normal(0, 0.22, 2))
        if is_recentred
        else (rng.uniform(0.9, 1.2), rng.normal(0, 0.025, 2))
    )
    matrix = image_transforms.make_affine_matrix(source_size, input_size, degrees, zoom, shift, mirror)
    pixels = cv2.warpAffine(padded_crop, matrix, (input_size, input_size), borderMode=cv2.BORDER_REPLICATE)
    image = image_transforms.jitter_colour(pixels, rng)
    landmarks = _UNKNOWN_LANDMARKS
    if example.landmarks is not None:
        landmarks = (example.landmarks * source_size @ matrix[:, :2].T + matrix[:, 2]) / input_size
    direction = {"right": 1, "left": -1, None: 0}[example.label.eye] * matrix[:, 0] / np.hypot(*matrix[:, 0])
    targets = _make_label_targets(example)
    if is_recentred and np.hypot(*shift) > 0.12:
        targets = dict.fromkeys(GATE_SCORES, np.nan) | {"fundus": 1.0}
    draw = rng.random()
    if draw < 0.12:
        image, landmarks, direction = generate_ood_sample(image, rng), _UNKNOWN_LANDMARKS, np.zeros(2)
        targets = dict.fromkeys(GATE_SCORES, np.nan) | {"fundus": 0.0, "gradable": 0.0}
    elif draw < 0.5:
        for cause in rng.choice(QUALITY_DEFECTS, 1 + (draw < 0.22), replace=False).tolist():
            strength = rng.uniform(0.1, 0.45 if draw < 0.22 else 0.95)
            image = degradations.DEGRADATIONS[cause](image, strength, rng)
            _lower_gradable_target(targets, cause, float(np.interp(strength, _DEGRADATION_RAMPS[cause], (0, 1))))
            if strength > degradations.SEVERE:
                landmarks, direction = _UNKNOWN_LANDMARKS, np.zeros(2)
    if np.hypot(*landmarks[1] - 0.5) < 0.3:  # a photo of the macula must show it
        if draw > 0.85:
            image = add_shadow(
                image, rng.normal(landmarks[1], 0.04), rng.uniform(0.1, 0.26), rng.uniform(0.2, 0.95), rng
            )
        _lower_gradable_target(
            targets,
            "obscured",
            float(np.interp(_measure_relative_illumination(image, landmarks[1]), _SHADOW_RAMP, (1, 0))),
        )
        if rng.random() < 0.25:  # a pigmented fovea is not a shadow
            image = add_shadow(image, landmarks[1], rng.uniform(0.03, 0.075), rng.uniform(0.2, 0.65), rng)
    mask = image_transforms.sample_aperture_mask(input_size, rng)
    if targets["fundus"]:
        if rng.random() < 0.15:
            image = _add_veiling_glare(image, fraction := rng.uniform(0.1, 0.75), rng)
            _raise_cause_target(targets, "hazy", fraction)
        green = image[..., 1].mean()
        for cause, levels in _EXPOSURE_RAMPS.items():
            _raise_cause_target(targets, cause, float(np.interp(green, *levels)))
        _apply_contrast_prior(targets, _measure_vessel_contrast(image, mask) * (1.3 if _is_severe(example) else 1))
    for add_artefact, probability in (
        (hard_negatives.add_dirt, 0.3),
        (hard_negatives.add_flare, 0.1),
        (hard_negatives.add_edge_shadow, 0.04),
    ):
        if rng.random() < probability:
            add_artefact(image, rng)
    pixels = cv2.copyTo(image_transforms.simulate_sensor(image, rng, 1.5), mask)
    scores = np.array([targets[name] for name in GATE_SCORES], np.float32)
    return pixels, scores, landmarks.astype(np.float32), direction.astype(np.float32)


def _raise_cause_target(targets: dict[str, float], cause: str, fraction: float) -> None:
    """Raise the target of `cause` to at least `fraction`. An unknown target stays unknown if `fraction` is 0."""
    if fraction > 0:
        targets[cause] = float(np.fmax(targets[cause], fraction))


def _lower_gradable_target(targets: dict[str, float], cause: str, degradation: float) -> None:
    """Scale the gradable target by 1 - `degradation`, and attribute that to `cause`."""
    _raise_cause_target(targets, cause, degradation)
    targets["gradable"] = 0.0 if degradation == 1 else targets["gradable"] * (1 - degradation)


def _add_veiling_glare(image: FloatArray, fraction: float, rng: Generator) -> FloatArray:
    """Add stray light from a cloudy lens or a small pupil: dim, grey or green, and strongest at the rim."""
    y, x = np.mgrid[: len(image), : len(image)] / len(image) - rng.normal(0.5, 0.12, 2)[:, None, None]
    glare = (1 + rng.uniform(0, 4) * (x * x + y * y))[..., None] * rng.uniform([0.5, 0.9, 0.7], [1.1, 1.1, 1.2])
    return np.asarray(
        (1 - fraction) * image + fraction * rng.uniform(0.4, 1.2) * image[..., 1].mean() * glare, np.float32
    )


def _measure_vessel_contrast(image: FloatArray, mask: ImageArray) -> float:
    """Return the black-hat contrast of thin vessels, which is lost first in a dim, hazy or blurred photo."""
    green = np.minimum(image[..., 1], 255, dtype=np.float32)
    black_hat = cv2.morphologyEx(cv2.GaussianBlur(green, (0, 0), 0.7), cv2.MORPH_BLACKHAT, np.ones((5, 5), np.uint8))
    return float(np.percentile((black_hat / (cv2.blur(green, (15, 15)) + 200))[mask > 0], 95))


def _apply_contrast_prior(targets: dict[str, float], contrast: float) -> None:
    """Scale the gradable target's odds by `contrast`, which generalizes across cameras better than labels do."""
    odds, gradability = min(3.0, (contrast / _REFERENCE_CONTRAST) ** 3), targets["gradable"] * 0.98
    targets["gradable"] = gradability * odds / (gradability * odds + 1 - gradability)


def add_shadow(image: FloatArray, position: FloatArray, radius: float, depth: float, rng: Generator) -> FloatArray:
    """Return `image` with a soft shadow, as a small pupil casts.

    `position` (x, y) and `radius` are fractions of the image size; `depth` is the attenuation at the centre, 0 to 1.
    """
    y, x = np.mgrid[: len(image), : len(image)] / len(image) - position[::-1, None, None]
    distance = np.hypot(x * rng.uniform(0.7, 1.2), y) / radius
    return np.asarray(image * (1 - depth * np.exp(-(distance ** rng.uniform(2, 4))))[..., None], np.float32)


def _measure_relative_illumination(image: FloatArray, position: FloatArray) -> float:
    """Return the red level at `position` relative to the field's. A shadow attenuates red; blood and pigment do not."""
    red, (x, y), radius = image[..., 2], (position * len(image)).astype(int), len(image) // 14
    return float(
        red[y - radius : y + radius, x - radius : x + radius].mean() / max(1.0, np.percentile(red[::4, ::4], 70))
    )


def _is_severe(example: TrainingExample) -> bool:
    return example.label.is_severe


def _make_label_targets(example: TrainingExample) -> dict[str, float]:
    """Return soft targets from the label. A photo with no quality score counts as gradable."""
    label = example.label
    gradable = 1.0 if (gradability := get_gradability(label)) is None else gradability
    if gradable > 0.4:  # quality labels mistake disease for poor quality, and severe eyes above all must be graded
        gradable = max(gradable, 0.97 if _is_severe(example) else 0.0)
    targets = dict.fromkeys(QUALITY_DEFECTS, 0.0 if gradable > 0.7 else np.nan) | {"fundus": 1.0, "gradable": gradable}
    if (clarity := get_clarity(label)) is not None:
        targets["blurred"] = targets["hazy"] = (1 - clarity) / 2
    if (visibility := get_visibility(label)) is not None:
        targets["obscured"] = 1 - visibility
    return targets


def fill_surround(crop: Crop, size: int) -> ImageArray:
    """Resize `crop` to `size`, and extend the rim's colour outwards, so that a shifted view has no black edge."""
    crop = Crop(*(cv2.resize(layer, (size, size), interpolation=cv2.INTER_AREA) for layer in (crop.pixels, crop.mask)))
    weight = cv2.erode(crop.mask, np.ones((5, 5), np.uint8), borderValue=(0,)).astype(np.float32) / 255
    downsampled = cv2.resize(
        np.dstack([crop.pixels * weight[..., None], weight]), (40, 40), interpolation=cv2.INTER_AREA
    )
    blurred = cv2.GaussianBlur(downsampled, (0, 0), 1) + 0.01 * cv2.GaussianBlur(downsampled, (0, 0), 6)
    surround = cv2.resize(blurred[..., :3] / np.maximum(blurred[..., 3:], 1e-9), weight.shape)
    return np.where(weight[..., None] > 0, crop.pixels, degradations.convert_to_uint8(surround))
