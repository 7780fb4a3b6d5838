"""Kills real training at random moments, and checks that it resumes each time and ends with every step taken once.

python scripts/kill_test.py [--kills 20] [--seed 0]
"""

import argparse
import os
import random
import re
import signal
import subprocess
import tempfile
import time
from pathlib import Path

from wmcg_nnunet.datasets.phantoms import write_phantom_dataset
from wmcg_nnunet.results import checkpoints
from wmcg_nnunet.results.folds import Fold
from wmcg_nnunet.results.locations import ROOTS

STEPS_PER_EPOCH = 10
TRAIN_COMMAND = "nnUNetv2_train 1 killed 0 -tr nnUNetTrainerWMCG_S -device cpu"


def prepare_dataset(directory: Path, epochs: int) -> Path:
    os.environ.update({name: str(directory / name) for name in ROOTS})
    os.environ.update({"nnUNet_def_n_proc": "1", "nnUNet_n_proc_DA": "1", "PYTHONUNBUFFERED": "1"})
    write_phantom_dataset(directory / "nnUNet_raw/Dataset001_Phantoms", 10, 0, (24, 24, 16))
    # Saving before every step makes it likely that a kill lands inside a save.
    settings = f"num_epochs={epochs} num_iterations_per_epoch={STEPS_PER_EPOCH} num_val_iterations_per_epoch=2"
    settings += " base_channels=8 blocks=1 batch_size=2 checkpoint_minutes=0"
    for command in (
        "nnUNetv2_plan_and_preprocess -d 1 -c 3d_fullres -np 1 -npfp 1",
        "wmcg configure 1 killed " + " ".join(f"--set {setting}" for setting in settings.split()),
    ):
        subprocess.run(command.split(), check=True, capture_output=True)
    return directory / "nnUNet_results/Dataset001_Phantoms/nnUNetTrainerWMCG_S__nnUNetPlans__killed/fold_0"


def read_saved_position(fold: Path) -> tuple[int, int] | None:
    metadata = Fold.from_directory(fold).read_latest_metadata()
    return metadata and checkpoints.get_progress(metadata)


def start_training(fold: Path, log: Path) -> subprocess.Popen:
    """Start training, wait for its first epoch, and assert that it resumed from the last saved position."""
    expected = read_saved_position(fold)
    with log.open("w") as file:
        process = subprocess.Popen(TRAIN_COMMAND.split(), stdout=file, stderr=file, start_new_session=True)
    while "Epoch " not in log.read_text():
        assert process.poll() is None, log.read_text()
        time.sleep(0.02)
    resumed = re.search(r"Resuming from \S+ at epoch (\d+), step (\d+)", log.read_text())
    assert (resumed and tuple(map(int, resumed.groups()))) == expected, log.read_text()
    return process


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20, help="How many times to kill the training.")
    parser.add_argument("--seed", type=int, default=0, help="The seed of the kill times and signals.")
    arguments = parser.parse_args()
    rng = random.Random(arguments.seed)
    epochs = 2 * arguments.kills
    interrupted_save_count = 0
    with tempfile.TemporaryDirectory() as directory:
        fold = prepare_dataset(Path(directory), epochs)
        log = Path(directory, "log")
        for kill in range(1, arguments.kills + 1):
            process = start_training(fold, log)
            time.sleep(rng.uniform(0.2, 3))
            assert process.poll() is None, "training ended before it could be killed"
            number = rng.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM])
            send = rng.choice([os.kill, os.killpg])
            send(process.pid, number)
            assert process.wait(60) != 0
            interrupted_save_count += any(fold.glob(".partial-*"))
            print(
                f"{kill:2}: {number.name} by {send.__name__}; saved (epoch, step) {read_saved_position(fold)}",
                flush=True,
            )
        assert start_training(fold, log).wait() == 0, log.read_text()
        assert Fold.from_directory(fold).list_validated_masks(), log.read_text()
        steps = checkpoints.get_optimizer_step_count(
            checkpoints.read_checkpoint(Fold.from_directory(fold).find_checkpoint())
        )
        assert steps == epochs * STEPS_PER_EPOCH
        print(
            f"Resumed after all {arguments.kills} kills, {interrupted_save_count} of them inside a save; "
            f"finished in {steps} steps."
        )


if __name__ == "__main__":
    main()
