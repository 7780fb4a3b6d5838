"""Distinguishes a series with missing slices from one that was acquired with uneven spacing."""

import numpy as np

from wmcg_nnunet.errors import InputError
from wmcg_nnunet.images.dicom.frames import Frame
from wmcg_nnunet.images.dicom.series import Series, get_slice_positions

MIN_RUN_LENGTH = 3  # this many equal gaps are a chosen spacing
SPACING_TOLERANCE = 1.2  # the largest ratio between gaps of one spacing
# A gap above both limits separates two blocks of slices, and interpolation would invent the anatomy between them.
MAX_GAP_MM = 20.0
MAX_GAP_RATIO = 4.0


def _get_numbers(frames: list[Frame]) -> np.ndarray:
    """Return the slice numbers, with NaN for a missing one."""
    return np.array([frame.number for frame in frames], float)


def _has_consecutive_numbers(frames: list[Frame], series: Series) -> bool:
    """Return whether the numbers are unique and have a constant stride, in any order."""
    numbers = _get_numbers(frames)
    if np.isnan(numbers).any() or len(np.unique(numbers)) < len(numbers):
        return False
    # A dropped duplicate can have a number of its own.
    candidates = numbers, _get_numbers(series.frames)
    return any(np.ptp(np.diff(np.unique(candidate))) == 0 for candidate in candidates)


def _has_isolated_gap(gaps: np.ndarray) -> bool:
    """Return whether a short run of gaps is clearly wider than the runs on either side."""
    boundaries = np.flatnonzero(np.abs(np.log(gaps[1:] / gaps[:-1])) > np.log(SPACING_TOLERANCE)) + 1
    runs = np.split(gaps, boundaries)
    for index, run in enumerate(runs):
        neighbors = [other.mean() for other in (*runs[max(index - 1, 0) : index], *runs[index + 1 : index + 2])]
        if neighbors and len(run) < MIN_RUN_LENGTH and run.mean() > 1.4 * max(neighbors):
            return True
    return False


def _has_gap_at_skipped_number(gaps: np.ndarray, numbers: np.ndarray) -> bool:
    """Return whether the numbers skip where the gap has room for the skipped slices."""
    steps = np.abs(np.diff(numbers))
    if not (steps > 0).all():
        return False
    spacings = gaps / steps * steps.min()
    # The spacing can change at the missing slice, so compare with the closest one.
    return bool((spacings[steps > steps.min()] > gaps.min() / SPACING_TOLERANCE).any())


def check_is_complete(frames: list[Frame], series: Series) -> None:
    """Refuse `frames`, which are sorted and at distinct positions, if slices are missing between them."""
    gaps = np.diff(get_slice_positions(frames))
    if not _has_consecutive_numbers(frames, series) and (
        _has_isolated_gap(gaps) or _has_gap_at_skipped_number(gaps, _get_numbers(frames))
    ):
        raise InputError(
            f"The slices of {series} are {gaps.min():.2f} to {gaps.max():.2f} mm apart: some are missing. Copy the "
            "series again."
        )
    if _has_isolated_gap(gaps) and gaps.max() > max(MAX_GAP_MM, MAX_GAP_RATIO * np.median(gaps)):
        raise InputError(
            f"{series} has a gap of {gaps.max():.1f} mm, where its slices are typically {np.median(gaps):.1f} mm "
            "apart, which is too wide to interpolate. Export each block of slices as a separate series."
        )
