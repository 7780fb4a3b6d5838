"""A convolution layer that is exactly equivariant under the 48 symmetries of the cube."""

from functools import reduce

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from wmcg_nnunet.bases.bispectra import BISPECTRA, DEGREES, compute_harmonic_filters
from wmcg_nnunet.errors import InputError
from wmcg_nnunet.ops.depthwise import depthwise_conv3d
from wmcg_nnunet.ops.invariants import compute_log_bispectra
from wmcg_nnunet.ops.pointwise import pointwise_conv3d

# Output channels are independent until the last 1x1x1 convolution, so they are computed in groups of about this many
# values.
CPU_GROUP_VALUES = 2**19
GPU_GROUP_VALUES = 2**23
MIN_GROUP_SIZE = 8


class BispectralConv3d(nn.Module):
    """Bispectral layer (Chevalley et al. 2024), equivariant under the rotations and reflections of the cube.

    It filters the input with spherical harmonics of degree 0 to 3, computes seven bispectra per output channel, and
    mixes their signed logarithms with a 1x1x1 convolution. Zero padding keeps the spatial size.

    Shape:
        - Input: (N, in_channels, D, H, W) or (in_channels, D, H, W).
        - Output: (N, out_channels, D, H, W) or (out_channels, D, H, W).

    Args:
        in_channels: Number of input channels.
        out_channels: Number of output channels.
        kernel_size: Side of the cubic kernel in voxels: 3, 5 or 7.

    Raises:
        InputError: If `kernel_size` is not 3, 5 or 7, or a channel count is below 1.
    """

    filters: Tensor

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int = 3) -> None:
        super().__init__()
        if kernel_size not in (3, 5, 7) or min(in_channels, out_channels) < 1:
            raise InputError(
                f"kernel_size must be 3, 5 or 7, and in_channels and out_channels at least 1, got {kernel_size}, "
                f"{in_channels} and {out_channels}."
            )
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.kernel_size = kernel_size
        self.use_custom_ops = True  # `to_plain` clears it, which leaves only native PyTorch operations
        # Stored in float64, so that a layer converted with `.double()` is equivariant to that precision.
        self.register_buffer("filters", torch.tensor(compute_harmonic_filters(kernel_size)), persistent=False)
        self.weight = nn.Parameter(torch.empty(in_channels, out_channels, kernel_size // 2, len(DEGREES)))
        self.bias = nn.Parameter(torch.empty(len(BISPECTRA), out_channels))
        self.centre = nn.Conv3d(in_channels, out_channels, 1)
        self.projection = nn.Conv3d(len(BISPECTRA) * out_channels, out_channels, 1)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = (6 / (self.in_channels + self.out_channels)) ** 0.5
        nn.init.uniform_(self.weight, -bound, bound)
        nn.init.zeros_(self.bias)

    def extra_repr(self) -> str:
        return f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}"

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim == 4:
            return self.forward(x[None])[0]
        if x.ndim != 5 or x.shape[1] != self.in_channels:
            raise RuntimeError(f"Expected input of shape (batch, {self.in_channels}, D, H, W), got {tuple(x.shape)}")
        if not self.use_custom_ops:
            return self._add_bias(self._compute_partial_sum(x, slice(None)))
        value_count = CPU_GROUP_VALUES if x.device.type == "cpu" else GPU_GROUP_VALUES
        group_size = MIN_GROUP_SIZE * max(1, value_count // max(1, MIN_GROUP_SIZE * x[:, 0].numel()))
        groups = [slice(start, start + group_size) for start in range(0, self.out_channels, group_size)]
        # A group's Fourier vectors and products are about 50 volumes, so the backward pass recomputes them.
        partial_sums = (
            checkpoint(self._compute_partial_sum, x, group, use_reentrant=False, preserve_rng_state=False)
            for group in groups
        )
        return self._add_bias(reduce(torch.add, partial_sums))

    def _add_bias(self, y: Tensor) -> Tensor:
        assert self.projection.bias is not None
        bias = (self.projection.weight.flatten(1) * self.bias.flatten()).sum(1) + self.projection.bias
        return y + bias.to(y.dtype).view(-1, 1, 1, 1)

    def _compute_partial_sum(self, x: Tensor, group: slice) -> Tensor:
        """Return the contribution of the channels in `group` to the output."""
        fourier = [component for degree in DEGREES for component in self._compute_fourier_vector(x, group, degree)]
        assert self.centre.bias is not None
        fourier[0] = fourier[0] + self._mix_channels(x, self.centre.weight[group].flatten(1), self.centre.bias[group])
        projection = self.projection.weight.view(self.out_channels, len(BISPECTRA), -1)
        return self._mix_channels(compute_log_bispectra(fourier), projection[..., group].flatten(1))

    def _compute_fourier_vector(self, x: Tensor, group: slice, degree: int) -> list[Tensor]:
        """Return one volume per harmonic. Mixing the channels first leaves one depthwise filter per shell."""
        mixed = [self._mix_channels(x, weights.T) for weights in self.weight[:, group, :, degree].unbind(2)]
        filters = self.filters[:, degree**2 : (degree + 1) ** 2].to(self.weight.dtype)
        return [reduce(torch.add, map(self._apply_filter, mixed, shells)) for shells in filters.unbind(1)]

    def _mix_channels(self, x: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
        if self.use_custom_ops:
            return pointwise_conv3d(x, matrix, bias)
        return F.conv3d(x, matrix[..., None, None, None], bias)

    def _apply_filter(self, x: Tensor, taps: Tensor) -> Tensor:
        kernel = taps.repeat(x.shape[1], 1, 1, 1, 1)
        if self.use_custom_ops:
            return depthwise_conv3d(x, kernel)
        return F.conv3d(x, kernel, padding=len(taps) // 2, groups=len(kernel))
