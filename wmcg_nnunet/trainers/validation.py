"""A fold's final validation. It runs the steps of `wmcg predict` on preprocessed cases, and writes nnU-Net's files."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from nnunetv2.configuration import default_num_processes
from nnunetv2.evaluation.evaluate_predictions import compute_metrics, load_summary_json, save_summary_json
from nnunetv2.training.dataloading.nnunet_dataset import nnUNetBaseDataset

from wmcg_nnunet.config.undrawn_labels import UndrawnLabels
from wmcg_nnunet.files import atomic_write
from wmcg_nnunet.inference.logits import LogitPredictor
from wmcg_nnunet.inference.preprocessing import append_previous_stage
from wmcg_nnunet.inference.restoration import LogitResampler
from wmcg_nnunet.integration.compatibility import load_properties, save_properties
from wmcg_nnunet.results.folds import Fold, Progress
from wmcg_nnunet.results.summaries import summarize_cases
from wmcg_nnunet.trainers.base import BaseTrainer

MAX_SCORING_THREADS = 4  # each holds two masks as float32


@dataclass
class Validator:
    fold: Fold
    file_suffix: str
    predict_logits: LogitPredictor
    resampler: LogitResampler

    def _write_case(self, case: str, mask: np.ndarray, probabilities: np.ndarray | None, properties: dict) -> None:
        stem = self.fold.validation / case
        self.resampler.plans.image_reader_writer_class().write_seg(mask, f"{stem}{self.file_suffix}", properties)
        if probabilities is not None:
            np.savez_compressed(f"{stem}.npz", probabilities=probabilities)
            save_properties(properties, stem)

    def predict_cases(self, dataset: nnUNetBaseDataset, save_probabilities: bool, log: Callable[[str], None]) -> None:
        """Predict every case of nnU-Net's `dataset`, and write each while the next one is predicted."""
        self.fold.validation.mkdir(exist_ok=True)
        pending: Future | None = None
        with ThreadPoolExecutor(1) as writer:
            for case in dataset.identifiers:
                log(f"predicting {case}")
                image, _, previous_mask, *_ = dataset.load_case(case)
                properties = load_properties(Path(dataset.source_folder, case))
                voxels = np.require(image[:], requirements="W")
                if previous_mask is not None:
                    voxels = append_previous_stage(voxels, previous_mask[:], self.resampler.labels)
                logits = self.predict_logits(torch.from_numpy(voxels))
                probabilities = None
                if save_probabilities:
                    probabilities = self.resampler.compute_probabilities(logits, voxels.shape[1:], properties)
                    mask = self.resampler.convert_to_mask(probabilities)
                else:
                    mask = self.resampler.compute_mask(logits, voxels.shape[1:], properties)
                if pending:
                    pending.result()
                pending = writer.submit(self._write_case, case, mask, probabilities, properties)
        if pending:
            pending.result()

    def _score_case(self, reference_directory: Path, case: str) -> dict[str, Any]:
        labels = self.resampler.labels
        name = case + self.file_suffix
        return compute_metrics(
            str(reference_directory / name),
            str(self.fold.validation / name),
            self.resampler.plans.image_reader_writer_class(),
            labels.foreground_regions if labels.has_regions else labels.foreground_labels,
            labels.ignore_label,
        )

    def write_summary(
        self, cases: list[str], reference_directory: Path, undrawn_labels: UndrawnLabels
    ) -> dict[str, Any]:
        """Write and return nnU-Net's summary.json. The upstream function starts processes that each import torch."""
        with ThreadPoolExecutor(min(default_num_processes, MAX_SCORING_THREADS)) as pool:
            results = list(pool.map(partial(self._score_case, reference_directory), sorted(cases)))
        return _write_summary(self.fold, summarize_cases(results, undrawn_labels, self.file_suffix))


def restrict_summary(fold: Fold, undrawn_labels: UndrawnLabels, file_suffix: str) -> None:
    """Remove undrawn labels from a summary.json of nnU-Net's validation, which scores them without the import hook."""
    results = load_summary_json(str(fold.summary))["metric_per_case"]
    _write_summary(fold, summarize_cases(results, undrawn_labels, file_suffix))


def _write_summary(fold: Fold, summary: dict[str, Any]) -> dict[str, Any]:
    with atomic_write(fold.summary) as temporary_path:
        save_summary_json(summary, str(temporary_path))
    return summary


def prepare_validation(trainer: BaseTrainer, cases: list[str]) -> None:
    """Report the stage, and remove the files of an earlier validation."""
    if trainer.rank == 0:
        trainer.results_fold.write_progress(Progress("validating", trainer.num_epochs, trainer.num_epochs))
        trainer.results_fold.clear_validation(trainer.dataset_json["file_ending"], cases)
    if trainer.is_ddp:
        dist.barrier()


def run_validation(trainer: BaseTrainer, cases: list[str], save_probabilities: bool) -> None:
    """Predict this rank's partition of `cases`. Rank 0 then scores all of them."""
    suffix = trainer.dataset_json["file_ending"]
    configuration = trainer.configuration_manager
    trainer.set_deep_supervision_enabled(False)
    mirror_axes = trainer.inference_allowed_mirroring_axes or ()
    predictor = LogitPredictor(
        [trainer.unwrap_network().eval()], trainer.label_manager, configuration.patch_size, mirror_axes, trainer.device
    )
    resampler = LogitResampler(trainer.plans_manager, configuration, trainer.label_manager)
    validator = Validator(trainer.results_fold, suffix, predictor, resampler)
    local_cases = cases[trainer.rank :: dist.get_world_size()] if trainer.is_ddp else cases
    dataset = trainer.dataset_class(
        trainer.preprocessed_dataset_folder, local_cases, trainer.folder_with_segs_from_previous_stage
    )
    validator.predict_cases(dataset, save_probabilities, trainer.print_to_log_file)
    trainer.set_deep_supervision_enabled(trainer.enable_deep_supervision)
    if trainer.is_ddp:
        dist.barrier()
    if trainer.rank == 0:
        summary = validator.write_summary(cases, trainer.dataset_directory / "gt_segmentations", trainer.undrawn_labels)
        for label, metrics in summary["mean"].items():
            trainer.logger.log_summary(f"final_val/class_{label}_dice", metrics["Dice"])
        trainer.logger.log_summary("final_val/foreground_dice", summary["foreground_mean"]["Dice"])
        trainer.print_to_log_file("Validation complete")
        trainer.print_to_log_file("Mean Validation Dice: ", summary["foreground_mean"]["Dice"])
