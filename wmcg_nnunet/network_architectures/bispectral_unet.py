"""The bispectral U-Net (Chevalley et al. 2024)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wmcg_nnunet.errors import InputError
from wmcg_nnunet.layers.bispectral import BispectralConv3d
from wmcg_nnunet.layers.optimized import OptimizedConv3d
from wmcg_nnunet.network_architectures.conventions import Decoder, SegmentationNetwork

DROPOUT = 0.25


def _create_stage(in_channels: int, channels: int, dropout: float) -> nn.Sequential:
    # Dropout acts on channels. Per-voxel dropout adds noise that the next layer's bispectra measure in training only.
    layers: list[nn.Module] = []
    for input_width in (in_channels, channels):
        layers += [
            BispectralConv3d(input_width, channels),
            nn.BatchNorm3d(channels),
            nn.Dropout3d(dropout),
            nn.LeakyReLU(),
        ]
    return nn.Sequential(*layers)


class BispectralUNet(SegmentationNetwork):
    """U-Net of `BispectralConv3d` layers (Chevalley et al. 2024).

    In evaluation mode it is equivariant under the 48 symmetries of the cube, provided that each spatial size is a
    multiple of `2 ** (stages - 1)`. Other sizes are zero-padded. It cannot distinguish left from right.

    Shape:
        - Input: (N, in_channels, D, H, W).
        - Output: (N, num_classes, D, H, W), or with `deep_supervision` a list of `stages - 1` tensors, each with half
          the resolution of the previous one.

    Args:
        in_channels: Number of image channels.
        num_classes: Number of output channels, including the background.
        base_channels: Width of the first stage. It doubles with each stage.
        stages: Number of resolution levels.
        deep_supervision: Whether `forward` returns the logits of all heads.

    Raises:
        InputError: If `stages` is below 2.
    """

    def __init__(
        self,
        in_channels: int,
        num_classes: int,
        base_channels: int = 16,
        stages: int = 4,
        deep_supervision: bool = False,
    ) -> None:
        super().__init__()
        if stages < 2:
            raise InputError(f"stages must be at least 2, got {stages}.")
        widths = [base_channels * 2**level for level in range(stages)]
        self.head_strides = [(2**level,) * 3 for level in range(stages - 1)]
        self.size_multiple = (2 ** (stages - 1),) * 3
        input_widths = [in_channels, *widths[:-1]]
        self.stages = nn.ModuleList(_create_stage(*sizes, DROPOUT) for sizes in zip(input_widths, widths, strict=True))
        self.decoder = Decoder([OptimizedConv3d(width, num_classes, 1) for width in widths[:-1]], deep_supervision)
        self.decoder.stages = nn.ModuleList(_create_stage(3 * width, width, 0) for width in widths[:-1])

    def compute_features(self, x: Tensor) -> list[Tensor]:
        levels: list[Tensor] = []
        for stage in self.stages:
            stage_input = F.max_pool3d(levels[-1], 2) if levels else x
            levels.append(stage(stage_input))
        for level in reversed(range(len(levels) - 1)):
            coarse = F.interpolate(levels[level + 1], scale_factor=2, mode="trilinear")
            merged = torch.cat([coarse.to(levels[level].dtype), levels[level]], 1)
            levels[level] = self.decoder.stages[level](merged)
        return levels[:-1]
