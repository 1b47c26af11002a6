"""Detect a TIFF, multi-picture JPEG, or animated PNG or WebP whose pages hold different images."""

from collections.abc import Callable

import cv2
import numpy as np
from PIL import ExifTags, Image, MpoImagePlugin, TiffImagePlugin

from eyepost import limits
from eyepost.array_types import ImageArray
from eyepost.imaging.formats import check_pixels

_COMPARISON_SIZE = 512
_MAX_DIFFERENCE = 12  # grey levels; more than recompression causes at _COMPARISON_SIZE, and less than a lesion does
_MP_ENTRY_TAG = 0xB002


def has_different_pages(image: Image.Image, decode_page: Callable[[int], ImageArray]) -> bool:
    """Whether any page is neither a preview nor a copy of page 0. `decode_page` maps a page index to BGR pixels.

    A file with more than `limits.MAX_PAGE_COUNT` pages, or `limits.MAX_PIXELS` to compare, counts as different.
    """
    first_page, pixel_count = None, 0
    for index in range(1, limits.MAX_PAGE_COUNT + 1):
        if _is_declared_jpeg_preview(image, index):
            continue
        try:
            image.seek(index)
        except EOFError:
            return False
        if _is_preview(image):
            continue
        check_pixels(*image.size)
        if (pixel_count := pixel_count + image.width * image.height) > limits.MAX_PIXELS:
            return True
        page = decode_page(index)
        first_page = decode_page(0) if first_page is None else first_page
        if _are_different(first_page, page):
            return True
    return True


def _is_declared_jpeg_preview(image: Image.Image, index: int) -> bool:
    """Read from the MP index without seeking, since editors remove a preview and keep its entry."""
    if not isinstance(image, MpoImagePlugin.MpoImageFile) or not image.mpinfo or index >= image.n_frames:
        return False
    return "Thumbnail" in image.mpinfo[_MP_ENTRY_TAG][index]["Attribute"]["MPType"]


def _is_preview(page: Image.Image) -> bool:
    """Whether the current page is too small to grade, a TIFF's reduced image or mask, or a JPEG's gain or depth map."""
    if isinstance(page, TiffImagePlugin.TiffImageFile) and page.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & 0b101:
        return True
    return min(page.size) < limits.MIN_FIELD_DIAMETER or (page.format == "MPO" and page.mode == "L")


def _are_different(first: ImageArray, second: ImageArray) -> bool:
    """Whether the luma of either lies outside the other's local 3x3 range, which tolerates resampling at edges."""
    size = min(_COMPARISON_SIZE, *first.shape[:2], *second.shape[:2])
    first, second = (
        cv2.GaussianBlur(
            cv2.resize(cv2.cvtColor(page, cv2.COLOR_BGR2GRAY), (size, size), interpolation=cv2.INTER_AREA), (3, 3), 0
        )
        for page in (first, second)
    )
    kernel = np.ones((3, 3), np.uint8)
    return any(
        max(cv2.subtract(page, cv2.dilate(other, kernel)).max(), cv2.subtract(cv2.erode(other, kernel), page).max())
        > _MAX_DIFFERENCE
        for page, other in ((first, second), (second, first))
    )
