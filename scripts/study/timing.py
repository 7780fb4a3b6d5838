"""Computes the arms' training times from interleaved steps, since whole runs vary twofold on a shared machine."""

import os
import statistics
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, field

import torch
from design import Arm
from training import configure_arm

from wmcg_nnunet.launch.fold import make_trainer
from wmcg_nnunet.trainers.data import override_patch_size
from wmcg_nnunet.trainers.trainer import WMCGTrainer

REPEAT_COUNT = 5
UNUSED_SEED = 6  # its fold holds no model of the study


@dataclass
class _Stage:
    trainer: WMCGTrainer
    batch: dict
    step_count: int
    seconds: list[float] = field(default_factory=list)

    def time_step(self) -> None:
        start = time.process_time()
        self.trainer.train_step(self.batch)
        self.seconds.append(time.process_time() - start)


def _create_stages(arm: Arm) -> list[_Stage]:
    trainer = make_trainer(configure_arm(arm, UNUSED_SEED), UNUSED_SEED, torch.device("cpu"))
    trainer.initialize()
    # nnU-Net's patch growth has its own schedule, whose first stage leaves one voxel for the instance norm.
    get_patch_size = getattr(trainer, "patch_size_for_epoch", trainer.create_patch_schedule().get_patch_size)
    trainer._single_voxel_bottleneck = True
    stages = []
    for size, epoch_count in Counter(tuple(get_patch_size(epoch)) for epoch in range(trainer.num_epochs)).items():
        with override_patch_size(trainer, size):
            batch = next(trainer.get_dataloaders()[0])
        stages.append(_Stage(trainer, batch, epoch_count * trainer.num_iterations_per_epoch))
    return stages


def measure_training_seconds(arms: Sequence[Arm]) -> list[float]:
    """Return each arm's sum, over its patch sizes, of the steps times the median time of a step on one core."""
    torch.set_num_threads(1)
    with open(os.devnull, "w") as devnull, redirect_stdout(devnull):
        stages_by_arm = [_create_stages(arm) for arm in arms]
    for _ in range(1 + REPEAT_COUNT):
        for stages in stages_by_arm:
            for stage in stages:
                stage.time_step()
    # The first step compiles.
    return [
        sum(stage.step_count * statistics.median(stage.seconds[1:]) for stage in stages) for stages in stages_by_arm
    ]
