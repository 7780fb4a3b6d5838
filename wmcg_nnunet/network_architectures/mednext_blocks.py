"""MedNeXt's blocks. They use the fused ops unless a layer is replaced or has a hook."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wmcg_nnunet.layers.kernel_conv import ConvNd, KernelConv
from wmcg_nnunet.ops.block import norm_mlp
from wmcg_nnunet.ops.block.spatial import apply_spatial_conv
from wmcg_nnunet.ops.custom_ops import call_op
from wmcg_nnunet.ops.depthwise.forms import MIN_FFT_KERNEL, crop_to_reachable_taps
from wmcg_nnunet.ops.dispatch import supports_custom_ops
from wmcg_nnunet.ops.moments import moments
from wmcg_nnunet.ops.pointwise import pointwise_conv3d
from wmcg_nnunet.ops.precision import cast_for_autocast

# (channels, stride, transposed) -> a depthwise layer
DepthwiseFactory = Callable[[int, int, bool], nn.Module]
HOOKS = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")


def _has_hooks(layer: nn.Module) -> bool:
    """Return whether `layer` has a hook or a patched `forward`, which the fused ops would bypass."""
    # PyTorch has no public way to list hooks.
    has_local_hooks = any(len(getattr(layer, f"_{name}")) for name in HOOKS)
    has_global_hooks = any(len(getattr(nn.modules.module, f"_global_{name}")) for name in HOOKS)
    return "forward" in layer.__dict__ or has_local_hooks or has_global_hooks


def _is_pointwise(layer: ConvNd, cls: type[ConvNd] = nn.Conv3d, stride: int = 1) -> bool:
    if type(layer) is not cls or layer.bias is None or layer.groups != 1:
        return False
    return (layer.kernel_size, layer.stride, layer.padding) == ((1, 1, 1), (stride,) * 3, (0, 0, 0))


class Block(nn.Module):
    """A spatial convolution, an instance norm, a pointwise MLP with expansion `ratio`, and a residual connection."""

    def __init__(self, spatial: nn.Module, channels: int, out_channels: int, ratio: int) -> None:
        super().__init__()
        self.conv1: Any = spatial
        self.norm = nn.GroupNorm(channels, channels)
        self.conv2 = nn.Conv3d(channels, ratio * channels, 1)
        self.conv3 = nn.Conv3d(ratio * channels, out_channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        if not self._can_fuse(x):
            return self._run_unfused(x) + x
        x = cast_for_autocast(x)
        if self.conv1.is_depthwise(1) and self.conv1.kernel_size[0] < MIN_FFT_KERNEL:
            kernel = crop_to_reachable_taps(self.conv1.kernel(), x.shape[2:])
            y, statistics, shortcut = apply_spatial_conv(x, kernel, self.conv1.bias, "same")
            return self._run_fused(y, statistics, shortcut)
        y = self.conv1(x)
        return self._run_fused(y, call_op(moments, y.detach(), False), x)

    def _can_fuse(self, x: Tensor) -> bool:
        """Return whether the fused ops apply. They do not after `to_plain`, or if a layer is hooked or replaced."""
        if not isinstance(self.conv1, KernelConv) or type(self.conv1).forward is not KernelConv.forward:
            return False
        norm = self.norm
        if type(norm) is not nn.GroupNorm or norm.num_groups != norm.num_channels or norm.bias is None:
            return False
        if not (_is_pointwise(self.conv2) and _is_pointwise(self.conv3)):
            return False
        return not any(map(_has_hooks, self.children())) and supports_custom_ops(x) and x.shape[0] > 0

    def _run_unfused(self, x: Tensor) -> Tensor:
        return self.conv3(F.gelu(self.conv2(self.norm(self.conv1(x)))))

    def _run_fused(
        self, y: Tensor, moments: Tensor, residual: Tensor, coarse: Tensor | None = None, bias: Tensor | None = None
    ) -> Tensor:
        assert self.conv3.bias is not None
        b2 = self.conv3.bias if bias is None else _CloneGradient.apply(bias) + self.conv3.bias
        norm = self.norm.eps, self.norm.weight, self.norm.bias
        mlp = self.conv2.weight.flatten(1), self.conv2.bias, self.conv3.weight.flatten(1), b2
        return call_op(norm_mlp, y, moments, *norm, *mlp, residual.to(y.dtype), coarse)


class _CloneGradient(torch.autograd.Function):
    """Identity that clones its gradient.

    The terms of a sum share one gradient tensor. After a CUDA graph replay, clipping would scale that tensor twice.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:  # type: ignore[override]
        return grad.clone()


class DownBlock(Block):
    """A block that halves the resolution and doubles the channels."""

    def __init__(self, create_depthwise: DepthwiseFactory, channels: int, ratio: int) -> None:
        super().__init__(create_depthwise(channels, 2, False), channels, 2 * channels, ratio)
        self.res_conv = nn.Conv3d(channels, 2 * channels, 1, stride=2)

    def forward(self, x: Tensor) -> Tensor:
        if not (self._can_fuse(x) and self.conv1.is_depthwise(2) and _is_pointwise(self.res_conv, nn.Conv3d, 2)):
            return self._run_unfused(x) + self.res_conv(x)
        y, statistics, shortcut = apply_spatial_conv(cast_for_autocast(x), self.conv1.kernel(), self.conv1.bias, "down")
        residual = pointwise_conv3d(shortcut, self.res_conv.weight.flatten(1))
        return self._run_fused(y, statistics, residual, bias=self.res_conv.bias)


class UpBlock(Block):
    """A block that doubles the resolution, halves the channels and adds the skip connection."""

    def __init__(self, create_depthwise: DepthwiseFactory, channels: int, ratio: int) -> None:
        super().__init__(create_depthwise(channels, 2, True), channels, channels // 2, ratio)
        self.res_conv = nn.ConvTranspose3d(channels, channels // 2, 1, stride=2)

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:  # type: ignore[override]
        """The transposed convolutions give 2n - 1 voxels per axis. A leading plane of zeros pads them to 2n."""
        can_fuse = self._can_fuse(x) and self.conv1.is_depthwise(2, transposed=True)
        if not (can_fuse and _is_pointwise(self.res_conv, nn.ConvTranspose3d, 2)):
            return F.pad(self._run_unfused(x) + self.res_conv(x), (1, 0) * 3) + skip
        y, statistics, shortcut = apply_spatial_conv(cast_for_autocast(x), self.conv1.kernel(), self.conv1.bias, "up")
        coarse = pointwise_conv3d(shortcut, self.res_conv.weight.flatten(1).T)
        return self._run_fused(y, statistics, skip, coarse, self.res_conv.bias)
