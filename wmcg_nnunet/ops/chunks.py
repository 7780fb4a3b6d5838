"""Iteration over a volume in chunks that fit in a CPU's cache, or that need little GPU memory."""

from collections.abc import Iterator
from itertools import product

from torch import Tensor

CPU_VALUES = 2**19
GPU_VALUES = 2**25
MIN_VOXELS = 512  # below this, reading the weights costs more than the cache saves


def view_voxel_rows(volume: Tensor) -> Tensor:
    """Return a (batch, voxels, channels) view of a volume in either memory layout."""
    return volume.flatten(2).transpose(1, 2)


def iterate_chunks(volume: Tensor, values_per_voxel: int) -> Iterator[tuple[int, slice]]:
    """Yield indices into `view_voxel_rows(volume)`: a sample index and a slice of its voxels."""
    value_count = CPU_VALUES if volume.device.type == "cpu" else GPU_VALUES
    chunk_size = max(MIN_VOXELS, value_count // values_per_voxel)
    slices = [slice(start, start + chunk_size) for start in range(0, volume.shape[2:].numel(), chunk_size)]
    return product(range(len(volume)), slices)
