"""A pool of large host buffers for reuse across steps. The C allocator would unmap them after every use."""

import weakref

import numpy as np
import psutil

CACHE_LINE = 64
MAX_IDLE_BYTES = min(psutil.virtual_memory().total // 8, 8 * 2**30)

# Oldest first. A finalizer can add a block from any thread, even during `allocate_buffer`, so every access is a single
# atomic dict operation.
_free_blocks: dict[int, np.ndarray] = {}


def _release_buffer(block: np.ndarray) -> None:
    _free_blocks[id(block)] = block
    snapshot = _free_blocks.copy()
    excess_bytes = sum(map(len, snapshot.values())) - MAX_IDLE_BYTES
    for key, oldest in snapshot.items():
        if excess_bytes > 0:
            _free_blocks.pop(key, None)
            excess_bytes -= len(oldest)


def allocate_buffer(size: int) -> np.ndarray:
    """Return `size` uninitialized, cache-aligned bytes. They go back to the pool when the array is collected."""
    for key, block in reversed(_free_blocks.copy().items()):
        if len(block) == size + CACHE_LINE and _free_blocks.pop(key, None) is not None:
            break
    else:
        block = np.empty(size + CACHE_LINE, np.uint8)  # NumPy asks Linux for huge pages, and torch does not
    start = -block.ctypes.data % CACHE_LINE
    buffer = block[start : start + size]
    weakref.finalize(buffer, _release_buffer, block).atexit = False
    return buffer


def release_memory() -> None:
    """Return the cached host buffers to the operating system, as `torch.cuda.empty_cache` does for a GPU.

    The CPU kernels keep freed buffers of 4 MiB or more for reuse, up to an eighth of the machine's memory and at most
    8 GiB. Call this function in a long-running process after training or prediction. Live tensors are not affected.
    """
    _free_blocks.clear()
