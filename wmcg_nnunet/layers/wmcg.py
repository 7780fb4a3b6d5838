"""Convolutions whose kernel is a learned sum of fixed, randomly transformed bases."""

from typing import Any

import torch
from torch import Tensor, nn

from wmcg_nnunet.bases.options import BasisOptions
from wmcg_nnunet.layers.basis import BasisPool
from wmcg_nnunet.layers.kernel_conv import ComputedConv

DEFAULT_NUM_BASES = 27


class WMCGConv(ComputedConv):
    """Base class of `WMCGConv3d` and `WMCGConvTranspose3d`."""

    def __init__(
        self,
        *args: Any,
        num_bases: int | None = None,
        seed: int = 0,
        options: BasisOptions | None = None,
        pool: BasisPool | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        rows, columns, size = self.kernel_shape[:3]
        num_bases = min(DEFAULT_NUM_BASES, size**3) if num_bases is None else num_bases
        pool = pool or BasisPool()
        self.basis = pool.get(self.weight, rows * columns, size, num_bases, seed, options or BasisOptions())
        self.weight = nn.Parameter(self.weight.new_empty(rows, columns, num_bases))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Initialize the parameters. With orthonormal bases, the kernel has the initial variance of `nn.Conv3d`."""
        bound = self.weight[0].numel() ** -0.5
        nn.init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            bound = torch.Size(self.kernel_shape[1:]).numel() ** -0.5
            nn.init.uniform_(self.bias, -bound, bound)

    @property
    def num_bases(self) -> int:
        """The number of bases per channel pair."""
        return self.weight.shape[-1]

    def kernel(self) -> Tensor:
        """Return the weighted sum of the bases, with the shape of the equivalent PyTorch layer's `weight`."""
        # It is not cached: it costs one small product, and a cache cannot detect every way of modifying `weight`.
        with torch.autocast(self.weight.device.type, enabled=False):
            taps = torch.bmm(self.weight.reshape(-1, 1, self.num_bases), self.basis.filters.flatten(2))
        return taps.view(self.kernel_shape)

    @torch.no_grad()
    def project(self, kernel: Tensor) -> None:
        """Set `weight` to the least-squares projection of `kernel` onto the bases.

        Args:
            kernel: A tensor with the shape of `self.kernel()`.
        """
        filters = self.basis.filters.flatten(2)
        with torch.autocast(filters.device.type, enabled=False):
            inner_products = torch.bmm(filters, kernel.reshape(len(filters), -1, 1))[..., 0]
            self.weight.copy_((inner_products / filters.square().sum(-1)).view_as(self.weight))


class WMCGConv3d(WMCGConv):
    """3D convolution whose kernel is a learned weighted sum of fixed, randomly transformed bases.

    It is a drop-in replacement for `nn.Conv3d` with an odd cubic kernel. Each pair of an input and an output channel
    has its own random rotation, scale, shear and shift of the bases. The parameter `weight` has the shape
    (out_channels, in_channels / groups, num_bases). The bases are buffers, and are part of the state dict.

    Shape:
        - Input: (N, in_channels, D, H, W) or (in_channels, D, H, W).
        - Output: As for `nn.Conv3d`.

    Args:
        *args: Positional arguments of `nn.Conv3d`: `in_channels`, `out_channels`, `kernel_size`, `stride`, ...
        num_bases: Number of bases per channel pair, from 1 to `kernel_size ** 3`. `None` means 27, or 1 for a 1x1x1
            kernel.
        seed: Seed of the random transforms. The bases do not depend on the global random state.
        options: Options of the bases. `None` uses the defaults of `BasisOptions`.
        pool: Cache through which layers with the same shape, `seed` and `options` share one basis.
        **kwargs: Keyword arguments of `nn.Conv3d`.

    Raises:
        InputError: If the kernel is not odd and cubic, `num_bases` is out of range, or the bases need more than half
            of the free memory.

    Examples:
        >>> layer = WMCGConv3d(32, 32, 5, padding=2, groups=32)
        >>> layer(torch.randn(1, 32, 8, 8, 8)).shape
        torch.Size([1, 32, 8, 8, 8])
    """


class WMCGConvTranspose3d(WMCGConv):
    """Transposed counterpart of `WMCGConv3d`, a drop-in replacement for `nn.ConvTranspose3d` with an odd cubic kernel.

    The parameter `weight` has the shape (in_channels, out_channels / groups, num_bases).

    Shape:
        - Input: (N, in_channels, D, H, W) or (in_channels, D, H, W).
        - Output: As for `nn.ConvTranspose3d`.

    Args:
        *args: Positional arguments of `nn.ConvTranspose3d`.
        num_bases: Number of bases per channel pair, from 1 to `kernel_size ** 3`. `None` means 27, or 1 for a 1x1x1
            kernel.
        seed: Seed of the random transforms.
        options: Options of the bases. `None` uses the defaults of `BasisOptions`.
        pool: Cache through which layers with the same shape, `seed` and `options` share one basis.
        **kwargs: Keyword arguments of `nn.ConvTranspose3d`.

    Raises:
        InputError: In the same cases as `WMCGConv3d`.
    """

    native_class = nn.ConvTranspose3d
