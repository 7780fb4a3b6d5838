"""Plausibility checks for a scan's spacing in millimeters and its intensities in Hounsfield units."""

from collections.abc import Mapping, Sequence

import nibabel as nib
import numpy as np

from wmcg_nnunet.errors import InputError
from wmcg_nnunet.images.geometry import get_array, get_spacing_in_mm, get_spatial_unit

# The defaults for a dataset that has no nnU-Net fingerprint yet.
ABDOMEN_FINGERPRINT = {
    "min": -1024.0,
    "percentile_00_5": -200.0,
    "median": 80.0,
    "percentile_99_5": 300.0,
    "max": 3071.0,
}
ABDOMEN_SPACING = (1.0, 1.0, 2.0)
MAX_SPACING_RATIO = 100
SAMPLE_COUNT = 2**18
DENSE_THRESHOLD = 800  # in HU: little but bone exceeds it, but all soft tissue does if the rescale intercept is missing


def check_spacing(scan: nib.Nifti1Image, expected: Sequence[float], name: object = "The scan") -> None:
    """Reject a scan whose mean spacing differs from `expected`, in mm, by more than a factor of MAX_SPACING_RATIO."""
    spacing = get_spacing_in_mm(scan)
    if abs(np.log(spacing).mean() - np.log(expected).mean()) > np.log(MAX_SPACING_RATIO):
        voxel_size = " × ".join(f"{length:.4g}" for length in spacing)
        raise InputError(
            f"{name} has voxels of {voxel_size} mm, with {get_spatial_unit(scan)!r} as its header's unit, where about "
            f"{np.median(expected):.2g} mm are expected. Correct the unit or the spacing."
        )


def _describe_intensity_mismatch(values: np.ndarray, fingerprint: Mapping[str, float]) -> str:
    """Return why `values` are not on the scale of `fingerprint`, or an empty string if they are."""
    low, high = np.percentile(values, (0.1, 99.9))
    foreground_low = fingerprint["percentile_00_5"]
    foreground_high = fingerprint["percentile_99_5"]
    foreground_range = foreground_high - foreground_low
    # If the model was trained on rescaled CTs, a scan only has to be on the same scale.
    is_rescaled = (
        fingerprint["median"] > 500 or foreground_range < 10 or fingerprint["min"] == 0 or fingerprint["max"] == 255
    )
    dense_fraction = np.mean(values > DENSE_THRESHOLD)
    if not is_rescaled and dense_fraction > 0.05 and np.mean((values > -990) & (values < -100)) < dense_fraction / 10:
        return f"{dense_fraction:.0%} of its voxels are above {DENSE_THRESHOLD}, and almost none is air or fat"
    is_too_narrow = high - low < foreground_range / 10
    is_too_wide = is_rescaled and high - low > 100 * foreground_range
    is_clipped = not is_rescaled and low >= 0 and high > 0
    is_disjoint = high < foreground_low or low > foreground_high
    if is_too_narrow or is_too_wide or is_clipped or is_disjoint:
        return (
            f"its values range from {low:.4g} to {high:.4g}, and those of the training foreground from "
            f"{foreground_low:.4g} to {foreground_high:.4g}"
        )
    return ""


def check_hounsfield(scan: nib.Nifti1Image, fingerprint: Mapping[str, float], name: object = "The scan") -> None:
    """Reject a scan that is not on the scale of `fingerprint`, nnU-Net's statistics of the foreground intensities.

    The check uses percentiles and fractions, so outlier voxels do not affect it.
    """
    voxels = get_array(scan)
    indices = np.random.default_rng(0).integers(0, voxels.shape, (SAMPLE_COUNT, 3))
    if mismatch := _describe_intensity_mismatch(voxels[tuple(indices.T)].astype(np.float32), fingerprint):
        raise InputError(
            f"{name} is not in the Hounsfield units of the training data: {mismatch}. Export it again, with its "
            "rescale intercept applied and without windowing or normalization."
        )
