"""Hard negatives: artefacts that resemble retinopathy, such as dirt, lashes, flare, reflections and drusen.

Each function draws in place on float32 BGR pixels of shape (S, S, 3).
"""

import cv2
import numpy as np
from numpy.random import Generator

from eyepost.array_types import FloatArray

_LOW_RESOLUTION_SIZE = 160  # smooth layers are drawn at this size, then upsampled


def add_dirt(image: FloatArray, rng: Generator) -> None:
    """Draw dust shadows and lens reflections."""
    size = len(image)
    for _ in range(rng.integers(1, 7)):
        radius = size * np.exp(rng.uniform(np.log(0.004), np.log(0.04)))
        half_width = int(2 * radius) + 2
        x, y = (int(v) for v in np.clip(rng.normal(0.5, 0.19, 2) * size, half_width, size - half_width - 1))
        distance = np.hypot(*np.mgrid[-half_width : half_width + 1, -half_width : half_width + 1]) / radius
        spot = np.clip((1 - distance) / rng.uniform(0.3, 1.2) + 0.5, 0, 1)
        if rng.random() < 0.25:
            spot *= np.clip(distance + 0.1, 0, 1) ** 2
        window = image[y - half_width : y + half_width + 1, x - half_width : x + half_width + 1]
        if rng.random() < 0.5:  # dust attenuates every channel equally, whereas blood transmits red
            window *= 1 - spot[..., None] * rng.uniform(0.05, 0.3)
        else:  # reflections are white or blue, whereas exudates are yellow
            window += spot[..., None] * rng.uniform(6, 45) * rng.uniform([1.0, 0.75, 0.45], [1.4, 1.0, 0.9])


def add_drusen(image: FloatArray, rng: Generator) -> None:
    """Draw a cluster of drusen. They are pale like exudates, but round and soft-edged where exudates are jagged."""
    size = len(image)
    layer: FloatArray = np.zeros((size, size), np.float32)
    centre, max_radius, std = rng.uniform(0.2, 0.8, 2) * size, rng.uniform(1.5, 6), size * rng.uniform(0.03, 0.16)
    for position in rng.normal(centre, std, (int(np.exp(rng.uniform(1, 6.2))), 2)).astype(int).tolist():
        cv2.circle(layer, position, int(rng.uniform(1, max_radius + 0.5)), (rng.uniform(0.4, 1),), -1)
    layer = cv2.GaussianBlur(layer, (0, 0), 0.7 + rng.uniform(0.08, 0.28) * max_radius)
    tint = rng.uniform([0.3, 1, 0.3], [0.9, 1, 0.85]) * np.exp(rng.uniform(-2.1, -0.25))
    image *= 1 + layer[..., None] * tint.astype(np.float32)


def add_glints(image: FloatArray, rng: Generator) -> None:
    """Draw the ragged specular reflection of the flash on a young retina's surface, as additive white light."""
    size, strength = len(image), rng.uniform(7, 50)
    tint = rng.uniform([0.5, 1, 0.5], [1.1, 1, 1])
    for _ in range(rng.integers(1, 9)):
        x, y = (int(v) for v in np.clip(rng.normal(0.5, 0.2, 2) * size, 48, size - 49))
        major_axis, minor_axis = np.mgrid[-48:48, -48:48] / (rng.uniform([8, 3], [36, 20])[:, None, None])
        noise = [
            cv2.resize(rng.standard_normal(shape, np.float32), (96, 96), interpolation=cv2.INTER_CUBIC)
            for shape in ((12, 12), (int(rng.integers(10, 60)), 60))
        ]
        shape = np.clip(3 * (0.8 - np.hypot(major_axis, minor_axis) + 0.3 * noise[0]), 0, 1) * np.maximum(
            0.7 + 0.35 * noise[1], 0
        )
        shape = cv2.warpAffine(shape, cv2.getRotationMatrix2D((48, 48), rng.uniform(0, 180), 1), (96, 96))
        image[y - 48 : y + 48, x - 48 : x + 48] += shape[..., None] * strength * tint


def add_sensor_dust(image: FloatArray, rng: Generator) -> None:
    """Draw dust on the sensor: round, grey, uniform in size, and sharp even in a blurred photo."""
    size, radius, depth = len(image), rng.uniform(1.8, 4), rng.uniform(0.04, 0.16)
    for x, y in rng.integers(8, size - 9, (int(np.exp(rng.uniform(1, 3.8))), 2)).tolist():
        distance = np.hypot(*np.mgrid[-8:9, -8:9] + rng.random((2, 1, 1)) - 0.5)
        spot = np.clip((radius * rng.uniform(0.85, 1.15) - distance) / rng.uniform(1.5, 3) + 0.5, 0, 1)
        image[y - 8 : y + 9, x - 8 : x + 9] *= 1 - spot[..., None] * depth * rng.uniform(0.5, 1.3)


def add_debris(image: FloatArray, rng: Generator) -> None:
    """Draw specks and fibres on the sensor, which are sharp and dark, or on the lens, which the flash lights up."""
    size, is_lit = len(image), rng.random() < 0.35
    for _ in range(rng.integers(1, 9)):
        x, y = (int(v) for v in np.clip(rng.uniform(0.05, 0.95, 2) * size, 32, size - 33))
        length = rng.uniform(1, 5) if rng.random() < 0.4 else rng.uniform(0, 0.6)
        heading = rng.uniform(0, 2 * np.pi) + np.cumsum(rng.normal(0, 0.45, 6))
        path = 32 + np.cumsum(length * np.stack([np.cos(heading), np.sin(heading)], 1), 0)
        shape: FloatArray = np.zeros((64, 64), np.float32)
        cv2.polylines(shape, [path.astype(np.int32)], False, (1,), int(rng.integers(1, 7 if is_lit else 4)))
        shape = cv2.GaussianBlur(shape, (0, 0), rng.uniform(1.2, 3.5) if is_lit else rng.uniform(0.6, 1.6))
        shape = shape / shape.max()
        window = image[y - 32 : y + 32, x - 32 : x + 32]
        if is_lit:
            window += shape[..., None] * rng.uniform(10, 70) * rng.uniform([1.0, 0.8, 0.5], [1.4, 1.0, 1.0])
        else:
            window *= 1 - shape[..., None] * rng.uniform(0.12, 0.6)


def add_lashes(image: FloatArray, rng: Generator) -> None:
    """Draw the streaks that eyelashes leave, from the top or the bottom."""
    layer: FloatArray = np.zeros((_LOW_RESOLUTION_SIZE, _LOW_RESOLUTION_SIZE), np.float32)
    centre, max_length, is_flipped = rng.uniform(0.25, 0.75), rng.uniform(0.2, 0.7), rng.random() < 0.5
    for root in rng.normal(centre, rng.uniform(0.05, 0.3), rng.integers(3, 40)):
        tip = np.array([root + rng.normal(0, 0.08), max_length * rng.uniform(0.5, 1)]) * _LOW_RESOLUTION_SIZE
        cv2.line(
            layer,
            (int(root * _LOW_RESOLUTION_SIZE), 0),
            tip.astype(int).tolist(),
            (rng.uniform(0.3, 1),),
            int(rng.integers(1, 4)),
        )
    layer = cv2.GaussianBlur(layer, (0, 0), rng.uniform(0.6, 2.2), sigmaY=3)
    layer = cv2.resize(layer[::-1] if is_flipped else layer, image.shape[1::-1])
    tint = rng.uniform(-0.3, 0.45) * rng.uniform(0.7, 1, 3)
    image *= 1 + layer[..., None] * tint.astype(np.float32)


def add_flare(image: FloatArray, rng: Generator) -> None:
    """Draw the crescent of a camera that is off the pupil's centre, with coloured fringes and often with sparkles."""
    y, x = np.mgrid[-1 : 1 : _LOW_RESOLUTION_SIZE * 1j, -1 : 1 : _LOW_RESOLUTION_SIZE * 1j].astype(np.float32)
    angle, offset = rng.uniform(0, 2 * np.pi), rng.uniform(0.03, 0.4)
    direction = np.array([np.cos(angle), np.sin(angle)], np.float32)
    radial_distance = np.hypot(x + offset * direction[0], y + offset * direction[1]) - offset
    edges = (rng.uniform(0.74, 0.95) + rng.normal(0, 0.015, 3)).astype(np.float32)
    layer = np.clip((radial_distance[..., None] - edges) / rng.uniform(0.03, 0.2), 0, 1)
    if rng.random() < 0.4:
        sparkles = np.maximum(
            cv2.resize(rng.standard_normal((64, 64), np.float32), (_LOW_RESOLUTION_SIZE, _LOW_RESOLUTION_SIZE)) - 0.6, 0
        )
        layer *= 0.3 + 1.5 * sparkles[..., None]
    colour = rng.uniform(20, 130) * rng.uniform(0.4, 1.1, 3)
    image += cv2.resize((layer * colour).astype(np.float32), image.shape[1::-1])


def add_edge_shadow(image: FloatArray, rng: Generator) -> None:
    """Draw the dark band that a mirror or a shutter leaves along the top or the bottom."""
    size, start, is_flipped = len(image), rng.uniform(0.02, 0.14), rng.random() < 0.5
    gain = np.clip((np.linspace(0, 1, size, dtype=np.float32) - start) / rng.uniform(0.015, 0.06), 0.05, 1)
    image *= (gain[::-1] if is_flipped else gain)[:, None, None]
