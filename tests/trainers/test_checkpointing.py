import shutil
import signal
import threading
from functools import partial
from pathlib import Path

import faults
import numpy as np
import pytest
import torch
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from workspace import CHECKPOINT_SUFFIX

from wmcg_nnunet.errors import InputError
from wmcg_nnunet.results import checkpoints
from wmcg_nnunet.results.folds import Fold
from wmcg_nnunet.results.models import TrainedModel
from wmcg_nnunet.trainers.checkpoint_manager import CheckpointManager

FIXTURE = Path(__file__).parents[1] / "golden/format_1"


def assert_training_length(workspace, epoch_count, step_count):
    final = workspace.checkpoint()
    assert checkpoints.get_optimizer_step_count(final) == step_count
    assert {len(series) for series in final["logging"].values()} == {epoch_count}
    assert not list(workspace.model().glob("fold_0/.partial*"))


@pytest.mark.parametrize(
    ("number", "step", "workers", "flags"),
    [
        (signal.SIGTERM, 5, 0, ["--c"]),
        (signal.SIGINT, 4, 0, []),
        (signal.SIGTERM, 2, 1, []),
        (signal.SIGUSR1, 6, 1, []),
    ],
)
def test_a_signal_saves_the_current_step(workspace, number, step, workers, flags):
    """With workers, the signal goes to them too, as under SLURM."""
    workspace.configure("tiny", num_iterations_per_epoch=4)
    expected_status = 0 if number == signal.SIGUSR1 else 128 + number
    fault = partial(faults.send_signal_at_step, number, step, to_process_group=True)
    workspace.train(prepare=fault, environment={"nnUNet_n_proc_DA": str(workers)}, status=expected_status)
    assert checkpoints.get_optimizer_step_count(workspace.checkpoint("latest")) == step
    assert "Resuming" in workspace.train("tiny", 0, *flags)
    assert_training_length(workspace, 2, 8)


@pytest.mark.parametrize(
    "fault", [partial(faults.send_signal_at_step, signal.SIGKILL, 4), partial(faults.kill_while_saving, 4)]
)
def test_a_hard_kill_loses_only_the_time_since_the_last_save(workspace, fault):
    workspace.configure("tiny", num_iterations_per_epoch=6, checkpoint_minutes=0)
    workspace.train(prepare=fault, status=-signal.SIGKILL)
    assert checkpoints.get_progress(workspace.checkpoint("latest")) == (0, 3)
    workspace.configure("tiny", num_iterations_per_epoch=6)
    workspace.train()
    assert_training_length(workspace, 2, 12)


def test_a_full_disk_leaves_the_previous_checkpoint_intact(workspace):
    workspace.configure("tiny", num_iterations_per_epoch=6, checkpoint_minutes=0)
    output = workspace.train(prepare=partial(faults.fill_disk_at_step, 3), status=1)
    assert "The previous checkpoint is intact" in output
    assert checkpoints.get_optimizer_step_count(workspace.checkpoint("latest")) == 2
    assert not list(workspace.model().glob("fold_0/.partial*"))


def test_divergence_fails_and_keeps_the_last_finite_checkpoint(workspace):
    workspace.configure("tiny", num_epochs=4, checkpoint_minutes=0)
    assert "Training diverged" in workspace.train(prepare=partial(faults.inject_nan, range(4, 99)), status=1)
    latest = workspace.checkpoint("latest")
    assert checkpoints.get_optimizer_step_count(latest) == 3
    assert all(value.isfinite().all() for value in latest["network_weights"].values())
    assert not workspace.find_checkpoint().exists()


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_a_transient_nan_is_skipped(workspace, optimizer):
    workspace.configure("tiny", optimizer=optimizer)
    assert "Skipped 1 steps" in workspace.train(prepare=partial(faults.inject_nan, [1]))
    assert np.isfinite(workspace.checkpoint()["logging"]["train_losses"]).all()


def test_a_finished_fold_is_never_trained_again(trained, tmp_path):
    workspace = trained.copy(tmp_path)
    fold = workspace.model("learned") / "fold_0"
    before = workspace.find_checkpoint("final", "learned").read_bytes()
    assert "is finished" in workspace.train("learned", status=1)
    assert "Epoch" not in workspace.train("learned", 0, "--c")
    (fold / "validation/summary.json").write_text('{\n    "foreground_mean": {')
    assert "Mean Validation Dice" in workspace.train("learned")
    assert workspace.find_checkpoint("final", "learned").read_bytes() == before


def test_other_settings_cannot_resume_or_join_a_model(workspace):
    workspace.train(prepare=partial(faults.send_signal_at_step, signal.SIGTERM, 1), status=143)
    for change, message in [({"seed": 1}, "seed was 0 and is now 1"), ({"patch_size": [16, 16, 16]}, "patch_size was")]:
        workspace.configure("tiny", **change)
        for fold in (0, 1):
            with pytest.raises(InputError, match=message):
                workspace.trainer(fold=fold)
    workspace.configure("tiny", activation_checkpointing=True, retrain_num_epochs=3)
    workspace.edit(workspace.preprocessed / "splits_final.json", list.reverse)
    assert "The split has changed" in workspace.train(status=1)
    workspace.edit(workspace.preprocessed / "splits_final.json", list.reverse)
    workspace.train()


def test_two_runs_cannot_share_a_fold(workspace, monkeypatch):
    monkeypatch.setattr("wmcg_nnunet.results.folds.LOCK_TIMEOUT_SECONDS", 0)
    workspace.configure("tiny", num_epochs=10_000)
    first = workspace.start()
    try:
        first.wait_until(lambda: "Epoch 0" in first.output)
        with pytest.raises(InputError, match="Another process"):
            workspace.trainer().run_training()
    finally:
        first.process.terminate()
    first.finish(143)


def test_loaders_run_no_code_and_report_corrupt_or_newer_files(workspace, tmp_path):
    path = tmp_path / "checkpoint.pth"
    torch.save({"network_weights": {}, "extra": faults.Payload(tmp_path / "ran")}, path)
    with pytest.raises(InputError, match="could run code"):
        workspace.trainer().load_checkpoint(str(path))
    assert not (tmp_path / "ran").exists()
    torch.save({"network_weights": {}, "wmcg": {"format_version": 99}}, path)
    with pytest.raises(InputError, match="Upgrade"):
        checkpoints.read_checkpoint(path)
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(InputError, match="corrupt"):
        checkpoints.read_checkpoint(path)


@pytest.mark.end_to_end
def test_format_1_predicts_what_it_did_when_it_was_written():
    stored = np.load(FIXTURE / "prediction.npz")
    predictor = nnUNetPredictor(device=torch.device("cpu"))
    predictor.initialize_from_trained_model_folder(str(FIXTURE), [0], "checkpoint_latest.pth")
    for network in (predictor.network, TrainedModel(FIXTURE, checkpoint="latest").networks[0]):
        np.testing.assert_allclose(network(torch.tensor(stored["image"]).float()).detach(), stored["logits"], atol=1e-3)


@pytest.mark.end_to_end
def test_format_1_resumes(workspace):
    shutil.copytree(FIXTURE, workspace.model())
    shutil.copy(FIXTURE / "plans.json", workspace.plans_path)
    assert "Resuming from checkpoint_latest.pth at epoch 1, step 5" in workspace.train()
    assert_training_length(workspace, 2, 20)


@pytest.mark.end_to_end
def test_zeros_inside_a_weight_are_found_by_every_command(trained, tmp_path):
    workspace = trained.copy(tmp_path / "study")
    path = workspace.find_checkpoint("final", "learned")
    content = bytearray(path.read_bytes())
    start = content.index(
        workspace.checkpoint("final", "learned")["network_weights"]["stages.4.0.conv2.weight"].numpy().tobytes()
    )
    content[start : start + 4096] = bytes(4096)
    path.write_bytes(content)
    with pytest.raises(InputError, match="corrupt"):
        TrainedModel(workspace.model("learned"))
    assert "is corrupt" in workspace.predict(tmp_path / "out", "learned", status=1)
    assert "is corrupt" in workspace.train("learned", 0, "--val", status=1)


@pytest.mark.parametrize("flags", [[], ["--c"]])
def test_an_empty_latest_checkpoint_is_skipped(workspace, flags):
    workspace.train(prepare=partial(faults.send_signal_at_step, signal.SIGTERM, 3), status=143)
    workspace.find_checkpoint("latest").write_bytes(b"")
    workspace.trainer(fold=1)
    output = workspace.train("tiny", 0, *flags)
    assert f"checkpoint_latest{CHECKPOINT_SUFFIX} is corrupt" in output
    assert f"Resuming from checkpoint_best{CHECKPOINT_SUFFIX}" in output
    assert_training_length(workspace, 2, 4)


def test_a_nan_batch_leaves_the_batch_norm_statistics_finite(workspace):
    output = workspace.train(trainer="nnUNetTrainerBispectral", prepare=partial(faults.inject_nan, [2]))
    assert "Skipped 1 steps" in output
    weights = workspace.checkpoint(trainer="nnUNetTrainerBispectral")["network_weights"]
    assert any("running_var" in key for key in weights)
    assert all(value.isfinite().all() for value in weights.values())


def test_a_background_save_holds_the_state_of_its_start(tmp_path, monkeypatch):
    write = checkpoints.write_checkpoint
    may_write = threading.Event()
    monkeypatch.setattr(checkpoints, "write_checkpoint", lambda *arguments: may_write.wait() and write(*arguments))
    manager = CheckpointManager(Fold(tmp_path, "0"), 60, torch.device("cpu"), print)
    path = tmp_path / f"a{CHECKPOINT_SUFFIX}"
    weight = torch.zeros(3)
    manager.save_async(path, {"network_weights": {"weight": weight}})
    weight += 1
    manager.wait_if_overdue()
    assert not path.exists()
    may_write.set()
    manager.wait()
    assert not checkpoints.read_checkpoint(path)["network_weights"]["weight"].any()


def test_a_resume_loads_one_checkpoint_once(workspace, monkeypatch):
    workspace.train(prepare=partial(faults.send_signal_at_step, signal.SIGTERM, 3), status=143)
    read = checkpoints.read_checkpoint
    paths = []
    monkeypatch.setattr(checkpoints, "read_checkpoint", lambda path: paths.append(path) or read(path))
    trainer = workspace.trainer()
    trainer.load_checkpoint(str(workspace.find_checkpoint("latest")))  # as nnU-Net does with --c
    trainer.on_train_start()
    assert paths == [workspace.find_checkpoint("latest")]


def test_data_of_an_earlier_spacing_is_not_trained_on(workspace):
    workspace.configure("coarse", spacing=[13.0, 5.0, 5.0])
    workspace.run("nnUNetv2_preprocess", "-d", 1, "-c", "coarse", "-np", 1)
    workspace.configure("coarse", spacing=[13.0, 6.0, 6.0])
    assert "nnUNetv2_preprocess" in workspace.train("coarse", status=1)


def test_a_checkpoint_that_is_replaced_after_loading_is_loaded_again(workspace):
    workspace.configure("tiny", num_iterations_per_epoch=6)
    interrupt = partial(faults.send_signal_at_step, signal.SIGTERM, 2)
    workspace.train(prepare=interrupt, status=143)
    trainer = workspace.trainer()
    trainer.load_checkpoint(str(workspace.find_checkpoint("latest")))  # as nnU-Net does with --c
    workspace.train(prepare=interrupt, status=143)
    trainer.on_train_start()
    assert len(trainer.epoch_losses) == 4
