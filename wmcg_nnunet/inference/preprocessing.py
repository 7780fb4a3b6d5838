"""The first step of a prediction: from a scan to the network's input."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import nibabel as nib
import numpy as np
import torch
from nibabel.processing import resample_to_output
from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor
from nnunetv2.preprocessing.resampling.default_resampling import compute_new_shape
from nnunetv2.utilities.label_handling.label_handling import LabelManager, convert_labelmap_to_one_hot
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager
from torch import Tensor

from wmcg_nnunet.config.plans import resolve_spacing
from wmcg_nnunet.errors import InputError
from wmcg_nnunet.images import units
from wmcg_nnunet.images.geometry import (
    check_size,
    compute_shear,
    describe_geometry_mismatch,
    get_affine_in_mm,
    get_array,
    get_orientation,
    get_spacing_in_mm,
    reorient_image,
)
from wmcg_nnunet.inference.resampling import DEFAULT_IMAGE_RESAMPLING, resample_image
from wmcg_nnunet.results.models import TrainedModel

MAX_SHEAR_DEGREES = 2.0
CASCADE_ERROR_MESSAGE = (
    "This model is the second stage of a cascade. Use nnUNetv2_predict with -prev_stage_predictions."
)


class _DeviceResamplingConfiguration(ConfigurationManager):
    """Makes nnU-Net's preprocessor resample images on `device`, and skip the label map if there is none."""

    def __init__(self, configuration: dict[str, Any], device: torch.device) -> None:
        super().__init__(configuration)
        self.device = device

    @property
    def resampling_fn_data(self) -> Callable:
        planned = self.configuration["resampling_fn_data"], self.configuration["resampling_fn_data_kwargs"]
        if planned == DEFAULT_IMAGE_RESAMPLING:
            return partial(resample_image, device=self.device)
        return super().resampling_fn_data

    @property
    def resampling_fn_seg(self) -> Callable:
        return super().resampling_fn_seg if self.previous_stage_name else lambda *_: np.zeros(1)


@dataclass
class PreprocessedCase:
    source: nib.Nifti1Image  # the first channel as the caller gave it
    unsheared: nib.Nifti1Image  # `source` itself, unless its grid is sheared
    reoriented: nib.Nifti1Image  # `unsheared` in the orientation of the training data
    voxels: Tensor  # (channels, D, H, W), on the network's grid
    properties: dict[str, Any]  # nnU-Net's record of the spacing and the crop


def remove_shear(image: nib.Nifti1Image, order: int) -> nib.Nifti1Image:
    """Resample onto an orthogonal grid with a spline of this `order`."""
    voxels = get_array(image).astype(np.float32)
    # The new spacing is the perpendicular distance between the planes of the sheared grid.
    spacing = 1 / np.linalg.norm(np.linalg.inv(get_affine_in_mm(nib.as_closest_canonical(image)))[:3, :3], axis=1)
    return resample_to_output(nib.Nifti1Image(voxels, get_affine_in_mm(image)), spacing, order, cval=voxels.min())


class Preprocessor:
    def __init__(self, model: TrainedModel, device: torch.device, check_units: bool = True) -> None:
        self.model = model
        self.check_units = check_units
        self.configuration = _DeviceResamplingConfiguration(model.configuration.configuration, device)
        is_default = self.configuration.preprocessor_name == DefaultPreprocessor.__name__
        upstream_class = DefaultPreprocessor if is_default else self.configuration.preprocessor_class
        self._run_upstream = upstream_class(verbose=False).run_case_npy
        # A preprocessor with this parameter can skip the nonzero mask, whose hole filling takes seconds.
        if "return_seg" in inspect.signature(self._run_upstream).parameters:
            self._run_upstream = partial(self._run_upstream, return_seg=False)

    def get_network_shape(self, scan: nib.Nifti1Image) -> np.ndarray:
        """Return the shape of `scan` at the network's spacing, before any cropping."""
        scan = self._reorient(scan, scan)
        order = self.model.plans.transpose_forward
        spacing = get_spacing_in_mm(scan)[::-1][order]
        network_spacing = resolve_spacing(self.configuration.spacing, spacing.tolist())
        return compute_new_shape(np.array(scan.shape[::-1])[order], spacing, network_spacing)

    def _reorient(self, image: nib.Nifti1Image, first_channel: nib.Nifti1Image) -> nib.Nifti1Image:
        return reorient_image(image, self.model.orientation or get_orientation(first_channel))

    @contextmanager
    def _suggest_skipping_unit_checks(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise InputError(f"{error} If the scan is correct, predict with --no-check-units.") from None

    def _check_intensities(self, channels: Sequence[nib.Nifti1Image]) -> None:
        fingerprints = self.model.plans.foreground_intensity_properties_per_channel
        for index, channel in enumerate(channels):
            if self.configuration.normalization_schemes[index] == "CTNormalization":
                name = "The scan" if len(channels) == 1 else f"Channel {index:04}"
                with self._suggest_skipping_unit_checks():
                    units.check_hounsfield(channel, fingerprints[str(index)], name)

    def check_grid(self, scan: nib.Nifti1Image) -> None:
        """Check the spacing and the resampled size of `scan`, without reading its voxels."""
        if self.check_units:
            with self._suggest_skipping_unit_checks():
                units.check_spacing(scan, self.configuration.spacing)
        check_size(tuple(self.get_network_shape(scan)), "At the model's spacing, the scan")

    def check_channel_count(self, channel_count: int) -> None:
        if channel_count != self.model.channel_count:
            raise InputError(
                f"The model takes {self.model.channel_count} channels, named CASE_0000, CASE_0001 and so on; this case "
                f"has {channel_count}."
            )

    def check_channels(self, channels: Sequence[nib.Nifti1Image]) -> None:
        self.check_channel_count(len(channels))
        for channel in channels[1:]:
            if mismatch := describe_geometry_mismatch(channels[0], channel):
                raise InputError(f"The channels' geometry differs: {mismatch}. Register them to one grid.")
        voxels = get_array(channels[0])
        if voxels.min() == voxels.max():
            raise InputError(f"Every voxel is {voxels.min():g}. Export the scan again.")
        self.check_grid(channels[0])
        if self.check_units:
            self._check_intensities(channels)

    def __call__(
        self, channels: Sequence[nib.Nifti1Image], previous_mask: nib.Nifti1Image | None = None
    ) -> PreprocessedCase:
        """Preprocess `channels`. A cascade's second stage also requires `previous_mask`, on the same grid."""
        if self.configuration.previous_stage_name and previous_mask is None:
            raise InputError(CASCADE_ERROR_MESSAGE)
        self.check_channels(channels)
        source = channels[0]
        if compute_shear(source.affine) > MAX_SHEAR_DEGREES:
            channels = [remove_shear(channel, 1) for channel in channels]
            previous_mask = None if previous_mask is None else remove_shear(previous_mask, 0)
        reoriented = [self._reorient(channel, channels[0]) for channel in channels]
        # nnU-Net's readers give the axes in reverse.
        image = np.empty((len(reoriented), *reoriented[0].shape[::-1]), np.float32)
        for target, channel in zip(image, reoriented, strict=True):
            target[:] = get_array(channel).T
        mask = None
        if previous_mask is not None:
            mask = get_array(self._reorient(previous_mask, channels[0])).T[None].astype(np.int16)
        properties = {"spacing": get_spacing_in_mm(reoriented[0])[::-1].tolist()}
        voxels, mask, properties = self._run_upstream(
            image, mask, properties, self.model.plans, self.configuration, self.model.dataset_json
        )
        if previous_mask is not None:
            voxels = append_previous_stage(voxels, mask[0], self.model.labels)
        return PreprocessedCase(source, channels[0], reoriented[0], torch.from_numpy(voxels), properties)


def append_previous_stage(voxels: np.ndarray, mask: np.ndarray, labels: LabelManager) -> np.ndarray:
    """Return the input of a cascade's second stage: the image, then a channel for each label of the first's mask."""
    return np.vstack([voxels, convert_labelmap_to_one_hot(mask, labels.foreground_labels, voxels.dtype)])
