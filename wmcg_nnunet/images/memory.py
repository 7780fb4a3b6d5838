"""Decides from a volume's header whether it fits in memory. Linux kills a process instead of failing its allocation."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any, Self

import nibabel as nib
import numpy as np
import psutil

from wmcg_nnunet.errors import InputError
from wmcg_nnunet.images.geometry import check_size, get_spatial_unit

CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")
# By controller name, which is empty in cgroup v2: the limit's file, and the memory.stat key of unreclaimable memory.
CGROUP_FILES = {"": ("memory.max", "anon"), "memory": ("memory.limit_in_bytes", "total_rss")}
LOAD_COPY_COUNT = 2  # decompression, scaling and conversion each hold a second copy


class InsufficientMemoryError(InputError):
    """The estimated memory exceeds the available memory."""


@dataclass(frozen=True)
class VolumeHeader:
    """What is known of a volume before any voxel is read."""

    shape: tuple[int, ...]
    dtype: np.dtype  # in memory, after scaling
    affine: np.ndarray  # from voxel indices to RAS, in `unit`
    unit: str = "mm"  # a NIfTI unit name

    @classmethod
    def from_image(cls, image: Any) -> Self:  # nibabel's annotations omit the attributes of its array proxies
        """Describe any nibabel image without loading its voxels."""
        data = image.dataobj
        is_scaled = (getattr(data, "slope", 1), getattr(data, "inter", 0)) != (1, 0)
        dtype = np.dtype(np.float64 if is_scaled else data.dtype)
        affine = np.eye(4) if image.affine is None else image.affine
        unit = get_spatial_unit(image) if isinstance(image.header, nib.Nifti1Header) else "mm"
        return cls(tuple(map(int, image.shape)), dtype, affine, unit)

    @property
    def voxel_count(self) -> int:
        return prod(self.shape)

    @property
    def byte_count(self) -> int:
        return self.voxel_count * self.dtype.itemsize

    def create_placeholder(self) -> nib.Nifti1Image:
        """Return an image on this grid that allocates no voxels, for functions that use only the geometry."""
        image = nib.Nifti2Image(np.broadcast_to(np.uint8(0), self.shape[:3]), self.affine)
        image.header.set_xyzt_units(self.unit)
        return image


def _iterate_cgroup_headroom() -> Iterator[int]:
    """Yield the bytes left under each cgroup limit of this process, as Slurm and containers set them."""
    memberships = CGROUP_MEMBERSHIP.read_text().splitlines() if CGROUP_MEMBERSHIP.exists() else []
    for membership in memberships:
        _, controller, group_name = membership.split(":", 2)
        if controller not in CGROUP_FILES:
            continue
        limit_name, usage_key = CGROUP_FILES[controller]
        group = Path(group_name.lstrip("/"))
        for ancestor in (group, *group.parents):
            directory = CGROUP_ROOT / controller / ancestor
            # A group without a limit has no such file, or the value "max".
            with suppress(OSError, ValueError, KeyError):
                limit = int((directory / limit_name).read_text())
                statistics = dict(line.split() for line in (directory / "memory.stat").read_text().splitlines())
                yield max(limit - int(statistics[usage_key]), 0)


def get_available_memory() -> int:
    """Return the bytes that this process can still allocate."""
    return min([psutil.virtual_memory().available, *_iterate_cgroup_headroom()])


def require_memory(byte_count: int, name: object) -> None:
    """Raise InsufficientMemoryError, with `name` as its subject, unless `byte_count` bytes are available."""
    available = get_available_memory()
    if byte_count > available:
        raise InsufficientMemoryError(
            f"{name} needs about {byte_count / 1e9:.3g} GB of memory, and {available / 1e9:.3g} GB are free. Crop it, "
            "or run with more memory."
        )


def check_fits_in_memory(header: VolumeHeader, name: object, working_bytes_per_voxel: float = 0) -> None:
    """Refuse a volume that cannot be loaded, or then processed with `working_bytes_per_voxel` of further memory."""
    check_size(header.shape, name)
    processing_bytes = header.byte_count + int(working_bytes_per_voxel * header.voxel_count)
    require_memory(max(LOAD_COPY_COUNT * header.byte_count, processing_bytes), name)
