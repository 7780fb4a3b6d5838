"""Drop-in replacements for PyTorch's convolutions that use the optimized ops."""

from torch import nn

from wmcg_nnunet.layers.kernel_conv import KernelConv


class OptimizedConv3d(KernelConv, nn.Conv3d):  # type: ignore[misc]
    """`nn.Conv3d`, faster when depthwise or pointwise."""


class OptimizedConvTranspose3d(KernelConv, nn.ConvTranspose3d):  # type: ignore[misc]
    """`nn.ConvTranspose3d`, faster when depthwise."""
