"""A thin ResNet, initialized by channel pruning of an ImageNet ResNet-18.

Plain convolutions gain from INT8 where depthwise ones do not, and at a quarter of ResNet-18's cost this trunk grades a
640 px crop in about the time that it takes to decode a 12-megapixel JPEG.
"""

from functools import partial
from typing import Any

import scipy.linalg
import timm
import torch
from torch import Tensor, nn

from eyepost_training.layers import ConvNorm

PRETRAINED_MODEL = "resnet18.tv_in1k"
WIDTHS = (32, 64, 128, 256)
DEPTHS = (1, 2, 2, 1)


class BasicBlock(nn.Module):
    """ResNet's basic block; it has stride 2 if the channel count changes."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        stride = 1 if in_channels == out_channels else 2
        self.first = ConvNorm(in_channels, out_channels, 3, stride)
        self.second = ConvNorm(out_channels, out_channels, 3)
        self.shortcut = nn.Identity() if stride == 1 else ConvNorm(in_channels, out_channels, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu_(self.second(torch.relu_(self.first(x))) + self.shortcut(x))


class Trunk(nn.Module):
    """Maps normalized (N, 3, S, S) to float32 feature maps at strides 8, 16 and 32, with `widths` channels."""

    widths = WIDTHS[1:]

    def __init__(self) -> None:
        super().__init__()
        self.stem = ConvNorm(3, WIDTHS[0], 7, 2)
        self.pool = nn.MaxPool2d(3, 2, 1)
        self.stages = nn.ModuleList(
            nn.Sequential(BasicBlock(in_channels, width), *(BasicBlock(width, width) for _ in range(depth - 1)))
            for in_channels, width, depth in zip((WIDTHS[0], *WIDTHS), WIDTHS, DEPTHS, strict=False)
        )

    def forward(self, x: Tensor) -> list[Tensor]:
        features = []
        # Pooling and ReLU commute. The first order trains faster; INT8 kernels fuse the second.
        x = self.pool(self.stem(x)).relu() if self.training else self.pool(self.stem(x).relu())
        for stage in self.stages:
            x = stage(x)
            features.append(x)
        return [level.float() for level in features[1:]]


@torch.no_grad()
def initialize_from_pretrained(trunk: Trunk, samples: Tensor) -> None:
    """Initialize `trunk` from `PRETRAINED_MODEL` by interpolative decomposition on `samples`.

    `samples` is normalized BGR of shape (N, 3, S, S). At each activation, the channels that best span the others are
    retained, and each dropped channel is folded into the next convolution as a least-squares combination of them.
    """
    pretrained: Any = timm.create_model(PRETRAINED_MODEL, pretrained=True).eval().to(samples.device)
    pretrained.conv1.weight.copy_(pretrained.conv1.weight.flip(1))  # RGB to BGR
    layers = [layer[:depth] for layer, depth in zip(list(pretrained.children())[4:8], DEPTHS, strict=True)]
    covariances: dict[nn.Module, Tensor] = {}

    def accumulate_covariance(key: nn.Module, _module: nn.Module, _inputs: object, output: Tensor) -> None:
        rows = output.permute(0, 2, 3, 1).flatten(0, 2).double()
        covariances[key] = covariances.get(key, 0) + torch.cov(rows.T).cpu()

    pretrained.maxpool.register_forward_hook(partial(accumulate_covariance, layers[0]))
    for layer in layers:
        for block in layer:
            block.register_forward_hook(partial(accumulate_covariance, layer))
            block.act1.register_forward_hook(partial(accumulate_covariance, block))
    feature_extractor = nn.Sequential(pretrained.conv1, pretrained.bn1, pretrained.act1, pretrained.maxpool, *layers)
    for batch in samples.split(8):
        feature_extractor(batch)
    pretrained.cpu()

    def copy_pruned_weights(
        target: Any, conv: nn.Conv2d, norm: nn.BatchNorm2d, retained: Tensor, coefficients: Tensor
    ) -> None:
        target[0].weight.copy_(torch.einsum("oihw,ik->okhw", conv.weight[retained], coefficients))
        target[1].weight.copy_(norm.weight[retained])
        target[1].bias.copy_(norm.bias[retained])

    retained, coefficients = _select_channels(covariances[layers[0]], WIDTHS[0])
    copy_pruned_weights(trunk.stem, pretrained.conv1, pretrained.bn1, retained, torch.eye(3))
    for stage, layer, width in zip(trunk.stages, layers, WIDTHS, strict=True):
        retained, stage_coefficients = _select_channels(covariances[layer], width)
        for thin_block, block in zip(stage.children(), layer, strict=True):
            inner_retained, inner_coefficients = _select_channels(covariances[block], width)
            copy_pruned_weights(thin_block.first, block.conv1, block.bn1, inner_retained, coefficients)
            copy_pruned_weights(thin_block.second, block.conv2, block.bn2, retained, inner_coefficients)
            if block.downsample is not None:
                copy_pruned_weights(
                    thin_block.shortcut, block.downsample[0], block.downsample[1], retained, coefficients
                )
            coefficients = stage_coefficients


def _select_channels(covariance: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the `count` channel indices that best span the others, and the (channels, `count`) coefficients."""
    eigenvalues, eigenvectors = torch.linalg.eigh(covariance)
    root = (eigenvectors * eigenvalues.clamp(min=0).sqrt()).T
    retained = torch.from_numpy(scipy.linalg.qr(root.numpy(), pivoting=True)[2][:count]).long()
    ridge = 1e-4 * covariance.diagonal().mean() * torch.eye(count)
    return retained, torch.linalg.solve(covariance[retained][:, retained] + ridge, covariance[retained]).T.float()
