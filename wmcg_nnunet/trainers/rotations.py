"""Rotation augmentation of any range, in physical space. nnU-Net rotates in voxel space, within fixed limits."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from batchgeneratorsv2.transforms.spatial.spatial import SpatialTransform
from batchgeneratorsv2.transforms.utils.compose import ComposeTransforms
from batchgeneratorsv2.transforms.utils.pseudo2d import Convert2DTo3DTransform, Convert3DTo2DTransform
from scipy.optimize import brentq
from scipy.spatial.transform import Rotation

from wmcg_nnunet.ops.warp import create_sampling_grid

GEOMETRIC_TRANSFORMS = (Convert3DTo2DTransform, SpatialTransform, Convert2DTo3DTransform)
SCALING_MARGIN = 1 / 0.85  # for scaling, in nnU-Net's oversized patch


@dataclass(frozen=True)
class Rotations:
    """The rotation settings. They are passed through nnU-Net's hooks as the argument `rotation_for_DA`."""

    probability: float
    degrees: float | None  # None keeps nnU-Net's range
    default_range: tuple[float, float]
    spacing: Sequence[float]

    def sample_matrix(self) -> np.ndarray:
        """Sample uniformly from the rotations by at most `degrees`. The 3×3 matrix acts on voxel offsets."""
        limit = np.radians(self.degrees or 0)
        # The angle of a uniform rotation has the distribution function (a - sin a) / pi.
        level = np.random.uniform() * (limit - np.sin(limit))
        angle = brentq(lambda a: a - np.sin(a) - level, 0, np.pi)
        axis = np.random.normal(size=3)
        rotation = Rotation.from_rotvec(angle * axis / np.linalg.norm(axis))
        spacing = np.array(self.spacing)
        return rotation.as_matrix() * spacing / spacing[:, None]

    def get_oversized_patch(self, patch: Sequence[int]) -> np.ndarray:
        """Return the size, in voxels, of a box that contains `patch` under every rotation."""
        sides = np.multiply(patch, self.spacing)
        diagonal = np.linalg.norm(sides)
        min_angles = np.maximum(np.arccos(sides / diagonal) - np.radians(self.degrees or 0), 0)
        return np.ceil(diagonal * np.cos(min_angles) / self.spacing * SCALING_MARGIN).astype(int)

    def modify_pipeline(self, pipeline: ComposeTransforms, patch: Sequence[int]) -> None:
        spatial = find_spatial_transform(pipeline)
        if self.degrees is None:
            spatial.p_rotation = self.probability
        else:
            remaining = [
                transform for transform in pipeline.transforms if not isinstance(transform, GEOMETRIC_TRANSFORMS)
            ]
            pipeline.transforms = [_RotatingTransform(spatial, self, patch), *remaining]


def find_spatial_transform(pipeline: ComposeTransforms) -> SpatialTransform:
    return next(transform for transform in pipeline.transforms if isinstance(transform, SpatialTransform))


class _RotatingTransform(SpatialTransform):
    """Keeps the upstream transform's scaling and interpolation, and takes its rotations from `Rotations`."""

    def __init__(self, upstream: SpatialTransform, rotations: Rotations, patch: Sequence[int]) -> None:
        self.__dict__.update(vars(upstream))
        self.patch_size = tuple(patch)
        self.p_rotation = 0
        self.rotations = rotations

    def get_parameters(self, **data: Any) -> dict:
        parameters = super().get_parameters(**data)
        if np.random.uniform() >= self.rotations.probability:
            return parameters
        scaling = np.eye(3) if parameters["affine"] is None else parameters["affine"]
        matrix = self.rotations.sample_matrix() @ scaling
        grid = create_sampling_grid(matrix, data["image"].shape[1:], self.patch_size, torch.empty(0))
        return parameters | {"affine": matrix, "grid": grid}
