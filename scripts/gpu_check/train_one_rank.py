"""Trains the demo's network under torchrun with one rank, which on a GPU runs DDP over NCCL.

python train_one_rank.py DEVICE DIRECTORY [--set KEY=VALUE ...]
"""

import sys
from pathlib import Path

from wmcg_nnunet.datasets.phantoms import write_phantom_dataset
from wmcg_nnunet.diagnostics.processes import stream_command_output
from wmcg_nnunet.results.locations import ROOTS

device, directory, *settings = sys.argv[1:]
environment = {name: str(Path(directory, name)) for name in ROOTS} | {"nnUNet_def_n_proc": "1", "nnUNet_n_proc_DA": "1"}
write_phantom_dataset(Path(environment["nnUNet_raw"], "Dataset001_Phantoms"), 5, 0)
torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-addr", "127.0.0.1", "--nproc-per-node", 1]
# The second epoch has a larger patch, so the graphs are captured again after DDP has run.
two_stages = ["--set", "num_epochs=2", "--set", "num_iterations_per_epoch=15", "--set", "patch_size=[32,32,48]"]
for command in (
    ["nnUNetv2_plan_and_preprocess", "-d", 1, "-pl", "WMCGPlanner", "-c", "3d_fullres", "-np", 1, "-npfp", 1],
    ["wmcg", "configure", 1, "demo", "--recipe", "demo", *two_stages, *settings],
    [*torchrun, "-m", "wmcg_nnunet", "train", 1, "demo", 0, "--device", device],
):
    sys.stdout.writelines(stream_command_output(*command, environment=environment))
