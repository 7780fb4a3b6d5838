"""Radial profiles. Each basis family is an infinite sequence of shells: pairs of a harmonic degree and a profile."""

import heapq
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import count

import numpy as np
from scipy.special import spherical_jn

GAUSSIAN_WIDTH = 0.6


@cache
def find_bessel_root(degree: int, index: int) -> float:
    """Return the `index`-th positive zero (counted from 1) of the spherical Bessel function of order `degree` - 1."""
    from scipy.optimize import brentq  # slow to import, and prediction does not need it

    if degree == 0:
        return (index - 0.5) * np.pi
    # Zeros of consecutive orders interlace.
    bracket = find_bessel_root(degree - 1, index), find_bessel_root(degree - 1, index + 1)
    return float(brentq(lambda x: spherical_jn(degree - 1, x), *bracket, xtol=1e-14))


def iterate_bessel_frequencies(windowed: bool) -> Iterator[tuple[float, int]]:
    """Yield (frequency, degree l) by increasing frequency: the zeros of j_l if `windowed`, else those of j_(l-1)."""

    def create_heap_entry(degree: int, index: int) -> tuple[float, int, int]:
        return find_bessel_root(degree + windowed, index), degree, index

    heap = [create_heap_entry(0, 1)]
    while True:
        root, degree, index = heapq.heappop(heap)
        yield root, degree
        heapq.heappush(heap, create_heap_entry(degree, index + 1))
        if index == 1:
            heapq.heappush(heap, create_heap_entry(degree + 1, 1))


def create_bessel_shells(
    radii: np.ndarray, kernel_size: int, windowed: bool = False
) -> Iterator[tuple[int, np.ndarray]]:
    """Yield spherical Fourier-Bessel profiles. If `windowed`, they are zero from the radius `kernel_size / 2` on."""
    ball_radius = kernel_size / 2
    for root, degree in iterate_bessel_frequencies(windowed):
        norm = np.sqrt(2 / ball_radius**3) / abs(spherical_jn(degree + windowed, root))
        values = norm * spherical_jn(degree, root * radii / ball_radius)
        yield degree, np.where(radii < ball_radius, values, 0) if windowed else values


def compute_frequency_gains(basis: str, num_bases: int, exponent: float) -> np.ndarray:
    """Return the norm of each basis: `(frequency / lowest_frequency) ** -exponent` of the mode at its index."""
    modes = (root for root, degree in iterate_bessel_frequencies(basis == "windowed") for _ in range(2 * degree + 1))
    frequencies = np.fromiter(modes, float, num_bases)
    return (frequencies / frequencies[0]) ** -exponent


def evaluate_gaussian_ring(radii: np.ndarray, ring_radius: int) -> np.ndarray:
    return np.exp(-((radii - ring_radius) ** 2) / (2 * GAUSSIAN_WIDTH**2))


def create_gaussian_shells(radii: np.ndarray, kernel_size: int) -> Iterator[tuple[int, np.ndarray]]:
    """Yield Gaussian rings at radii 0 to `kernel_size // 2`, ordered by degree and then by radius.

    The central ring has degree 0 only.
    """
    for degree in count():
        for ring_radius in range(min(degree, 1), max(kernel_size // 2, 1) + 1):
            yield degree, evaluate_gaussian_ring(radii, ring_radius)


SHELLS: dict[str, Callable[[np.ndarray, int], Iterator[tuple[int, np.ndarray]]]] = {
    "sfb": create_bessel_shells,
    "windowed": partial(create_bessel_shells, windowed=True),
    "sph": create_gaussian_shells,
}
