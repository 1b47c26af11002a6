"""Compose the grader's training samples on the training device: paste lesions and hard negatives, then warp."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn.functional import avg_pool2d, grid_sample, interpolate, max_pool2d

from eyepost.output_schema import (
    GRADER_SCORES,
    LESIONS,
    MACULAR_RISK,
)
from eyepost_training.acceleration import compile_on_gpu
from eyepost_training.augmentation.batched_preprocessing import estimate_illumination
from eyepost_training.augmentation.lesion_copy_paste import LesionCopyPaste
from eyepost_training.augmentation.overlays import GAIN_STEP, OverlayBank, render_drusen, render_lesions
from eyepost_training.augmentation.tensor_ops import (
    make_pixel_centres,
    sample_bernoulli,
    sample_normal,
    sample_uniform,
)
from eyepost_training.dataset import TrainingExample
from eyepost_training.device_dataset import DeviceDataset, Samples

_OEDEMA_SCORES = [index for index, name in enumerate(GRADER_SCORES) if name in MACULAR_RISK.score_names]


@dataclass(frozen=True)
class ComposedSamples:
    pixels: Tensor  # (N, 3, S, S), BGR in 0..255
    mask: Tensor  # (N, 1, S, S), 1 on retina
    targets: Tensor  # (N, len(GRADER_SCORES))
    weights: Tensor  # of each target; 0 where it is unknown
    lesions: Tensor  # (N, len(LESIONS), cell_count, cell_count); NaN where unknown
    is_sharp: Tensor  # (N, 1, 1, 1)
    is_original: Tensor  # (N,): nothing was pasted or mixed in, so the targets are the photo's own labels


class SampleComposer:
    """Pre-renders lesion and drusen overlays for `dataset`; lesion targets are `cell_count` cells across."""

    def __init__(
        self, dataset: DeviceDataset, examples: Sequence[TrainingExample], cell_count: int, overlay_count: int
    ) -> None:
        self._dataset, self._cell_count = dataset, cell_count
        copy_paste = LesionCopyPaste(examples, dataset.size)
        self._lesions = None
        if copy_paste:
            self._lesions = OverlayBank(partial(render_lesions, copy_paste, dataset.size), overlay_count)
        self._drusen = OverlayBank(partial(render_drusen, dataset.size), overlay_count // 2 + 1)

    def compose_samples(
        self, indices: Sequence[int], paste_probability: float, mix_probability: float, rng: Generator
    ) -> ComposedSamples:
        """Augment the photos at `indices`.

        A healthy eye gets pasted lesions with `paste_probability`. With `mix_probability` it gets a region of another
        photo in the batch, and its targets become unknown: only a teacher can grade the result.
        """
        samples = self._dataset.get_samples(indices)
        pixels, bits = samples.pixels.float(), samples.lesion_bits
        is_pasted = samples.is_healthy * sample_bernoulli(pixels, paste_probability if self._lesions else 0)
        if self._lesions:
            gain, pasted_bits = self._lesions.sample_layers(len(pixels), rng)
            pixels = pixels * (1 + gain * (GAIN_STEP * is_pasted * sample_uniform(pixels, 0.85, 1.15)))
            bits = torch.where(is_pasted > 0, pasted_bits, bits)
        (drusen,) = self._drusen.sample_layers(len(pixels), rng)
        pixels = _add_hard_negatives(pixels, drusen, _sample_sheen(pixels), samples.fovea)
        pixels, mask, bits = _warp_randomly(pixels, samples.mask, bits)
        is_mixed = samples.is_healthy * sample_bernoulli(pixels, mix_probability)
        if mix_probability:
            pixels = _mix_regions(pixels, mask, estimate_illumination(pixels, mask), is_mixed)
        lesions = pool_lesion_bits(bits, self._cell_count)
        targets, weights = _update_targets(samples, lesions, is_pasted.flatten() > 0)
        return ComposedSamples(
            pixels,
            mask,
            targets,
            weights * (1 - is_mixed.view(-1, 1)),
            torch.where(samples.has_lesion_mask * (1 - is_mixed) > 0, lesions, torch.nan),
            samples.is_sharp,
            (is_pasted + is_mixed).flatten() == 0,
        )


def pool_lesion_bits(bits: Tensor, cell_count: int) -> Tensor:
    """From bit masks (N, 1, S, S), mark for each kind of lesion the cells that hold any: (N, len(LESIONS), C, C)."""
    planes = torch.cat([bits >> kind & 1 for kind in range(len(LESIONS))], 1).float()
    planes = interpolate(planes, 8 * cell_count, mode="bilinear")
    return (avg_pool2d(planes, 8) > 0.02).float()


def _update_targets(samples: Samples, lesions: Tensor, is_pasted: Tensor) -> tuple[Tensor, Tensor]:
    """Grade pasted lesions by what is still in view: microaneurysms alone are mild, and any other kind is moderate."""
    present = lesions.amax((2, 3)) * is_pasted[:, None]
    targets, weights = samples.targets.clone(), samples.weights.clone()
    targets[:, 0] += present.amax(1)
    targets[:, 1] += present[:, 1:].amax(1)
    weights[:, _OEDEMA_SCORES] *= 1 - present[:, LESIONS.index("hard_exudate"), None]
    return targets, weights


def _warp_randomly(pixels: Tensor, mask: Tensor, bits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Rotate, mirror, zoom and shift each sample, and at times cut off its top and bottom as some cameras do."""
    near_upright = sample_normal(pixels, 0.2) + math.pi * sample_bernoulli(pixels, 0.5)
    angle = torch.lerp(near_upright, sample_uniform(pixels, 0, 2 * math.pi), sample_bernoulli(pixels, 0.5))
    scale = 1 / sample_uniform(pixels, 0.88, 1.18)
    x_scale = (1 - 2 * sample_bernoulli(pixels, 0.5)) * sample_normal(pixels, 0.025).exp()
    x, y = make_pixel_centres(pixels.shape[2], pixels.device)
    cos, sin = scale * angle.cos(), scale * angle.sin()
    source_x = cos * x_scale * x - sin * y + sample_normal(pixels, 0.03)
    source_y = sin * x_scale * x + cos * y + sample_normal(pixels, 0.03)
    grid = torch.stack([source_x[:, 0], source_y[:, 0]], 3)
    # The mask is eroded by more than the interpolation's radius, so that no black from outside the field is blended in.
    eroded = interpolate(1 - max_pool2d(1 - mask, 12, 4, 4), mask.shape[2])
    mask, bits = grid_sample(torch.cat([eroded, bits], 1), grid, "nearest", align_corners=False).split(1, 1)
    half_height = 1 - sample_uniform(pixels, 0.06, 0.28) * sample_bernoulli(pixels, 0.3)
    mask = mask * (x * x + y * y < 0.976**2) * (y.abs() < half_height)
    return grid_sample(pixels, grid, "bicubic", align_corners=False).clamp(0, 255), mask, (bits * mask).byte()


def _sample_soft_disc(pixels: Tensor, size: int, min_radius: float, max_radius: float) -> Tensor:
    """Return a randomly placed disc of shape (N, 1, size, size); radii are fractions of the field's radius."""
    x, y = make_pixel_centres(size, pixels.device)
    distance = torch.hypot(x - sample_uniform(pixels, -0.6, 0.6), y - sample_uniform(pixels, -0.6, 0.6))
    return ((sample_uniform(pixels, min_radius, max_radius) - distance) / 0.1 + 0.5).clamp(0, 1)


def _sample_sheen(pixels: Tensor) -> Tensor:
    """Return the gain, at half resolution, of a young retina's white sheen, which lies beside the vessels."""
    green = avg_pool2d(pixels[:, 1:2], 2) + 8
    vessels = (green < 0.94 * avg_pool2d(green, 15, 1, 7, count_include_pad=False)).float()
    beside_vessels = (5 * avg_pool2d(vessels, 9, 1, 4)).clamp(max=1) * (1 - vessels)
    flecks = interpolate(torch.randn(len(pixels), 1, 130, 130, device=pixels.device), green.shape[2], mode="bilinear")
    flecks = (flecks + sample_uniform(pixels, -0.6, 0.4)).clamp(0, 1)
    layer = beside_vessels * flecks * _sample_soft_disc(pixels, green.shape[2], 0.3, 0.7)
    tint = torch.cat([sample_uniform(pixels, *limits) for limits in ((1.1, 1.9), (1, 1), (0.25, 0.5))], 1)
    return layer * tint * sample_uniform(pixels, 0.2, 0.85) * sample_bernoulli(pixels, 0.1)


@compile_on_gpu
def _add_hard_negatives(pixels: Tensor, drusen: Tensor, sheen: Tensor, fovea: Tensor) -> Tensor:
    """Add drusen and sheen, which are pale like exudates, and macular pigment, which is dark like a haemorrhage."""
    pixels = pixels * (1 + drusen * GAIN_STEP * sample_bernoulli(pixels, 0.14))
    pixels = pixels * (1 + interpolate(sheen, pixels.shape[2], mode="bilinear"))
    x, y = make_pixel_centres(pixels.shape[2], pixels.device)
    distance = torch.hypot(x - fovea[:, :1], y - fovea[:, 1:]) / sample_uniform(pixels, 0.028, 0.07)
    pigment = torch.exp(-(distance ** sample_uniform(pixels, 2, 5))).nan_to_num()  # NaN where the fovea is unknown
    tint = torch.cat([sample_uniform(pixels, *limits) for limits in ((0.5, 1.2), (1, 1), (0.4, 0.4))], 1)
    return pixels * (1 - pigment * tint * sample_uniform(pixels, 0.1, 0.4) * sample_bernoulli(pixels, 0.25))


@compile_on_gpu
def _mix_regions(pixels: Tensor, mask: Tensor, illumination: Tensor, is_mixed: Tensor) -> Tensor:
    """CutMix with matched illumination. It yields borderline eyes, with a few real lesions, from every camera."""
    donors = (pixels / illumination).roll(1, 0) * illumination
    opacity = is_mixed * mask.roll(1, 0) * _sample_soft_disc(pixels, pixels.shape[2], 0.12, 0.5)
    return torch.lerp(pixels, donors, opacity)
