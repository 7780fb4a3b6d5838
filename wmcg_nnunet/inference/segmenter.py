"""One model's steps of a prediction: `preprocess`, `predict_logits`, and `restore_mask` or `restore_probabilities`."""

from collections.abc import Iterable, Iterator
from math import prod

import nibabel as nib
import torch
from torch import Tensor

from wmcg_nnunet.config.plans import has_linear_export
from wmcg_nnunet.errors import InputError
from wmcg_nnunet.inference.logits import LogitPredictor
from wmcg_nnunet.inference.preprocessing import PreprocessedCase, Preprocessor
from wmcg_nnunet.inference.restoration import LogitResampler, restore_geometry
from wmcg_nnunet.inference.review.evidence import Evidence
from wmcg_nnunet.inference.sliding_window import ProgressCallback
from wmcg_nnunet.results.models import TrainedModel


class Segmenter:
    def __init__(
        self,
        model: TrainedModel,
        device: torch.device,
        mirror: bool = True,
        fast: bool = False,
        check_units: bool = True,
    ) -> None:
        configuration = model.configuration
        if not has_linear_export(configuration.configuration):
            raise InputError("This model's plans specify a custom output resampling. Use nnUNetv2_predict.")
        self.model = model
        self.device = device
        self.mirror_axes = list(model.mirror_axes) if mirror and not fast else []
        self.preprocessor = Preprocessor(model, device, check_units)
        self.logit_predictor = LogitPredictor(
            model.networks, model.labels, configuration.patch_size, self.mirror_axes, device, fast
        )
        self.resampler = LogitResampler(model.plans, configuration, model.labels)

    def __call__(self, *channels: nib.Nifti1Image) -> nib.Nifti1Image:
        case = self.preprocessor(channels)
        return self.restore_mask(case, self.predict_logits(case.voxels))

    def create_evidence(self, case: PreprocessedCase) -> Evidence:
        spacing, _ = self.resampler.get_spacings(case.properties)
        return Evidence(self.model, case.voxels.numpy(), spacing)

    def predict_logits(
        self, voxels: Tensor, progress: ProgressCallback | None = None, evidence: Evidence | None = None
    ) -> Iterator[Tensor]:
        if evidence is None:
            return self.logit_predictor(voxels, progress)
        return evidence.observe(self.logit_predictor(voxels, progress, evidence.agreement))

    def restore_mask(self, case: PreprocessedCase, logits: Iterable[Tensor]) -> nib.Nifti1Image:
        return restore_geometry(case, self.resampler.compute_mask(logits, case.voxels.shape[1:], case.properties))

    def restore_probabilities(self, case: PreprocessedCase, logits: Iterable[Tensor]) -> nib.Nifti1Image:
        probabilities = self.resampler.compute_probabilities(logits, case.voxels.shape[1:], case.properties)
        return restore_geometry(case, probabilities)

    def estimate_host_bytes(self, scan: nib.Nifti1Image) -> int:
        """Return the approximate peak of main memory for predicting `scan`."""
        shape = self.preprocessor.get_network_shape(scan).tolist()
        window = self.logit_predictor.window
        image_bytes = 4 * self.model.channel_count * (3 * prod(scan.shape) + 2 * prod(shape))
        logit_bytes = 4 * (window.class_count + 2) * window.patch_size[0] * prod(shape[1:])
        return image_bytes + (logit_bytes if self.device.type == "cpu" else 0)
