"""Reads a model's training budget from its checkpoint."""

import re
from pathlib import Path

from wmcg_nnunet.evaluation.models import get_trained_configuration
from wmcg_nnunet.evaluation.report.entries import ReportSource
from wmcg_nnunet.evaluation.report.schema import TrainingBudget
from wmcg_nnunet.results.checkpoints import read_checkpoint
from wmcg_nnunet.results.folds import Fold

BUFFER_KEY = re.compile(r"basis\.|running_|num_batches")  # bases and running statistics


def _count_parameters(checkpoint_path: Path) -> int:
    state_dict = read_checkpoint(checkpoint_path)["network_weights"]
    # A shared layer has several keys, so tensors are deduplicated by address.
    sizes = {tensor.data_ptr(): tensor.numel() for key, tensor in state_dict.items() if not BUFFER_KEY.search(key)}
    return sum(sizes.values())


def read_training_budget(entry: ReportSource) -> TrainingBudget:
    """Return the budget that the first fold of `entry` was trained with.

    It can differ from the plans, because upstream nnU-Net's trainers ignore the `wmcg` block.
    """
    if not entry.model or not entry.pairs or entry.members:
        return {}
    fold = Fold(entry.directory, str(entry.pairs[0].fold))
    metadata = fold.read_latest_metadata()
    if metadata is None:
        return {}
    configuration = get_trained_configuration(metadata).configuration
    is_wmcg_trainer = "wmcg" in metadata
    settings = configuration.get("wmcg") if is_wmcg_trainer else None
    steps_per_epoch = (settings or fold.read_trainer_attributes()).get("num_iterations_per_epoch")
    return TrainingBudget(
        trainer=metadata["trainer_name"],
        parameters=_count_parameters(fold.find_checkpoint()),
        epochs=metadata["current_epoch"],
        steps=metadata["current_epoch"] * int(steps_per_epoch) if steps_per_epoch else None,
        batch_size=configuration["batch_size"],
        patch_size=configuration["patch_size"],
        mirror_axes=list(metadata.get("inference_allowed_mirroring_axes") or ()),
        started_from=metadata["wmcg"].get("started_from") if is_wmcg_trainer else None,
        settings=settings,
        ignores_settings=not is_wmcg_trainer and "wmcg" in configuration,
    )
