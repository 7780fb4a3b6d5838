"""Validation of a Triton kernel against native PyTorch, which runs once for each new shape."""

import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from wmcg_nnunet.ops.comparison import TOLERANCE, compute_max_error

# The reference must be faster by these margins: the timings include launch overhead, which a CUDA graph removes.
REFERENCE_MARGIN = 1.2
REFERENCE_MARGIN_MS = 0.1


class FallbackReason(NamedTuple):
    reason: str
    level: int  # a level of the logging module


def _create_probe(argument: Any, generator: torch.Generator) -> Any:
    """Return a random operand like `argument`. Real ones can hide an error: they may be zero, infinite or skewed."""
    if not isinstance(argument, Tensor) or not argument.is_floating_point():
        return argument
    if argument.ndim == 1 and argument.element_size() == 2:  # a mask of voxels
        return argument
    probe = torch.empty_like(argument).normal_(generator=generator)
    if argument.dtype == torch.float64:  # a norm's moments
        return torch.stack([probe[0] / 2, probe[0].square() / 4 + 1])
    return probe / argument.shape[1] ** 0.5 if argument.ndim == 2 else probe


def _list_outputs(outputs: Tensor | Sequence[Tensor]) -> list[Tensor]:
    return [outputs] if isinstance(outputs, Tensor) else list(outputs)


def validate_kernel(
    kernel: Callable[..., Any], reference: Callable[..., Any], arguments: tuple
) -> FallbackReason | None:
    """Return why `kernel` must not replace `reference` at these shapes, or None if it is correct and not slower."""
    generator = torch.Generator(arguments[0].device).manual_seed(0)
    probes = [_create_probe(argument, generator) for argument in arguments]
    expected = _list_outputs(reference(*probes))
    try:
        results = _list_outputs(kernel(*probes))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton itself works, so the cause is this kernel, such as its shared memory size
        return FallbackReason(f"the kernel did not start ({type(error).__name__}: {error})", logging.WARNING)
    errors = [compute_max_error(*pair) for pair in zip(results, expected, strict=True)]
    if not all(error <= TOLERANCE[arguments[0].dtype] for error in errors):
        reason = f"the kernel's result differs (errors {errors}); please report this with `wmcg doctor`'s output"
        return FallbackReason(reason, logging.WARNING)
    del results, expected
    reference_ms = measure_gpu_milliseconds(lambda: reference(*probes))
    kernel_ms = measure_gpu_milliseconds(lambda: kernel(*probes))
    if reference_ms * REFERENCE_MARGIN + REFERENCE_MARGIN_MS < kernel_ms:
        return FallbackReason("native PyTorch is faster at this shape", logging.INFO)
    return None


def measure_gpu_milliseconds(function: Callable[[], Any]) -> float:
    from triton.testing import do_bench

    return do_bench(function, warmup=1, rep=5, return_mode="min")
