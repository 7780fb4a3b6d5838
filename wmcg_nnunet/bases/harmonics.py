"""Real spherical harmonics."""

import numpy as np
from scipy.special import sph_legendre_p


def compute_real_harmonics(degree: int, points: np.ndarray) -> np.ndarray:
    """Evaluate the real orthonormal harmonics in the directions of `points` (..., 3), as (2 * degree + 1, ...).

    The order is m = 0, +1, -1, +2, ...: cosine for m > 0, sine for m < 0, and no Condon-Shortley sign.
    The origin has no direction, so degrees above 0 are zero there.
    """
    x, y, z = np.moveaxis(points, -1, 0)
    polar = np.arctan2(np.hypot(x, y), z)
    azimuth = np.arctan2(y, x)
    rows = [sph_legendre_p(degree, 0, polar)[0]]
    for order in range(1, degree + 1):
        legendre = (-1) ** order * np.sqrt(2) * sph_legendre_p(degree, order, polar)[0]
        rows += [legendre * np.cos(order * azimuth), legendre * np.sin(order * azimuth)]
    return np.stack(rows) * (points.any(-1) | (degree == 0))
