"""Comparison of an op's results with those of a reference implementation."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

# The relative error per term that rounding explains. One bf16 rounding adds 0.17%, and a block rounds about 12 times.
TOLERANCE = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 3e-3, torch.bfloat16: 1.5e-2}
ELEMENT_FACTOR = 10  # the largest error among a billion elements may be this many times the tolerance
MIN_CHANNEL_VALUES = 256  # the error of a smaller channel is too noisy to test separately
MIN_STABLE_VALUES = 16  # fewer values may all be small by chance, which inflates their relative error
CHUNK_VALUES = 2**24


def compute_relative_error(result: Tensor, expected: Tensor) -> float:
    """Return the L2 norm of `result - expected` divided by that of `expected`."""
    dtype = torch.promote_types(expected.dtype, torch.float32)
    error_norm = float(torch.linalg.vector_norm(result - expected, dtype=dtype))
    expected_norm = float(torch.linalg.vector_norm(expected, dtype=dtype))
    return error_norm / max(expected_norm, 1e-300)


def _view_terms(tensor: Tensor) -> Tensor:
    """Return a view whose first axis indexes the terms that may differ in scale: channels, or stacked sums."""
    if tensor.ndim == 5 and tensor[:, 0].numel() >= MIN_CHANNEL_VALUES:
        return tensor.transpose(0, 1)
    return tensor if tensor.ndim == 3 else tensor[None]


def compute_max_error(result: Tensor, expected: Tensor) -> float:
    """Return the largest relative error of any term, or of any element divided by `ELEMENT_FACTOR`.

    The result is NaN if a value is not finite, and infinite if the shapes differ.
    """
    if result.shape != expected.shape:
        return float("inf")
    dtype = torch.promote_types(expected.dtype, torch.float32)
    errors = []
    chunk_size = max(1, CHUNK_VALUES // _view_terms(expected)[0].numel())
    for chunks in zip(_view_terms(result).split(chunk_size), _view_terms(expected).split(chunk_size), strict=True):
        values, targets = (chunk.detach().to(expected.device, dtype).reshape(len(chunk), -1) for chunk in chunks)
        difference = (values - targets).abs_()
        rms = targets.square().mean(1, keepdim=True).sqrt().clamp_min(1e-30)
        noise_factor = max(1, MIN_STABLE_VALUES / targets.shape[1]) ** 0.5
        errors.append((difference.square().mean(1, keepdim=True).sqrt() / rms).max() / noise_factor)
        errors.append((difference / (targets.abs() + rms)).max() / ELEMENT_FACTOR)
    return float(torch.stack(errors).max())


def compare_with_float64(
    function: Callable[..., Tensor],
    reference: Callable[..., Tensor],
    inputs: Sequence[Tensor],
    context: AbstractContextManager | None = None,
) -> list[tuple[Tensor, Tensor]]:
    """Return (actual, expected) pairs for the output and for the gradient of each input.

    `function` runs within `context`, and `reference` runs on the CPU in float64.
    """
    inputs = [x.detach().requires_grad_() for x in inputs]
    float64_inputs = [x.detach().cpu().double().requires_grad_() for x in inputs]
    with context or nullcontext():
        result = function(*inputs)
        grad = torch.randn(result.shape).to(result)
        results = result, *torch.autograd.grad(result, inputs, grad)
    expected = reference(*float64_inputs)
    expected_results = expected, *torch.autograd.grad(expected, float64_inputs, grad.to(expected))
    return [(actual.detach().cpu(), target.detach()) for actual, target in zip(results, expected_results, strict=True)]
