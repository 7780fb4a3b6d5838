"""Computes and caches the masks of ensembles, one case at a time. No probabilities are written."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from rich.progress import track

import wmcg_nnunet
from wmcg_nnunet.errors import InputError
from wmcg_nnunet.evaluation.report.probabilities import CasePrediction, ProbabilitySource
from wmcg_nnunet.images.memory import get_available_memory

MEMORY_HEADROOM = 2  # in probability volumes: the next model's, and the memory that predicting it takes


@dataclass(eq=False)
class Ensemble:
    """Two models, and the cache of their masks before post-processing."""

    first: ProbabilitySource
    second: ProbabilitySource
    cache_directory: Path
    error: InputError | None = None  # why a mask could not be computed

    @property
    def members(self) -> tuple[ProbabilitySource, ProbabilitySource]:
        return self.first, self.second

    @cached_property
    def mask_paths(self) -> dict[str, Path]:
        """The cached mask of each case that both models held out. Its name depends on both folds' checkpoints."""
        paths = {}
        for case in filter(self.second.pairs.__contains__, self.first.pairs):
            inputs = wmcg_nnunet.__version__, case, sorted(member.identify_case(case) for member in self.members)
            key = hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]
            paths[case] = self.cache_directory / (key + self.first.model.dataset_json["file_ending"])
        return paths

    def list_pending_cases(self) -> list[str]:
        return [case for case, path in self.mask_paths.items() if not path.is_file()]

    def write_mask(self, case: str, first: CasePrediction, second: CasePrediction) -> None:
        """Write the mask of the mean probabilities, in the format and geometry of the validation masks."""
        second_probabilities, second_mask = second.align_to(first)
        if second_mask.shape != first.mask.shape:
            raise InputError(
                f"The validation masks of {case} have the shapes {first.mask.shape} and {second_mask.shape}. Validate "
                "both models on the same data with --val."
            )
        mask = first.mask.copy()
        for index, plane in enumerate(mask):
            # Where both models give the same label, so does their mean.
            rows, columns = np.nonzero(plane != second_mask[index])
            if rows.size:
                total = first.probabilities[:, index, rows, columns] + second_probabilities[:, index, rows, columns]
                plane[rows, columns] = self.first.model.labels.convert_probabilities_to_segmentation(total / 2)
        name = self.mask_paths[case].name
        self.cache_directory.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=self.cache_directory) as temporary_directory:
            self.first.reader.write_seg(mask, str(Path(temporary_directory, name)), first.properties)
            # Some formats have a second file, which must be in place before the mask is.
            for path in sorted(Path(temporary_directory).iterdir(), key=lambda path: path.name == name):
                path.replace(self.cache_directory / path.name)


def _load_members(ensemble: Ensemble, case: str, loaded: dict[ProbabilitySource, CasePrediction]) -> None:
    """Add both members to `loaded`. If memory is low, other models are evicted, and later loaded again."""
    for member in ensemble.members:
        if member in loaded:
            continue
        volume_bytes = max((prediction.probabilities.nbytes for prediction in loaded.values()), default=0)
        if get_available_memory() < MEMORY_HEADROOM * volume_bytes:
            for other in loaded.keys() - set(ensemble.members):
                del loaded[other]
        loaded[member] = member.load_case(case)


def write_pending_masks(ensembles: list[Ensemble]) -> None:
    """Write each mask that is not cached. An ensemble that fails gets an `error`, and the others continue."""
    ensembles_by_case: dict[str, list[Ensemble]] = {}
    for ensemble in ensembles:
        for case in ensemble.list_pending_cases():
            ensembles_by_case.setdefault(case, []).append(ensemble)
    for case, pending in track(ensembles_by_case.items(), "Ensembling", transient=True):
        loaded: dict[ProbabilitySource, CasePrediction] = {}
        for ensemble in (ensemble for ensemble in pending if ensemble.error is None):
            try:
                _load_members(ensemble, case, loaded)
                ensemble.write_mask(case, loaded[ensemble.first], loaded[ensemble.second])
            except InputError as error:
                ensemble.error = error.with_traceback(None)  # the traceback would keep the probabilities in memory
