"""The U-Net of UNETR++ (Shaker et al. 2022) and D-LKA Net (Azad et al. 2024), which differ only in their mixer."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from math import ceil, log, prod

import torch
from torch import Tensor, nn

from wmcg_nnunet.errors import InputError
from wmcg_nnunet.network_architectures.compared.unet_parts import ChannelNorm, Residual, create_upsampling
from wmcg_nnunet.network_architectures.conventions import Decoder, SegmentationNetwork

LEVELS = 4
BLOCKS_PER_STAGE = 3
FOREGROUND_PRIOR = 0.05  # initial probability of all foreground classes together

# (channels, voxel_count, level) -> a module whose output has the shape of its input
MixerFactory = Callable[[int, int, int], nn.Module]


def get_stem_stride(patch_size: Sequence[int]) -> tuple[int, int, int]:
    """Return 2 for axes of up to 96 voxels, else the stride that leaves 32. The papers use 2x4x4 and 2x2x2."""
    depth, height, width = (2 if n <= 96 else ceil(n / 32) for n in patch_size)
    return depth, height, width


def create_head(channels: int, num_classes: int) -> nn.Conv3d:
    """Return a head whose initial prediction is background (class 0) with probability `1 - FOREGROUND_PRIOR`.

    No normalization lies between the blocks' residual stream and the heads. With a random bias, the optimizer can
    reach the background prior sooner by growing that stream a thousandfold. The stream then saturates the last
    LeakyReLU and outweighs the image skip connection, and the foreground is learned very slowly.
    """
    head = nn.Conv3d(channels, num_classes, 1)
    assert head.bias is not None
    odds = FOREGROUND_PRIOR / (1 - FOREGROUND_PRIOR) / max(1, num_classes - 1)
    # The LeakyReLU makes the features almost nonnegative. Random weights can put a class below the background on
    # every feature, and that class is then not predicted for hundreds of steps.
    nn.init.zeros_(head.weight)
    # Channel 0 stays at zero, because in region-based training it is a foreground region with a sigmoid.
    nn.init.zeros_(head.bias)
    nn.init.constant_(head.bias[1:], log(odds))
    return head


class MixerBlock(nn.Module):
    """A positional embedding, a token mixer with a layer scale, and a residual convolutional branch."""

    def __init__(self, channels: int, grid_size: Sequence[int], mixer: nn.Module) -> None:
        super().__init__()
        self.position = nn.Parameter(torch.zeros(*grid_size, channels))
        self.norm = ChannelNorm(channels)
        self.mixer = mixer
        self.scale = nn.Parameter(torch.full((channels, 1, 1, 1), 1e-6))
        self.refine = nn.Sequential(
            Residual(channels, channels, nn.BatchNorm3d), nn.Dropout3d(0.1), nn.Conv3d(channels, channels, 1)
        )

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.position.movedim(-1, 0)
        x = x + self.scale * self.mixer(self.norm(x))
        return x + self.refine(x)


class MixerUNet(SegmentationNetwork):
    """A U-Net of `MixerBlock`s. Its positional embeddings fix the patch size, and smaller inputs are padded to it."""

    def __init__(
        self,
        mixer: MixerFactory,
        in_channels: int,
        num_classes: int,
        patch_size: Sequence[int],
        base_channels: int = 32,
        deep_supervision: bool = False,
        extra_heads: bool = True,
    ) -> None:
        super().__init__()
        if base_channels % 4:
            raise InputError(f"base_channels must be a multiple of 4 for this network, got {base_channels}.")
        stem_stride = get_stem_stride(patch_size)
        self.size_multiple = tuple(stride * 2 ** (LEVELS - 1) for stride in stem_stride)
        self.fixed_size = self.get_padded_size(patch_size)
        self.head_strides = [(1, 1, 1)]
        if extra_heads:
            self.head_strides = [(1, 1, 1), stem_stride, tuple(2 * stride for stride in stem_stride)]
        widths = [base_channels * 2**level for level in range(LEVELS)]
        output_width = base_channels // 2

        def create_blocks(level: int) -> list[nn.Module]:
            grid_size = [n // stride >> level for n, stride in zip(self.fixed_size, stem_stride, strict=True)]
            width = widths[level]
            return [MixerBlock(width, grid_size, mixer(width, prod(grid_size), level)) for _ in range(BLOCKS_PER_STAGE)]

        downsamplings = [
            [
                nn.Conv3d(in_channels, base_channels, stem_stride, stem_stride, bias=False),
                nn.GroupNorm(1, base_channels),
            ]
        ]
        downsamplings += [
            [nn.Conv3d(width, next_width, 2, 2, bias=False), nn.GroupNorm(width, next_width)]
            for width, next_width in pairwise(widths)
        ]
        self.stages = nn.ModuleList(
            nn.Sequential(*downsampling, *create_blocks(level)) for level, downsampling in enumerate(downsamplings)
        )
        for layer in self.stages.modules():
            if isinstance(layer, nn.Linear):
                nn.init.trunc_normal_(layer.weight, std=0.02)
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)
        self.image_skip = Residual(in_channels, output_width)
        heads = [create_head(width, num_classes) for width in [output_width, *widths][: len(self.head_strides)]]
        self.decoder = Decoder(heads, deep_supervision)
        self.decoder.ups = nn.ModuleList(create_upsampling(next_width, width) for width, next_width in pairwise(widths))
        self.decoder.stages = nn.ModuleList(nn.Sequential(*create_blocks(level)) for level in range(LEVELS - 1))
        self.decoder.last_up = create_upsampling(base_channels, output_width, stem_stride)
        self.decoder.last = Residual(output_width, output_width)

    def compute_features(self, x: Tensor) -> list[Tensor]:
        levels = [self.stages[0](x)]
        for level in range(1, LEVELS):
            levels.append(self.stages[level](levels[-1]))
        for level in reversed(range(LEVELS - 1)):
            levels[level] = self.decoder.stages[level](self.decoder.ups[level](levels[level + 1]) + levels[level])
        return [self.decoder.last(self.decoder.last_up(levels[0]) + self.image_skip(x)), *levels]
