"""Attributes a training step's time to kernels, by operation and input shape."""

from collections import Counter
from collections.abc import Callable
from typing import cast

import torch
from torch.autograd.profiler_util import FunctionEvent
from torch.profiler import profile

from wmcg_nnunet.diagnostics.benchmark.records import format_shape

MAX_NAME_LENGTH = 48


def _describe_operation(event: FunctionEvent) -> str:
    """Name the enclosing `wmcg` op, or else the event's own op, with the shape of its first input."""
    operation: FunctionEvent | None = event
    while operation is not None and not operation.name.startswith("wmcg::"):
        operation = operation.cpu_parent
    operation = operation or event
    shape = cast(list[int], operation.input_shapes[0]) if operation.input_shapes else []
    return f"{operation.name} {format_shape(shape)}".strip()


def measure_kernel_times(step: Callable[[], object], device: torch.device) -> dict[str, float]:
    """Return the milliseconds of each kernel (on a CPU, each op) in one call of `step`, the largest first."""
    with profile(record_shapes=True) as profiler:
        step()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
    microseconds: Counter[str] = Counter()
    call_counts: Counter[str] = Counter()
    for event in profiler.events() or ():
        durations = [(kernel.name[:MAX_NAME_LENGTH], kernel.duration) for kernel in event.kernels]
        if device.type == "cpu":
            durations = [(event.name, event.self_cpu_time_total)]
        for name, duration in durations:
            key = f"{_describe_operation(event)}: {name}"
            microseconds[key] += duration
            call_counts[key] += 1
    return {f"{key}, {call_counts[key]} calls": total / 1000 for key, total in microseconds.most_common() if total > 0}
