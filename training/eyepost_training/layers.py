"""A convolution followed by batch normalization."""

from typing import Any

import torch
from torch import Tensor, nn


class ConvNorm(nn.Sequential):
    """In training with frozen statistics, the batch norm is folded into the kernel, which is faster on a CPU."""

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int, stride: int = 1) -> None:
        super().__init__(
            nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False),
            nn.BatchNorm2d(out_channels),
        )

    def forward(self, input: Tensor) -> Tensor:
        conv: Any = self[0]
        norm: Any = self[1]
        if norm.training or not self.training:
            return norm(conv(input))
        scale = norm.weight * torch.rsqrt(norm.running_var + norm.eps)
        kernel, bias = conv.weight * scale[:, None, None, None], norm.bias - norm.running_mean * scale
        return nn.functional.conv2d(input, kernel, bias, conv.stride, conv.padding)
