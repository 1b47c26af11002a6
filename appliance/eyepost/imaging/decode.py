"""Decode any supported file to upright 8-bit BGR pixels, at the smallest sufficient scale."""

import io
import warnings
from functools import partial
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import ExifTags, Image

from eyepost.array_types import ImageArray
from eyepost.errors import UnreadableError
from eyepost.imaging import formats
from eyepost.imaging.jpeg import decode_jpeg
from eyepost.imaging.pages import has_different_pages
from eyepost.imaging.truncation import is_complete

warnings.filterwarnings("ignore", module="PIL")  # Pillow reads only headers here; size has its own limit
cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)  # a failed decode is reported in its result


class DecodedImage(NamedTuple):
    pixels: ImageArray
    downscale_factor: int  # the file's width over that of `pixels`
    has_other_images: bool = False  # another page or frame holds an image that `pixels` does not show


def read_photo(path: Path, min_short_side: int | None = None) -> ImageArray:
    """Like `decode_image`, for a file, and return only the pixels. An `UnreadableError` names `path`."""
    with formats.add_path_to_errors(path):
        return decode_image(formats.read_file(path), min_short_side).pixels


def decode_image(content: bytes, min_short_side: int | None = None) -> DecodedImage:
    """Decode `content` to uint8 (H, W, 3), or raise `UnreadableError`.

    JPEG and DICOM are downscaled by 2, 4 or 8 while the shorter side stays at least `min_short_side` pixels.
    """
    file_format = formats.detect_format(content)
    if file_format is None or file_format == "zip":
        raise formats.make_unrecognised_error(content)
    try:
        if file_format == "dicom":
            from eyepost.imaging.dicom import decode_dicom  # pydicom is slow to import

            pixels, downscale_factor, frame_count = decode_dicom(content, min_short_side)
            return DecodedImage(_convert_to_bgr(pixels), downscale_factor, frame_count > 1)
        if file_format != "tiff" and not is_complete(content, file_format):
            raise formats.make_truncated_error()
        header = Image.open(io.BytesIO(content), formats=[file_format.upper()])
        formats.check_pixels(*header.size)
        pixels, downscale_factor = (
            decode_jpeg(content, min_short_side) if file_format == "jpeg" else (_decode_with_opencv(content), 1)
        )
        # OpenCV turns a TIFF upright by itself; a TIFF's header has no "exif" entry.
        orientation = header.getexif().get(ExifTags.Base.Orientation) if "exif" in header.info else None
        has_other_images = has_different_pages(header, partial(_decode_page, content, header))
        return DecodedImage(
            _apply_orientation(_convert_to_bgr(pixels), orientation), downscale_factor, has_other_images
        )
    except UnreadableError:
        raise
    except Image.DecompressionBombError as error:
        raise UnreadableError("too_large", "The picture has too many pixels.") from error
    except Exception as error:  # each decoder has its own exceptions
        raise UnreadableError("damaged", "The picture's data is damaged or cut off.") from error


def _decode_with_opencv(content: bytes) -> ImageArray:
    pixels = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None:
        raise ValueError("OpenCV could not decode it")
    return pixels


def _decode_page(content: bytes, header: Image.Image, index: int) -> ImageArray:
    if header.format == "TIFF":  # Pillow would clip or truncate 16-bit samples
        pages = cv2.imdecodemulti(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED, range=(index, index + 1))[1]
        return _convert_to_bgr(pages[0])
    header.seek(index)
    return cv2.cvtColor(np.asarray(header.convert("RGB")), cv2.COLOR_RGB2BGR)


def _convert_to_bgr(pixels: ImageArray) -> ImageArray:
    colour = pixels[..., :3] if pixels.ndim == 3 else pixels
    if pixels.dtype != np.uint8:
        # Cameras put 10 or 12 bits in a 16-bit file without saying so.
        max_value = next((max_value for max_value in (1, 255, 1023, 4095) if colour.max() <= max_value), 65535)
        colour = cv2.convertScaleAbs(colour, alpha=255 / max_value)
    if colour.ndim == 2:
        return cv2.cvtColor(colour, cv2.COLOR_GRAY2BGR)
    if pixels.shape[2] == 4 and (is_opaque := pixels[..., 3] > pixels[..., 3].max() / 2).any():
        return cv2.copyTo(colour, is_opaque.view(np.uint8))
    return np.ascontiguousarray(colour)


def _apply_orientation(pixels: ImageArray, orientation: object) -> ImageArray:
    if orientation in (5, 6, 7, 8):
        pixels = cv2.transpose(pixels)
    for orientations, axis in (((2, 6), 1), ((3, 7), -1), ((4, 8), 0)):
        if orientation in orientations:
            return cv2.flip(pixels, axis)
    return pixels
