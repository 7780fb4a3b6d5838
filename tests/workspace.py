"""nnU-Net's three root directories, with a tiny phantom dataset."""

import json
import shutil
from importlib.metadata import version

import torch
from commands import Command, run_entry_point

from wmcg_nnunet.datasets.phantoms import write_phantom_dataset
from wmcg_nnunet.launch.configure import write_configuration
from wmcg_nnunet.results import checkpoints
from wmcg_nnunet.results.folds import Fold
from wmcg_nnunet.results.leakage import find_validation_problem
from wmcg_nnunet.results.locations import ROOTS
from wmcg_nnunet.trainers.trainer import find_trainer

DATASET = "Dataset001_Phantoms"
TRAINER = "nnUNetTrainerWMCG_S"
IS_NNUNET_2_9 = version("nnunetv2").startswith("2.9")
CHECKPOINT_SUFFIX = ".safetensors" if IS_NNUNET_2_9 else ".pth"
TINY = {
    "base_channels": 2,
    "blocks": 1,
    "batch_size": 2,
    "num_epochs": 2,
    "num_iterations_per_epoch": 2,
    "num_val_iterations_per_epoch": 1,
    "mirror_axes": [],
}


class Workspace:
    def __init__(self, directory):
        self.directory = directory
        self.environment = {name: str(directory / name) for name in ROOTS}
        self.raw, self.preprocessed, self.results = (directory / name / DATASET for name in ROOTS)
        self.plans_path = self.preprocessed / "nnUNetPlans.json"

    @classmethod
    def planned(cls, directory):
        """Create a planned dataset. Its plans are anisotropic and shallow, and the patch is not a multiple of 16."""
        workspace = cls(directory)
        write_phantom_dataset(workspace.raw, 10, 2, (28, 24, 12), (4.0, 4.0, 13.0))
        workspace.plan()
        return workspace

    def plan(self, *options):
        arguments = (
            "nnUNetv2_plan_and_preprocess",
            "-d",
            1,
            "-c",
            "3d_fullres",
            "-np",
            1,
            "-npfp",
            1,
            "--clean",
            *options,
        )
        self.run(*arguments, environment={"nnUNet_n_proc_DA": "1"})  # the upstream planner uses it as a thread count
        self.configure("tiny")

    def copy(self, directory):
        shutil.copytree(self.directory, directory, dirs_exist_ok=True)
        return Workspace(directory)

    def run(self, *arguments, environment=(), **options):
        return run_entry_point(*arguments, environment=self.environment | dict(environment), **options)

    def configure(self, name, **values):
        write_configuration(self.plans_path, name, "3d_fullres", TINY | values, replace=True)

    def edit(self, path, change):
        content = json.loads(path.read_text())
        change(content)
        path.write_text(json.dumps(content))

    def start(self, configuration="tiny", fold=0, *flags, trainer=TRAINER, environment=(), prepare=None):
        arguments = "nnUNetv2_train", 1, configuration, fold, "-tr", trainer, "-device", "cpu", *flags
        return Command(*arguments, environment=self.environment | dict(environment), prepare=prepare)

    def train(self, *arguments, status=0, **options):
        return self.start(*arguments, **options).finish(status)

    def predict(self, output, configuration="tiny", *flags, trainer=TRAINER, scans=None, folds=(0,), **options):
        files = "-i", scans or self.raw / "imagesTs", "-o", output
        model = "-d", 1, "-c", configuration, "-tr", trainer, "-f", *folds
        return self.run("nnUNetv2_predict", *files, *model, "-device", "cpu", "-npp", 0, "-nps", 0, *flags, **options)

    def model(self, configuration="tiny", trainer=TRAINER):
        return self.results / f"{trainer}__nnUNetPlans__{configuration}"

    def is_validated(self, fold, configuration="tiny", trainer=TRAINER):
        return not find_validation_problem(Fold(self.model(configuration, trainer), str(fold)), self.preprocessed)

    def find_checkpoint(self, name="final", configuration="tiny", trainer=TRAINER, fold=0):
        return self.model(configuration, trainer) / f"fold_{fold}/checkpoint_{name}{CHECKPOINT_SUFFIX}"

    def checkpoint(self, *args, **kwargs):
        return checkpoints.read_checkpoint(self.find_checkpoint(*args, **kwargs))

    def trainer(self, configuration="tiny", fold=0, trainer=TRAINER, device="cpu"):
        """Create a trainer in this process, whose environment variables must point to this workspace."""
        plans = json.loads(self.plans_path.read_text())
        dataset_json = json.loads((self.preprocessed / "dataset.json").read_text())
        trainer_class = find_trainer(trainer) if isinstance(trainer, str) else trainer
        return trainer_class(plans, configuration, fold, dataset_json, torch.device(device))
