"""Definition of custom ops, and calls that spare a prediction the import of `torch._dynamo`.

A custom op imports that package on its first call, which takes about as long as importing PyTorch.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.library import CustomOpDef

_implementations: dict[CustomOpDef, Callable] = {}


def define_op(name: str) -> Callable[[Callable], CustomOpDef]:
    """Return a decorator like `torch.library.custom_op` for an op that mutates no argument, for use with `call_op`."""

    def register_function(function: Callable) -> CustomOpDef:
        op = torch.library.custom_op(name, mutates_args=())(function)
        _implementations[op] = function
        return op

    return register_function


def call_op(op: CustomOpDef, *args: Any) -> Any:
    """Return `op(*args)`. If neither autograd nor a tracer can observe the call, call the implementation instead."""
    # Compilation, export and dispatch modes all import `torch._dynamo`.
    if torch.compiler.is_compiling() or "torch._dynamo" in sys.modules or torch.jit.is_tracing():
        return op(*args)
    return _implementations[op](*args) if torch.is_inference_mode_enabled() else op(*args)
