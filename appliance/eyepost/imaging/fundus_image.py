"""Decode a photo and crop it to its field of view. Every network's input is made from this crop."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from eyepost.array_types import ImageArray
from eyepost.imaging import formats
from eyepost.imaging.decode import DecodedImage, decode_image
from eyepost.imaging.field_of_view import Crop, FieldOfView, Segmentation, crop_to_field, fit_field, segment_photo
from eyepost.imaging.image_metrics import compute_image_metrics
from eyepost.imaging.montage import is_montage
from eyepost.imaging.preprocessing import PREPROCESSORS
from eyepost.result import Point
from eyepost.rules.photo import ImageMetrics

FIELD_CROP_SIZE = 640
Decoder = Callable[[bytes, int], DecodedImage]


@dataclass(frozen=True)
class FundusImage:
    photo: ImageArray
    field: FieldOfView
    crop: Crop
    segmentation: Segmentation
    is_round_field: bool  # otherwise `field` is the whole photo
    downscale_factor: int
    has_other_images: bool

    @cached_property
    def image_metrics(self) -> ImageMetrics:
        """Computed on first use, so that it can run in parallel with the gate."""
        diameter = 2 * min(self.field.rx, self.field.ry) * self.downscale_factor
        field = self.field if self.is_round_field else None
        multiple_fields = self.has_other_images or is_montage(self.segmentation, field, self.downscale_factor)
        return replace(compute_image_metrics(self.crop, self.is_round_field, diameter), multiple_fields=multiple_fields)

    def make_network_input(self, preprocessing: str, input_size: int) -> ImageArray:
        """Return uint8 BGR of shape (1, input_size, input_size, 3). `preprocessing` is a key of `PREPROCESSORS`."""
        return PREPROCESSORS[preprocessing](self.crop, input_size)[None]

    def convert_to_photo_coordinates(self, x: float, y: float) -> Point:
        """Convert fractions of the crop's width and height to fractions of the photo's."""
        height, width = self.photo.shape[:2]
        field = self.field
        return round(float(field.x + (2 * x - 1) * field.rx) / width, 4), round(
            float(field.y + (2 * y - 1) * field.ry) / height, 4
        )


def read_fundus_image(path: Path, largest_input: int = FIELD_CROP_SIZE) -> FundusImage:
    """Like `load_fundus_image`, for a file. An `UnreadableError` names `path`."""
    with formats.add_path_to_errors(path):
        return load_fundus_image(formats.read_file(path), largest_input)


def load_fundus_image(
    content: bytes, largest_input: int = FIELD_CROP_SIZE, decoder: Decoder = decode_image
) -> FundusImage:
    """Decode `content`, and crop it to at least `largest_input` pixels. With no round field, keep it all."""
    crop_size = max(FIELD_CROP_SIZE, largest_input)
    photo, downscale_factor, has_other_images = decoder(content, crop_size)
    field = fit_field(segmentation := segment_photo(photo))
    if field and downscale_factor > 1 and 2 * field.rx < 0.9 * crop_size:  # a small field in a large frame
        photo, downscale_factor, _ = decoder(content, round(crop_size * min(photo.shape[:2]) / (2 * field.rx)))
        field = fit_field(segmentation := segment_photo(photo))
    height, width = photo.shape[:2]
    is_round_field = field is not None
    if field is None:
        field = FieldOfView(width / 2, height / 2, width / 2, height / 2, 0, height, 0, width)
    return FundusImage(
        photo,
        field,
        crop_to_field(photo, field, crop_size),
        segmentation,
        is_round_field,
        downscale_factor,
        has_other_images,
    )
