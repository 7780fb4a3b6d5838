"""The memory format and allocation of the volumes that the ops return."""

from math import prod

import torch
from torch import Tensor

from wmcg_nnunet.ops.host_memory import allocate_buffer

MIN_REUSED_BYTES = 4 * 2**20


def get_memory_format(like: Tensor) -> torch.memory_format:
    return torch.channels_last_3d if like.device.type == "cpu" else torch.contiguous_format


def create_empty_volume(like: Tensor, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=get_memory_format(like))


def allocate_volume(like: Tensor, *shape: int) -> Tensor:
    """Like `create_empty_volume`, but large CPU volumes reuse pooled memory, because page faults are slow.

    It does not support fake tensors.
    """
    byte_count = prod(shape) * like.element_size()
    if like.device.type != "cpu" or byte_count < MIN_REUSED_BYTES:
        return create_empty_volume(like, *shape)
    strides = torch.empty(shape, device="meta", memory_format=get_memory_format(like)).stride()
    return like.new_empty(0).set_(torch.from_numpy(allocate_buffer(byte_count)).untyped_storage(), 0, shape, strides)


def to_standard_layout(volume: Tensor) -> Tensor:
    """Return `volume` with the exact strides of `create_empty_volume`.

    `contiguous` allows any stride on an axis of length 1, but `torch.compile` checks those strides too.
    """
    volume = volume.contiguous(memory_format=get_memory_format(volume))
    if 1 not in volume.shape:
        return volume
    strides = torch.empty(volume.shape, device="meta", memory_format=get_memory_format(volume)).stride()
    return volume.as_strided(volume.shape, strides)


def get_valid_voxel_mask(y: Tensor, front_padded: bool) -> tuple[Tensor | None, int]:
    """Return a flat 0/1 mask of the voxels that are not an up block's padding (None if all), and their count."""
    if not front_padded:
        return None, y.shape[2:].numel()
    mask = y.new_zeros(y.shape[2:])
    interior = mask[1:, 1:, 1:]
    interior.fill_(1)
    return mask.flatten(), interior.numel()
