"""The linear transforms to measure, in RAS patient coordinates in mm: x is right, y anterior and z superior."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Self

import numpy as np
from scipy.spatial.transform import Rotation

from wmcg_nnunet.errors import InputError

# The families of transforms, as result files store them.
IDENTITY = "upright"
CONE = "cone"
RIGHT_ANGLES = "right angles"
SCALE = "scale"
SHEAR = "shear"

MIN_SCALE = 0.5
MAX_SCALE = 2.0
MAX_SHEAR = 45.0  # in degrees
# Each tilt of the z axis, with the first of its four azimuths, in degrees.
CONE_TILTS = ((22.5, 0), (float(np.degrees(np.arctan(0.5**0.5))), 45), (45.0, 0))


@dataclass(frozen=True)
class Transform:
    family: str
    amount: float  # the angle in degrees, or the scale
    matrix: np.ndarray  # of shape (3, 3)

    @classmethod
    def from_rotation(cls, family: str, rotation: Rotation) -> Self:
        angle = round(float(np.degrees(rotation.magnitude())), 1)
        matrix = rotation.as_matrix().round(12) + 0  # adding 0 replaces -0.0 by 0.0
        return cls(family, angle, matrix)


def create_identity() -> Transform:
    return Transform(IDENTITY, 0.0, np.eye(3))


def create_right_angles() -> list[Transform]:
    """Return the 24 rotations of a cube, including the identity, sorted by angle."""
    transforms = [Transform.from_rotation(RIGHT_ANGLES, rotation) for rotation in Rotation.create_group("O")]
    return sorted(transforms, key=lambda transform: transform.amount)


def create_cone() -> list[Transform]:
    """Return 13 rotations: the identity, and each of CONE_TILTS at four azimuths."""
    rotation_vectors = [np.zeros(3)]
    for tilt, first_azimuth in CONE_TILTS:
        for quadrant in range(4):
            azimuth = np.radians(first_azimuth + 90 * quadrant)
            rotation_vectors.append(tilt * np.array([-np.sin(azimuth), np.cos(azimuth), 0]))
    return [Transform.from_rotation(CONE, Rotation.from_rotvec(vector, degrees=True)) for vector in rotation_vectors]


def create_scales(factors: Sequence[float]) -> list[Transform]:
    """Return one isotropic scaling per factor."""
    if not all(MIN_SCALE <= factor <= MAX_SCALE for factor in factors):
        raise InputError(f"--scales must be from {MIN_SCALE} to {MAX_SCALE}, such as 0.8,1.25, got {list(factors)}.")
    return [Transform(SCALE, factor, factor * np.eye(3)) for factor in sorted(set(factors))]


def create_shears(angles: Sequence[float]) -> list[Transform]:
    """Return three shears per angle in degrees, one in each coordinate plane."""
    if not all(abs(angle) <= MAX_SHEAR for angle in angles):
        raise InputError(
            f"--shears must be from {-MAX_SHEAR:g} to {MAX_SHEAR:g} degrees, such as 10,20, got {list(angles)}."
        )
    return [
        Transform(SHEAR, angle, np.eye(3) + np.tan(np.radians(angle)) * np.outer(direction, normal))
        for angle in sorted(set(angles))
        for direction, normal in combinations(np.eye(3), 2)
    ]


def select_transforms(
    with_cone: bool, with_right_angles: bool, factors: Sequence[float], angles: Sequence[float]
) -> list[Transform]:
    """Return the transforms of --cone, --right-angles, --scales (`factors`) and --shears (`angles`)."""
    transforms = create_cone() if with_cone else []
    if with_right_angles:
        transforms += create_right_angles()
    return transforms + create_scales(factors) + create_shears(angles)
