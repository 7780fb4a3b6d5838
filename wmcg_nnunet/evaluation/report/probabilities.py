"""A model's probabilities for its held-out cases: those that validation stored with --npz, or else predicted."""

import zlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self
from zipfile import BadZipFile

import nibabel as nib
import numpy as np
import torch

from wmcg_nnunet.config.readers import find_reader_class
from wmcg_nnunet.errors import InputError
from wmcg_nnunet.evaluation.models import get_trained_configuration, is_supported_by_predictor
from wmcg_nnunet.evaluation.raw_cases import list_raw_cases, read_raw_channels
from wmcg_nnunet.evaluation.report.entries import ReportSource
from wmcg_nnunet.images.geometry import get_array, get_loaded_orientation
from wmcg_nnunet.images.memory import require_memory
from wmcg_nnunet.inference.provenance import compute_file_digest
from wmcg_nnunet.inference.restoration import LogitResampler
from wmcg_nnunet.inference.segmenter import Segmenter
from wmcg_nnunet.results.checkpoints import read_metadata
from wmcg_nnunet.results.checksums import read_checksums
from wmcg_nnunet.results.locations import get_root
from wmcg_nnunet.results.models import ModelDirectory, TrainedModel

# Validating the same weights again changes a few voxels by rounding. Other weights change far more.
MAX_CHANGED_FOREGROUND_RATIO = 1e-3


class MissingProbabilitiesError(InputError):
    """A case has no usable stored probabilities, and predicting them was not requested."""


@dataclass(frozen=True)
class CasePrediction:
    """One model's output for one case. The spatial axes are (z, y, x), as nnU-Net's readers give them."""

    probabilities: np.ndarray  # the first axis has the classes or the regions
    mask: np.ndarray
    properties: dict[str, Any]  # nnU-Net's record of the geometry

    def align_to(self, other: Self) -> tuple[np.ndarray, np.ndarray]:
        """Return views of the probabilities and the mask, with the axes of `other`."""
        orientations = [get_loaded_orientation(prediction.properties) for prediction in (self, other)]
        if None in orientations:
            return self.probabilities, self.mask
        transform = nib.orientations.ornt_transform(*map(nib.orientations.axcodes2ornt, orientations))
        return nib.apply_orientation(self.probabilities.T, transform).T, nib.apply_orientation(self.mask.T, transform).T


class ProbabilitySource:
    """Gives each case's probabilities from the fold that held it out."""

    def __init__(self, entry: ReportSource, model: ModelDirectory, device: torch.device | None) -> None:
        """`entry` must have a case. Without a `device`, nothing is predicted."""
        self.entry = entry
        self.model = model
        self.device = device
        self.pairs = {pair.case: pair for pair in entry.pairs}
        self._checkpoint_paths = {fold.name: fold.find_checkpoint() for fold in entry.list_scored_folds()}
        metadata, *_ = map(read_metadata, self._checkpoint_paths.values())  # also rejects an unreadable checkpoint
        configuration = get_trained_configuration(metadata)
        if not is_supported_by_predictor(configuration):
            raise InputError("`wmcg predict` supports neither a cascade's second stage nor a custom output resampling.")
        # The reader in the model's plans.json is for new scans, and can differ from the one that validation used.
        reader_name = metadata["init_args"]["plans"]["image_reader_writer"]
        try:
            self.reader = find_reader_class(reader_name)()
        except RuntimeError:
            raise InputError(f"Its image reader, {reader_name}, is not installed.") from None
        self.resampler = LogitResampler(model.plans, configuration, model.labels)
        self._segmenter: Segmenter | None = None

    @cached_property
    def _checkpoint_checksums(self) -> dict[str, object]:
        return {
            name: read_checksums(path) or compute_file_digest(path) for name, path in self._checkpoint_paths.items()
        }

    @cached_property
    def _scan_paths(self) -> dict[str, list[str]]:
        raw_directory = get_root("nnUNet_raw") / self.model.plans.dataset_name
        paths = {case: files["images"] for case, files in list_raw_cases(raw_directory).items()}
        for case in self.pairs:
            if case not in paths or not all(Path(path).is_file() for path in paths[case]):
                raise InputError(f"{raw_directory} lacks the scan of {case}. Restore it, or omit --ensembles.")
        return paths

    def identify_case(self, case: str) -> str:
        """Return text that changes if the fold that holds `case` out is trained or validated with another result."""
        pair = self.pairs[case]
        return repr((self._checkpoint_checksums[str(pair.fold)], compute_file_digest(pair.prediction)))

    def get_stored_path(self, case: str) -> Path:
        return self.pairs[case].prediction.with_name(f"{case}.npz")

    def _read_stored(self, case: str, validation_mask: np.ndarray, properties: dict[str, Any]) -> CasePrediction | None:
        """Return None unless the file gives `validation_mask`. A validation without --npz leaves older files behind."""
        try:
            with self.get_stored_path(case).open("rb") as file:
                probabilities = np.load(file)["probabilities"]
        except (OSError, EOFError, ValueError, KeyError, BadZipFile, zlib.error):
            return None
        if probabilities.shape != (self.model.labels.num_segmentation_heads, *validation_mask.shape):
            return None
        mask = self.resampler.convert_to_mask(probabilities)
        if np.count_nonzero(mask != validation_mask) > MAX_CHANGED_FOREGROUND_RATIO * np.count_nonzero(mask):
            return None
        return CasePrediction(probabilities, mask, properties)

    def _predict_probabilities(self, case: str, device: torch.device, probability_bytes: int) -> np.ndarray:
        channels = read_raw_channels(self.reader, self._scan_paths[case])
        folds = [str(self.pairs[case].fold)]
        if self._segmenter is None or self._segmenter.model.folds != folds:
            # The scans are those of the training dataset, so their units need no check.
            self._segmenter = Segmenter(TrainedModel(self.model.directory, folds), device, check_units=False)
        require_memory(probability_bytes + self._segmenter.estimate_host_bytes(channels[0]), f"Predicting {case}")
        preprocessed = self._segmenter.preprocessor(channels)
        logits = self._segmenter.predict_logits(preprocessed.voxels)
        return get_array(self._segmenter.restore_probabilities(preprocessed, logits)).T

    def load_case(self, case: str) -> CasePrediction:
        """Return the stored prediction of `case`, or else predict it.

        Raises:
            MissingProbabilitiesError: If it would have to be predicted, and there is no device.
            InputError: If it does not fit in memory, or its scan is missing.
        """
        # The mask has the geometry that is stored beside the probabilities, where it can be a pickle.
        (validation_mask,), properties = self.reader.read_seg(str(self.pairs[case].prediction))
        probability_bytes = 4 * self.model.labels.num_segmentation_heads * validation_mask.size
        require_memory(probability_bytes, f"Ensembling {case}")
        if prediction := self._read_stored(case, validation_mask, properties):
            return prediction
        if self.device is None:
            raise MissingProbabilitiesError(f"{self.get_stored_path(case)} is corrupt or from an earlier validation.")
        probabilities = self._predict_probabilities(case, self.device, probability_bytes)
        return CasePrediction(probabilities, self.resampler.convert_to_mask(probabilities), properties)
