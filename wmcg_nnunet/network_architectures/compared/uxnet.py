"""3D UX-Net (Lee et al. 2022) and RepUX-Net (Lee et al. 2023), which differ only in the encoder's block."""

from collections.abc import Callable
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wmcg_nnunet.errors import InputError
from wmcg_nnunet.layers.optimized import OptimizedConv3d
from wmcg_nnunet.layers.reparameterized import RepConv3d
from wmcg_nnunet.network_architectures.compared.unet_parts import (
    ChannelNorm,
    Residual,
    create_plain_conv,
    create_upsampling,
)
from wmcg_nnunet.network_architectures.conventions import ConvFactory, Decoder, SegmentationNetwork
from wmcg_nnunet.network_architectures.mednext_blocks import Block

EPS = 1e-6
GROUPS = 8


class UXBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv = OptimizedConv3d(channels, channels, 7, padding=3, groups=channels)
        self.norm = ChannelNorm(channels, EPS)
        self.expand = nn.Conv3d(channels, 4 * channels, 1, groups=channels)
        self.compress = nn.Conv3d(4 * channels, channels, 1, groups=channels)
        self.scale = nn.Parameter(torch.full((channels, 1, 1, 1), 1e-6))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.scale * self.compress(F.gelu(self.expand(self.norm(self.conv(x)))))


def create_rep_block(channels: int) -> nn.Module:
    return nn.Sequential(
        RepConv3d(channels, channels, 21, padding=10, groups=channels), nn.BatchNorm3d(channels), nn.GELU()
    )


class UXNet(SegmentationNetwork):
    """UX-Net with one head, or RepUX-Net with `block=create_rep_block`.

    If `conv` is given, the second convolution of each residual block becomes a MedNeXt block that is built on `conv`.
    """

    def __init__(
        self,
        in_channels: int,
        num_classes: int,
        base_channels: int = 48,
        deep_supervision: bool = False,
        block: Callable[[int], nn.Module] = UXBlock,
        conv: ConvFactory | None = None,
    ) -> None:
        super().__init__()
        if conv and base_channels % GROUPS:
            raise InputError(f"base_channels must be a multiple of {GROUPS} for this network, got {base_channels}.")

        def create_second_conv(width: int) -> nn.Module:
            if conv is None:
                return create_plain_conv(width)
            return Block(conv(width, width, 5, padding=2, groups=GROUPS), width, width, 4)

        def create_residual(channels: int, out_channels: int) -> nn.Module:
            return Residual(channels, out_channels, second_conv=create_second_conv)

        widths = [base_channels * 2**level for level in range(5)]
        downsamplings = [[nn.Conv3d(in_channels, base_channels, 7, 2, 3), ChannelNorm(base_channels, EPS)]]
        downsamplings += [
            [ChannelNorm(width, EPS), nn.Conv3d(width, next_width, 2, 2)] for width, next_width in pairwise(widths[:4])
        ]
        self.stages = nn.ModuleList(
            nn.Sequential(*downsampling, block(width), block(width))
            for downsampling, width in zip(downsamplings, widths, strict=False)
        )
        self.image_skip = Residual(in_channels, base_channels)
        self.skips = nn.ModuleList(
            nn.Sequential(ChannelNorm(width, EPS), create_residual(width, next_width))
            for width, next_width in pairwise(widths)
        )
        self.decoder = Decoder([nn.Conv3d(base_channels, num_classes, 1)], deep_supervision)
        self.decoder.ups = nn.ModuleList(create_upsampling(next_width, width) for width, next_width in pairwise(widths))
        self.decoder.stages = nn.ModuleList(
            create_residual(next_width, width) for width, next_width in pairwise(widths)
        )
        self.decoder.last = create_residual(base_channels, base_channels)

    def compute_features(self, x: Tensor) -> list[Tensor]:
        skips = [self.image_skip(x)]
        for stage, skip in zip(self.stages, self.skips, strict=True):
            x = stage(x)
            skips.append(skip(x))
        x = skips.pop()
        for level in reversed(range(len(skips))):
            x = self.decoder.stages[level](torch.cat([self.decoder.ups[level](x), skips[level]], 1))
        return [self.decoder.last(x)]
