"""The baseline for `eyepost bench --open-parts`, built from open-source packages. It is here since it needs torch."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import cv2
import timm
import torch
from fastdrs.preprocessing import crop_image_from_gray
from fundus_image_toolbox import crop

from eyepost.array_types import ImageArray


def build_pipelines() -> list[Callable[[Path], object]]:
    """Return one pipeline for each package's crop function. The weights are random, which does not affect timing."""
    gate, grader = (timm.create_model(name, num_classes=5).eval() for name in ("resnet18", "efficientnet_b0"))

    @torch.inference_mode()
    def run_pipeline(crop_field: Callable[[ImageArray], ImageArray], path: Path) -> object:
        field = crop_field(cv2.cvtColor(cv2.imread(str(path)), cv2.COLOR_BGR2RGB))  # type: ignore[arg-type]
        inputs = (torch.from_numpy(cv2.resize(field, (size, size))).permute(2, 0, 1)[None] / 255 for size in (256, 512))
        return [network(pixels) for network, pixels in zip((gate, grader), inputs, strict=True)]

    return [partial(run_pipeline, crop_field) for crop_field in (crop_image_from_gray, crop)]
