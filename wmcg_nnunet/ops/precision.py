"""Selection of the floating-point type that a network computes in."""

from contextlib import AbstractContextManager, nullcontext
from typing import Literal

import torch
from torch import Tensor

Precision = Literal["auto", "bf16", "fp16", "fp32"]
DTYPES: dict[Precision, torch.dtype] = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def resolve_precision(device: torch.device, requested: Precision = "auto") -> Precision:
    """Return `requested` if `device` supports it. A GPU without bf16 uses fp16, and a CPU always uses fp32."""
    if device.type != "cuda":
        return "fp32"
    if requested in ("fp16", "fp32"):
        return requested
    return "bf16" if torch.cuda.get_device_capability(device) >= (8, 0) else "fp16"


def get_compute_dtype(device: torch.device, requested: Precision = "auto") -> torch.dtype:
    return DTYPES[resolve_precision(device, requested)]


def autocast(device: torch.device, dtype: torch.dtype) -> AbstractContextManager:
    """Return an autocast context for `dtype`. It overrides an enclosing one, such as nnU-Net's fp16 autocast."""
    if not torch.amp.is_autocast_available(device.type):
        return nullcontext()
    if dtype == torch.float32:
        return torch.autocast(device.type, enabled=False)
    # CUDA graphs cannot be captured with the cache on.
    return torch.autocast(device.type, dtype, cache_enabled=False)


def cast_for_autocast(x: Tensor) -> Tensor:
    """Cast `x` as autocast would for a convolution. Autocast does not cast the inputs of custom ops."""
    if torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64:
        return x.to(torch.get_autocast_dtype(x.device.type))
    return x
