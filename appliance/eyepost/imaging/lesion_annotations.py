"""Convert the grader's lesion maps to annotations, and draw them for a clinician."""

import math

import cv2
import numpy as np

from eyepost.array_types import FloatArray, ImageArray
from eyepost.imaging.fundus_image import FundusImage
from eyepost.imaging.heatmap import draw_heatmap
from eyepost.output_schema import LESIONS
from eyepost.result import LesionAnnotation, Result

_MAX_ANNOTATIONS_PER_KIND = 40
# BGR, the number of corners and the angle of the first, so that kinds differ by more than colour.
_STYLES = {
    "microaneurysm": ((90, 255, 90), 20, 0.0),
    "haemorrhage": ((255, 230, 60), 4, math.pi / 4),
    "hard_exudate": ((255, 255, 255), 4, 0.0),
    "soft_exudate": ((255, 130, 255), 6, 0.0),
}


def detect_lesions(logits: FloatArray, threshold: float, fundus_image: FundusImage) -> tuple[LesionAnnotation, ...]:
    """Return an annotation for each connected region of `logits` (kinds, C, C) with probability over `threshold`.

    Within a kind, the largest come first.
    """
    annotations = []
    field_width_fraction = fundus_image.field.rx * 2 / fundus_image.photo.shape[1]
    for kind, logit_map in zip(LESIONS, logits, strict=True):
        is_lesion = (logit_map > math.log(threshold / (1 - threshold))).view(np.uint8)
        if not is_lesion.any():
            continue
        boxes = cv2.connectedComponentsWithStats(is_lesion)[2][1:]
        for left, top, width, height, _ in boxes[
            np.argsort(-boxes[:, 4], kind="stable")[:_MAX_ANNOTATIONS_PER_KIND]
        ].tolist():
            x, y = fundus_image.convert_to_photo_coordinates(
                (left + width / 2) / len(logit_map), (top + height / 2) / len(logit_map)
            )
            annotations.append(
                LesionAnnotation(
                    kind, x, y, round(float((max(width, height) + 1) / 2 / len(logit_map) * field_width_fraction), 4)
                )
            )
    return tuple(annotations)


def compute_outline(annotation: LesionAnnotation, width: float, height: float) -> FloatArray:
    """Return the (N, 2) polygon of `annotation`, in pixels of an image of `width` by `height`."""
    _, corner_count, start_angle = _STYLES[annotation.kind]
    angles = start_angle + 2 * np.pi * np.arange(corner_count) / corner_count
    radius = annotation.radius * width * (1.25 if corner_count == 4 else 1)
    return np.stack(
        [annotation.x * width + radius * np.cos(angles), annotation.y * height + radius * np.sin(angles)], 1
    )


def draw_evidence(photo: ImageArray, result: Result) -> ImageArray:
    """Return the BGR `photo` with its annotations, if any, beside the photo with its heatmap."""
    annotated_image = _draw_annotations(photo, result.marks) if result.marks else photo
    if result.heat is None:
        return annotated_image
    heatmap_image = cv2.copyMakeBorder(
        draw_heatmap(photo, result), 0, len(annotated_image) - len(photo), 0, 0, cv2.BORDER_CONSTANT
    )
    return np.hstack([annotated_image, heatmap_image])


def _draw_annotations(photo: ImageArray, annotations: tuple[LesionAnnotation, ...]) -> ImageArray:
    """Return a copy of `photo` with `annotations`, above a legend."""
    height, width = photo.shape[:2]
    legend_height = width // 28
    canvas = cv2.copyMakeBorder(photo, 0, legend_height, 0, 0, cv2.BORDER_CONSTANT)
    legend_entries = [
        LesionAnnotation(kind, 0.02 + index / len(LESIONS), 1 + legend_height / 2 / height, 0.007)
        for index, kind in enumerate(LESIONS)
    ]
    for annotation in (*annotations, *legend_entries):
        corners = compute_outline(annotation, width, height).round().astype(np.int32)
        cv2.polylines(canvas, [corners], True, _STYLES[annotation.kind][0], max(1, width // 700), cv2.LINE_AA)
    for entry in legend_entries:
        text_origin = (round((entry.x + 0.02) * width), height + legend_height * 2 // 3)
        cv2.putText(
            canvas,
            entry.kind.replace("_", " "),
            text_origin,
            cv2.FONT_HERSHEY_SIMPLEX,
            width / 1700,
            (255, 255, 255),
            1,
            cv2.LINE_AA,
        )
    return canvas
