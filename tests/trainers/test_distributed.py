"""Distributed training in real processes, with the gloo backend."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from functools import partial

import psutil
import pytest
import ranks
import torch
from commands import SERVER
from numerics import assert_close
from workspace import TRAINER

from wmcg_nnunet.results import checkpoints


@pytest.mark.parametrize(("batch_dice", "deep_supervision"), [(True, True), (False, False)])
def test_two_ranks_stay_equal_and_step_as_one_process(workspace, tmp_path, batch_dice, deep_supervision):
    workspace.configure(
        "tiny", batch_dice=batch_dice, deep_supervision=deep_supervision, optimizer="sgd", initial_lr=0.1
    )
    single = workspace.trainer()
    single.initialize()
    start = {key: value.clone() for key, value in single.network.state_dict().items()}
    loader = single.get_dataloaders()[0]
    batches = [{key: batch[key] for key in ("data", "target")} for batch in (next(loader) for _ in range(3))]
    for rank in (0, 1):
        plans = json.loads(workspace.plans_path.read_text())
        plans["configurations"]["tiny"]["wmcg"]["seed"] = rank
        workspace.plans_path.with_name(f"rank{rank}.json").write_text(json.dumps(plans))
    processes = [
        SERVER.Process(target=ranks.run_train_steps, args=(workspace, rank, batches, tmp_path / f"{rank}.pt"))
        for rank in (0, 1)
    ]
    for process in processes:
        process.start()
    for batch in batches:
        single.train_step(batch)
    for process in processes:
        process.join(120)
        process.kill()
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))
    assert all(torch.equal(first["state"][key], second["state"][key]) for key in start)
    assert not second["broadcast"]
    updates = [
        torch.cat([(state[key] - start[key]).flatten() for key in start])
        for state in (first["state"], single.network.state_dict())
    ]
    assert updates[1].norm() > 0.01
    assert_close(*updates, 1e-3)


@pytest.mark.end_to_end
def test_upstream_num_gpus_option(workspace):
    def train(count, trainer=TRAINER, **options):
        arguments = "nnUNetv2_train", 1, "tiny", 0, "-tr", trainer, "-num_gpus", count
        return workspace.run(*arguments, prepare=ranks.patch_upstream_ddp_for_cpus, **options)

    assert "Use at most 2" in train(3, status=1)
    assert "2 ranks" in train(2)
    assert "Starting from" in train(2, f"{TRAINER}_BasesExt")
    assert workspace.is_validated(0, trainer=f"{TRAINER}_BasesExt")


def test_torchrun_on_two_machines_saves_when_one_rank_is_signaled_and_resumes(workspace, tmp_path):
    """Two torchrun agents on the loopback address simulate the machines."""
    workspace.configure("tiny", num_iterations_per_epoch=25)
    log = tmp_path / "log"

    def launch_agents():
        with socket.socket() as listener:
            listener.bind(("127.0.0.1", 0))
            port = listener.getsockname()[1]
        torchrun = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--nnodes=2",
            "--master-addr=127.0.0.1",
            f"--master-port={port}",
        ]
        train = ["-m", "wmcg_nnunet", "train", "1", "tiny", "0", "--device", "cpu"]
        with log.open("a") as file:
            return [subprocess.Popen([*torchrun, f"--node-rank={n}", *train], stdout=file, stderr=file) for n in (0, 1)]

    agents = launch_agents()
    try:
        while "Epoch 0" not in log.read_text():
            assert all(agent.poll() is None for agent in agents), log.read_text()
            time.sleep(0.05)
        time.sleep(0.5)
        os.kill(psutil.Process(agents[1].pid).children()[0].pid, signal.SIGTERM)
        assert all(agent.wait(120) for agent in agents)
        assert (0, 0) < checkpoints.get_progress(workspace.checkpoint("latest")) < (2, 0)
        agents = launch_agents()
        assert [agent.wait(200) for agent in agents] == [0, 0], log.read_text()
    finally:
        for agent in agents:
            agent.terminate()
    assert checkpoints.get_optimizer_step_count(workspace.checkpoint()) == 50
    assert len(list(workspace.model().glob("fold_0/validation/*.nii.gz"))) == 2


def test_a_signal_to_one_rank_after_the_last_step_stops_all_ranks(workspace):
    prepare = partial(ranks.signal_rank_1_after_the_last_step, signal.SIGUSR1)
    workspace.run("nnUNetv2_train", 1, "tiny", 0, "-tr", TRAINER, "-num_gpus", 2, prepare=prepare)
    assert workspace.find_checkpoint().is_file()
    assert not workspace.is_validated(0)


def test_no_rank_resumes_before_rank_0_holds_the_lock(workspace, tmp_path):
    prepare = partial(ranks.delay_lock_and_check_resume, tmp_path / "locked")
    workspace.run("nnUNetv2_train", 1, "tiny", 0, "-tr", TRAINER, "-num_gpus", 2, prepare=prepare)
    assert workspace.is_validated(0)
