"""Plain classifiers: any timm network, and the small CNN of the Spanish screening programme."""

from itertools import pairwise

import timm
from timm.data.config import resolve_model_data_config
from torch import Tensor, nn

from eyepost.errors import EyepostError
from eyepost_training.acceleration import autocast_bf16
from eyepost_training.layers import ConvNorm
from eyepost_training.networks import InputNormalization
from eyepost_training.recipes import Recipe

_DLA_WIDTHS = (3, 16, 32, 64, 64, 64, 64, 64)
_DLA_STRIDE = 2 ** (len(_DLA_WIDTHS) - 1)


class Classifier(nn.Module):
    """Maps uint8 BGR (N, S, S, 3) to one logit for each class, or to a single logit for a binary output."""

    output_names = ("scores",)

    def __init__(self, recipe: Recipe, pretrained: bool) -> None:
        super().__init__()
        logit_count = 1 if recipe.output == "binary" else len(recipe.grades or ())
        self.normalization = InputNormalization((0, 0, 0), (1, 1, 1), 255, rgb=True)
        if recipe.architecture == "dla":
            self.body = _build_dla(recipe.input_size, logit_count)
            return
        try:
            self.body = timm.create_model(
                recipe.architecture,
                pretrained=pretrained,
                num_classes=logit_count,
                drop_rate=recipe.dropout,
                exportable=True,
            )
        except (RuntimeError, OSError) as error:
            raise EyepostError(
                f"timm cannot create {recipe.architecture}: {error} (--from-scratch needs no weights.)"
            ) from error
        if not recipe.unit_range:
            data_config = resolve_model_data_config(self.body)
            self.normalization = InputNormalization(data_config["mean"], data_config["std"], 255, rgb=True)

    def forward(self, pixels: Tensor) -> Tensor:
        with autocast_bf16(self, pixels):
            return self.body(self.normalization(pixels)).float()


def _build_dla(input_size: int, logit_count: int) -> nn.Module:
    """Seven blocks of two convolutions, which at 640 px end in 64x5x5, then 4x4 average pooling."""
    if input_size < _DLA_STRIDE:
        raise EyepostError(f"This network needs a size of at least {_DLA_STRIDE}.")
    blocks = [
        nn.Sequential(
            ConvNorm(in_channels, out_channels, 3),
            nn.ReLU(),
            ConvNorm(out_channels, out_channels, 3),
            nn.ReLU(),
            nn.MaxPool2d(2),
        )
        for in_channels, out_channels in pairwise(_DLA_WIDTHS)
    ]
    map_size = input_size // _DLA_STRIDE
    return nn.Sequential(
        *blocks, nn.AvgPool2d(4 if map_size == 5 else map_size), nn.Flatten(), nn.Linear(64, logit_count)
    )
