"""Selection of each operation's backend: Triton kernels, CPU kernels or the native PyTorch reference."""

import logging
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any, Literal

import torch
from torch import Tensor
from torch.autograd import forward_ad

from wmcg_nnunet.errors import InputError
from wmcg_nnunet.ops.triton_startup import require_triton
from wmcg_nnunet.ops.validation import validate_kernel

Backend = Literal["triton", "cpu", "reference"]
KERNELS_VARIABLE = "WMCG_KERNELS"

logger = logging.getLogger("wmcg_nnunet")
call_counts: Counter[str] = Counter()  # the number of calls per backend
_forced_backend: Backend | None = None
_validation_results: dict[tuple, bool] = {}


@contextmanager
def use_backend(backend: Backend) -> Iterator[None]:
    """Force all operations in all threads to use `backend`, without validation. For tests and benchmarks."""
    global _forced_backend
    previous = _forced_backend
    _forced_backend = backend
    try:
        yield
    finally:
        _forced_backend = previous


@cache
def report_fallback(subject: str, reason: str, level: int = logging.WARNING) -> None:
    """Log that `subject` uses the reference backend, once per distinct message."""
    logger.log(level, "wmcg: %s falls back to native PyTorch: %s", subject, reason)


def describe_calls(counts: Counter[str]) -> str:
    return f"{counts.total() - counts['reference']} of {counts.total()} calls use our kernels"


def supports_custom_ops(x: Tensor) -> bool:
    """Return whether the custom ops can take `x`.

    They support neither `torch.func` transforms nor forward-mode differentiation, whose derivatives would be zero.
    """
    # PyTorch has no public query for either mode.
    is_transformed = torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
    return x.is_floating_point() and x.device.type in ("cpu", "cuda") and not is_transformed


def select_backend(device: torch.device, dtype: torch.dtype) -> tuple[Backend, str]:
    """Return the backend for tensors of this `device` and `dtype`, and the reason for the choice.

    Raises:
        InputError: If `WMCG_KERNELS` has an invalid value, or Triton is needed and cannot start.
    """
    setting = os.environ.get(KERNELS_VARIABLE, "").strip().lower()
    if setting not in ("", "auto", "stock"):
        raise InputError(
            f"{KERNELS_VARIABLE} is {os.environ[KERNELS_VARIABLE]!r}. "
            "Set it to 'stock', or unset it to use the optimized kernels."
        )
    if setting == "stock":
        return "reference", f"{KERNELS_VARIABLE} is 'stock'"
    return _select_fastest_backend(device, dtype)


@cache
def _select_fastest_backend(device: torch.device, dtype: torch.dtype) -> tuple[Backend, str]:
    if device.type == "cpu":
        if dtype == torch.float64:
            return "reference", "the CPU kernels do not support float64"
        return "cpu", "Numba kernels and chunked matrix products in channels-last memory"
    if device.type != "cuda" or torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return "reference", "the kernels need an NVIDIA GPU of compute capability 8.0 or later"
    if dtype not in (torch.float16, torch.bfloat16):
        return "reference", "the kernels need bf16 or fp16; enable autocast"
    require_triton(device)
    return "triton", "tensor-core kernels, validated and timed against native PyTorch at each new shape"


@dataclass(frozen=True)
class Operation:
    """A package whose modules `reference`, `cpu` and `triton` define functions of the same names and signatures."""

    title: str
    package: str
    has_cpu_kernels: bool = True

    def get_module(self, backend: Backend) -> ModuleType:
        if backend == "cpu" and not self.has_cpu_kernels:
            backend = "reference"
        return _import_backend(f"{self.package}.{backend}")

    def run(self, function: str, x: Tensor, *args: Any, unsupported_reason: str = "") -> Any:
        """Call `function` on the best backend. A non-empty `unsupported_reason` excludes the Triton kernels."""
        backend, reason = (_forced_backend, "") if _forced_backend else select_backend(x.device, x.dtype)
        if backend == "reference" and reason and not reason.startswith(KERNELS_VARIABLE):
            report_fallback("the network", reason)
        if backend == "triton" and unsupported_reason:
            backend = "reference"
            report_fallback(self.title, unsupported_reason)
        with torch.autocast(x.device.type, enabled=False), torch.cuda.device_of(x):
            if backend == "triton" and not _forced_backend and not self._should_use_triton(function, x, *args):
                backend = "reference"
            call_counts[backend] += 1
            return getattr(self.get_module(backend), function)(x, *args)

    def _should_use_triton(self, function: str, *args: Any) -> bool:
        key = (
            self.title,
            function,
            *(
                (argument.shape, argument.dtype, argument.device) if isinstance(argument, Tensor) else argument
                for argument in args
            ),
        )
        if key not in _validation_results:
            kernel = getattr(self.get_module("triton"), function)
            reference = getattr(self.get_module("reference"), function)
            if fallback_reason := validate_kernel(kernel, reference, args):
                report_fallback(f"{self.title} ({function}, {tuple(args[0].shape)})", *fallback_reason)
            _validation_results[key] = fallback_reason is None
        return _validation_results[key]


@cache
def _import_backend(name: str) -> ModuleType:
    return import_module(name)
