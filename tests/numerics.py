"""Helpers for comparing an implementation with a float64 reference."""

from contextlib import contextmanager

import torch

from wmcg_nnunet.ops.comparison import compare_with_float64
from wmcg_nnunet.ops.dispatch import use_backend

KERNEL_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# Triton's interpreter cannot multiply bf16.
KERNEL_DTYPES = [torch.float16, torch.bfloat16] if torch.cuda.is_available() else [torch.float16]
BACKENDS = [("cpu", torch.float32), ("reference", torch.float32), *(("triton", dtype) for dtype in KERNEL_DTYPES)]
TOLERANCE = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


def get_backend_device(backend):
    return KERNEL_DEVICE if backend == "triton" else "cpu"


def assert_close(actual, expected, tolerance):
    assert actual.shape == expected.shape
    expected = expected.detach().cpu().double()
    assert (actual.detach().cpu().double() - expected).norm() <= tolerance * expected.norm() + 1e-9


@contextmanager
def use_checked_backend(backend):
    """Force `backend`, and fill new tensors with NaN so that an unwritten output fails the comparison."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        with use_backend(backend):
            yield
    finally:
        torch.use_deterministic_algorithms(False)


@contextmanager
def use_threads(count):
    previous_count = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


def assert_same_function(function, reference, inputs, backend, dtype, tolerance=None):
    """Compare the output and all gradients. The volume is cast to `dtype`; weights stay float32, as under autocast."""
    cast_inputs = [
        x.to(get_backend_device(backend), dtype if x.ndim == 5 and i == 0 else x.dtype) for i, x in enumerate(inputs)
    ]
    for actual, expected in compare_with_float64(function, reference, cast_inputs, use_checked_backend(backend)):
        assert_close(actual, expected, tolerance or TOLERANCE[dtype])
