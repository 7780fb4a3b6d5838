"""The training loop. It calls nnU-Net's hooks in their upstream order, and also saves and stops within an epoch."""

import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from typing import Any, NoReturn

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_map_only

from wmcg_nnunet.trainers import data, preflight
from wmcg_nnunet.trainers.base import BaseTrainer
from wmcg_nnunet.trainers.divergence import DivergenceError
from wmcg_nnunet.trainers.interruption import get_exit_status
from wmcg_nnunet.trainers.progress import ProgressReporter


def run_training(trainer: BaseTrainer) -> None:
    """Lock the fold, resume it if it has a checkpoint, and train it to its last epoch."""
    with ExitStack() as stack:
        if trainer.rank == 0:
            stack.enter_context(trainer.results_fold.lock())
        if trainer.is_ddp:
            # Until rank 0 holds the lock, an earlier run may write, and the ranks would load different states.
            dist.barrier()
        stack.callback(lambda: data.stop_workers(trainer.dataloader_train, trainer.dataloader_val))
        if trainer.results_fold.is_trained():
            preflight.check_not_finished(trainer.results_fold, trainer.dataset_directory, trainer.continue_requested)
            trainer.resume()
            return
        trainer.on_train_start()
        with trainer.stop_request.listen(trainer.is_ddp):
            try:
                _run_epochs(trainer)
            except DivergenceError as error:
                _raise_divergence_error(trainer, str(error))
            # All ranks wait here for the final checkpoint, and either all of them validate or all of them exit.
            if signal_number := trainer.stop_request.poll():
                raise SystemExit(get_exit_status(signal_number))


def _run_epochs(trainer: BaseTrainer) -> None:
    fold = trainer.results_fold if trainer.rank == 0 else None
    progress = ProgressReporter(
        fold,
        trainer.patch_schedule.count_voxels(),
        trainer.num_iterations_per_epoch,
        trainer.device,
        trainer.print_to_log_file,
    )
    trainer.checkpoint_manager.restart_timer()
    try:
        while trainer.current_epoch < trainer.num_epochs:
            trainer.update_patch_size()
            trainer.on_epoch_start()
            progress.start_epoch(trainer.current_epoch)
            _run_training_steps(trainer, progress)
            _run_validation_steps(trainer, progress)
            progress.end_epoch()
            trainer.epoch_losses = []
            trainer.on_epoch_end()
        trainer.on_train_end()
    finally:
        # The fold stays locked until its last write has ended.
        trainer.checkpoint_manager.wait()


def _run_training_steps(trainer: BaseTrainer, progress: ProgressReporter) -> None:
    trainer.on_train_epoch_start()
    outputs: list[dict[str, Any]] = [{"loss": loss} for loss in trainer.epoch_losses]
    batches = _iterate_batches(trainer, trainer.dataloader_train, progress)
    for batch in islice(batches, trainer.num_iterations_per_epoch - len(outputs)):
        outputs.append(trainer.train_step(batch))
        trainer.epoch_losses.append(outputs[-1]["loss"])
        progress.end_step()
    losses = np.array(list(map(float, trainer.epoch_losses)))
    progress.end_training_steps()
    trainer.divergence.check_epoch(losses, has_loss_scaling=trainer.grad_scaler is not None)
    if skip_count := trainer.divergence.pop_skip_count():
        trainer.print_to_log_file(f"Skipped {skip_count} steps whose gradients were not finite")
    mean_loss = losses[np.isfinite(losses)].mean()
    trainer.on_train_epoch_end([output | {"loss": mean_loss} for output in outputs])


@torch.no_grad()
def _run_validation_steps(trainer: BaseTrainer, progress: ProgressReporter) -> None:
    trainer.on_validation_epoch_start()
    batches = islice(_iterate_batches(trainer, trainer.dataloader_val, progress), trainer.num_val_iterations_per_epoch)
    outputs = []
    for batch in batches:
        outputs.append(trainer.validation_step(batch))
        progress.end_validation_step()
    outputs = tree_map_only(Tensor, lambda tensor: tensor.cpu().numpy(), outputs)
    if not any(np.isfinite(output["loss"]) for output in outputs):
        raise DivergenceError("the loss is not finite on any validation batch")
    trainer.on_validation_epoch_end(outputs)


def _iterate_batches(trainer: BaseTrainer, loader: Iterator[dict], progress: ProgressReporter) -> Iterator[dict]:
    """Yield batches. The state is consistent between two steps, so this is where training saves and stops."""
    while True:
        with stop_on_worker_failure(trainer), progress.time_data_loading():
            batch = next(loader)
        _stop_if_requested(trainer)
        if trainer.checkpoint_manager.should_save():
            trainer.save_progress()
        trainer.checkpoint_manager.wait_if_overdue()
        yield batch


def _raise_divergence_error(trainer: BaseTrainer, symptom: str) -> NoReturn:
    outcome = (
        "The last good checkpoint is kept" if trainer.results_fold.list_checkpoints() else "No checkpoint was written"
    )
    message = (
        f"Training diverged in epoch {trainer.current_epoch}: {symptom}. {outcome}. Train another "
        "configuration with a lower initial_lr."
    )
    trainer.print_to_log_file(message, also_print_to_console=False)
    raise DivergenceError(message) from None


@contextmanager
def stop_on_worker_failure(trainer: BaseTrainer) -> Iterator[None]:
    """A scheduler signals every process of a job, so the data workers may die before this one gets the signal."""
    try:
        yield
    except Exception:
        _stop_if_requested(trainer, has_failed=True)
        raise


def _stop_if_requested(trainer: BaseTrainer, has_failed: bool = False) -> None:
    if signal_number := trainer.stop_request.poll(signal.SIGTERM if has_failed else 0):
        trainer.save_progress()
        trainer.checkpoint_manager.wait()
        trainer.print_to_log_file("Stopped. Run the same command to resume.")
        trainer.stop_request.wait_for_all_ranks()
        if trainer.stop_request.signal_number or not has_failed:
            raise SystemExit(get_exit_status(signal_number))
