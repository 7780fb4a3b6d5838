"""The token mixers of UNETR++ and D-LKA Net."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wmcg_nnunet.layers.deformable import DeformableConv3d
from wmcg_nnunet.layers.optimized import OptimizedConv3d
from wmcg_nnunet.network_architectures.conventions import ConvFactory

HEAD_COUNT = 4


class PairedAttention(nn.Module):
    """UNETR++'s attention over channels and over learned spatial projections, with shared queries and keys."""

    def __init__(self, channels: int, voxel_count: int, level: int) -> None:
        super().__init__()
        self.qkvv = nn.Linear(channels, 4 * channels, bias=False)
        self.project = nn.Linear(voxel_count, 32 if level == 3 else 64)
        self.temperatures = nn.Parameter(torch.ones(2, HEAD_COUNT, 1, 1))
        self.spatial_out = nn.Linear(channels, channels // 2)
        self.channel_out = nn.Linear(channels, channels // 2)
        self.dropout = nn.Dropout(0.15)

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(2).mT
        # Each tensor has the shape (batch, heads, channels per head, voxels).
        query, key, channel_value, spatial_value = (
            self.qkvv(tokens).unflatten(2, (4, HEAD_COUNT, -1)).permute(2, 0, 3, 4, 1)
        )
        query = F.normalize(query, dim=-1)
        channel_scores = self.temperatures[0] * (query @ F.normalize(key, dim=-1).mT)
        channel_weights = self.dropout(channel_scores.softmax(-1))
        channel = (channel_weights @ channel_value).flatten(1, 2).mT
        spatial_scores = query.mT @ (self.temperatures[1] * self.project(key))
        spatial_weights = self.dropout(spatial_scores.softmax(-1))
        # Like the original, reinterpret (channel, head, voxel) memory as (voxel, channel), which mixes positions.
        spatial = (spatial_weights @ self.project(spatial_value).mT).permute(0, 3, 1, 2).reshape(tokens.shape)
        return torch.cat([self.spatial_out(spatial), self.channel_out(channel)], -1).mT.unflatten(2, x.shape[2:])


class LargeKernelAttention(nn.Module):
    """D-LKA Net's deformable large-kernel attention.

    If `conv` is given, it builds the dilated 7x7x7 layer, and an additional pointwise layer follows that layer.
    """

    def __init__(self, channels: int, voxel_count: int, level: int, conv: ConvFactory | None = None) -> None:
        super().__init__()
        self.first = OptimizedConv3d(channels, channels, 1)
        self.last = OptimizedConv3d(channels, channels, 1)
        self.gate = nn.Sequential(
            OptimizedConv3d(channels, channels, 5, padding=2, groups=channels),
            (conv or OptimizedConv3d)(channels, channels, 7, padding=9, dilation=3, groups=channels),
            *([OptimizedConv3d(channels, channels, 1)] if conv else []),
            DeformableConv3d(channels),
            OptimizedConv3d(channels, channels, 1),
        )

    def forward(self, x: Tensor) -> Tensor:
        activated = F.gelu(self.first(x))
        return x + self.last(activated * self.gate(activated))
