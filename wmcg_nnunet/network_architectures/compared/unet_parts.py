"""Modules that the UX-Net and UNETR++ families share."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor, nn


def create_instance_norm(channels: int) -> nn.Module:
    """Return an instance norm implemented as a group norm, which preserves channels-last memory."""
    return nn.GroupNorm(channels, channels, affine=False)


def create_plain_conv(channels: int) -> nn.Module:
    return nn.Conv3d(channels, channels, 3, padding=1, bias=False)


def create_upsampling(channels: int, out_channels: int, stride: int | tuple[int, int, int] = 2) -> nn.Module:
    return nn.ConvTranspose3d(channels, out_channels, stride, stride, bias=False)


class Residual(nn.Module):
    """Two convolutions with normalization, and a shortcut that is projected if the channel count changes."""

    def __init__(
        self,
        channels: int,
        out_channels: int,
        norm: Callable[[int], nn.Module] = create_instance_norm,
        second_conv: Callable[[int], nn.Module] = create_plain_conv,
    ) -> None:
        super().__init__()
        first = nn.Conv3d(channels, out_channels, 3, padding=1, bias=False)
        self.main = nn.Sequential(
            first, norm(out_channels), nn.LeakyReLU(), second_conv(out_channels), norm(out_channels)
        )
        projection = [nn.Conv3d(channels, out_channels, 1, bias=False), norm(out_channels)]
        self.shortcut = nn.Sequential(*projection) if channels != out_channels else nn.Sequential()

    def forward(self, x: Tensor) -> Tensor:
        return F.leaky_relu(self.main(x) + self.shortcut(x), inplace=True)


class ChannelNorm(nn.LayerNorm):
    """A layer norm over the channels of each voxel."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.movedim(1, -1)).movedim(-1, 1)
