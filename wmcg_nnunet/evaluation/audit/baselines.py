"""Robust statistics over the cases, which tell what is usual for each structure."""

import warnings

import numpy as np

UPPER_QUANTILE = 0.8  # so a fifth of a structure's labels can be wrong without affecting the spread
UPPER_QUANTILE_Z = 0.84  # of the normal distribution
MAD_TO_SIGMA = 1.48
MEDIAN_POLISH_STEP_COUNT = 3


def compute_median(values: np.ndarray, axis: int = 0) -> np.ndarray:
    """Return the median of the values that are not NaN, or 0 if there are none."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        return np.nan_to_num(np.nanmedian(values, axis))


def compute_upper_quantile(values: np.ndarray) -> np.ndarray:
    """Return UPPER_QUANTILE over the cases (axis 0) of the values that are not NaN, or 0 if there are none."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        return np.nan_to_num(np.nanquantile(values, UPPER_QUANTILE, axis=0, method="lower"))


def _regularize_spread(spread: np.ndarray, values: np.ndarray, min_spread: np.ndarray | float) -> np.ndarray:
    """Combine `spread` with `min_spread`, which weighs more the fewer cases there are."""
    case_counts = np.maximum(np.isfinite(values).sum(0), 1)
    return np.hypot(spread, min_spread * (1 + 3 / case_counts))


def compute_z_scores(values: np.ndarray, min_spread: np.ndarray | float) -> np.ndarray:
    """Return how far each value exceeds the median over the cases (axis 0), in spreads. NaN gives 0."""
    median = compute_median(values)
    # Gains are skewed and often zero, so the median absolute deviation would underestimate their spread.
    spread = (compute_upper_quantile(values) - median).clip(0) / UPPER_QUANTILE_Z
    return np.nan_to_num((values - median) / _regularize_spread(spread, values, min_spread)).clip(0)


def compute_spread(values: np.ndarray, min_spread: np.ndarray | float) -> np.ndarray:
    """Return a robust standard deviation over the cases (axis 0)."""
    spread = MAD_TO_SIGMA * compute_median(np.abs(values - compute_median(values)))
    return _regularize_spread(spread, values, min_spread)


def remove_case_offsets(values: np.ndarray) -> np.ndarray:
    """Subtract the offset that all structures (axis 1) of a case (axis 0) have in common, by median polish."""
    for _ in range(MEDIAN_POLISH_STEP_COUNT):
        values = values - compute_median(values - compute_median(values), axis=1)[:, None]
    return values
