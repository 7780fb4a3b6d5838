"""Converts between a trainer's state and the content of a checkpoint."""

import math

from torch import Tensor
from torch.utils._pytree import tree_map_only

from wmcg_nnunet.config.settings import BLOCK
from wmcg_nnunet.inference.review import statistics
from wmcg_nnunet.results import checkpoints
from wmcg_nnunet.results.checkpoints import Checkpoint
from wmcg_nnunet.trainers.base import BaseTrainer


def collect_state(trainer: BaseTrainer, epoch_count: int) -> Checkpoint:
    """Return the checkpoint for `epoch_count` finished epochs, followed by the steps in `epoch_losses`."""
    record = trainer.training_history.to_record() | {
        "epoch_losses": list(map(float, trainer.epoch_losses)),
        "orientation": trainer.training_orientation,
        "started_from": trainer.started_from,
        "configured_num_bases": trainer.configured_num_bases,
        "average": trainer.average.values,
        statistics.RECORD_KEY: trainer.training_statistics,
    }
    return {
        "network_weights": trainer.unwrap_network().state_dict(),
        "optimizer_state": trainer.optimizer.state_dict(),
        "grad_scaler_state": trainer.grad_scaler and trainer.grad_scaler.state_dict(),
        "logging": {key: series[:epoch_count] for key, series in trainer.logger.get_checkpoint().items()},
        "_best_ema": None if trainer._best_ema == math.inf else trainer._best_ema,
        "current_epoch": epoch_count,
        "init_args": trainer.my_init_kwargs,
        "trainer_name": type(trainer).__name__,
        "inference_allowed_mirroring_axes": trainer.inference_allowed_mirroring_axes,
        checkpoints.RECORD_KEY: record,
    }


def restore_state(trainer: BaseTrainer, checkpoint: Checkpoint) -> None:
    """Load `checkpoint` into an initialized trainer."""
    trainer.training_history.add_resumed(trainer.results_fold.directory, checkpoint)
    # A .pth file's tensors are memory-mapped, and a later save replaces that file.
    optimizer_state = tree_map_only(Tensor, Tensor.clone, checkpoint.get("optimizer_state"))
    trainer.unwrap_network().load_state_dict(checkpoint["network_weights"])
    if optimizer_state:
        trainer.optimizer.load_state_dict(optimizer_state)
    if trainer.grad_scaler and checkpoint.get("grad_scaler_state"):
        trainer.grad_scaler.load_state_dict(checkpoint["grad_scaler_state"])
    trainer.logger.load_checkpoint(checkpoint["logging"])
    trainer.current_epoch = checkpoint["current_epoch"]
    trainer._best_ema = checkpoint["_best_ema"]
    trainer.inference_allowed_mirroring_axes = checkpoint["inference_allowed_mirroring_axes"]
    record = checkpoints.get_record(checkpoint)
    trainer.epoch_losses = list(record.get("epoch_losses", ()))
    trainer.started_from = record.get("started_from")
    trainer.training_statistics = record.get(statistics.RECORD_KEY)
    trainer.average.values = [value.to(trainer.device, copy=True) for value in record.get("average", ())]
    if trainer.results_fold.is_trained():
        stored = checkpoint["init_args"]["plans"]["configurations"][trainer.configuration_name]
        trainer.unwrap_network().precision = stored.get(BLOCK, {}).get("precision", "auto")
