"""Constant tensors of the bispectral layer (Chevalley et al. 2024), in real spherical harmonics."""

import numpy as np

from wmcg_nnunet.bases.harmonics import compute_real_harmonics
from wmcg_nnunet.bases.sampling import get_grid_offsets
from wmcg_nnunet.bases.steerable import compute_coupling

DEGREES = range(4)
# The degrees (n, n', l) of each bispectrum.
BISPECTRA = ((0, 0, 0), (0, 1, 1), (0, 2, 2), (1, 1, 0), (1, 1, 2), (1, 2, 1), (1, 2, 3))
# Two bispectra are constant multiples of another: degrees -> (degrees of the other, factor).
MULTIPLES = {(1, 1, 0): ((0, 1, 1), -(3**-0.5)), (1, 2, 1): ((1, 1, 2), -(0.6**0.5))}


def compute_bispectrum_coefficients(first: int, second: int, third: int) -> np.ndarray:
    """Return the tensor that computes the complex Clebsch-Gordan contraction from three real Fourier vectors."""
    return (-1) ** ((first + second - third) // 2) * np.sqrt(2 * third + 1) * compute_coupling(first, second, third)


def compute_harmonic_filters(kernel_size: int) -> np.ndarray:
    """Return each harmonic of degree 0 to 3 times each unit-norm triangular shell, as (shells, 16, k, k, k)."""
    points = get_grid_offsets(kernel_size).astype(float)
    shell_radii = np.arange(1, kernel_size // 2 + 1)[:, None]
    shells = 1 - abs(np.linalg.norm(points, axis=1) - shell_radii).clip(max=1)
    shells /= np.linalg.norm(shells, axis=1, keepdims=True)
    harmonics = np.concatenate([compute_real_harmonics(degree, points) for degree in DEGREES])
    return (shells[:, None] * harmonics).reshape(len(shells), -1, *(kernel_size,) * 3)
