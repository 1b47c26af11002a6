"""Detect the circular field of view in a photo, and crop to it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from eyepost.array_types import FloatArray, ImageArray

_THUMBNAIL_SIZE = 256  # the longer side, in pixels, of the image that is segmented
_RIM_POINT_COUNT = 160
_RIM_TOLERANCE = 0.012  # a fraction of half the thumbnail's longer side
_MIN_RIM_FRACTION = 0.25  # of a whole circle: less than this is no evidence of a round field
_GOOD_INLIER_FRACTION = 0.9  # at this fraction of the outline on its rim, no other fit is tried
_MIN_CORNER_INLIER_FRACTION = 0.75  # of the outline in the corners, where a notch may take part of one
# Fractions of the field's brightness: the usual edge, one inside a halo, one in deep shadow.
_FOREGROUND_LEVELS = (0.09, 0.3, 0.02)


@dataclass(frozen=True)
class FieldOfView:
    """An upright ellipse in the photo's pixels: a circle, unless the photo was stretched."""

    x: float
    y: float
    rx: float
    ry: float
    top: float  # where the camera cut the circle off, if it did
    bottom: float
    left: float
    right: float


@dataclass(frozen=True)
class Crop:
    """The field as a square BGR image, with a mask that is 255 on the retina."""

    pixels: ImageArray
    mask: ImageArray


class Segmentation(NamedTuple):
    thumbnail: ImageArray
    masks: list[ImageArray]  # the thumbnail's foreground at each of `_FOREGROUND_LEVELS`
    photo_size: tuple[int, int]  # width, height


class EllipseFit(NamedTuple):
    ellipse: FloatArray  # x, y, rx, ry
    inlier_fraction: float  # the fraction of the outline that lies on the ellipse
    rim_fraction: float  # the fraction of the ellipse that the outline traces


def detect_field_of_view(photo: ImageArray) -> FieldOfView | None:
    """Return the field in the BGR `photo`, or None if no ellipse stands out from a uniform background."""
    return fit_field(segment_photo(photo))


def fit_field(segmentation: Segmentation) -> FieldOfView | None:
    """Fit an ellipse to each mask's outline, and return the best in photo pixels; None if none is plausible."""
    width, height = segmentation.photo_size
    size = segmentation.thumbnail.shape[1], segmentation.thumbnail.shape[0]
    best_candidate = cropped_candidate = None
    for outline in _trace_outlines(segmentation.masks):
        if not (fit := _fit_rim(outline, size)):
            continue
        if (
            fit.rim_fraction < _MIN_RIM_FRACTION
        ):  # the corners of a cropped field; used only if no level shows a longer rim
            cropped_candidate = cropped_candidate or (fit, outline)
        elif best_candidate is None or fit.rim_fraction > 1.1 * best_candidate[0].rim_fraction:
            best_candidate = fit, outline
            if fit.inlier_fraction > _GOOD_INLIER_FRACTION:
                break
    if not (best_candidate := best_candidate or cropped_candidate):
        return None
    scale_x, scale_y = width / size[0], height / size[1]
    (x, y, rx, ry), (left, top), (right, bottom) = (
        best_candidate[0].ellipse,
        best_candidate[1].min(0),
        best_candidate[1].max(0) + 1,
    )
    return FieldOfView(
        (x + 0.5) * scale_x,
        (y + 0.5) * scale_y,
        (rx + 0.5) * scale_x,
        (ry + 0.5) * scale_y,
        top * scale_y,
        bottom * scale_y,
        left * scale_x,
        right * scale_x,
    )


def crop_to_field(photo: ImageArray, field: FieldOfView, size: int) -> Crop:
    """Scale `field` to fill a square of `size` pixels. Everything outside it, captions included, is black."""
    height, width = photo.shape[:2]
    scale_x, scale_y = size / (2 * field.rx), size / (2 * field.ry)
    x0, y0 = field.x - field.rx, field.y - field.ry
    left, right = round(max(x0, field.left, 0)), round(min(x0 + 2 * field.rx, field.right, width))
    top, bottom = round(max(y0, field.top, 0)), round(min(y0 + 2 * field.ry, field.bottom, height))
    u0, u1 = max(0, round((left - x0) * scale_x)), min(size, round((right - x0) * scale_x))
    v0, v1 = max(0, round((top - y0) * scale_y)), min(size, round((bottom - y0) * scale_y))
    pixels = np.zeros((size, size, 3), np.uint8)
    mask, box = make_retina_mask(size, u0, v0, u1, v1), np.s_[v0:v1, u0:u1]
    cv2.copyTo(resize_image(photo[top:bottom, left:right], u1 - u0, v1 - v0), mask[box], pixels[box])
    return Crop(pixels, mask)


def make_retina_mask(size: int, left: int, top: int, right: int, bottom: int) -> ImageArray:
    """Return the square's inscribed circle within the box, less a margin that hides a bright or ragged rim."""
    margin = round(size * 0.012)
    mask = np.zeros((size, size), np.uint8)
    cv2.circle(mask, (size - 1, size - 1), size - 2 * margin, (255,), cv2.FILLED, shift=1)
    mask[: top + margin] = mask[bottom - margin :] = 0
    mask[:, : left + margin] = mask[:, right - margin :] = 0
    return mask


def resize_image(pixels: ImageArray, width: int, height: int) -> ImageArray:
    """Halve by averaging while possible, then interpolate: close to INTER_AREA, at a fraction of its cost."""
    while pixels.shape[1] >= 2 * width and pixels.shape[0] >= 2 * height:
        half = (pixels.shape[1] // 2, pixels.shape[0] // 2)
        pixels = cv2.resize(pixels[: half[1] * 2, : half[0] * 2], half, interpolation=cv2.INTER_AREA)
    return cv2.resize(pixels, (width, height))


def segment_photo(photo: ImageArray) -> Segmentation:
    """Downscale the BGR `photo` to a thumbnail, and threshold its foreground at each level."""
    height, width = photo.shape[:2]
    scale = _THUMBNAIL_SIZE / max(height, width)
    size = (max(8, round(width * scale)), max(8, round(height * scale)))
    # Sampling twice as densely and then averaging hides noise, and reads few of a large photo's pixels.
    thumbnail = cv2.resize(cv2.resize(photo, (size[0] * 2, size[1] * 2)), size, interpolation=cv2.INTER_AREA)
    return Segmentation(thumbnail, list(_threshold_foreground(thumbnail)), (width, height))


def _threshold_foreground(thumbnail: ImageArray) -> Iterator[ImageArray]:
    """For each of `_FOREGROUND_LEVELS`, a mask of the pixels that differ from the colour in the corners."""
    corners = np.stack([thumbnail[y, x].reshape(-1, 3) for y in np.s_[:4, -4:] for x in np.s_[:4, -4:]])
    background = np.median(corners.reshape(-1, 3), axis=0)
    blue, green, red = cv2.split(cv2.absdiff(thumbnail, (*map(float, background), 0.0)))  # type: ignore[call-overload]
    distance = cv2.max(cv2.max(blue, green), red)
    noise = float(np.median(np.abs(corners - background).max(axis=2)))
    brightness = float(np.percentile(distance[::4, ::4], 90))
    for level in _FOREGROUND_LEVELS:
        yield remove_specks(cv2.threshold(distance, max(2 + 2 * noise, level * brightness), 255, cv2.THRESH_BINARY)[1])


def remove_specks(mask: ImageArray) -> ImageArray:
    """Apply a 5x5 morphological opening to the uint8 `mask`."""
    return cv2.morphologyEx(mask, cv2.MORPH_OPEN, np.ones((5, 5), np.uint8))


def _trace_outlines(masks: list[ImageArray]) -> Iterator[FloatArray]:
    """The outline of the largest region in each foreground mask."""
    for mask in masks:
        if contours := cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)[0]:
            yield np.asarray(max(contours, key=cv2.contourArea)[:, 0], np.float64)


def _fit_rim(outline: FloatArray, size: tuple[int, int]) -> EllipseFit | None:
    """The fit to `outline`, or None if it is not plausible as the field of a thumbnail of `size`."""
    rim = outline[((outline > 0) & (outline < np.subtract(size, 1))).all(axis=1)]
    # A field that is cropped on all four sides shows its rim only in the corners.
    is_cropped = bool((outline.min(0) == 0).all() and (outline.max(0) == np.subtract(size, 1)).all())
    if len(rim) < min(size) / (4 if is_cropped else 2):
        return None
    fit = fit_ellipse(rim, outline.mean(0), max(size) / 2)
    radii = fit.ellipse[2:]
    is_plausible = 0.2 * min(size) < radii.min() and radii.max() < min(0.75 * max(size), 1.7 * radii.min())
    has_rim = fit.rim_fraction >= _MIN_RIM_FRACTION or (
        is_cropped and fit.inlier_fraction > _MIN_CORNER_INLIER_FRACTION
    )
    return fit if has_rim and is_plausible else None


def fit_ellipse(rim: FloatArray, origin: FloatArray, unit: float) -> EllipseFit:
    """Fit the (N, 2) points `rim` by RANSAC, so that cropped edges, a notch or a deep shadow do not bias the fit.

    `origin` is a point inside the ellipse. `unit` is the length in pixels that `_RIM_TOLERANCE` is a fraction of.
    """
    stride = len(rim) / _RIM_POINT_COUNT
    x, y = ((rim[(np.arange(_RIM_POINT_COUNT) * stride).astype(int)] - origin) / unit).T
    ellipse, inlier_fraction = _fit_conic_ransac(np.stack([x * x + y * y, x, y], 1), x, y)
    if inlier_fraction < _GOOD_INLIER_FRACTION:
        stretched_ellipse, stretched_inlier_fraction = _fit_conic_ransac(np.stack([x * x, y * y, x, y], 1), x, y)
        if stretched_inlier_fraction > min(_GOOD_INLIER_FRACTION, max(0.7, 1.25 * inlier_fraction)):
            ellipse, inlier_fraction = stretched_ellipse, stretched_inlier_fraction
    ellipse = ellipse * unit + [*origin, 0, 0]
    return EllipseFit(ellipse, inlier_fraction, inlier_fraction * len(rim) / (np.pi * ellipse[2:].sum()))


def _fit_conic_ransac(terms: FloatArray, x: FloatArray, y: FloatArray) -> tuple[FloatArray, float]:
    """Solve `terms @ p = 1` on evenly spaced samples; return the refitted best ellipse and its inlier fraction."""
    point_count, unknown_count = terms.shape
    sample_indices = np.concatenate(
        [
            (np.arange(0, point_count, 4)[:, None] + np.arange(unknown_count) * (point_count // part_count))
            % point_count
            for part_count in (unknown_count, unknown_count + 2, unknown_count * 3)
        ]
    )
    with np.errstate(all="ignore"):  # a degenerate sample gives NaN, which has no inliers
        sample_terms = terms[sample_indices] + 1e-9 * np.eye(unknown_count)
        fits = _convert_conics_to_ellipses(
            np.linalg.solve(sample_terms, np.ones((len(sample_indices), unknown_count, 1)))[..., 0]
        )
        offset = np.sqrt(((x - fits[:, :1]) / fits[:, 2:3]) ** 2 + ((y - fits[:, 1:2]) / fits[:, 3:]) ** 2) - 1
        is_inlier = np.abs(offset) * fits[:, 2:3] < _RIM_TOLERANCE
        scores = is_inlier.sum(1) - (offset > 3 * _RIM_TOLERANCE).sum(1) - point_count * ~(fits[:, 2:].max(1) < 1.5)
        inliers = is_inlier[np.argmax(scores)]
        if inliers.sum() < 8:
            return np.ones(4), 0.0
        fit = _convert_conics_to_ellipses(np.linalg.lstsq(terms[inliers], np.ones(inliers.sum()), rcond=None)[0][None])[
            0
        ]
        return fit, float(inliers.mean())


def _convert_conics_to_ellipses(conics: FloatArray) -> FloatArray:
    """Rows of a, (b,) c, d in a·x² + b·y² + c·x + d·y = 1, as rows of x, y, rx, ry."""
    a, b, c, d = conics[:, 0], conics[:, -3], conics[:, -2], conics[:, -1]
    x, y = -c / (2 * a), -d / (2 * b)
    level = 1 + a * x * x + b * y * y
    return np.stack([x, y, np.sqrt(level / a), np.sqrt(level / b)], 1)
