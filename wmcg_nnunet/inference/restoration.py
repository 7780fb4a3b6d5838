"""The third step of a prediction: from logits on the network's grid to labels or probabilities on the scan's."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import nibabel as nib
import numpy as np
import torch
from nibabel.processing import resample_from_to
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager
from torch import Tensor

from wmcg_nnunet.config.plans import resolve_spacing
from wmcg_nnunet.images.geometry import copy_geometry, get_affine_in_mm, get_array, get_orientation, reorient_image
from wmcg_nnunet.inference.preprocessing import PreprocessedCase
from wmcg_nnunet.inference.resampling import compute_source_positions, iterate_sample_chunks
from wmcg_nnunet.ops.stitching import get_kernels
from wmcg_nnunet.ops.stitching.reference import interpolate

Properties = dict[str, Any]


@dataclass
class LogitResampler:
    """Inverts nnU-Net's resampling, cropping and transposition, one chunk of logits at a time.

    Its methods take consecutive slabs of logits, their total spatial `shape`, and the case's `properties`. They return
    arrays with the axes of nnU-Net's reader.
    """

    plans: PlansManager
    configuration: ConfigurationManager
    labels: LabelManager

    @property
    def label_dtype(self) -> type:
        return np.uint8 if max(self.labels.all_labels) < 256 else np.int16

    def get_spacings(self, properties: Properties) -> tuple[list[float], list[float]]:
        """Return the spacing of the network's grid and that of the case, both in the plans' axis order."""
        case_spacing = [properties["spacing"][axis] for axis in self.plans.transpose_forward]
        return resolve_spacing(self.configuration.spacing, case_spacing), case_spacing

    def _iterate_chunks(
        self, logits: Iterable[Tensor], shape: Sequence[int], properties: Properties
    ) -> Iterator[tuple[tuple[slice, ...], Tensor, list[Tensor]]]:
        """Yield each chunk's slices in the uncropped case, the logits around it, and its positions within those."""
        resample = self.configuration.resampling_fn_probabilities
        spacings = self.get_spacings(properties)
        lengths = zip(shape, properties["shape_after_cropping_and_before_resampling"], strict=True)
        positions = [
            compute_source_positions(resample, axis, old, new, *spacings) for axis, (old, new) in enumerate(lengths)
        ]
        (start, _), *in_plane_bounds = properties["bbox_used_for_cropping"]
        for slab, slab_positions in iterate_sample_chunks(logits, positions):
            stop = start + len(slab_positions[0])
            yield (slice(start, stop), *(slice(*bounds) for bounds in in_plane_bounds)), slab, slab_positions
            start = stop

    @torch.inference_mode()
    def compute_mask(self, logits: Iterable[Tensor], shape: Sequence[int], properties: Properties) -> np.ndarray:
        mask: np.ndarray = np.zeros(properties["shape_before_cropping"], self.label_dtype)
        for slices, slab, positions in self._iterate_chunks(logits, shape, properties):
            if self.labels.has_regions:
                chunk = self.labels.convert_logits_to_segmentation(interpolate(slab, positions))
            else:
                chunk = get_kernels(slab).interpolate_argmax(slab, positions)
            mask[slices] = chunk.cpu().numpy()
        return mask.transpose(self.plans.transpose_backward)

    @torch.inference_mode()
    def compute_probabilities(
        self, logits: Iterable[Tensor], shape: Sequence[int], properties: Properties
    ) -> np.ndarray:
        """Return float32 probabilities with the classes, or the regions, as the first axis."""
        probabilities = np.zeros((self.labels.num_segmentation_heads, *properties["shape_before_cropping"]), np.float32)
        if not self.labels.has_regions:
            probabilities[0] = 1  # voxels outside nnU-Net's crop are background
        for slices, slab, positions in self._iterate_chunks(logits, shape, properties):
            chunk = interpolate(slab.contiguous(), positions)
            probabilities[:, *slices] = self.labels.apply_inference_nonlin(chunk).cpu().numpy()
        return probabilities.transpose(0, *(axis + 1 for axis in self.plans.transpose_backward))

    def convert_to_mask(self, probabilities: np.ndarray) -> np.ndarray:
        """Convert (classes, D, H, W) plane by plane, which needs no temporary array of that size."""
        mask: np.ndarray = np.empty(probabilities.shape[1:], self.label_dtype)
        for index in range(len(mask)):
            mask[index] = self.labels.convert_probabilities_to_segmentation(probabilities[:, index])
        return mask


def _resample_to_source(case: PreprocessedCase, volume: np.ndarray) -> np.ndarray:
    """Invert the removal of shear by nearest neighbor."""
    target = case.source.shape, get_affine_in_mm(case.source)
    components = np.moveaxis(volume.reshape(*case.unsheared.shape, -1), -1, 0)
    images = [nib.Nifti1Image(component, case.unsheared.affine) for component in components]
    resampled = [get_array(resample_from_to(image, target, 0, "nearest")) for image in images]
    return np.stack(resampled, -1).reshape(*case.source.shape, *volume.shape[3:])


def restore_geometry(case: PreprocessedCase, array: np.ndarray) -> nib.Nifti1Image:
    """Put a result of `LogitResampler` on the grid of the caller's scan. Classes become the fourth axis."""
    reoriented = nib.Nifti1Image(array.T, case.reoriented.affine)
    volume = get_array(reorient_image(reoriented, get_orientation(case.unsheared)))
    if case.unsheared is not case.source:
        volume = _resample_to_source(case, volume)
    return copy_geometry(case.source, volume)
