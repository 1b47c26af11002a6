"""Per-sample random parameters and filters for image batches of shape (N, C, H, W)."""

import torch
from torch import Tensor
from torch.nn.functional import conv2d, pad


def sample_uniform(batch: Tensor, low: float, high: float, channels: int = 1) -> Tensor:
    """Return one value in [low, high) for each sample of `batch`, with shape (N, channels, 1, 1)."""
    return torch.rand(len(batch), channels, 1, 1, device=batch.device) * (high - low) + low


def sample_normal(batch: Tensor, *std_by_channel: float) -> Tensor:
    """Return zero-mean values with shape (N, len(std_by_channel), 1, 1)."""
    return torch.cat([std * torch.randn(len(batch), 1, 1, 1, device=batch.device) for std in std_by_channel], 1)


def sample_bernoulli(batch: Tensor, probability: float) -> Tensor:
    """Return 0.0 or 1.0 for each sample, with shape (N, 1, 1, 1)."""
    return (sample_uniform(batch, 0, 1) < probability).float()


def make_pixel_centres(size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return x of shape (1, size) and y of shape (size, 1), in `grid_sample`'s range of -1 to 1."""
    centres = (torch.arange(size, device=device) + 0.5) * (2 / size) - 1
    return centres[None], centres[:, None]


def apply_gaussian_blur(images: Tensor, sigma: Tensor, radius: int) -> Tensor:
    """Blur each sample by its own `sigma`, of shape (N, 1, 1, 1) in pixels, replicating the border."""
    count, channels, height, width = images.shape
    kernel = torch.exp(-0.5 * (torch.arange(-radius, radius + 1, device=images.device) / sigma) ** 2)
    kernel = (kernel / kernel.sum(3, keepdim=True)).repeat_interleave(channels, 0)
    planes = pad(images, (radius,) * 4, "replicate").flatten(0, 1)[None]
    planes = conv2d(conv2d(planes, kernel, groups=len(kernel)), kernel.transpose(2, 3), groups=len(kernel))
    return planes.reshape(count, channels, height, width)
