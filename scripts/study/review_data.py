"""The datasets and the degraded scans of the study of review scores."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import nibabel as nib
import numpy as np
from design import DATASET_NAME, split_cases
from scipy import ndimage
from scipy.spatial.transform import Rotation

from wmcg_nnunet.results.locations import get_root

TRAINING_CASE_COUNT = 30  # as in BTCV
CT_CHOICE_COUNT = 10
CT_REPORT_COUNT = 20
CT_SPACING = 6.0
# The ids in the CT's model-labelled mask.
CT_IDS = {
    "spleen": 1,
    "kidney_right": 2,
    "kidney_left": 3,
    "gallbladder": 4,
    "liver": 5,
    "stomach": 6,
    "pancreas": 7,
    "aorta": 52,
}


@dataclass
class Scan:
    channels: np.ndarray  # (channels, X, Y, Z), in RAS
    mask: np.ndarray
    spacing: float

    def create_image(self, array: np.ndarray) -> nib.Nifti1Image:
        return nib.Nifti1Image(array, np.diag([self.spacing] * 3 + [1]))

    def create_channel_images(self) -> list[nib.Nifti1Image]:
        return [self.create_image(channel.astype(np.float32)) for channel in self.channels]


@dataclass
class Source:
    """A dataset, whose training, choice and report cases are disjoint."""

    dataset_name: str
    channel_names: list[str]
    label_names: list[str]
    load: Callable[[int], Scan]
    choice_count: int
    report_count: int

    def list_indices(self, is_report: bool) -> range:
        start = TRAINING_CASE_COUNT + is_report * self.choice_count
        return range(start, start + (self.report_count if is_report else self.choice_count))


@cache
def _list_hippocampus_cases() -> list[str]:
    paths = (get_root("nnUNet_raw") / DATASET_NAME).glob("labelsTr/*.nii.gz")
    split = split_cases([path.name.removesuffix(".nii.gz") for path in paths])
    training = [case for cases in split.training_by_seed for case in cases]
    return training[:TRAINING_CASE_COUNT] + split.validation + split.test


def load_hippocampus(index: int) -> Scan:
    directory = get_root("nnUNet_raw") / DATASET_NAME
    case = _list_hippocampus_cases()[index]
    image = nib.load(directory / f"imagesTr/{case}_0000.nii.gz").get_fdata()
    return Scan(image[None], nib.load(directory / f"labelsTr/{case}.nii.gz").get_fdata().astype(np.uint8), 1.0)


def _create_smooth_field(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return ndimage.zoom(rng.normal(size=(5, 5, 5)), np.divide(shape, 5))


def load_two_channels(index: int) -> Scan:
    """Add a simulated T2 image: the inverse contrast, with its own exponent, bias field and noise."""
    scan = load_hippocampus(index)
    rng = np.random.default_rng(index)
    scaled = (scan.channels[0] / np.percentile(scan.channels, 99.9)).clip(0, 1)
    second = (1.1 - scaled) ** rng.uniform(0.8, 1.4) * np.exp(0.05 * _create_smooth_field(rng, scaled.shape))
    second += rng.normal(0, 0.02, scaled.shape)
    return Scan(np.stack([scan.channels[0], second]), scan.mask, scan.spacing)


@cache
def _read_ct(directory: Path) -> tuple[np.ndarray, np.ndarray]:
    ids = np.asarray(nib.load(directory / "labels/example_seg_fast_force_split.nii.gz").dataobj)
    mask = np.select([ids == value for value in CT_IDS.values()], range(1, len(CT_IDS) + 1)).astype(np.uint8)
    return nib.load(directory / "images/example_ct.nii.gz").get_fdata(), mask


def load_deformed_ct(directory: Path, index: int) -> Scan:
    """Return a randomly rotated, scaled and deformed copy of the 3 mm CT in `directory`, at half its resolution."""
    image, mask = _read_ct(directory)
    rng = np.random.default_rng(index)
    shape = tuple(np.array(image.shape) // 2)
    matrix = Rotation.from_rotvec(rng.normal(0, 0.08, 3)).as_matrix() * 2 * rng.uniform(0.88, 1.12, 3)
    points = (np.indices(shape).T - np.divide(shape, 2)) @ matrix.T + np.divide(image.shape, 2)
    points = points.T + [3 * _create_smooth_field(rng, shape) for _ in range(3)]
    deformed = ndimage.map_coordinates(image, points, order=1, cval=-1000) + rng.normal(0, 15, shape)
    return Scan(deformed[None], ndimage.map_coordinates(mask, points, order=0), CT_SPACING)


def list_sources(ct_directory: Path) -> dict[str, Source]:
    counts = 32, 64
    parts = ["anterior", "posterior"]
    load_ct = partial(load_deformed_ct, ct_directory)
    return {
        "Hippocampus": Source("Dataset021_Review", ["T1"], parts, load_hippocampus, *counts),
        "Two channels": Source("Dataset022_ReviewTwoChannels", ["T1", "T2"], parts, load_two_channels, *counts),
        "CT": Source("Dataset023_ReviewCT", ["CT"], list(CT_IDS), load_ct, CT_CHOICE_COUNT, CT_REPORT_COUNT),
    }


def _measure_contrast(scan: Scan) -> np.ndarray:
    """Return each channel's standard deviation in and around the structures."""
    return scan.channels[:, ndimage.binary_dilation(scan.mask, iterations=2)].std(1)[:, None, None, None]


def iterate_degraded_scans(scan: Scan, rng: np.random.Generator) -> Iterator[tuple[str, Scan]]:
    """Yield `scan` with each degradation, at a random strength."""
    noise = rng.uniform(0.2, 2) * _measure_contrast(scan) * rng.normal(size=scan.channels.shape)
    yield "noise", Scan(scan.channels + noise, scan.mask, scan.spacing)
    blurred = ndimage.gaussian_filter(scan.channels, rng.uniform(0.5, 2.5), axes=(1, 2, 3))
    yield "blur", Scan(blurred, scan.mask, scan.spacing)
    axis = rng.normal(size=3)
    matrix = Rotation.from_rotvec(axis / np.linalg.norm(axis) * rng.uniform(15, 75), degrees=True).as_matrix()
    center = (np.array(scan.mask.shape) - 1) / 2
    rotate = partial(ndimage.affine_transform, matrix=matrix, offset=center - matrix @ center)
    channels = np.array([rotate(channel, order=1, mode="nearest") for channel in scan.channels])
    yield "tilt", Scan(channels, rotate(scan.mask, order=0), scan.spacing)
    crop_axis = rng.integers(3)
    length = scan.mask.shape[crop_axis]
    kept_count = round(length * rng.uniform(0.45, 0.8))
    kept = np.arange(kept_count) + rng.integers(2) * (length - kept_count)
    yield "crop", Scan(scan.channels.take(kept, crop_axis + 1), scan.mask.take(kept, crop_axis), scan.spacing)


def iterate_wrong_scans(scan: Scan, ct_directory: Path, rng: np.random.Generator) -> Iterator[tuple[str, Scan]]:
    """Yield inputs of the size of `scan` that its model must not be trusted on."""
    empty = np.zeros_like(scan.mask)
    spatial_axes = 1, 2, 3
    mean = scan.channels.mean(spatial_axes, keepdims=True)
    noise = rng.normal(mean, scan.channels.std(spatial_axes, keepdims=True), scan.channels.shape)
    yield "pure noise", Scan(noise, empty, scan.spacing)
    if len(scan.channels) > 1:
        yield "swapped channels", Scan(scan.channels[::-1], empty, scan.spacing)
    elif scan.spacing == CT_SPACING:
        # A brain's structure, with the CT's own histogram.
        brain = load_hippocampus(int(rng.integers(TRAINING_CASE_COUNT))).channels[0]
        ranks = ndimage.zoom(brain, np.divide(empty.shape, brain.shape), order=1).argsort(None).argsort()
        matched = np.sort(scan.channels, None)[ranks].reshape(scan.channels.shape)
        yield "other anatomy", Scan(matched, empty, scan.spacing)
    else:
        image, _ = _read_ct(ct_directory)
        corner = rng.uniform(0.25, 0.6, 3) * image.shape
        crop = ndimage.affine_transform(image, [1 / 3] * 3, corner, empty.shape, order=1)
        yield "other anatomy", Scan(crop[None], empty, scan.spacing)
