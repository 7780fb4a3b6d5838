"""Compilation of Numba kernels, and their execution on as many threads as PyTorch uses."""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numba
import numpy as np
import torch
from numba.core.caching import FunctionCache

from wmcg_nnunet.ops.numba_support.vectors import CACHE_LINE_VALUES

# Without OpenMP, Numba's thread pool aborts the process if two threads use it concurrently.
_pool_lock = threading.Lock()


class FaultTolerantCache(FunctionCache):
    """A cache in which a corrupt or unwritable file causes a recompilation instead of an error."""

    def load_overload(self, *arguments: Any) -> Any:
        try:
            return super().load_overload(*arguments)
        except Exception:  # unpickling can raise anything
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, *arguments: Any) -> None:
        with suppress(Exception):
            super().save_overload(*arguments)


def jit_kernel(parallel: bool = False) -> Callable[[Callable], Any]:
    """Return a decorator that compiles a function on its first call, and caches the machine code on disk."""

    def compile_on_first_call(function: Callable) -> Any:
        compiled = numba.njit(function, parallel=parallel, nogil=True, error_model="numpy", fastmath={"contract"})
        with suppress(RuntimeError):  # no cache directory is writable, as in some containers
            compiled._cache = FaultTolerantCache(function)
        return compiled

    return compile_on_first_call


def jit_helper(function: Callable) -> Any:
    """Compile a function that is inlined into kernels. It must not allocate, because it counts no array references."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "forceinline": True, "_nrt": False}
    return numba.njit(function, error_model="numpy", fastmath={"contract"}, **options)


def allocate_workspace(row_count: int, value_count: int) -> np.ndarray:
    """Return uninitialized float32 rows of at least `value_count` values, each of which starts a cache line."""
    return torch.empty(
        row_count, value_count + -value_count % CACHE_LINE_VALUES, dtype=torch.float32, device="cpu"
    ).numpy()


def require_sizes(sizes: Sequence[int], expected: Sequence[int]) -> None:
    """Raise `RuntimeError` unless `sizes` equals `expected`. The kernels have no bounds checks."""
    if tuple(sizes) != tuple(expected):
        raise RuntimeError(f"Expected operands of sizes {tuple(expected)}, got {tuple(sizes)}")


def get_worker_count() -> int:
    return min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)  # type: ignore[attr-defined]


def run_partitions(kernel: Callable, parallel_kernel: Callable, worker_count: int, *args: Any) -> None:
    """Run `kernel(worker, worker_count, *args)` for each worker, through `parallel_kernel(worker_count, *args)`."""
    if worker_count == 1:
        # Forked data workers take this path too: they must not use their parent's thread pool.
        kernel(0, 1, *args)
        return
    with _pool_lock:
        thread_count = torch.get_num_threads()
        numba.set_num_threads(worker_count)
        # PyTorch and Numba share one OpenMP runtime, whose thread count Numba resets when it starts.
        if torch.get_num_threads() != thread_count:
            torch.set_num_threads(thread_count)
        parallel_kernel(worker_count, *args)


def get_mask_flags(mask: torch.Tensor | None) -> np.ndarray:
    """Return `mask` as a float32 array. An empty array means no mask, so one compiled kernel handles both cases."""
    return np.empty(0, np.float32) if mask is None else mask.float().numpy()
