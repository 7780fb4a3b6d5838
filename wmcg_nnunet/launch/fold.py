"""Trains one fold in this process: alone, or as one of torchrun's ranks on any number of machines."""

import os
import signal
import threading
from pathlib import Path

import torch
import torch.distributed as dist

from wmcg_nnunet.errors import InputError
from wmcg_nnunet.ops.gpu import require_gpu
from wmcg_nnunet.results import checkpoints, leakage
from wmcg_nnunet.results.folds import Fold
from wmcg_nnunet.results.locations import Experiment
from wmcg_nnunet.trainers.trainer import WMCGTrainer, find_trainer


def make_trainer(experiment: Experiment, fold: int | str, device: torch.device) -> WMCGTrainer:
    plans, dataset_json = experiment.read_plans_and_dataset_json()
    trainer_class = find_trainer(experiment.trainer)
    return trainer_class(plans | {"continue_training": True}, experiment.configuration, fold, dataset_json, device)


def configure_device(device: torch.device) -> None:
    """On a GPU, select this rank's device and set the options of nnUNetv2_train."""
    if device.type == "cuda":
        require_gpu()
        local_rank = int(os.environ.get("LOCAL_RANK", 0))
        if local_rank >= torch.cuda.device_count():
            raise InputError(f"This machine has {torch.cuda.device_count()} GPUs. Lower torchrun's --nproc-per-node.")
        torch.cuda.set_device(local_rank)
        torch.set_num_threads(1)
        torch.backends.cudnn.benchmark = True


def train_fold(
    experiment: Experiment,
    fold: int | str,
    device: torch.device,
    save_probabilities: bool = False,
    pretrained: Path | None = None,
) -> None:
    """Train or resume a fold, then validate it. A validated fold is skipped, so a requeued job just exits."""
    configure_device(device)
    if dist.is_torchelastic_launched():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    trainer = make_trainer(experiment, fold, device)
    if not leakage.find_validation_problem(trainer.results_fold, trainer.dataset_directory):
        print(f"{trainer.results_fold.directory} is finished.")
    else:
        if pretrained:
            trainer.initialize()
            trainer.load_pretrained(find_pretrained_checkpoint(pretrained, fold))
        trainer.run_training()
        trainer.perform_actual_validation(save_probabilities)
    if dist.is_initialized():
        dist.destroy_process_group()


def find_pretrained_checkpoint(source: Path, fold: int | str) -> Path:
    """Return the checkpoint for `source`, which is a checkpoint, a fold directory or a model directory.

    In a model directory, this selects the only trained fold if there is just one, and otherwise `fold`.
    """
    path = source
    if source.is_dir():
        trained_folds = [candidate for candidate in Fold.list_in(source) if candidate.is_trained()]
        default_fold = trained_folds[0] if len(trained_folds) == 1 else Fold(source, str(fold))
        path = (Fold.from_directory(source) or default_fold).find_checkpoint()
    path = checkpoints.find_file(path)
    if not path.is_file():
        raise InputError(
            f"{path} does not exist. --pretrained-weights must be a checkpoint, or the directory of a finished fold."
        )
    return path


def stop_with_parent() -> None:
    """Send SIGTERM to this process when its standard input closes, which happens however the parent dies."""

    def wait_for_eof() -> None:
        while os.read(0, 1):
            pass
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=wait_for_eof, daemon=True).start()
