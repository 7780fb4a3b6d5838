"""Dilated and very large depthwise convolutions, which the custom ops do not support directly."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from wmcg_nnunet.ops.depthwise import depthwise_conv3d
from wmcg_nnunet.ops.precision import cast_for_autocast

MIN_FFT_KERNEL = 9


def _get_fft_length(minimum: int) -> int:
    """Return a length of at least `minimum` with small prime factors. SciPy's version would break a compiled graph."""
    return min(
        length for odd in (1, 3, 5, 7, 9, 15, 25, 27) for power in range(16) if (length := odd << power) >= minimum
    )


def dilated_depthwise_conv3d(x: Tensor, weight: Tensor, dilation: int) -> Tensor:
    """Split `x` into the `dilation ** 3` subgrids of step `dilation`, and convolve them as a batch, undilated."""
    batch, channels, *size = x.shape
    x = F.pad(x, [side for n in size[::-1] for side in (0, -n % dilation)])
    d, h, w = (n // dilation for n in x.shape[2:])
    subgrids = x.movedim(1, -1).reshape(batch, d, dilation, h, dilation, w, dilation, channels)
    subgrids = subgrids.permute(0, 2, 4, 6, 1, 3, 5, 7).reshape(-1, d, h, w, channels).movedim(-1, 1)
    y = same_size_depthwise_conv3d(subgrids, weight).movedim(1, -1).unflatten(0, (batch, dilation, dilation, dilation))
    y = y.permute(0, 4, 1, 5, 2, 6, 3, 7).reshape(batch, *x.shape[2:], channels).movedim(-1, 1)
    return y[:, :, : size[0], : size[1], : size[2]]


def crop_to_reachable_taps(weight: Tensor, size: Sequence[int]) -> Tensor:
    """Remove the outer taps of `weight` that touch only the padding of a volume of `size`."""
    radius = weight.shape[-1] // 2
    reachable_radius = max(*size, 2) - 1
    taps = slice(radius - reachable_radius, radius + reachable_radius + 1)
    return weight[:, :, taps, taps, taps] if reachable_radius < radius else weight


def same_size_depthwise_conv3d(x: Tensor, weight: Tensor) -> Tensor:
    """Convolve with stride 1 and "same" padding. Kernels of size `MIN_FFT_KERNEL` or more use the FFT."""
    weight = crop_to_reachable_taps(weight, x.shape[2:])
    size = x.shape[2:]
    radius = weight.shape[-1] // 2
    if weight.shape[-1] < MIN_FFT_KERNEL:
        return depthwise_conv3d(x, weight)
    dtype = torch.promote_types(x.dtype, torch.float32)
    # With this padding, the circular wraparound affects only voxels that are cropped afterward.
    fft_size = [_get_fft_length(max(n + radius, 2 * radius + 1)) for n in size]
    spectrum = weight[:, 0].flip(1, 2, 3).to(dtype)
    # Transform one axis at a time, so that the first transforms skip the kernel's zero padding.
    spectrum = torch.fft.rfft(spectrum, fft_size[2])
    spectrum = torch.fft.fft(spectrum, fft_size[1], 2)
    spectrum = torch.fft.fft(spectrum, fft_size[0], 1)
    y = torch.fft.irfftn(torch.fft.rfftn(x.to(dtype).contiguous(), fft_size) * spectrum, fft_size)
    return y[..., *(slice(radius, radius + n) for n in size)].to(cast_for_autocast(x[:0]).dtype)
