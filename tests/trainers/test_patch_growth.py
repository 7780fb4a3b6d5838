import json
import re
import signal
from functools import partial
from math import prod
from types import SimpleNamespace

import faults
import numpy as np
import pytest
import ranks
import torch
from hypothesis import given
from hypothesis import strategies as st
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from workspace import TRAINER

from wmcg_nnunet.errors import InputError
from wmcg_nnunet.launch.configure import add_configuration
from wmcg_nnunet.network_architectures.conventions import SegmentationNetwork
from wmcg_nnunet.results import checkpoints
from wmcg_nnunet.trainers import progress
from wmcg_nnunet.trainers.patch_growth import MIN_SIDE, create_schedule

FAST_TRAINER = f"{TRAINER}_Fast"
# The first three epochs have the patch [16, 32, 32].
GROWING = {"patch_growth": True, "patch_size": [16, 32, 48], "num_epochs": 4}


def test_the_papers_patch_grows_in_four_stages_with_two_fifths_of_the_voxels():
    schedule = create_schedule(SegmentationNetwork(), [48, 192, 192], [3, 0.76, 0.76], 250, True)
    assert schedule.list_stages() == [
        (0, [32, 80, 80]),
        (87, [32, 112, 112]),
        (150, [32, 160, 160]),
        (200, [48, 192, 192]),
    ]
    assert sum(schedule.count_voxels()) / (250 * 48 * 192 * 192) <= 0.4


@given(
    st.lists(st.integers(1, 260), min_size=3, max_size=3),
    st.lists(st.floats(0.3, 8), min_size=3, max_size=3),
    st.lists(st.sampled_from([1, 4, 16, 32]), min_size=3, max_size=3),
    st.integers(1, 30),
)
def test_every_schedule_grows_to_the_planned_patch_without_padding(size, spacing, multiple, epoch_count):
    network = SegmentationNetwork()
    network.size_multiple = multiple
    sizes = create_schedule(network, size, spacing, epoch_count, True).patch_sizes
    assert len(sizes) == epoch_count
    assert sizes[-1] == size
    assert (np.diff(sizes, axis=0) >= 0).all()
    assert (np.array(sizes[0]) >= np.minimum(size, MIN_SIDE)).all()
    assert all(stage == size or network.get_padded_size(stage) == stage for stage in sizes)


def test_a_network_of_fixed_size_has_one_stage():
    network = SegmentationNetwork()
    network.fixed_size = [96, 96, 96]
    assert create_schedule(network, [96, 96, 96], [1, 1, 1], 10, True).list_stages() == [(0, [96, 96, 96])]


@pytest.mark.parametrize(("name", "augment_on"), [(TRAINER, "device"), ("nnUNetTrainerUNet", "workers")])
def test_batches_follow_the_stages_and_only_the_last_gives_the_best_checkpoint(workspace, name, augment_on):
    workspace.configure("growing", **GROWING, augment_on=augment_on)
    trainer = workspace.trainer("growing", trainer=name)
    shapes = []
    best_exists = []
    train_step = trainer.train_step

    def record_and_step(batch):
        shapes.append([list(part.shape[2:]) for part in (batch["data"], *batch["target"])])
        trainer.checkpoint_manager.wait()
        best_exists.append(workspace.find_checkpoint("best", "growing", name).exists())
        return train_step(batch)

    trainer.train_step = record_and_step
    trainer.run_training()
    expected_sizes = [size for size in trainer.patch_schedule.patch_sizes for _ in range(2)]
    assert prod(expected_sizes[0]) < prod(expected_sizes[-1]) == 16 * 32 * 48
    strides = [[1, 1, 1], *trainer.network.head_strides]
    assert shapes == [np.floor_divide(size, strides).tolist() for size in expected_sizes]
    assert not any(best_exists)
    assert workspace.checkpoint("best", "growing", name)["current_epoch"] == 4
    plans = json.loads((workspace.model("growing", name) / "plans.json").read_text())
    assert plans["configurations"]["growing"]["patch_size"] == [16, 32, 48]


def test_every_stage_has_the_planned_patchs_rotations(workspace):
    """nnU-Net rotates in the plane only if the patch is more than three times as wide as it is deep."""
    workspace.configure("flat", patch_growth=True, patch_size=[16, 64, 64], num_epochs=4, augment_on="workers")
    trainer = workspace.trainer("flat")
    expected = nnUNetTrainer.configure_rotation_dummyDA_mirroring_and_inital_patch_size(trainer)
    actual = trainer.configure_rotation_dummyDA_mirroring_and_inital_patch_size()
    np.testing.assert_array_equal(actual[2], expected[2])
    trainer.on_train_start()
    assert next(trainer.dataloader_train)["data"].shape[2:] == (16, 32, 32)
    assert "Convert3DTo2DTransform" in str(trainer.dataloader_train.data_loader.transforms)


@pytest.mark.end_to_end
def test_two_ranks_resume_within_a_stage_and_reach_the_planned_patch(workspace):
    workspace.configure("tiny", **GROWING)
    fault = partial(faults.send_signal_at_step, signal.SIGTERM, 3)
    assert "now [16, 32, 32]" in workspace.train(prepare=fault, status=128 + signal.SIGTERM)
    assert workspace.checkpoint("latest")["_best_ema"] is None
    arguments = "nnUNetv2_train", 1, "tiny", 0, "-tr", TRAINER, "-num_gpus", 2
    output = workspace.run(*arguments, prepare=ranks.patch_upstream_ddp_for_cpus, environment={"nnUNet_n_proc_DA": "1"})
    assert output.index("now [16, 32, 32]") < output.index("Epoch 2") < output.index("now [16, 32, 48]")
    assert checkpoints.get_optimizer_step_count(workspace.checkpoint()) == 8
    assert workspace.is_validated(0)


def test_a_model_that_started_without_the_setting_keeps_it_off(workspace):
    trainer = workspace.trainer(trainer=FAST_TRAINER)
    assert trainer.settings.patch_growth
    trainer.on_train_start()
    checkpoint = trainer.state_dict(0)
    del checkpoint["init_args"]["plans"]["configurations"]["tiny"]["wmcg"]["patch_growth"]
    checkpoints.write_checkpoint(workspace.find_checkpoint("latest", trainer=FAST_TRAINER), checkpoint)
    for fold in (0, 1):
        assert not workspace.trainer(fold=fold, trainer=FAST_TRAINER).settings.patch_growth
    workspace.configure("tiny", patch_growth=True)
    with pytest.raises(InputError, match="patch_growth was False and is now True"):
        workspace.trainer(trainer=FAST_TRAINER)


def test_configuring_again_keeps_a_configuration_that_was_written_without_the_setting(workspace):
    add_configuration("1", "quick", "fast")
    workspace.edit(workspace.plans_path, lambda plans: plans["configurations"]["quick"]["wmcg"].pop("patch_growth"))
    add_configuration("1", "quick", "fast")
    assert not workspace.trainer("quick").settings.patch_growth
    add_configuration("1", "quick", "fast", replace=True)
    assert workspace.trainer("quick").settings.patch_growth


def test_the_time_estimate_follows_the_stages(monkeypatch):
    lines = []
    monkeypatch.setattr(progress.time, "monotonic", lambda: 0)
    reporter = progress.ProgressReporter(None, [100, 100, 200, 800], 30, torch.device("cpu"), lines.append)
    reporter.start_epoch(0)
    for step in range(1, 31):
        monkeypatch.setattr(progress.time, "monotonic", lambda step=step: 2 * step)
        reporter.end_step()
    reporter.end_epoch()
    assert "between 0:04:00 and 0:12:00 in all" in lines[1]
    assert "between 0:03:00 and 0:11:00 to go" in lines[2]


VOXEL_COUNTS = [100] * 3 + [200] * 3 + [400] * 2 + [800] * 2


def simulate_training(monkeypatch, get_step_seconds, start_epoch=0):
    """Return the logged bounds after each epoch, and the true time left. The first step of a stage compiles."""
    clock = SimpleNamespace(seconds=0)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.seconds))
    lines = []
    reporter = progress.ProgressReporter(None, VOXEL_COUNTS, 30, torch.device("cpu"), lines.append)
    bounds = []
    for epoch, voxel_count in list(enumerate(VOXEL_COUNTS))[start_epoch:]:
        compile_seconds = 1000 if voxel_count not in VOXEL_COUNTS[start_epoch:epoch] else 0
        reporter.start_epoch(epoch)
        clock.seconds += compile_seconds
        for _ in range(7 if start_epoch and epoch == start_epoch else 30):  # a resumed epoch is shorter
            clock.seconds += get_step_seconds(voxel_count)
            reporter.end_step()
        reporter.end_training_steps()
        clock.seconds += compile_seconds
        for _ in range(4):
            clock.seconds += get_step_seconds(voxel_count) / 2
            reporter.end_validation_step()
        reporter.end_epoch()
        times = re.findall(r"(\d+):(\d\d):(\d\d)", lines[-1])
        bounds.append(np.array([times[0], times[-1]], int) @ [3600, 60, 1])
    epoch_seconds = [32 * get_step_seconds(count) for count in VOXEL_COUNTS[start_epoch:]]
    return *np.transpose(bounds), sum(epoch_seconds) - np.cumsum(epoch_seconds)


@pytest.mark.parametrize("start_epoch", [0, 4])
@pytest.mark.parametrize("host_seconds", [1, 3, 9])
def test_the_time_estimate_brackets_a_gpu_that_waits_for_its_host(monkeypatch, host_seconds, start_epoch):
    lower, upper, expected = simulate_training(monkeypatch, lambda count: max(host_seconds, count / 100), start_epoch)
    assert (lower <= expected).all()
    assert (expected <= upper).all()
    assert lower[-2] == upper[-2] == expected[-2]
    if host_seconds == 9:  # it limits every stage
        np.testing.assert_array_equal(lower, expected)


def test_two_stages_give_the_fixed_cost_of_a_step(monkeypatch):
    lower, _, expected = simulate_training(monkeypatch, lambda count: 2 + count / 100)
    np.testing.assert_array_equal(lower[3:], expected[3:])
