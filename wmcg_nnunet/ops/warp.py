"""Resampling of a volume under a linear map about its center.

The matrix `to_source` maps a voxel's offset from the center of the result to its offset from the center of the source.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import reduce

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

CHUNK_VALUES = 2**24


def get_enclosing_shape(shape: Sequence[int], matrix: np.ndarray) -> list[int]:
    """Return the smallest shape that contains a volume of `shape` after the transform `matrix`."""
    return np.ceil(abs(matrix) @ np.array(shape) - 1e-3).astype(int).tolist()


def is_signed_permutation(matrix: np.ndarray) -> bool:
    """Return whether `matrix` only permutes and flips axes, and so needs no interpolation."""
    return np.allclose(matrix, matrix.round(), atol=1e-6) and np.allclose(matrix @ matrix.T, np.eye(3), atol=1e-6)


def create_sampling_grid(
    to_source: np.ndarray, source_shape: Sequence[int], shape: Sequence[int], like: Tensor, planes: slice = slice(None)
) -> Tensor:
    """Return the grid for `F.grid_sample`, whose coordinates are in reverse axis order and range from -1 to 1."""
    steps = (2 * to_source / np.array(source_shape)[:, None])[::-1]
    d, h, w = (
        torch.from_numpy(np.outer(np.arange(n) - (n - 1) / 2, steps[:, axis])).to(like, non_blocking=True)
        for axis, n in enumerate(shape)
    )
    return d[planes, None, None] + (h[:, None] + w)


def warp_volume(volume: Tensor, to_source: np.ndarray, shape: Sequence[int]) -> Tensor:
    """Resample `volume` (channels, D, H, W) to `shape` trilinearly, with zeros outside the volume."""
    if is_signed_permutation(to_source) and get_enclosing_shape(shape, to_source) == list(volume.shape[1:]):
        flipped = [axis + 1 for axis in range(3) if to_source[:, axis].sum() < 0]
        return volume.permute(0, *(abs(to_source).argmax(0) + 1)).flip(flipped)
    result = volume.new_empty(len(volume), *shape)
    planes_per_chunk = max(1, CHUNK_VALUES // (max(len(volume), 3) * shape[1] * shape[2]))
    for start in range(0, shape[0], planes_per_chunk):
        planes = slice(start, start + planes_per_chunk)
        grid = create_sampling_grid(to_source, volume.shape[1:], shape, volume, planes)
        result[:, planes] = F.grid_sample(volume[None], grid[None], "bilinear", "zeros", align_corners=False)[0]
    return result


def iterate_overlapping_slabs(slabs: Iterable[Tensor]) -> Iterator[tuple[int, Tensor]]:
    """Yield (index of the first plane, slab) for consecutive slabs of shape (channels, planes, H, W).

    Between two slabs, it also yields their two adjacent planes, so that every point lies within one yielded slab.
    """
    first_index = 0
    last_plane = None
    for slab in filter(Tensor.numel, slabs):
        if last_plane is not None:
            yield first_index - 1, torch.cat([last_plane[None], slab[None, :, :1]], 2)[0]
        yield first_index, slab
        first_index = first_index + slab.shape[1]
        last_plane = slab[:, -1:].clone()


def warp_slabs(
    slabs: Iterable[Tensor], source_shape: Sequence[int], to_source: np.ndarray, shape: Sequence[int]
) -> Tensor:
    """Like `warp_volume` with border padding, for a volume that arrives in slabs and is never entirely in memory."""
    result = None
    depth = source_shape[0]
    for first_index, slab in iterate_overlapping_slabs(slabs):
        if result is None:
            result = slab.new_empty(*shape, len(slab))
        planes_per_chunk = max(1, CHUNK_VALUES // (max(len(slab), 3) * shape[1] * shape[2]))
        for start in range(0, shape[0], planes_per_chunk):
            planes = slice(start, start + planes_per_chunk)
            grid = create_sampling_grid(to_source, source_shape, shape, slab, planes)
            plane_positions = (grid[..., 2] * (depth / 2) + (depth - 1) / 2).clamp_(0, depth - 1) - first_index
            inside = (plane_positions >= 0) & (plane_positions <= slab.shape[1] - 1)
            points = grid[inside]
            points[:, 2] = (2 * plane_positions[inside] + 1) / slab.shape[1] - 1
            values = F.grid_sample(slab[None], points[None, None, None], "bilinear", "border", align_corners=False)
            result[planes][inside] = values[0, :, 0, 0].T
    assert result is not None
    return result.permute(3, 0, 1, 2)


def warp_labels(labels: Tensor, to_source: np.ndarray, shape: Sequence[int], outside: int) -> Tensor:
    """Resample `labels` (1, D, H, W). A point's eight neighbors vote for their labels with trilinear weights."""
    grid = create_sampling_grid(to_source, labels.shape[1:], shape, labels.new_empty(0, dtype=torch.float32))
    padded = F.pad(labels[0], (1,) * 6, value=outside)
    offsets = []
    weights = []
    for axis, (n, stride) in enumerate(zip(labels.shape[1:], padded.stride(), strict=True)):
        position = grid[..., 2 - axis] * (n / 2) + (n + 1) / 2
        lower = position.floor()
        corner_shape = (*(2 if other == axis else 1 for other in range(3)), *shape)
        offsets.append((torch.stack([lower, lower + 1]).clamp_(0, n + 1).long() * stride).view(corner_shape))
        weights.append(torch.stack([lower + 1 - position, position - lower]).view(corner_shape))
    neighbors = padded.take(reduce(torch.add, offsets)).flatten(0, 2)
    corner_weights = reduce(torch.mul, weights).flatten(0, 2)
    votes = torch.stack([(corner_weights * (neighbors == neighbor)).sum(0) for neighbor in neighbors])
    return neighbors.gather(0, votes.argmax(0, keepdim=True))
