"""The stages in which the training patch grows to the planned size, after Fischer et al. 2025 (arXiv:2510.23241)."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

import numpy as np

from wmcg_nnunet.network_architectures.conventions import SegmentationNetwork

# Per stage: the percentage of the epochs at which it starts, and its largest fraction of the planned patch's voxels.
# There are few stages, because on a GPU each shape costs a kernel validation and a graph capture. A run that resumes
# derives its stage from these values, so changing them needs a new setting.
STAGES = ((0, 1 / 8), (35, 1 / 4), (60, 1 / 2), (80, 1))
MIN_SIDE = 32  # voxels


@dataclass(frozen=True)
class PatchSchedule:
    """The training patch size of each epoch."""

    patch_sizes: Sequence[list[int]]

    def is_last_stage(self, epoch: int) -> bool:
        return self.get_patch_size(epoch) == self.patch_sizes[-1]

    def get_patch_size(self, epoch: int) -> list[int]:
        return self.patch_sizes[min(epoch, len(self.patch_sizes) - 1)]

    def count_voxels(self) -> list[int]:
        """Return the voxels per patch in each epoch."""
        return [prod(size) for size in self.patch_sizes]

    def list_stages(self) -> list[tuple[int, list[int]]]:
        """Return each stage's first epoch and patch size."""
        sizes = self.patch_sizes
        return [(epoch, size) for epoch, size in enumerate(sizes) if epoch == 0 or size != sizes[epoch - 1]]


def shrink_patch(
    size: Sequence[int], spacing: Sequence[float], max_voxels: float, multiple: Sequence[int], min_side: int
) -> list[int]:
    """Shorten the side that is longest in mm, to the next lower multiple, until the patch has at most `max_voxels`.

    No side is shortened to less than `min_side`, so the result can be larger.
    """
    patch = np.array(size)
    while patch.prod() > max_voxels:
        shortened = (patch - 1) // multiple * multiple
        can_shorten = shortened >= min_side
        if not can_shorten.any():
            break
        axis = np.argmax(np.where(can_shorten, patch * np.array(spacing), 0))
        patch[axis] = shortened[axis]
    return patch.tolist()


def create_schedule(
    network: SegmentationNetwork, patch_size: Sequence[int], spacing: Sequence[float], epoch_count: int, grow: bool
) -> PatchSchedule:
    """Return a schedule that ends with at least one epoch of `patch_size`. Without `grow`, all epochs have it."""
    sizes = [list(patch_size)] * epoch_count
    if grow:
        end = epoch_count
        for percentage, fraction in reversed(STAGES):
            start = epoch_count * percentage // 100
            size = shrink_patch(patch_size, spacing, fraction * prod(patch_size), network.size_multiple, MIN_SIDE)
            # A network pads an input that is too small for it, which would save nothing.
            if network.get_padded_size(size) != size:
                size = sizes[min(end, epoch_count - 1)]
            sizes[start:end] = [size] * (end - start)
            end = start
    return PatchSchedule(sizes)
