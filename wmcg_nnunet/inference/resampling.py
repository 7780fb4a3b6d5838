"""nnU-Net's resampling, computed on the device, one axis and one chunk at a time."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
from nnunetv2.preprocessing.resampling.default_resampling import (
    determine_do_sep_z_and_axis,
    resample_data_or_seg_to_shape,
)
from skimage.transform import resize
from torch import Tensor

from wmcg_nnunet.ops.warp import iterate_overlapping_slabs

CHUNK_VALUES = 2**25
DEFAULT_IMAGE_RESAMPLING = (
    "resample_data_or_seg_to_shape",
    {"is_seg": False, "order": 3, "order_z": 0, "force_separate_z": None},
)


def compute_source_positions(
    resample: Callable, axis: int, length: int, new_length: int, *spacings: Sequence[float]
) -> Tensor:
    """Return the source coordinate of each output voxel along `axis`, for a linear or nearest-neighbor `resample`.

    Resampling a ramp of indices gives exactly those coordinates.
    """
    shape = [length if other_axis == axis else 1 for other_axis in range(3)]
    new_shape = [new_length if other_axis == axis else 1 for other_axis in range(3)]
    ramp = np.arange(length, dtype=np.float32).reshape(1, *shape)
    return torch.as_tensor(resample(ramp, new_shape, *spacings)).flatten().clamp(0, length - 1)


def _resize_axis_cubic(volume: Tensor, axis: int, new_length: int, device: torch.device) -> Tensor:
    """Resize `axis` with a cubic spline. The operator is linear, so its matrix is the resized identity matrix."""
    length = volume.shape[axis]
    if length == new_length:
        return volume
    matrix = torch.from_numpy(resize(np.eye(length), (length, new_length), 3, "edge", clip=False, anti_aliasing=False))
    # Its entries decay exponentially, and denormal numbers would slow a CPU a hundredfold.
    matrix = matrix.where(matrix.abs() > 1e-12, 0).to(device, torch.float32)
    rows = volume.movedim(axis, -1)
    result = rows.new_empty(*rows.shape[:2], new_length)
    step = max(1, CHUNK_VALUES // rows[0].numel())
    for start in range(0, len(rows), step):
        result[start : start + step] = rows[start : start + step].to(device).contiguous() @ matrix
    return result.movedim(-1, axis)


def resample_image(
    image: np.ndarray, shape: Sequence[int], *spacings: Sequence[float], device: torch.device
) -> np.ndarray:
    """Resample `image` (channels, D, H, W) to the spatial `shape`, like nnU-Net's default for images.

    The interpolation is cubic and clamped to the input's range, and nearest-neighbor across thick slices. `spacings`
    are the current and the new spacing.
    """
    _, thick_axis = determine_do_sep_z_and_axis(None, *spacings)
    axes = [axis for axis in range(3) if axis != thick_axis]
    channels = []
    for channel in torch.from_numpy(image):
        low = channel.amin(axes, keepdim=True)
        high = channel.amax(axes, keepdim=True)
        for axis in axes:
            channel = _resize_axis_cubic(channel, axis, int(shape[axis]), device)
        channel = channel.clamp(low, high)
        if thick_axis is not None:
            upstream_resample = partial(resample_data_or_seg_to_shape, **DEFAULT_IMAGE_RESAMPLING[1])
            source_positions = compute_source_positions(
                upstream_resample, thick_axis, channel.shape[thick_axis], shape[thick_axis], *spacings
            )
            channel = channel.index_select(thick_axis, source_positions.round().long())
        channels.append(channel)
    return torch.stack(channels).numpy()


def iterate_sample_chunks(
    slabs: Iterable[Tensor], positions: Sequence[Tensor]
) -> Iterator[tuple[Tensor, list[Tensor]]]:
    """Split the interpolation of a streamed volume into consecutive chunks along D.

    Args:
        slabs: Consecutive parts of the volume, each of shape (classes, planes, H, W).
        positions: The source coordinates to sample, for each of the three axes.

    Yields:
        The planes that a chunk reads, and its coordinates relative to those planes.
    """
    depths = positions[0]
    completed_count = 0
    for slab_start, slab in iterate_overlapping_slabs(slabs):
        available_count = int((depths <= slab_start + slab.shape[1] - 1).sum())
        step = max(1, CHUNK_VALUES // (len(slab) * len(positions[1]) * len(positions[2])))
        for start in range(completed_count, available_count, step):
            chunk_depths = depths[start : min(start + step, available_count)] - slab_start
            first_plane = int(chunk_depths[0].floor())
            last_plane = int(chunk_depths[-1].ceil())
            yield slab[:, first_plane : last_plane + 1], [chunk_depths - first_plane, *positions[1:]]
        completed_count = available_count
