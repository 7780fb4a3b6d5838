"""The kernel basis of 3D steerable CNNs (Weiler et al. 2018), in the order of `compute_real_harmonics`."""

from functools import cache

import numpy as np
from scipy.linalg import null_space
from scipy.spatial.transform import Rotation

from wmcg_nnunet.bases.harmonics import compute_real_harmonics
from wmcg_nnunet.bases.radial import evaluate_gaussian_ring
from wmcg_nnunet.bases.sampling import get_grid_offsets

# These two rotations generate a dense subgroup of SO(3): a tensor invariant under both is invariant under all.
GENERATORS = Rotation.from_rotvec([[1.0, 0.0, 0.0], [0.0, 0.7, 0.9]]).as_matrix()


def compute_wigner_matrix(degree: int, rotation: np.ndarray) -> np.ndarray:
    """Return the matrix D with Y(rotation @ x) = D @ Y(x), where Y are the real harmonics of `degree`."""
    points = np.random.default_rng(0).normal(size=(8 * degree + 8, 3))
    return compute_real_harmonics(degree, points @ rotation.T) @ np.linalg.pinv(compute_real_harmonics(degree, points))


@cache
def compute_coupling(out_degree: int, in_degree: int, degree: int) -> np.ndarray:
    """Return the Clebsch-Gordan coefficients: the unique rotation-invariant unit tensor of these three degrees."""
    degrees = (out_degree, in_degree, degree)
    constraints = []
    for rotation in GENERATORS:
        first, second, third = (compute_wigner_matrix(n, rotation) for n in degrees)
        action = np.kron(np.kron(first, second), third)
        constraints.append(action - np.eye(len(action)))
    tensor = null_space(np.vstack(constraints), 1e-8)[:, 0] if any(degrees) else np.ones(1)
    return (tensor * np.sign(tensor[np.abs(tensor) > 1e-6][0])).reshape([2 * n + 1 for n in degrees])


def compute_steerable_kernels(out_degree: int, in_degree: int, kernel_size: int) -> np.ndarray:
    """Return unit-norm kernels of shape (bases, 2 * out_degree + 1, 2 * in_degree + 1, taps).

    Shell 0 has degree 0 only, and shell m > 0 has degrees up to 2m + 1.
    """
    points = get_grid_offsets(kernel_size).astype(float)
    kernels = []
    for shell in range(kernel_size // 2 + 1):
        profile = evaluate_gaussian_ring(np.linalg.norm(points, axis=1), shell)
        max_degree = min(out_degree + in_degree, 2 * shell + (shell > 0))
        for degree in range(abs(out_degree - in_degree), max_degree + 1):
            modes = compute_real_harmonics(degree, points) * profile
            kernel = compute_coupling(out_degree, in_degree, degree) @ modes
            kernels.append(kernel / np.linalg.norm(kernel))
    return np.reshape(kernels, (-1, 2 * out_degree + 1, 2 * in_degree + 1, len(points)))
