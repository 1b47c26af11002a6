"""JPEG's chroma subsampling and DCT quantization, for batches on the training device."""

import io
from functools import cache

import numpy as np
import scipy.fft
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import avg_pool2d, interpolate, pixel_shuffle, pixel_unshuffle


def simulate_jpeg(pixels: Tensor, quality: Tensor) -> Tensor:
    """Compress BGR `pixels` (N, 3, S, S), S a multiple of 16, at a `quality` (N, 1, 1, 1) of 50 or more."""
    basis, (luma_table, chroma_table) = _load_constants(pixels.device)

    def quantize_plane(plane: Tensor, table: Tensor) -> Tensor:
        step = (table * (200 - 2 * quality) / 100).clamp(min=1)
        coefficients = pixel_unshuffle(plane, 8).movedim(1, 3) @ basis.T
        return pixel_shuffle(((coefficients / step).round() * step @ basis).movedim(3, 1), 8)

    blue, green, red = pixels.split(1, 1)
    luma = 0.114 * blue + 0.587 * green + 0.299 * red
    cb, cr = (
        interpolate(quantize_plane(avg_pool2d(chroma, 2), chroma_table), scale_factor=2, mode="bilinear")
        for chroma in (0.564 * (blue - luma), 0.713 * (red - luma))
    )
    luma = quantize_plane(luma - 128, luma_table) + 128
    return torch.cat([luma + 1.773 * cb, luma - 0.344 * cb - 0.714 * cr, luma + 1.403 * cr], 1).clamp(0, 255)


@cache
def _load_constants(device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the 64 x 64 block DCT, and libjpeg's unscaled luma and chroma tables, which quality 50 selects."""
    Image.new("RGB", (8, 8)).save(file := io.BytesIO(), "JPEG", quality=50)
    tables = list(Image.open(file).quantization.values())  # type: ignore[attr-defined]
    dct = scipy.fft.dct(np.eye(8, dtype=np.float32), axis=0, norm="ortho")
    return torch.tensor(np.kron(dct, dct), device=device), torch.tensor(tables, device=device)
