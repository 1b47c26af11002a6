"""Small renderings of stored photos. These decode pixels, so the daemon calls them only in a worker process."""

from functools import lru_cache
from pathlib import Path

import cv2

from eyepost.array_types import ImageArray
from eyepost.errors import UnreadableError
from eyepost.imaging.decode import read_photo
from eyepost.imaging.field_of_view import resize_image

_PREVIEW_SIZE = 1000
_COMPARISON_SIZE = 96
_MAX_DUPLICATE_DIFFERENCE = 8  # grey levels between two encodings of one picture, at `_COMPARISON_SIZE`


def render_preview(path: Path) -> bytes:
    """Return the photo as a JPEG whose longer side is at most `_PREVIEW_SIZE` pixels. Raises UnreadableError."""
    pixels = read_photo(path, 640)
    scale = min(1.0, _PREVIEW_SIZE / max(pixels.shape))
    resized = resize_image(pixels, max(1, round(pixels.shape[1] * scale)), max(1, round(pixels.shape[0] * scale)))
    return cv2.imencode(".jpg", resized, [cv2.IMWRITE_JPEG_QUALITY, 88])[1].tobytes()


def is_near_duplicate(first_path: Path, second_path: Path) -> bool:
    """Return whether two files encode the same picture; False if either is unreadable.

    Thumbnails are cached by path, so the files must be immutable.
    """
    try:
        difference = cv2.absdiff(_load_thumbnail(first_path), _load_thumbnail(second_path))
    except UnreadableError:
        return False
    return bool(difference.max() <= _MAX_DUPLICATE_DIFFERENCE)


@lru_cache(maxsize=64)
def _load_thumbnail(path: Path) -> ImageArray:
    return cv2.resize(read_photo(path), (_COMPARISON_SIZE, _COMPARISON_SIZE), interpolation=cv2.INTER_AREA)
