"""Large pretrained backbones for teachers. They take 768 px, and return feature maps on the shipped grader's grids."""

from typing import Any

import timm
import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, layer_norm, pixel_shuffle

from eyepost_training.networks import LESION_CELL_COUNT

_VIT_INPUT_SIZE = 784  # the nearest multiple of both the patch size and 16
_VIT_FINE_WIDTH = 96


class ConvNextTrunk(nn.Module):
    widths = (192, 384, 768)

    def __init__(self, architecture: str, pretrained: bool) -> None:
        super().__init__()
        self.backbone: Any = timm.create_model(architecture, pretrained=pretrained, num_classes=0, drop_path_rate=0.15)

    def forward(self, x: Tensor) -> list[Tensor]:
        return _align_levels(self.backbone.forward_intermediates(x.flip(1), 3, intermediates_only=True))


class VisionTransformerTrunk(nn.Module):
    widths = (_VIT_FINE_WIDTH, 384, 384)

    def __init__(self, architecture: str, pretrained: bool) -> None:
        super().__init__()
        self.backbone: Any = timm.create_model(
            architecture, pretrained=pretrained, img_size=_VIT_INPUT_SIZE, num_classes=0, drop_path_rate=0.1
        )
        self.upsample = nn.Conv2d(2 * self.widths[1], 4 * _VIT_FINE_WIDTH, 1)

    def forward(self, x: Tensor) -> list[Tensor]:
        x = interpolate(x.flip(1), _VIT_INPUT_SIZE, mode="bilinear")
        early, late = self.backbone.forward_intermediates(x, (5, 11), norm=True, intermediates_only=True)
        return _align_levels([pixel_shuffle(self.upsample(torch.cat([early, late], 1)), 2), late, late])


def build_teacher_trunk(architecture: str, pretrained: bool) -> ConvNextTrunk | VisionTransformerTrunk:
    """`architecture` is a timm name of ConvNeXt-Tiny or of a ViT-Small with 14 px patches."""
    return (ConvNextTrunk if architecture.startswith("convnext") else VisionTransformerTrunk)(architecture, pretrained)


def _align_levels(levels: list[Tensor]) -> list[Tensor]:
    """Resize three feature maps to the grids of the shipped grader, and normalize each cell across channels."""
    resized = [interpolate(level.float(), LESION_CELL_COUNT >> i, mode="bilinear") for i, level in enumerate(levels)]
    return [layer_norm(level.movedim(1, 3), level.shape[1:2]).movedim(3, 1) for level in resized]
