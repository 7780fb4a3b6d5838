"""Synthetic abdominal CTs: ellipsoidal organs in a noisy body, with unlabeled ribs as distractors."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import nibabel as nib
import numpy as np
from scipy.ndimage import gaussian_filter
from scipy.spatial.transform import Rotation

from wmcg_nnunet.datasets.conversion import write_dataset_json


class Ellipsoid(NamedTuple):
    """`center` and `radii` are fractions of half the field of view, along the right, anterior and superior axes."""

    center: tuple[float, float, float]
    radii: tuple[float, float, float]
    intensity: float  # in HU


ORGANS = {
    "liver": Ellipsoid((0.35, 0.1, 0.15), (0.38, 0.42, 0.55), 110),
    "spleen": Ellipsoid((-0.5, 0.05, 0.25), (0.22, 0.28, 0.4), 110),
    "kidney": Ellipsoid((-0.2, -0.35, -0.35), (0.19, 0.2, 0.38), 190),
}
LABELS = {"background": 0} | {name: label for label, name in enumerate(ORGANS, 1)}
MAX_THREAD_COUNT = 5  # generating a phantom of BTCV's size takes 3 GB
DEFAULT_SHAPE = (32, 32, 32)
DEFAULT_SPACING = (6.0, 6.0, 6.0)  # in mm


def make_phantom(
    seed: int, shape: tuple[int, ...] = DEFAULT_SHAPE, spacing: tuple[float, ...] = DEFAULT_SPACING
) -> tuple[nib.Nifti1Image, nib.Nifti1Image]:
    """Generate one synthetic CT.

    Args:
        seed: Seed of the noise, and of each organ's position, rotation, size and intensity.
        shape: Voxel counts along the right, anterior and superior axes.
        spacing: Voxel size along the same axes, in mm.

    Returns:
        The int16 image in HU and its uint8 label map with the ids of LABELS, both in RAS orientation.
    """
    rng = np.random.default_rng(seed)
    axes = [np.linspace(-1, 1, size, dtype=np.float32) for size in shape]
    points = np.stack(np.meshgrid(*axes, indexing="ij"), -1)
    body_radius = np.hypot(points[..., 0] / 0.95, points[..., 1] / 0.85)
    image = np.where(body_radius < 1, 10.0, -1000.0)
    is_rib = (body_radius > 0.85) & (body_radius < 0.95) & (np.sin(12 * points[..., 2] + rng.uniform(0, 6)) > 0.4)
    image[is_rib] = 500
    labels = np.zeros(shape, np.uint8)
    for label, ellipsoid in enumerate(ORGANS.values(), 1):
        shift = rng.uniform(-0.08, 0.08, 3)
        rotation = Rotation.from_rotvec(rng.normal(0, 0.2, 3)).as_matrix()
        radii = ellipsoid.radii * rng.uniform(0.85, 1.15, 3)
        local_points = (points - ellipsoid.center - shift) @ rotation
        is_inside = np.linalg.norm(local_points / radii, axis=-1) < 1
        image[is_inside] = ellipsoid.intensity + rng.normal(0, 8)
        labels[is_inside] = label
    image = gaussian_filter(image, 0.5) + rng.normal(0, 20, shape)
    affine = np.diag([*spacing, 1.0])
    return nib.Nifti1Image(image.astype(np.int16), affine), nib.Nifti1Image(labels, affine)


def write_phantom_dataset(
    directory: Path,
    training_count: int,
    test_count: int,
    shape: tuple[int, ...] = DEFAULT_SHAPE,
    spacing: tuple[float, ...] = DEFAULT_SPACING,
) -> None:
    """Write an nnU-Net raw dataset of phantoms, with the labels of the test cases in `labelsTs`.

    Args:
        directory: The dataset directory.
        training_count: The number of training cases.
        test_count: The number of test cases.
        shape: As for `make_phantom`.
        spacing: As for `make_phantom`.
    """

    def write_case(seed: int) -> None:
        split = "Tr" if seed < training_count else "Ts"
        image, labels = make_phantom(seed, shape, spacing)
        image_path = directory / f"images{split}" / f"phantom_{seed:03}_0000.nii.gz"
        label_path = directory / f"labels{split}" / f"phantom_{seed:03}.nii.gz"
        for volume, path in ((image, image_path), (labels, label_path)):
            path.parent.mkdir(parents=True, exist_ok=True)
            nib.save(volume, path)

    with ThreadPoolExecutor(MAX_THREAD_COUNT) as pool:
        list(pool.map(write_case, range(training_count + test_count)))
    write_dataset_json(directory, dict(LABELS), {"dataset_name": "Phantoms", "license": "Apache-2.0"})
