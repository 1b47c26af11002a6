"""Detect a montage: one image with two or more fundus fields, of which the crop would hold only one."""

from typing import NamedTuple

import cv2
import numpy as np

from eyepost import limits
from eyepost.array_types import FloatArray, ImageArray
from eyepost.imaging.field_of_view import FieldOfView, Segmentation, fit_ellipse, remove_specks

# The second field's radius over the first's. Between these ratios it may be a logo or an inset preview.
_MIN_RADIUS_RATIO, _LARGE_RADIUS_RATIO = 0.18, 0.35
_MIN_RADIUS = 8  # thumbnail pixels
_MIN_RIM_FRACTION = 0.2  # of a field's circumference, which the outline must trace
_MIN_RED_EXCESS = 16  # red minus blue; a black, grey or white background has none
_MIN_TEXTURE, _MAX_TEXTURE = 0.003, 0.13  # fine detail over mean level: a plain panel has less, lettering more


class _Circle(NamedTuple):
    centre: FloatArray
    radius: float


def is_montage(segmentation: Segmentation, field: FieldOfView | None, downscale_factor: int) -> bool:
    """Whether the photo has a second field. `field` comes from `fit_field`, and may be None or span two fields."""
    thumbnail = segmentation.thumbnail
    masks = [*segmentation.masks, _threshold_red(thumbnail)]
    if field:
        scale = thumbnail.shape[1] / segmentation.photo_size[0]
        field_radius = min(field.rx, field.ry) * scale
        ellipse = (field.x * scale, field.y * scale), (2 * field.rx * scale, 2 * field.ry * scale), 0
        field_mask = cv2.ellipse(np.zeros_like(masks[0]), ellipse, (255,), cv2.FILLED)
        background_mask = cv2.bitwise_not(cv2.dilate(field_mask, np.ones((5, 5), np.uint8)))
        min_radius = max(_MIN_RADIUS, _MIN_RADIUS_RATIO * field_radius)
        for outside in (cv2.bitwise_and(mask, background_mask) for mask in masks):
            if cv2.countNonZero(outside) < np.pi * min_radius**2:
                continue
            circle = _find_largest_circle(_compute_inscribed_radii(outside))
            if circle.radius < min_radius or not _has_retina_texture(patch := _cut_patch(thumbnail, circle)):
                continue
            is_gradable_size = 2 * circle.radius * downscale_factor / scale >= limits.MIN_FIELD_DIAMETER
            if circle.radius >= _LARGE_RADIUS_RATIO * field_radius or (is_gradable_size and _has_retina_colour(patch)):
                return True
        # An ellipse that spans several fields has background inside it.
        box = np.s_[
            round(field.top * scale) : round(field.bottom * scale),
            round(field.left * scale) : round(field.right * scale),
        ]
        if any(cv2.mean(mask[box], field_mask[box])[0] > 0.97 * 255 for mask in masks):
            return False
    return any(map(_has_two_rims, masks))


def _threshold_red(thumbnail: ImageArray) -> ImageArray:
    """A foreground mask by colour, for black tiles on a canvas of another shade."""
    blue, _, red = cv2.split(thumbnail)
    return remove_specks(cv2.threshold(cv2.subtract(red, blue), _MIN_RED_EXCESS, 255, cv2.THRESH_BINARY)[1])


def _compute_inscribed_radii(mask: ImageArray) -> FloatArray:
    """For each pixel, the radius of the largest circle around it that lies inside `mask`."""
    padded = cv2.copyMakeBorder(mask, 1, 1, 1, 1, cv2.BORDER_CONSTANT)
    return cv2.distanceTransform(padded, cv2.DIST_L2, cv2.DIST_MASK_5)[1:-1, 1:-1]


def _find_largest_circle(radii: FloatArray) -> _Circle:
    """A field cut at top and bottom has a ridge of equal radii, whose middle is its centre."""
    _, radius, _, peak = cv2.minMaxLoc(radii)
    _, labels, _, centroids = cv2.connectedComponentsWithStats((radii >= radius - 1).view(np.uint8))
    return _Circle(centroids[labels[peak[1], peak[0]]], radius)


def _cut_patch(thumbnail: ImageArray, circle: _Circle) -> ImageArray:
    return cv2.getRectSubPix(thumbnail, (round(1.2 * circle.radius),) * 2, circle.centre.round().tolist())


def _has_retina_texture(patch: ImageArray) -> bool:
    green = patch[..., 1].astype(np.float32)
    detail = (green - cv2.blur(green, (5, 5)))[2:-2, 2:-2]
    return _MIN_TEXTURE < float(detail.std() / (green.mean() + 10)) < _MAX_TEXTURE


def _has_retina_colour(patch: ImageArray) -> bool:
    blue, green, red, _ = cv2.mean(patch)
    return red > max(1.1 * blue, green)


def _has_two_rims(mask: ImageArray) -> bool:
    """Fit the outline near the two largest inscribed circles. The lobes of a shadowed field give one ellipse twice."""
    radii = _compute_inscribed_radii(mask)
    first = _find_largest_circle(radii)
    rows, columns = np.ogrid[: len(mask), : mask.shape[1]]
    is_separate = np.hypot(columns - first.centre[0], rows - first.centre[1]) > 0.8 * (first.radius + radii)
    second = _find_largest_circle(radii * is_separate)
    if second.radius < max(_MIN_RADIUS, _LARGE_RADIUS_RATIO * first.radius):
        return False
    contours = cv2.findContours(mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE)[0]
    outline = np.concatenate(contours)[:, 0].astype(np.float64)
    outline = outline[((outline > 0) & (outline < np.subtract(mask.shape[::-1], 1))).all(axis=1)]
    distances = np.stack([np.hypot(*(outline - circle.centre).T) / circle.radius for circle in (first, second)])
    ellipses = []
    for index, circle in enumerate((first, second)):
        rim = outline[(distances.argmin(0) == index) & (distances[index] < 1.5)]
        if len(rim) < circle.radius:
            return False
        fit = fit_ellipse(rim, circle.centre, 2.5 * circle.radius)
        is_concentric = np.hypot(*(fit.ellipse[:2] - circle.centre)) < 0.5 * circle.radius
        if not (
            is_concentric and fit.rim_fraction >= _MIN_RIM_FRACTION and fit.ellipse[2:].min() > 0.9 * circle.radius
        ):
            return False
        ellipses.append(fit.ellipse)
    centre_distance = np.hypot(*(ellipses[0][:2] - ellipses[1][:2]))
    return bool(centre_distance > max(ellipse[2:].min() for ellipse in ellipses))
