"""Times each depthwise pass, native PyTorch in both memory layouts, and a copy of the input."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from wmcg_nnunet.diagnostics.benchmark.measure import measure_milliseconds
from wmcg_nnunet.diagnostics.benchmark.records import (
    PACKAGE,
    Measurement,
    Timing,
    Workload,
    create_measurement,
    format_shape,
)
from wmcg_nnunet.ops import depthwise
from wmcg_nnunet.ops.dispatch import select_backend, use_backend
from wmcg_nnunet.ops.precision import get_compute_dtype
from wmcg_nnunet.ops.volumes import get_memory_format

CHANNELS = 32
FORMS = {"stride 1": (1, False), "stride 2": (2, False), "transposed": (2, True)}
PASSES = ("forward", "input gradient", "weight gradient")
LAYOUTS = {"contiguous": torch.contiguous_format, "channels-last": torch.channels_last_3d}


def _convert_layout(tensors: tuple[Tensor, ...], layout: torch.memory_format) -> list[Tensor]:
    return [tensor.contiguous(memory_format=layout) for tensor in tensors]


def _make_optimized_passes(tensors: list[Tensor], stride: int, transposed: bool) -> list[Callable]:
    fine, coarse, weight = tensors
    size = weight.shape[-1]
    down = partial(depthwise.conv, fine, weight, stride, size // 2, list(coarse.shape[2:]))
    up = partial(depthwise.conv_transpose, coarse, weight, stride, size // 2, list(fine.shape[2:]))
    weight_gradient = partial(depthwise.weight_grad, fine, coarse, stride, size // 2, size)
    return [up, down, weight_gradient] if transposed else [down, up, weight_gradient]


def _make_native_passes(tensors: list[Tensor], stride: int, transposed: bool) -> list[Callable]:
    fine, coarse, weight = tensors
    weight = weight.to(fine.dtype)
    padding = weight.shape[-1] // 2
    x = coarse if transposed else fine
    grad = fine if transposed else coarse
    output_padding = [(length - 1) % stride * transposed for length in fine.shape[2:]]
    forward = partial(F.conv_transpose3d, output_padding=output_padding) if transposed else F.conv3d
    geometry = [stride] * 3, [padding] * 3, [1] * 3, transposed, output_padding, CHANNELS
    backward = partial(torch.ops.aten.convolution_backward, grad, x, weight, None, *geometry)
    return [
        partial(forward, x, weight, None, stride, padding, groups=CHANNELS),
        partial(backward, [True, False, False]),
        partial(backward, [False, True, False]),
    ]


def measure_depthwise(workload: Workload, timing: Timing) -> Iterator[Measurement]:
    torch.backends.cudnn.benchmark = True
    dtype = get_compute_dtype(timing.device)
    fine = torch.randn(workload.batch_size, CHANNELS, *workload.patch, device=timing.device, dtype=dtype)
    weight = torch.randn(CHANNELS, 1, *(workload.kernel_size,) * 3, device=timing.device)
    part = f"Depthwise k{workload.kernel_size}, {format_shape(fine.shape)}"
    for form, (stride, transposed) in FORMS.items():
        coarse = torch.randn_like(fine[:, :, ::stride, ::stride, ::stride])
        tensors = fine, coarse, weight
        passes = {
            PACKAGE: _make_optimized_passes(_convert_layout(tensors, get_memory_format(fine)), stride, transposed)
        }
        for name, layout in LAYOUTS.items():
            passes[f"PyTorch, {name}"] = _make_native_passes(_convert_layout(tensors, layout), stride, transposed)
        passes["a copy"] = [partial(torch.empty_like(fine).copy_, fine)] * len(PASSES)
        for index, name in enumerate(PASSES):
            times: dict[str, list[float]] = {candidate: [] for candidate in passes}
            # The backend is forced, so that a kernel which is slower than native PyTorch shows here.
            with use_backend(select_backend(timing.device, dtype)[0]):
                for candidate in list(passes) * timing.repeat_count:
                    times[candidate].append(measure_milliseconds(passes[candidate][index], timing))
            for candidate, values in times.items():
                yield create_measurement(part, f"{form}, {name}", "ms", candidate, *values)
