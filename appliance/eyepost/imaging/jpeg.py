"""Decode a JPEG with DCT scaling, and reject one whose entropy-coded data is damaged."""

import re

import simplejpeg

from eyepost.array_types import ImageArray
from eyepost.imaging.formats import check_pixels, make_truncated_error
from eyepost.imaging.truncation import is_complete

# libjpeg's warnings about real cameras' headers and padding, which leave the image intact.
_HARMLESS_WARNINGS = re.compile(
    r"JFIF revision|Invalid SOS parameters|Adobe color|bytes before marker 0x(?!d[0-79])"
    r"|\b\d\d? extraneous bytes before marker 0xd9"
)


def choose_downscale_factor(width: int, height: int, min_short_side: int | None) -> int:
    """Return the largest of 1, 2, 4 and 8 that keeps the shorter side at least `min_short_side`; 1 for None."""
    return next(
        (factor for factor in (8, 4, 2) if min_short_side and min(height, width) // factor >= min_short_side), 1
    )


def decode_jpeg(content: bytes, min_short_side: int | None) -> tuple[ImageArray, int]:
    """Return the BGR pixels, and the factor from `choose_downscale_factor` by which they are downscaled."""
    if not is_complete(content, "jpeg"):
        raise make_truncated_error()
    height, width, _, _ = simplejpeg.decode_jpeg_header(content, strict=False)
    check_pixels(width, height)
    downscale_factor = choose_downscale_factor(width, height, min_short_side)
    size = {"min_height": -(-height // downscale_factor), "min_width": -(-width // downscale_factor)}
    try:
        return simplejpeg.decode_jpeg(content, "BGR", strict=True, **size), downscale_factor
    except ValueError as warning:
        if not _HARMLESS_WARNINGS.search(str(warning)):
            raise
        return simplejpeg.decode_jpeg(content, "BGR", strict=False, **size), downscale_factor
