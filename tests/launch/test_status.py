"""`wmcg status` on trained folds, and on the logs and processes of nnU-Net's own trainer."""

import json
import os
import socket
import subprocess
import sys
import time

import numpy as np
import pytest

from wmcg_nnunet.errors import InputError
from wmcg_nnunet.launch.status import create_status_tables
from wmcg_nnunet.results.folds import Fold, Progress
from wmcg_nnunet.results.locations import ROOTS

DATASET = "Dataset007_Liver"
UPSTREAM_MODEL = "nnUNetTrainer__nnUNetPlans__3d_fullres"
# nnU-Net's log of two epochs of an hour, and the start of a third.
LOG_LINES = [
    *("Epoch 0", "Pseudo dice [0.1, 0.2]", "Epoch time: 3600.0 s"),
    *("Epoch 1", "Pseudo dice [np.float32(0.5), np.float32(nan), np.float32(0.7)]", "Epoch time: 3600.0 s"),
    "Epoch 2",
]


@pytest.fixture
def fold(tmp_path, monkeypatch):
    for variable in ROOTS:
        monkeypatch.setenv(variable, str(tmp_path / variable))
    fold = Fold(tmp_path / "nnUNet_results" / DATASET / UPSTREAM_MODEL, "1")
    fold.directory.mkdir(parents=True)
    (fold.directory / "training_log_1.txt").write_text(
        "".join(f"2026-01-01 10:00:00.1: {line} \n" for line in LOG_LINES)
    )
    write_attributes(fold, socket.gethostname())
    return fold


def write_attributes(fold, hostname):
    (fold.directory / "debug.json").write_text(json.dumps({"num_epochs": "12", "hostname": hostname}))


def read_row(dataset="7"):
    _, (table,) = create_status_tables(dataset)
    (row,) = table.rows
    return row


def parse_hours(duration):
    return np.dot(list(map(int, duration.split(":"))), [1, 1 / 60, 1 / 3600])


def start_stand_in(directory, arguments, **environment):
    """Start a process with the command line of nnUNetv2_train, which waits until its standard input closes."""
    script = directory / "nnUNetv2_train"
    script.write_text("print(flush=True); input()")
    command = [sys.executable, "-S", script, *arguments.split()]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=os.environ | environment)
    process.stdout.readline()
    return process


@pytest.mark.parametrize(
    "arguments", ["7 3d_fullres 1", f"-device cpu --c {DATASET} -p nnUNetPlans 3d_fullres 1 -tr nnUNetTrainer"]
)
def test_an_upstream_fold_runs_until_it_is_killed(fold, tmp_path, arguments):
    with start_stand_in(tmp_path, arguments) as process:
        row = read_row()
        process.kill()
    assert row[:4] == ["1", "running", "2 of 12", "0.6000 (pseudo)"]
    assert parse_hours(row[4]) == pytest.approx(10, abs=0.1)
    assert read_row() == ["1", "stopped", "2 of 12", "0.6000 (pseudo)", ""]


@pytest.mark.parametrize(
    ("arguments", "environment"),
    [("7 3d_fullres 0", {}), ("70 3d_fullres 1", {}), ("7 3d_fullres 1", {"nnUNet_results": "elsewhere"})],
)
def test_another_training_does_not_count_as_the_folds(fold, tmp_path, arguments, environment):
    with start_stand_in(tmp_path, arguments, **environment) as process:
        state = read_row()[1]
        process.kill()
    assert state == "stopped"


def test_the_lock_decides_whatever_the_progress_file_says(fold):
    fold.write_progress(Progress("training", 2, 12, 3 * 3600 + 1800))
    with fold.lock():
        row = read_row()
    assert row[1] == "running"
    assert parse_hours(row[4]) == pytest.approx(3.5, abs=0.1)
    assert read_row()[1] == "stopped"


def test_the_time_left_is_a_range_while_the_patch_grows(fold):
    fold.write_progress(Progress("training", 2, 12, 3 * 3600, margin_seconds=2 * 3600))
    with fold.lock():
        bounds = read_row()[4].split("-")
    assert list(map(parse_hours, bounds)) == pytest.approx([3, 5], abs=0.1)


def test_a_fold_on_another_machine_is_unknown_until_its_log_is_old(fold):
    write_attributes(fold, "node17")
    assert read_row()[1].startswith("unknown")
    yesterday = time.time() - 24 * 3600
    os.utime(fold.directory / "training_log_1.txt", (yesterday, yesterday))
    assert read_row()[1] == "stopped"


def test_an_unknown_dataset_is_refused(fold):
    with pytest.raises(InputError, match="no dataset 8"):
        create_status_tables("8")


def test_finished_folds_show_their_validation_dice(trained, monkeypatch):
    for name, value in trained.environment.items():
        monkeypatch.setenv(name, value)
    _, (table,) = create_status_tables("1")
    assert [row[1] for row in table.rows] == ["finished"] * 2 + ["not started"] * 3
    summary = json.loads((trained.model("learned") / "fold_1/validation/summary.json").read_text())
    expected_dice = np.nanmean([metrics["Dice"] for metrics in summary["mean"].values()])
    assert table.rows[1][2:] == ["2 of 2", f"{expected_dice:.4f}", ""]


@pytest.mark.integration
def test_the_command_imports_no_torch(fold):
    command = [sys.executable, "-X", "importtime", "-m", "wmcg_nnunet", "status", DATASET]
    result = subprocess.run(command, capture_output=True, encoding="utf-8", check=True)
    assert "2 of 12" in result.stdout
    assert "torch" not in {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
