"""Functions that run in the ranks of the distributed tests."""

import os
import sys
import time

import faults
import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map

from wmcg_nnunet.results.folds import Fold
from wmcg_nnunet.trainers.trainer import WMCGTrainer


def run_train_steps(workspace, rank, batches, result):
    """Train on this rank's sample of each batch, with bases that are initialized differently on each rank."""
    os.environ.update(workspace.environment)
    dist.init_process_group(
        "gloo", store=dist.FileStore(str(workspace.directory / "store"), 2), rank=rank, world_size=2
    )
    workspace.plans_path = workspace.plans_path.with_name(f"rank{rank}.json")
    trainer = workspace.trainer()
    trainer.initialize()
    basis = trainer.unwrap_network().downs[0].conv1.basis.filters
    for batch in batches:
        trainer.train_step(tree_map(lambda part: part[rank : rank + 1], batch))
    state = {key: value.clone() for key, value in trainer.unwrap_network().state_dict().items()}
    basis.fill_(rank)
    trainer.network(batches[0]["data"])
    torch.save({"state": state, "broadcast": not bool((basis == rank).all())}, result)
    dist.destroy_process_group()
    sys.exit(0)


def patch_upstream_ddp_for_cpus():
    """Lets `nnUNetv2_train -num_gpus` run with no GPU: gloo for NCCL, and the CPU for each rank's device."""
    from nnunetv2.run import run_training as upstream

    get_trainer = upstream.get_trainer_from_args
    initialize_group = dist.init_process_group
    spawn = torch.multiprocessing.start_processes
    dist.init_process_group = lambda *_, rank, world_size, **__: initialize_group(
        "gloo", rank=rank, world_size=world_size
    )
    upstream.get_trainer_from_args = lambda *arguments, **_: get_trainer(*arguments, device=torch.device("cpu"))
    upstream.mp.spawn = lambda *arguments, **options: spawn(*arguments, **options, start_method="fork")
    torch.cuda.set_device = lambda _: None


def signal_launcher_at_step(number, step):
    patch_upstream_ddp_for_cpus()
    launcher_pid = os.getpid()
    faults.register_step_hook(lambda count, _: count == step and os.kill(launcher_pid, number))


def signal_rank_1_after_the_last_step(number):
    patch_upstream_ddp_for_cpus()
    on_train_end = WMCGTrainer.on_train_end

    def signal_and_end(trainer):
        if trainer.rank == 1:
            os.kill(os.getpid(), number)
        on_train_end(trainer)

    WMCGTrainer.on_train_end = signal_and_end


def delay_lock_and_check_resume(marker_path):
    """Make rank 0 wait for the fold's lock, and fail in any rank that reads the checkpoints during that wait."""
    patch_upstream_ddp_for_cpus()
    lock = Fold.lock
    resume = WMCGTrainer.resume

    def lock_after_delay(fold):
        time.sleep(1)
        marker_path.touch()
        return lock(fold)

    def check_and_resume(trainer):
        assert marker_path.exists()
        resume(trainer)

    Fold.lock = lock_after_delay
    WMCGTrainer.resume = check_and_resume
    # Wrapping the network in DDP synchronizes the ranks, and with --c that happens before the lock.
    run_training = WMCGTrainer.run_training

    def initialize_and_run(trainer):
        trainer.initialize()
        run_training(trainer)

    WMCGTrainer.run_training = initialize_and_run
