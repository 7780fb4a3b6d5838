"""`wmcg profile DATASET`, with a clock that advances by one microsecond for each voxel that a step processes."""

from types import SimpleNamespace

import pytest
import torch
from workspace import TRAINER

from wmcg_nnunet.diagnostics import training_estimate
from wmcg_nnunet.results.locations import Experiment
from wmcg_nnunet.trainers.trainer import WMCGTrainer


def test_the_estimate_equals_the_time_of_a_training_with_patch_growth(workspace, monkeypatch):
    workspace.configure("tiny", patch_size=[16, 32, 64], patch_growth=True, num_epochs=3, batch_size=1)
    clock = SimpleNamespace(seconds=0.0)

    def add_clock(step):
        def run_timed_step(trainer, batch):
            clock.seconds += batch["data"].numel() / 1e6
            return step(trainer, batch)

        return run_timed_step

    for name in ("train_step", "validation_step"):
        monkeypatch.setattr(WMCGTrainer, name, add_clock(getattr(WMCGTrainer, name)))
    monkeypatch.setattr(training_estimate, "time", SimpleNamespace(perf_counter=lambda: clock.seconds))
    experiment = Experiment(workspace.plans_path, "tiny", TRAINER)

    estimate = training_estimate.estimate_training(experiment, torch.device("cpu"), 0)

    assert not workspace.results.exists()
    assert [stage.patch_size for stage in estimate.stages] == [[16, 32, 32], [16, 32, 64]]
    clock.seconds = 0.0
    workspace.trainer().run_training()
    assert estimate.seconds == pytest.approx(clock.seconds)


@pytest.mark.integration
def test_profile_prints_time_and_memory_for_a_dataset(workspace):
    output = workspace.run("wmcg", "profile", 1, "tiny", "-tr", "nnUNetTrainerUNet", "--seconds", 0, "--device", "cpu")
    assert "per fold" in output
    assert "GB of RAM" in output
    assert "wmcg cv Dataset001_Phantoms tiny -tr nnUNetTrainerUNet" in output
    assert "wmcg configure" in workspace.run("wmcg", "profile", 1, "--batch", 4, status=1)
