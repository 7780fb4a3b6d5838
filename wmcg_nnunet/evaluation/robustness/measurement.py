"""Predicts a transformed scan, applies the inverse transform to the logits, and scores on the scan's grid."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import nibabel as nib
import numpy as np
import torch
from torch import Tensor

from wmcg_nnunet.errors import InputError
from wmcg_nnunet.evaluation.metrics import compute_label_dice
from wmcg_nnunet.evaluation.robustness.schema import TransformScores
from wmcg_nnunet.evaluation.robustness.transforms import Transform
from wmcg_nnunet.images.geometry import (
    check_size,
    describe_geometry_mismatch,
    get_array,
    get_orientation,
    reorient_image,
)
from wmcg_nnunet.inference.postprocessing import Postprocessing
from wmcg_nnunet.inference.preprocessing import PreprocessedCase
from wmcg_nnunet.inference.segmenter import Segmenter
from wmcg_nnunet.ops.warp import get_enclosing_shape, is_signed_permutation, warp_slabs, warp_volume
from wmcg_nnunet.results.locations import get_sibling_model
from wmcg_nnunet.results.models import TrainedModel

SLAB_PLANE_COUNT = 16


def load_stages(
    directory: Path, folds: Sequence[str] | None, device: torch.device, mirror: bool, check_units: bool = True
) -> list[Segmenter]:
    """Return the model in `directory`, preceded by its earlier stages if it is a cascade."""
    model = TrainedModel(directory, folds)
    stages = [Segmenter(model, device, mirror, check_units=check_units)]
    if previous_name := model.configuration.previous_stage_name:
        previous_directory = get_sibling_model(model.directory, configuration=previous_name)
        if not previous_directory.is_dir():
            raise InputError(
                f"{model.directory} is a cascade, and needs its first stage at {previous_directory}. Copy it there."
            )
        stages = load_stages(previous_directory, model.folds, device, mirror, check_units) + stages
    return stages


def _convert_to_voxel_matrix(segmenter: Segmenter, case: PreprocessedCase, matrix: np.ndarray) -> np.ndarray:
    """Convert `matrix` from patient coordinates in mm to voxel coordinates of the network's grid."""
    axes, signs = nib.io_orientation(case.reoriented.affine)[::-1][segmenter.model.plans.transpose_forward].T
    voxel_to_patient = np.zeros((3, 3))
    voxel_to_patient[axes.astype(int), range(3)] = signs * segmenter.resampler.get_spacings(case.properties)[0]
    return np.linalg.solve(voxel_to_patient, matrix @ voxel_to_patient)


def _transform_voxels(voxels: Tensor, matrix: np.ndarray) -> Tensor:
    shape = get_enclosing_shape(voxels.shape[1:], matrix)
    check_size(tuple(shape), "The transformed scan")
    # The scan is already normalized, so the empty corners equal nnU-Net's zero padding and change no statistic.
    return warp_volume(voxels, np.linalg.inv(matrix), shape)


def _predict_transformed_logits(segmenter: Segmenter, voxels: Tensor, matrix: np.ndarray) -> Sequence[Tensor]:
    """Predict the transformed scan, and return the logits as slabs on the grid of `voxels`."""
    transformed = _transform_voxels(voxels, matrix)
    if is_signed_permutation(matrix):
        logits = warp_volume(torch.cat(list(segmenter.predict_logits(transformed)), 1), matrix, voxels.shape[1:])
    else:
        # Each slab is warped back as it is predicted, because the transformed logits can be three times as large.
        logits = warp_slabs(segmenter.predict_logits(transformed), transformed.shape[1:], matrix, voxels.shape[1:])
    return logits.split(SLAB_PLANE_COUNT, 1)


def _predict_control_logits(segmenter: Segmenter, voxels: Tensor, matrix: np.ndarray) -> Iterable[Tensor]:
    """Predict the interpolation control: the scan after `matrix` and its inverse, so interpolated twice."""
    return segmenter.predict_logits(warp_volume(_transform_voxels(voxels, matrix), matrix, voxels.shape[1:]))


class CaseEvaluator:
    """Scores one model on one labeled scan under any transform. The constructor predicts the untransformed scan.

    Args:
        stages: The model, from `load_stages`.
        channels: One image per input channel.
        labels: The reference label map, on the grid of `channels` in any orientation.
        postprocessing: The steps to apply to every predicted mask.

    Raises:
        InputError: If `labels` has a different grid, a single slice, or an id that the model lacks.
    """

    def __init__(
        self,
        stages: list[Segmenter],
        channels: list[nib.Nifti1Image],
        labels: nib.Nifti1Image,
        postprocessing: Postprocessing | None = None,
    ) -> None:
        if mismatch := describe_geometry_mismatch(channels[0], labels):
            raise InputError(f"The labels are not on the scan's grid: {mismatch}. Resample them to it.")
        if min(labels.shape) == 1:
            raise InputError(f"The scan of shape {labels.shape} has one slice, and cannot be rotated. Use 3D scans.")
        self.stages = stages
        self.channels = channels
        self.model = stages[-1].model
        self.postprocessing = postprocessing
        self.reference = get_array(reorient_image(labels, get_orientation(channels[0])))
        ignore_label = self.model.labels.ignore_label
        self.reference_ids = np.unique(self.reference.T[self.reference.T != 0]).tolist()
        if unknown_ids := set(self.reference_ids) - {ignore_label, *self.model.labels.all_labels}:
            raise InputError(
                f"The labels contain the id {min(unknown_ids):g}, which the model lacks. Use the dataset's label ids."
            )
        self.scored_mask = None if ignore_label is None else self.reference != ignore_label
        self.preprocessed = stages[0].preprocessor(channels)
        self.identity_mask, self.identity_logits = self._predict_mask(np.eye(3), _predict_transformed_logits)

    @torch.inference_mode()
    def _predict_mask[LogitsT: Iterable[Tensor]](
        self, matrix: np.ndarray, predict_logits: Callable[[Segmenter, Tensor, np.ndarray], LogitsT]
    ) -> tuple[np.ndarray, LogitsT]:
        """Return the label map on the scan's grid, and the last stage's logits on the network's grid."""
        mask = None
        for stage in self.stages:
            case = self.preprocessed if mask is None else stage.preprocessor(self.channels, mask)
            voxel_matrix = _convert_to_voxel_matrix(stage, case, matrix)
            logits = predict_logits(stage, case.voxels.to(stage.device), voxel_matrix)
            mask = stage.restore_mask(case, logits)
        assert mask is not None
        labels = get_array(mask)
        if self.postprocessing:
            self.postprocessing.apply(labels)
        return labels, logits

    def _compute_dice(self, predicted: np.ndarray, reference: np.ndarray) -> list[float | None]:
        return compute_label_dice(predicted, reference, self.model.label_groups, self.scored_mask)

    def _compute_probability_rmse(self, logits: Sequence[Tensor]) -> float:
        """Return the RMSE over classes and voxels against the probabilities for the untransformed scan."""
        squared_error = 0.0
        for slab, identity_slab in zip(logits, self.identity_logits, strict=True):
            probabilities = self.model.labels.apply_inference_nonlin(slab)
            identity_probabilities = self.model.labels.apply_inference_nonlin(identity_slab)
            squared_error += float((probabilities - identity_probabilities).square().sum())
        return (squared_error / sum(slab.numel() for slab in logits)) ** 0.5

    def score_transform(self, transform: Transform) -> TransformScores:
        transformed_mask = self.identity_mask
        control_mask = self.identity_mask
        rmse = 0.0
        if not np.allclose(transform.matrix, np.eye(3)):
            voxel_matrix = _convert_to_voxel_matrix(self.stages[0], self.preprocessed, transform.matrix)
            # A signed permutation interpolates nothing, but it need not be one on the grid of a later stage.
            if len(self.stages) > 1 or not is_signed_permutation(voxel_matrix):
                control_mask = self._predict_mask(transform.matrix, _predict_control_logits)[0]
            transformed_mask, logits = self._predict_mask(transform.matrix, _predict_transformed_logits)
            rmse = self._compute_probability_rmse(logits)
        return TransformScores(
            dice=self._compute_dice(transformed_mask, self.reference),
            dice_interpolated=self._compute_dice(control_mask, self.reference),
            agreement=self._compute_dice(transformed_mask, self.identity_mask),
            rmse=rmse,
        )
