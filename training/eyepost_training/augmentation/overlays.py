"""Pasted lesions and hard negatives, rendered once with OpenCV and kept on the training device.

Every drawing function is affine in the image, so its effect on constant images gives a gain and an offset that apply to
any photo. Overlays are int8 tensors of shape (3, S, S): a gain in units of `GAIN_STEP`, an offset in grey levels.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from eyepost.array_types import FloatArray
from eyepost.imaging import degradations
from eyepost.imaging.field_of_view import make_retina_mask
from eyepost_training.acceleration import DEVICE
from eyepost_training.augmentation import hard_negatives
from eyepost_training.augmentation.lesion_copy_paste import LesionCopyPaste

GAIN_STEP = 0.01
_CAMERA_ARTEFACTS = (
    (hard_negatives.add_dirt, 0.4),
    (hard_negatives.add_debris, 0.25),
    (hard_negatives.add_glints, 0.2),
    (hard_negatives.add_lashes, 0.12),
    (hard_negatives.add_flare, 0.25),
    (hard_negatives.add_edge_shadow, 0.1),
    (hard_negatives.add_sensor_dust, 0.35),
)


class OverlayBank:
    """Calls `render` with `count` fixed seeds, in parallel; it returns a tuple of arrays each time."""

    def __init__(self, render: Callable[[Generator], Sequence[FloatArray]], count: int) -> None:
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            rendered = pool.map(render, map(np.random.default_rng, range(count)))
            self._overlays = [[torch.from_numpy(layer).to(DEVICE) for layer in layers] for layers in rendered]

    def sample_layers(self, count: int, rng: Generator) -> list[Tensor]:
        """Return each of `render`'s arrays as a batch of `count` random overlays."""
        overlays = [self._overlays[index] for index in rng.integers(len(self._overlays), size=count)]
        return [torch.stack(layers) for layers in zip(*overlays, strict=True)]


def render_lesions(copy_paste: LesionCopyPaste, size: int, rng: Generator) -> tuple[FloatArray, FloatArray]:
    """Return the gain of a few pasted lesions, and their bit mask of shape (1, S, S)."""
    image, bits = np.ones((size, size, 3), np.float32), np.zeros((size, size), np.uint8)
    copy_paste.paste_lesions(image, bits, make_retina_mask(size, 0, 0, size, size), rng)
    return _quantize_layer((image - 1) / GAIN_STEP), bits[None]


def render_drusen(size: int, rng: Generator) -> tuple[FloatArray]:
    """Return the gain of one cluster of drusen."""
    image = np.ones((size, size, 3), np.float32)
    hard_negatives.add_drusen(image, rng)
    return (_quantize_layer((image - 1) / GAIN_STEP),)


def render_camera_artefacts(size: int, rng: Generator) -> tuple[FloatArray, FloatArray]:
    """Return the gain and the offset of a random mix of dirt, reflections and shadows."""
    seed, responses = rng.integers(2**32), []
    for level in (0, 1):
        image, repeated_rng = np.full((size, size, 3), level, np.float32), np.random.default_rng(seed)
        if repeated_rng.random() < 0.25:
            image = degradations.DEGRADATIONS["obscured"](
                image, repeated_rng.uniform(0.05, degradations.MILD), repeated_rng
            )
        for add_artefact, probability in _CAMERA_ARTEFACTS:
            if repeated_rng.random() < probability:
                add_artefact(image, repeated_rng)
        responses.append(image)
    return _quantize_layer((responses[1] - responses[0] - 1) / GAIN_STEP), _quantize_layer(responses[0])


def _quantize_layer(image: FloatArray) -> FloatArray:
    return np.ascontiguousarray(image.round().clip(-127, 127).astype(np.int8).transpose(2, 0, 1))
