"""The appliance's illumination normalization, for batches on the training device. A test checks their parity."""

import math

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, avg_pool2d, interpolate

from eyepost.imaging.preprocessing import BASE_GAIN, CHANNEL_FLOORS, ILLUMINATION_GRID_SIZE, TYPICAL_CONTRAST


def normalize_illumination(pixels: Tensor, mask: Tensor) -> Tensor:
    """Map BGR `pixels` (N, 3, S, S) in 0..255 to the grader's input; `mask` (N, 1, S, S) is 1 on retina."""
    downsampled = _downsample_masked(pixels, mask)
    floor = pixels.new_tensor(CHANNEL_FLOORS).view(1, 3, 1, 1)
    illumination = _blur_masked(downsampled) + floor
    green = (downsampled[:, 1:2] + CHANNEL_FLOORS[1]) / interpolate(
        illumination[:, 1:2], scale_factor=2, mode="bilinear"
    ) - 1
    contrast = torch.where(downsampled[:, 3:] > 0.99, green.abs(), torch.nan).flatten(1).nanmedian(1).values
    contrast = contrast.nan_to_num(TYPICAL_CONTRAST).clamp(min=1e-4).view(-1, 1, 1, 1)
    gain = BASE_GAIN * ((TYPICAL_CONTRAST / contrast) ** 0.7).clamp(0.6, 2)
    scale = interpolate(gain / illumination, pixels.shape[2], mode="bilinear")
    return 128 + ((pixels + floor) * scale - gain).clamp(-128, 127) * mask


def estimate_illumination(pixels: Tensor, mask: Tensor) -> Tensor:
    """Return the smooth local colour of `pixels`, with their shape."""
    return interpolate(_blur_masked(_downsample_masked(pixels, mask)).clamp(min=1), pixels.shape[2], mode="bilinear")


def _downsample_masked(pixels: Tensor, mask: Tensor) -> Tensor:
    """The appliance halves twice in bytes, and rounding half up adds an eighth of a grey level each time."""
    return adaptive_avg_pool2d(torch.cat([(pixels + 0.25) * mask, mask], 1), 2 * ILLUMINATION_GRID_SIZE)


def _blur_masked(downsampled: Tensor) -> Tensor:
    positions, sigma = torch.arange(ILLUMINATION_GRID_SIZE, device=downsampled.device), ILLUMINATION_GRID_SIZE / 28
    kernel = torch.exp(-0.5 * ((positions[:, None] - positions) / sigma) ** 2) / (sigma * math.sqrt(2 * math.pi))
    blurred = kernel @ avg_pool2d(downsampled, 2) @ kernel
    return blurred[:, :3] / blurred[:, 3:].clamp(min=1e-3)
