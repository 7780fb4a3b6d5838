"""Base classes of the convolutions: a subclass provides the kernel, and the fastest applicable op applies it."""

import logging
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wmcg_nnunet.errors import InputError
from wmcg_nnunet.ops.depthwise import depthwise_conv3d, depthwise_conv_transpose3d
from wmcg_nnunet.ops.depthwise.forms import dilated_depthwise_conv3d, same_size_depthwise_conv3d
from wmcg_nnunet.ops.dispatch import report_fallback, supports_custom_ops
from wmcg_nnunet.ops.pointwise import pointwise_conv3d

# PyTorch has no public base class of its convolutions.
ConvNd = nn.modules.conv._ConvNd

CONV_ARGUMENTS = (
    "in_channels",
    "out_channels",
    "kernel_size",
    "stride",
    "padding",
    "dilation",
    "groups",
    "padding_mode",
)


class KernelConv(ConvNd):
    """A 3D convolution with the attributes of `nn.Conv3d`. Subclasses override `kernel`."""

    def kernel(self) -> Tensor:
        """Return the kernel, with the shape of the equivalent PyTorch layer's `weight`."""
        return self.weight

    def forward(self, x: Tensor, output_size: list[int] | None = None) -> Tensor:
        if x.ndim == 4:
            return self.forward(x[None], output_size and list(output_size)[-3:])[0]
        if x.ndim != 5 or x.shape[1] != self.in_channels:
            raise RuntimeError(f"Expected input of shape (batch, {self.in_channels}, D, H, W), got {tuple(x.shape)}")
        output_padding = list(self.output_padding)
        if output_size is not None:
            output_padding = self._compute_output_padding(x, output_size)
        kernel = self.kernel()
        stride = self.stride[0]
        if not supports_custom_ops(x):
            return self._run_native_conv(x, kernel, output_padding)
        if self._is_pointwise():
            return pointwise_conv3d(x, kernel.flatten(1), self.bias)
        if not self._is_supported_depthwise() or len(set(output_padding)) > 1 or output_padding[0] >= stride:
            if not torch.compiler.is_compiling():
                reason = "the optimized ops need a depthwise layer with stride 1 or 2 and 'same' zero padding"
                report_fallback(type(self).__name__, reason, logging.INFO)
            return self._run_native_conv(x, kernel, output_padding)
        if self.transposed:
            y = depthwise_conv_transpose3d(x, kernel, stride, output_padding[0])
        elif self.dilation[0] > 1:
            y = dilated_depthwise_conv3d(x, kernel, self.dilation[0])
        elif stride == 1:
            y = same_size_depthwise_conv3d(x, kernel)
        else:
            y = depthwise_conv3d(x, kernel, stride)
        return y if self.bias is None else y + self.bias.to(y.dtype).view(-1, 1, 1, 1)

    def is_depthwise(self, stride: int, transposed: bool = False) -> bool:
        """Return whether this is an undilated depthwise layer with `stride` that a fused MedNeXt block supports."""
        geometry = self.stride, self.transposed, self.dilation, tuple(self.output_padding)
        return self._is_supported_depthwise() and geometry == ((stride,) * 3, transposed, (1, 1, 1), (0, 0, 0))

    def _has_same_padding(self) -> bool:
        same_padding = tuple(k // 2 * d for k, d in zip(self.kernel_size, self.dilation, strict=True))
        return self.padding in ("same", same_padding) and self.padding_mode == "zeros"

    def _is_pointwise(self) -> bool:
        is_dense = self.groups == 1 and not self.transposed
        return is_dense and self.kernel_size == self.stride == (1, 1, 1) and self._has_same_padding()

    def _is_supported_depthwise(self) -> bool:
        size = self.kernel_size[0]
        is_odd_cubic = self.kernel_size == (size,) * 3 and size % 2 == 1 and size > 1
        is_depthwise = self.groups == self.in_channels == self.out_channels
        is_dilated = self.dilation == self.dilation[:1] * 3 and self.stride == (1, 1, 1) and not self.transposed
        is_undilated = self.dilation == (1, 1, 1) and self.stride in ((1, 1, 1), (2, 2, 2))
        return is_depthwise and is_odd_cubic and (is_dilated or is_undilated) and self._has_same_padding()

    def _compute_output_padding(self, x: Tensor, output_size: list[int]) -> list[int]:
        """Return the output padding with which a transposed convolution of `x` has the spatial size `output_size`."""
        if len(output_size) not in (3, 5):
            raise ValueError(f"output_size must have 3 or 5 elements, got {output_size}")
        output_padding = []
        for axis, length in enumerate(output_size[-3:]):
            extent = self.dilation[axis] * (self.kernel_size[axis] - 1) + 1
            min_length = (x.shape[2 + axis] - 1) * self.stride[axis] - 2 * int(self.padding[axis]) + extent
            max_length = min_length + self.stride[axis] - 1
            if not min_length <= length <= max_length:
                raise ValueError(f"output_size must be from {min_length} to {max_length} on axis {axis}, got {length}")
            output_padding.append(length - min_length)
        return output_padding

    def _list_padding_widths(self) -> list[int]:
        """Return the layer's padding in the format of `F.pad`: before and after each axis, last axis first."""
        widths = []
        for axis in (2, 1, 0):
            if isinstance(self.padding, str):
                total = self.dilation[axis] * (self.kernel_size[axis] - 1) if self.padding == "same" else 0
            else:
                total = 2 * self.padding[axis]
            widths += [total // 2, total - total // 2]
        return widths

    def _run_native_conv(self, x: Tensor, kernel: Tensor, output_padding: list[int]) -> Tensor:
        padding = self.padding
        if self.transposed:
            assert not isinstance(padding, str)
            return F.conv_transpose3d(
                x, kernel, self.bias, self.stride, padding, output_padding, self.groups, self.dilation
            )
        if self.padding_mode != "zeros":
            x = F.pad(x, self._list_padding_widths(), self.padding_mode)
            padding = (0, 0, 0)
        return F.conv3d(x, kernel, self.bias, self.stride, padding, self.dilation, self.groups)


class ComputedConv(KernelConv):
    """A convolution whose subclass defines `weight` and computes the kernel from it. It takes PyTorch's arguments."""

    native_class: ClassVar[type[nn.Conv3d | nn.ConvTranspose3d]] = nn.Conv3d

    def __init__(
        self, *args: Any, device: torch.types.Device = None, dtype: torch.dtype | None = None, **kwargs: Any
    ) -> None:
        # The native layer validates and normalizes the arguments. On the meta device it allocates no memory.
        native_layer = self.native_class(*args, **kwargs, device="meta", dtype=dtype)  # type: ignore[misc]
        size = native_layer.kernel_size[0]
        if native_layer.kernel_size != (size,) * 3 or size % 2 == 0:
            raise InputError(
                f"kernel_size must be odd and the same on all axes, such as 5, got {native_layer.kernel_size}."
            )
        self.__dict__.update(native_layer.__dict__)
        self.kernel_shape = tuple(native_layer.weight.shape)
        self.weight = nn.Parameter(torch.empty(0, device=device, dtype=dtype))
        if self.bias is not None:
            self.bias = nn.Parameter(self.weight.new_empty(self.out_channels))


def get_conv_arguments(layer: ConvNd) -> dict[str, Any]:
    """Return the constructor arguments of a PyTorch convolution with the geometry, device and dtype of `layer`."""
    names = (*CONV_ARGUMENTS, "output_padding") if layer.transposed else CONV_ARGUMENTS
    other_arguments = {"bias": layer.bias is not None, "device": layer.weight.device, "dtype": layer.weight.dtype}
    return {name: getattr(layer, name) for name in names} | other_arguments
