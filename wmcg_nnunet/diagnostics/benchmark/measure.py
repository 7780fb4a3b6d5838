"""Measures time and peak memory."""

import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median

import psutil
import torch
from torch.utils.benchmark import Timer

from wmcg_nnunet.diagnostics.benchmark.records import Timing

MIN_RUN_SECONDS = 1e-6  # `blocked_autorange` takes no sample at 0


def measure_seconds(function: Callable[[], object]) -> float:
    """Return the wall time of one call."""
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def measure_milliseconds(function: Callable[[], object], timing: Timing) -> float:
    """Return the median time of a call in one repeat. The first call only sets the block size, so it is a warm-up."""
    timer = Timer("function()", globals={"function": function}, num_threads=torch.get_num_threads())
    seconds = max(MIN_RUN_SECONDS, timing.seconds / timing.repeat_count)
    return 1000 * timer.blocked_autorange(min_run_time=seconds).median


def iterate_milliseconds(function: Callable[[], object], timing: Timing) -> Iterator[float]:
    """Yield the median time of a call in each repeat. For long calls: only the first repeat has a warm-up."""
    function()
    for _ in range(timing.repeat_count):
        durations = [measure_seconds(function)]
        while sum(durations) < timing.seconds / timing.repeat_count:
            durations.append(measure_seconds(function))
        yield 1000 * median(durations)


def track_peak_memory(device: torch.device) -> Callable[[], float]:
    """Return a function that gives the peak growth in GB since this call.

    It counts PyTorch's reserved memory on a GPU, and the resident set size on a CPU.
    """
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
        reserved = torch.cuda.memory_reserved(device)
        return lambda: (torch.cuda.max_memory_reserved(device) - reserved) / 1e9
    resident = psutil.Process().memory_info().rss
    if sys.platform != "linux":
        import resource

        return lambda: (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - resident) / 1e9
    # On Linux, ru_maxrss starts at the parent's peak, whereas VmHWM can be reset.
    Path("/proc/self/clear_refs").write_text("5")
    status = Path("/proc/self/status")
    return lambda: (1024 * int(status.read_text().partition("VmHWM:")[2].split()[0]) - resident) / 1e9
