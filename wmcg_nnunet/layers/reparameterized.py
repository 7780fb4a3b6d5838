"""The reparameterized convolution of RepUX-Net."""

import torch
from torch import Tensor

from wmcg_nnunet.layers.optimized import OptimizedConv3d


class RepConv3d(OptimizedConv3d):
    """Reparameterized convolution of RepUX-Net (Lee et al. 2023). It takes the arguments of `nn.Conv3d`.

    The kernel is `weight / (distance + 1)`, where `distance` is a tap's distance from the kernel center in voxels, so
    distant taps learn more slowly. This follows the RepUX-Net paper. Its released code overwrites `weight` with the
    kernel on every call, which erases all taps except the center.

    Shape:
        - Input: (N, in_channels, D, H, W) or (in_channels, D, H, W).
        - Output: As for `nn.Conv3d`.
    """

    def kernel(self) -> Tensor:
        """Return the scaled kernel, of shape (out_channels, in_channels / groups, *kernel_size)."""
        d, h, w = (torch.arange(n, device=self.weight.device) - (n - 1) / 2 for n in self.kernel_size)
        distance = (d[:, None, None] ** 2 + h[:, None] ** 2 + w**2).sqrt()
        return self.weight / (distance + 1).to(self.weight.dtype)
