"""Tests the Slurm example against fake commands that deliver signals as Slurm does."""

import os
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts/slurm_example.sh"
TIMEOUT = 30
FAKE_COMMANDS = {
    # The trainer needs some time to save after SIGTERM.
    "torchrun": """
        trap 'sleep 0.3; echo saved >>events; exit "$TERM_STATUS"' TERM
        echo $$ >task_pid
        touch started
        until [ -e exit_status ]; do sleep 0.02; done
        exit "$(cat exit_status)"
    """,
    # srun kills its tasks when it receives SIGTERM.
    "srun": """
        echo "$@" >srun_arguments
        shift
        "$@" &
        trap 'kill -KILL $!' TERM
        wait $!
    """,
    # Without --batch or --full, scancel signals the tasks, and neither srun nor the batch shell.
    "scancel": """
        [ $# = 2 ] && [ "$1" = --signal=TERM ] || exit 1
        echo "signaled $2" >>events
        kill -TERM "$(cat task_pid)"
    """,
    # A requeue sends SIGTERM to every process of the job, srun included.
    "scontrol": """
        [ "$1" = requeue ] || exec printf 'first\\nsecond\\n'
        echo "requeued $2" >>events
        kill -TERM 0
    """,
}


@pytest.fixture
def start_job(tmp_path):
    for name, body in FAKE_COMMANDS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "events").touch()
    jobs = []

    def start(**variables):
        environment = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "both", "SLURM_JOB_NUM_NODES": "2"}
        environment |= {"PATH": f"{tmp_path}:{os.environ['PATH']}", "TERM_STATUS": "143", **variables}
        command = ["bash", SCRIPT, "17", "3d_fullres", "0"]
        # Its own process group confines the fake requeue's signal to this job.
        job = subprocess.Popen(command, cwd=tmp_path, env=environment, start_new_session=True)
        jobs.append(job)
        deadline = time.monotonic() + TIMEOUT
        while not (tmp_path / "started").exists():
            assert job.poll() is None
            assert time.monotonic() < deadline
            time.sleep(0.02)
        return job

    yield start
    for job in jobs:
        with suppress(ProcessLookupError):
            os.killpg(job.pid, signal.SIGKILL)


@pytest.mark.parametrize(
    ("variables", "job_id"), [({}, "7"), ({"SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "4"}, "7_4")]
)
def test_saves_before_requeueing(start_job, tmp_path, variables, job_id):
    job = start_job(**variables)
    job.send_signal(signal.SIGUSR1)
    job.wait(TIMEOUT)
    assert (tmp_path / "events").read_text().splitlines() == [f"signaled {job_id}", "saved", f"requeued {job_id}"]
    arguments = (tmp_path / "srun_arguments").read_text()
    assert "first:20007" in arguments
    assert "-m wmcg_nnunet train 17 3d_fullres 0" in arguments


def test_fold_that_finishes_after_the_signal_is_not_requeued(start_job, tmp_path):
    job = start_job(TERM_STATUS="0")
    job.send_signal(signal.SIGUSR1)
    assert job.wait(TIMEOUT) == 0
    assert "requeued" not in (tmp_path / "events").read_text()


@pytest.mark.parametrize("status", [0, 3])
def test_exit_status_is_the_trainers(start_job, tmp_path, status):
    job = start_job()
    (tmp_path / "pending_status").write_text(str(status))
    (tmp_path / "pending_status").rename(tmp_path / "exit_status")
    assert job.wait(TIMEOUT) == status
    assert (tmp_path / "events").read_text() == ""
