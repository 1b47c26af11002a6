"""Out-of-distribution images: not colour fundus photos, but synthesized or derived from one."""

import string
from collections.abc import Callable

import cv2
import numpy as np
from numpy.random import Generator

from eyepost.array_types import FloatArray


def generate_ood_sample(fundus: FloatArray, rng: Generator) -> FloatArray:
    """Return a random non-fundus float32 BGR image with the shape of `fundus`, (S, S, 3), nominally in 0..255."""
    return np.asarray(_GENERATORS[rng.integers(len(_GENERATORS))](fundus, rng), np.float32)


def _generate_fractal_noise(size: int, rng: Generator, roughness: float = 0.6) -> FloatArray:
    """Return fractal noise of shape (size, size, 3), with a standard deviation of about 1."""
    layers = [
        roughness**k * cv2.resize(rng.standard_normal((2 << k, 2 << k, 3), np.float32), (size, size)) for k in range(7)
    ]
    return np.asarray(sum(layers))


def _sample_colour(rng: Generator, is_warm: bool) -> list[float]:
    tint = np.sort(rng.uniform(0.1, 1, 3)) if is_warm else rng.uniform(rng.random(), 1, 3)
    return list(map(float, rng.uniform(30, 255) * tint / tint.max()))


def _generate_monochrome(fundus: FloatArray, rng: Generator) -> FloatArray:
    """Red-free, infrared or an angiogram, in grey or a cold tint."""
    grey = fundus[..., 1:2] / max(1.0, float(fundus[..., 1].mean()))
    if rng.random() < 0.5:
        grey = 0.6 + 5 * (cv2.GaussianBlur(grey, (0, 0), 4)[..., None] - grey)
    tint = np.ones(3) if rng.random() < 0.6 else rng.uniform([0.1, 0.8, 0.1], [1, 1, 0.6])
    return np.asarray(grey * tint * rng.uniform(60, 170))


def _generate_false_colour(fundus: FloatArray, rng: Generator) -> FloatArray:
    kind = rng.integers(3)
    if kind == 0:
        grey = cv2.normalize(fundus[..., 1], None, 0, 255, cv2.NORM_MINMAX, cv2.CV_8U)
        return cv2.applyColorMap(
            grey, int(rng.choice([cv2.COLORMAP_JET, cv2.COLORMAP_VIRIDIS, cv2.COLORMAP_TURBO, cv2.COLORMAP_HSV]))
        )
    if kind == 1:
        return 255 - fundus
    normalized = fundus / fundus.mean((0, 1)).clip(1) * rng.uniform([20, 50, 130], [50, 90, 200])
    return np.asarray(normalized[..., [[2, 1, 0], [0, 2, 1], [1, 2, 0], [2, 0, 1]][rng.integers(4)]])


def _generate_widefield(fundus: FloatArray, rng: Generator) -> FloatArray:
    """Simulate two-laser ultra-widefield imaging: no blue, and a small posterior pole in the centre."""
    size, zoom = len(fundus), rng.uniform(0.25, 0.42)
    matrix = cv2.getRotationMatrix2D((size / 2, size / 2), 0, zoom)
    detail = fundus / (cv2.GaussianBlur(fundus, (0, 0), size / 14) + 1)
    image = cv2.warpAffine(detail, matrix, (size, size), borderValue=(1, 1, 1)) * (
        1 + 0.1 * _generate_fractal_noise(size, rng)
    )
    for angle in rng.uniform(0, 2 * np.pi, 16):
        path = np.cumsum(rng.normal([np.cos(angle), np.sin(angle)], 0.4, (12, 2)), 0) * size / 22 + size / 2
        cv2.polylines(image, [path[2:].astype(np.int32)], False, (0.8, 0.8, 0.9))
    return np.asarray(image * rng.uniform([0, 70, 70], [25, 140, 160]))


def _generate_clutter(fundus: FloatArray, rng: Generator) -> FloatArray:
    """Draw overlapping shapes at all scales (a dead-leaves model), with the statistics of a room or a street."""
    size, is_warm = len(fundus), rng.random() < 0.5
    image = np.full((size, size, 3), _sample_colour(rng, is_warm), np.float32)
    for radius in np.sort(size * np.exp(rng.uniform(-4, -0.8, rng.integers(6, 90))))[::-1]:
        centre = rng.uniform(0, size, 2)
        if rng.random() < 0.4:
            axes = (int(radius), int(radius * rng.uniform(0.1, 1)))
            cv2.ellipse(
                image, centre.astype(int).tolist(), axes, rng.uniform(0, 180), 0, 360, _sample_colour(rng, is_warm), -1
            )
        else:
            cv2.fillPoly(image, [rng.normal(centre, radius, (4, 2)).astype(np.int32)], _sample_colour(rng, is_warm))
    shading = 1 + rng.uniform(0, 0.3) * _generate_fractal_noise(size, rng, rng.uniform(0.5, 0.9))[..., :1]
    return cv2.GaussianBlur(image * shading, (0, 0), rng.uniform(0.3, 1.5))


def _generate_texture(fundus: FloatArray, rng: Generator) -> FloatArray:
    """Draw a texture such as fruit, a planet, skin or cloth: often in the retina's colour, but without vessels."""
    noise = _generate_fractal_noise(len(fundus), rng, rng.uniform(0.7, 1.1))
    return np.asarray(
        _sample_colour(rng, rng.random() < 0.7)
        * (1 + rng.uniform(0.08, 0.35) * (noise[..., :1] + rng.random() / 2 * noise))
    )


def _generate_document(fundus: FloatArray, rng: Generator) -> FloatArray:
    size, line_height = len(fundus), int(rng.integers(6, 30))
    image = np.full(
        (size, size, 3), _sample_colour(rng, True) if rng.random() < 0.4 else rng.uniform(215, 255, 3), np.uint8
    )
    for y in range(line_height, size, line_height):
        text = "".join(rng.choice(list(string.ascii_letters + " " * 10), 60))
        cv2.putText(image, text, (int(rng.integers(20)), y), cv2.FONT_HERSHEY_SIMPLEX, line_height / 36, (20, 20, 20))
    return image


def _generate_external_eye(fundus: FloatArray, rng: Generator) -> FloatArray:
    size = len(fundus)
    image = np.full((size, size, 3), rng.uniform(70, 240) * rng.uniform([0.45, 0.65, 1], [0.75, 0.82, 1]), np.float32)
    x, y = (int(v) for v in rng.normal(0.5, 0.05, 2) * size)
    iris_radius = int(size * rng.uniform(0.12, 0.42))
    eye = np.full_like(image, rng.uniform(160, 250))
    cv2.circle(eye, (x, y), iris_radius, _sample_colour(rng, rng.random() < 0.6), -1)
    pupil = (20, 70, 210) if rng.random() < 0.3 else (8, 8, 8)  # a red reflex, or none
    cv2.circle(eye, (x, y), int(iris_radius * rng.uniform(0.2, 0.7)), pupil, -1)
    cv2.circle(eye, (x + iris_radius // 5, y - iris_radius // 6), iris_radius // 10, (255, 255, 255), -1)
    opening = cv2.ellipse(
        np.zeros((size, size), np.uint8),
        (x, y),
        (int(iris_radius * 2.4), int(iris_radius * rng.uniform(0.7, 1.1))),
        0,
        0,
        360,
        (1,),
        -1,
    )
    image[opening > 0] = eye[opening > 0]
    for lash in rng.integers(x - 2 * iris_radius, x + 2 * iris_radius, 30).tolist():
        cv2.line(
            image, (lash, y - iris_radius * 3 // 4), (lash + (lash - x) // 5, y - iris_radius * 5 // 4), (20, 20, 25)
        )
    return cv2.GaussianBlur(
        image * (1 + 0.12 * _generate_fractal_noise(size, rng, 0.8)[..., :1]), (0, 0), rng.uniform(0.5, 3)
    )


def _generate_oct_scan(fundus: FloatArray, rng: Generator) -> FloatArray:
    size = len(fundus)
    depth = np.linspace(0, 1, size)[:, None] + 0.05 * _generate_fractal_noise(size, rng, 0.3)[0, :, 0]
    layers = np.interp(depth, np.linspace(0.3, 0.7, 12), [0.05, *rng.uniform(0.2, 1, 10), 0.05])
    grey = np.clip(layers * rng.gamma(6, 36, (size, size)), 0, 255).astype(np.uint8)
    return cv2.applyColorMap(grey, int(rng.choice([cv2.COLORMAP_BONE, cv2.COLORMAP_JET, cv2.COLORMAP_HOT])))


_GENERATORS: tuple[Callable[[FloatArray, Generator], FloatArray], ...] = (
    _generate_monochrome,
    _generate_false_colour,
    _generate_widefield,
    _generate_clutter,
    _generate_clutter,
    _generate_texture,
    _generate_document,
    _generate_external_eye,
    _generate_oct_scan,
)
