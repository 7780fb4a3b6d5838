"""Fills the closed contours of one slice. The cost is linear in their length and area, unlike a test per pixel."""

from collections.abc import Sequence

import numpy as np

DECIMALS = 2  # in pixels: a vertex that is this close to a pixel center lies on it


def _expand_ranges(starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the index of the range and the value, for every integer of each range."""
    lengths = (stops - starts).astype(int).clip(0)
    range_indices = np.repeat(np.arange(len(lengths)), lengths)
    offsets = np.arange(len(range_indices)) - (np.cumsum(lengths) - lengths)[range_indices]
    return range_indices, starts.astype(int)[range_indices] + offsets


def _intersect_lines(starts: np.ndarray, ends: np.ndarray, axis: int) -> np.ndarray:
    """Return the points at which edges cross the integer coordinates of `axis`, without each edge's upper end."""
    low = np.minimum(starts[:, axis], ends[:, axis])
    high = np.maximum(starts[:, axis], ends[:, axis])
    edges, coordinates = _expand_ranges(np.ceil(low), np.ceil(high))
    vectors = (ends - starts)[edges]
    fractions = (coordinates - starts[edges, axis]) / vectors[:, axis]
    return (starts[edges] + fractions[:, None] * vectors).round(3 * DECIMALS)


def fill_contours(contours: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return the index of the first pixel of a boolean mask that encloses `contours`, and that mask.

    A pixel is set if its center lies on a contour, or within an odd number of them. A contour within another is thus
    a hole, and so is one that a keyhole channel connects.

    Args:
        contours: The vertices of each polygon as (count, 2), in pixel indices.
    """
    starts = np.concatenate(contours).round(DECIMALS)
    ends = np.concatenate([np.roll(contour, -1, 0) for contour in contours]).round(DECIMALS)
    first_index = np.floor(starts.min(0))
    starts -= first_index
    ends -= first_index
    toggles = np.zeros(np.ceil(starts.max(0)).astype(int) + 1, bool)
    crossings = _intersect_lines(starts, ends, axis=1)
    np.logical_xor.at(toggles, tuple(np.ceil(crossings).astype(int).T), True)
    mask = np.logical_xor.accumulate(toggles, axis=0)
    # Tools that trace masks with OpenCV put their contours through the centers of the boundary pixels.
    boundary = np.concatenate([starts, crossings, _intersect_lines(starts, ends, axis=0)])
    centers = boundary[(boundary == np.rint(boundary)).all(1)]
    mask[tuple(centers.astype(int).T)] = True
    return first_index.astype(int), mask
