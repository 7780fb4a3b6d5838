"""Sampling of the transformed modes on the kernel grid, and their orthonormalization."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from itertools import chain, islice

import numpy as np
import psutil

from wmcg_nnunet.bases.harmonics import compute_real_harmonics
from wmcg_nnunet.bases.radial import SHELLS
from wmcg_nnunet.errors import InputError

MIN_NORM = 1e-10
MIN_RESIDUAL = 1e-4
MAX_THREADS = 8
WORKSPACE_BYTES = 8 * 2**20


def get_grid_offsets(kernel_size: int) -> np.ndarray:
    """Return the offsets of the taps from the kernel center, of shape (kernel_size ** 3, 3)."""
    return np.indices((kernel_size,) * 3).reshape(3, -1).T - kernel_size // 2


def require_memory(sizes: list[tuple[int, int, int]]) -> None:
    """Raise `InputError` if bases of these (pair_count, num_bases, kernel_size) need over half of the free memory."""
    required_bytes = sum(4 * pair_count * num_bases * size**3 for pair_count, num_bases, size in sizes)
    free_bytes = psutil.virtual_memory().available
    if required_bytes > free_bytes / 2:
        raise InputError(
            f"The bases would take {required_bytes / 1e9:,.1f} GB, and the limit is half of the "
            f"{free_bytes / 1e9:.1f} GB of free memory. Every channel pair holds num_bases filters: "
            "use more groups, fewer bases or a smaller kernel."
        )


def sample_bases(matrices: np.ndarray, kernel_size: int, num_bases: int, basis: str = "sfb") -> np.ndarray:
    """Return orthonormal float32 filters (pair_count, num_bases, k, k, k) for `matrices`, before the circular shift."""
    tap_count = kernel_size**3
    filters = np.empty((len(matrices), num_bases, tap_count), np.float32)
    chunk_size = max(1, WORKSPACE_BYTES // (8 * num_bases * tap_count))

    def fill_chunk(start: int) -> None:
        points = get_grid_offsets(kernel_size) @ np.linalg.inv(matrices[start : start + chunk_size]).swapaxes(1, 2)
        # Unit impulses complete the basis. A window can hold fewer taps than `num_bases`, so the nearest come first.
        distances = np.linalg.norm(points, axis=-1).round(9) if basis == "windowed" else np.zeros(points.shape[:-1])
        impulses = (np.arange(tap_count) == tap[:, None] for tap in distances.argsort(kind="stable").T)
        candidates = chain(islice(_iterate_modes(points, kernel_size, basis), 2 * tap_count), impulses)
        filters[start : start + chunk_size] = _orthonormalize(candidates, (len(points), num_bases, tap_count))

    with ThreadPoolExecutor(min(MAX_THREADS, os.cpu_count() or 1)) as pool:
        list(pool.map(fill_chunk, range(0, len(matrices), chunk_size)))
    return filters.reshape(-1, num_bases, *(kernel_size,) * 3)


def _iterate_modes(points: np.ndarray, kernel_size: int, basis: str) -> Iterator[np.ndarray]:
    harmonics = cache(partial(compute_real_harmonics, points=points))
    for degree, profile in SHELLS[basis](np.linalg.norm(points, axis=-1), kernel_size):
        yield from profile * harmonics(degree)


def _orthonormalize(candidates: Iterator[np.ndarray], shape: tuple[int, int, int]) -> np.ndarray:
    """Run Gram-Schmidt on all pairs at once. It skips dependent candidates, whose rounding noise QR would keep."""
    pair_count, num_bases, _ = shape
    bases = np.zeros(shape)
    basis_counts = np.zeros(pair_count, int)
    while basis_counts.min() < num_bases:
        candidate = next(candidates)
        norm = np.linalg.norm(candidate, axis=-1)
        vector = (candidate / norm.clip(MIN_NORM)[:, None])[:, None]
        previous_bases = bases[:, : basis_counts.max()]
        for _ in range(2):
            vector = vector - vector @ previous_bases.swapaxes(1, 2) @ previous_bases
        residual = np.linalg.norm(vector, axis=-1)
        is_accepted = (norm >= MIN_NORM) & (residual[:, 0] >= MIN_RESIDUAL) & (basis_counts < num_bases)
        bases[is_accepted, basis_counts[is_accepted]] = vector[is_accepted, 0] / residual[is_accepted]
        basis_counts += is_accepted
    return bases
