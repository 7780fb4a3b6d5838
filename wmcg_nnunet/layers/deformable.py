"""A 3D deformable convolution in native PyTorch operations."""

from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

TAPS = tuple(product((-1, 0, 1), repeat=3))
TAPS_PER_GROUP = 3
MAX_SAVED_SAMPLES = 2**25


class DeformableConv3d(nn.Module):
    """Dense 3x3x3 deformable convolution with stride 1, as used in D-LKA Net.

    Each tap samples the input trilinearly at a learned offset, with zeros outside the volume. The convolution
    `offsets` predicts the offsets: its channels 3t to 3t + 2 displace tap t along (D, H, W), in voxels. It is
    initialized to zero, so the layer starts as an ordinary convolution.

    Shape:
        - Input and output: (N, channels, D, H, W).

    Args:
        channels: Number of input channels and of output channels.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv = nn.Conv3d(channels, channels, 3, padding=1)
        self.offsets = nn.Conv3d(channels, 3 * len(TAPS), 3, padding=1)
        for parameter in self.offsets.parameters():
            nn.init.zeros_(parameter)
        self.register_buffer("taps", torch.tensor(TAPS), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        displacements = self.offsets(x).unflatten(1, (-1, 3)).to(self.conv.weight.dtype)
        # Sampling reads all channels of a voxel, so channels-last memory is faster.
        source = x.to(displacements.dtype).contiguous(memory_format=torch.channels_last_3d)
        assert self.conv.bias is not None
        total = self.conv.bias.view(-1, 1)
        groups = zip(
            displacements.split(TAPS_PER_GROUP, 1),
            self.get_buffer("taps").split(TAPS_PER_GROUP),
            self.conv.weight.flatten(2).split(TAPS_PER_GROUP, 2),
            strict=True,
        )
        # The samples are 27 times the size of the input, so for large inputs the backward pass recomputes them.
        recompute = torch.is_grad_enabled() and len(TAPS) * x.numel() > MAX_SAVED_SAMPLES
        for group in groups:
            if recompute:
                total = total + checkpoint(_convolve, source, *group, use_reentrant=False)
            else:
                total = total + _convolve(source, *group)
        return total.view(x.shape)


def _convolve(source: Tensor, displacements: Tensor, taps: Tensor, weights: Tensor) -> Tensor:
    """Return (batch, out, voxels) for `displacements` (batch, taps, 3, D, H, W) and `weights` (out, in, taps)."""
    size = source.shape[2:]
    coordinates = []
    for axis in (2, 1, 0):
        voxel_indices = torch.arange(size[axis], device=source.device).view(-1, *[1] * (2 - axis))
        positions = displacements[:, :, axis] + (taps[:, axis, None, None, None] + voxel_indices)
        coordinates.append((2 * positions + 1) / size[axis] - 1)
    samples = F.grid_sample(source, torch.stack(coordinates, -1).flatten(1, 2), align_corners=False)
    return torch.bmm(weights.flatten(1).expand(len(source), -1, -1), samples.reshape(len(source), -1, size.numel()))
