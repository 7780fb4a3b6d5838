"""Surface metrics of two non-empty binary masks: HD95 and area-weighted surface Dice."""

from collections.abc import Sequence
from functools import cache
from itertools import product

import numpy as np
from scipy.spatial import KDTree
from skimage.measure import marching_cubes

CELL_CODE_COUNT = 256  # one bit for each voxel of a 2x2x2 cell
MAX_CELL_TRIANGLES = 5
DISTANCE_EPSILON = 1e-6  # in mm; headers store the spacing in float32
MAX_NEIGHBORHOOD_SIZE = 1000  # in voxels


def _get_coordinates(mask: np.ndarray, spacing: Sequence[float]) -> np.ndarray:
    return np.stack(np.unravel_index(np.flatnonzero(mask), mask.shape), 1) * np.array(spacing)


def _query_distances(
    source: np.ndarray, target: np.ndarray, spacing: Sequence[float], upper_bound: float = np.inf
) -> np.ndarray:
    """Return each `source` point's distance to the nearest `target` point, or inf beyond `upper_bound`."""
    tree = KDTree(_get_coordinates(target, spacing), leafsize=32, balanced_tree=False, compact_nodes=False)
    return tree.query(_get_coordinates(source, spacing), distance_upper_bound=upper_bound)[0]


def _find_boundary_voxels(mask: np.ndarray) -> np.ndarray:
    """Return the foreground voxels that share a face with the background."""
    padded = np.pad(mask, 1)
    interior = mask.copy()
    for axis, shift in product(range(3), (slice(None, -2), slice(2, None))):
        interior &= padded[tuple(shift if other == axis else slice(1, -1) for other in range(3))]
    return mask ^ interior


def compute_hd95(first: np.ndarray, second: np.ndarray, spacing: Sequence[float]) -> float:
    """Return the larger of the two directed 95th percentiles of the distance between boundary voxels."""
    boundaries = _find_boundary_voxels(first), _find_boundary_voxels(second)
    shared_distances = np.zeros(np.count_nonzero(boundaries[0] & boundaries[1]))
    percentiles = []
    for source, target in (boundaries, boundaries[::-1]):
        distances = _query_distances(source & ~target, target, spacing)
        percentiles.append(np.percentile(np.concatenate([distances, shared_distances]), 95))
    return float(max(percentiles))


@cache
def _compute_area_vectors() -> np.ndarray:
    """Return the area vectors of the marching cubes triangles at unit spacing, as (cell code, triangle, axis)."""
    vectors = np.zeros((CELL_CODE_COUNT, MAX_CELL_TRIANGLES, 3))
    for code in range(1, CELL_CODE_COUNT - 1):
        cell = np.unpackbits(np.array([code], np.uint8)).reshape(2, 2, 2)
        # Triangulating the minority voxels gives a cell and its complement the same area.
        minority = 1 - cell if cell.sum() > 4 else cell
        vertices, faces, *_ = marching_cubes(minority, 0.5, method="lorensen")
        edges = vertices[faces[:, 1:]] - vertices[faces[:, :1]]
        vectors[code, : len(faces)] = np.cross(edges[:, 0], edges[:, 1]) / 2
    return vectors


def _compute_cell_areas(spacing: Sequence[float]) -> np.ndarray:
    """Return the surface area in mm² for each cell code."""
    face_areas = np.prod(spacing) / np.array(spacing)
    return np.linalg.norm(_compute_area_vectors() * face_areas, axis=2).sum(1)


def _encode_cells(mask: np.ndarray) -> np.ndarray:
    """Return the code of the 2x2x2 cell around each voxel corner, with the first voxel as the highest bit."""
    codes = np.pad(mask, 1).view(np.uint8)
    codes = codes[:, :, :-1] * np.uint8(2) + codes[:, :, 1:]
    codes = codes[:, :-1] * np.uint8(4) + codes[:, 1:]
    return codes[:-1] * np.uint8(16) + codes[1:]


def _find_distant_points(source: np.ndarray, target: np.ndarray, spacing: Sequence[float], radius: float) -> np.ndarray:
    """Return the flat indices of the `source` points that have no `target` point within `radius` mm."""
    unshared = source & ~target
    indices = np.flatnonzero(unshared)
    half_widths = np.floor(radius / np.array(spacing))
    if np.prod(2 * half_widths + 1) > MAX_NEIGHBORHOOD_SIZE:
        return indices[np.isinf(_query_distances(unshared, target, spacing, radius))]
    # At usual tolerances, testing each offset within the radius is several times faster than the tree.
    margins = half_widths.astype(int)
    padded = np.pad(target, [(margin, margin) for margin in margins])
    corner_indices = np.ravel_multi_index(np.unravel_index(indices, source.shape), padded.shape)
    offsets = np.argwhere(np.ones(2 * margins + 1))
    offsets = offsets[np.linalg.norm((offsets - margins) * spacing, axis=1) <= radius]
    padded_voxels = padded.ravel()
    is_near = np.zeros(len(indices), bool)
    for flat_offset in np.ravel_multi_index(tuple(offsets.T), padded.shape):
        is_near |= padded_voxels[flat_offset:][corner_indices]
    return indices[~is_near]


def compute_surface_dice(first: np.ndarray, second: np.ndarray, spacing: Sequence[float], tolerance: float) -> float:
    """Return the fraction of both surfaces' area that is within `tolerance` mm of the other surface.

    This is the normalized surface distance of the Medical Segmentation Decathlon.
    """
    cell_areas = _compute_cell_areas(spacing)
    codes = _encode_cells(first), _encode_cells(second)
    surfaces = [(cell_codes != 0) & (cell_codes != CELL_CODE_COUNT - 1) for cell_codes in codes]
    total_area = 0.0
    distant_area = 0.0
    for cell_codes, source, target in zip(codes, surfaces, surfaces[::-1], strict=True):
        distant_indices = _find_distant_points(source, target, spacing, tolerance + DISTANCE_EPSILON)
        distant_area += cell_areas[cell_codes.ravel()[distant_indices]].sum()
        total_area += cell_areas[cell_codes[source]].sum()
    return float(1 - distant_area / total_area)
