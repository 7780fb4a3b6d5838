"""Random affine transforms, one per channel pair."""

import numpy as np
from scipy.spatial.transform import Rotation

from wmcg_nnunet.bases.options import BasisOptions

SHEAR_ENTRIES = ((2, 0), (1, 0), (2, 1), (0, 1), (1, 2), (0, 2))


def compose_transform(angles: np.ndarray, scales: np.ndarray, shears: np.ndarray) -> np.ndarray:
    """Return the matrices R1 R3 diag(scales) S20 S10 S21 S01 S12 S02, of shape (n, 3, 3).

    Args:
        angles: Angles of the rotations R1 and R3 in radians, of shape (n, 2).
        scales: Scale factor of each axis, of shape (n, 3).
        shears: Shear factors in the order of `SHEAR_ENTRIES`, of shape (n, 6).
    """
    matrices = Rotation.from_euler("XZ", angles).as_matrix() * scales[:, None, :]
    for (row, column), shear in zip(SHEAR_ENTRIES, shears.T, strict=True):
        matrices[:, :, column] += shear[:, None] * matrices[:, :, row]
    return matrices


def draw_transforms(
    pair_count: int, kernel_size: int, seed: int, options: BasisOptions
) -> tuple[np.ndarray, np.ndarray]:
    """Return random matrices (pair_count, 3, 3) and circular shifts in taps (pair_count, 3)."""
    # Every factor is drawn regardless of `options`, so that disabling one leaves the others unchanged.
    rng = np.random.default_rng([seed, pair_count])
    angles = rng.uniform(-np.pi, np.pi, (pair_count, 2))
    scales = options.min_scale * (options.max_scale / options.min_scale) ** rng.uniform(size=(pair_count, 3))
    shears = np.tan(np.pi * options.max_shear * rng.uniform(-1, 1, (pair_count, 6)))
    shifts = rng.integers(kernel_size, size=(pair_count, 3))
    if not options.scale_per_axis:
        scales = scales[:, [0, 0, 0]]
    matrices = compose_transform(angles if options.rotation == "paper" else np.zeros_like(angles), scales, shears)
    if options.rotation == "uniform":
        matrices = Rotation.from_quat(rng.normal(size=(pair_count, 4))).as_matrix() @ matrices
    if options.voxel_size:
        # The transform acts in physical space, in units of the smallest voxel side.
        matrices = matrices * min(options.voxel_size) / np.reshape(options.voxel_size, (3, 1))
    return matrices, shifts * options.shift
