"""Labelled photos, cropped with the appliance's own preprocessing and held in memory."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from tqdm import tqdm

from eyepost.array_types import FloatArray, ImageArray
from eyepost.imaging.decode import read_photo
from eyepost.imaging.field_of_view import Crop, FieldOfView, crop_to_field
from eyepost.imaging.fundus_image import read_fundus_image
from eyepost.output_schema import LESIONS
from eyepost_calibration.datasets.labels import Label

log = logging.getLogger(__name__)


@dataclass
class TrainingExample:
    label: Label
    crop: Crop
    field_diameter: float  # in the original photo, in pixels
    lesions: ImageArray | None  # bit k is LESIONS[k]
    landmarks: FloatArray | None  # disc and fovea, as (x, y) fractions of the crop


def load_examples(labels: Sequence[Label], size: int) -> list[TrainingExample]:
    """Crop each photo to `size` pixels. A photo with no round field is logged and left out."""
    examples = []
    for label in tqdm(labels, desc="Cropping", unit="photo", leave=False, disable=None):
        fundus_image = read_fundus_image(label.path, size)
        photo, field = fundus_image.photo, fundus_image.field
        if not fundus_image.is_round_field:
            log.warning("%s is left out: it has no round field", label.path)
            continue
        field_diameter = 2 * min(field.rx, field.ry)
        examples.append(
            TrainingExample(
                label,
                crop_to_field(photo, field, size),
                field_diameter,
                _load_lesion_bits(label, photo, field, size),
                _read_landmarks(label, photo, field),
            )
        )
    return examples


def _load_lesion_bits(label: Label, photo: ImageArray, field: FieldOfView, size: int) -> ImageArray | None:
    if label.mask_path is None:
        return None
    bits: ImageArray = cv2.resize(read_photo(label.mask_path), photo.shape[1::-1], interpolation=cv2.INTER_NEAREST)
    layers = [
        crop_to_field((bits >> k & 1) * np.uint8(255), field, size).pixels[..., 0] > 80 for k in range(len(LESIONS))
    ]
    return np.asarray(np.packbits(layers, axis=0, bitorder="little")[0])


def _read_landmarks(label: Label, photo: ImageArray, field: FieldOfView) -> FloatArray | None:
    cells = [label.cells.get(f"{landmark}_{axis}") for landmark in ("disc", "fovea") for axis in "xy"]
    if not all(cells):
        return None
    points = np.array(cells, float).reshape(2, 2) * photo.shape[1::-1]
    return np.asarray((points - [field.x, field.y]) / [2 * field.rx, 2 * field.ry] + 0.5)
