"""Simulate other cameras on a batch: colour, lighting, optics, artefacts, noise and compression."""

from functools import partial

import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn.functional import interpolate

from eyepost_training.acceleration import compile_on_gpu
from eyepost_training.augmentation.batched_preprocessing import normalize_illumination
from eyepost_training.augmentation.jpeg_simulation import simulate_jpeg
from eyepost_training.augmentation.overlays import GAIN_STEP, OverlayBank, render_camera_artefacts
from eyepost_training.augmentation.tensor_ops import (
    apply_gaussian_blur,
    sample_bernoulli,
    sample_normal,
    sample_uniform,
)


class CameraSimulator:
    """Pre-renders `overlay_count` artefact overlays of `size` pixels on the training device."""

    def __init__(self, size: int, overlay_count: int) -> None:
        self._artefacts = OverlayBank(partial(render_camera_artefacts, size), overlay_count)

    def simulate_camera(self, pixels: Tensor, mask: Tensor, is_sharp: Tensor, rng: Generator) -> Tensor:
        """Degrade BGR `pixels` (N, 3, S, S) and preprocess them. Returns the grader's input, (N, S, S, 3) in 0..255.

        Photos marked in `is_sharp` (N, 1, 1, 1) are softened more often, so that sharpness does not identify a source.
        """
        size, flipped_dims = pixels.shape[2], [dim for dim in (2, 3) if rng.random() < 0.5]
        gain, offset = (layer.flip(flipped_dims) for layer in self._artefacts.sample_layers(len(pixels), rng))
        pixels = _apply_colour(pixels, _sample_shading(pixels))
        blurred = apply_gaussian_blur(pixels, sample_uniform(pixels, 0.7, 1.7) * size / 768, 4)
        pixels = _apply_sensor(pixels, blurred, is_sharp, gain, offset, _sample_noise(pixels))
        # Some files are compressed at another resolution, so that JPEG blocks are not aligned with the strides.
        compressed = torch.from_numpy(rng.permutation(len(pixels))[: round(0.4 * len(pixels))]).to(pixels.device)
        if len(compressed):
            file_size = 16 * round(size * rng.uniform(0.75, 1.6) / 16)
            resized = interpolate(pixels[compressed], file_size, mode="bicubic")
            resized = simulate_jpeg(resized, sample_uniform(resized, 68, 96))
            pixels[compressed] = interpolate(resized, size, mode="bilinear")
        return _jitter_contrast(normalize_illumination(pixels, mask)).permute(0, 2, 3, 1).contiguous()


def _sample_shading(pixels: Tensor) -> Tensor:
    """Return a smooth multiplicative field, at times with a small pupil's deep shadow."""
    variation, shadow = torch.randn(2, len(pixels), 1, 5, 5, device=pixels.device)
    log_gain = variation * sample_uniform(pixels, 0, 0.25) - 1.5 * (shadow - 1).relu() * sample_bernoulli(pixels, 0.15)
    return interpolate(interpolate(log_gain, 48, mode="bicubic").exp(), pixels.shape[2], mode="bilinear")


def _sample_noise(pixels: Tensor) -> Tensor:
    """Return sensor noise in grey levels: fine or coarse grain, partly in colour."""
    count, _, size, _ = pixels.shape
    fine = torch.randn(count, 1, size, size, device=pixels.device) * sample_uniform(pixels, 0, 2)
    coarse = torch.randn(count, 3, size // 2, size // 2, device=pixels.device)
    coarse = torch.lerp(coarse[:, :1], coarse, sample_uniform(pixels, 0, 1)) * sample_uniform(pixels, -2, 2).relu()
    return (fine + interpolate(coarse, size, mode="bilinear")) * sample_bernoulli(pixels, 0.55)


@compile_on_gpu
def _apply_colour(pixels: Tensor, shading: Tensor) -> Tensor:
    gamma = (sample_normal(pixels, 0.16) + sample_normal(pixels, 0.05, 0.05, 0.05)).exp()
    gain = (sample_normal(pixels, 0.17) + sample_normal(pixels, 0.2, 0.1, 0.07)).exp()
    pixels = 110 * (pixels.clamp(min=1e-3) / 110) ** gamma * gain
    grey = 0.25 * pixels[:, :1] + 0.55 * pixels[:, 1:2] + 0.2 * pixels[:, 2:]
    pixels = ((grey + sample_uniform(pixels, 0.6, 1.15) * (pixels - grey)) * shading).clamp(0, 255)
    haze = sample_uniform(pixels, 0.05, 0.5) * sample_bernoulli(pixels, 0.25)
    return pixels + haze * (sample_uniform(pixels, 50, 160) * sample_uniform(pixels, 0.65, 1.05, 3) - pixels)


@compile_on_gpu
def _apply_sensor(
    pixels: Tensor, blurred: Tensor, is_sharp: Tensor, gain: Tensor, offset: Tensor, noise: Tensor
) -> Tensor:
    """Artefacts follow the blur, since dust on the sensor is as sharp in a blurred photo as in any other."""
    sharpening = torch.where(
        sample_uniform(pixels, 0, 1) < 0.1 + 0.3 * is_sharp,
        sample_uniform(pixels, -1, -0.3),
        sample_uniform(pixels, 0.1, 1.3) * sample_bernoulli(pixels, 0.5),
    )
    pixels = pixels + sharpening * (pixels - blurred)
    pixels = pixels + sample_bernoulli(pixels, 0.6) * (pixels * gain * GAIN_STEP + offset)
    # Normalizing a dim photo magnifies its grain and its JPEG blocks.
    exposure = 1 - sample_uniform(pixels, 0.1, 0.6) * sample_bernoulli(pixels, 0.22)
    return (pixels * exposure + noise).clamp(0, 255).round()


@compile_on_gpu
def _jitter_contrast(pixels: Tensor) -> Tensor:
    contrast = (sample_normal(pixels, 0.1) + sample_normal(pixels, 0.22, 0.05, 0.16)).exp()
    return (128 + (pixels - 128) * contrast).clamp(0, 255)
