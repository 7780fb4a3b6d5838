"""Finds a dataset's plans and models in nnU-Net's directories."""

import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nnunetv2.utilities.file_path_utilities import convert_trainer_plans_config_to_identifier

from wmcg_nnunet.errors import InputError
from wmcg_nnunet.files import read_json
from wmcg_nnunet.results.folds import Fold

ROOTS = ("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results")
WMCG_PLANS = "WMCGPlans"
UPSTREAM_PLANS = "nnUNetPlans"
RECOMMENDED_TRAINER = "nnUNetTrainerWMCG_S_Fast"


def format_training_hint(dataset: object) -> str:
    """Return the command that plans, preprocesses and trains `dataset` with the recommended trainer."""
    return shlex.join(["wmcg", "cv", str(dataset), "-tr", RECOMMENDED_TRAINER])


def get_root(variable: str) -> Path:
    if not os.environ.get(variable):
        raise InputError(f"The environment variable {variable} is not set. Set it to a directory, as nnU-Net requires.")
    return Path(os.environ[variable])


def get_new_raw_directory(dataset_id: int, name: str) -> Path:
    """Return the path for a new raw dataset. `dataset_id` must be unused in all three roots, which nnU-Net searches."""
    roots = [get_root(variable) for variable in ROOTS if os.environ.get(variable)]
    if existing := [path for directory in roots for path in directory.glob(f"Dataset{dataset_id:03}*")]:
        raise InputError(
            f"{existing[0]} has the id {dataset_id}, and is not overwritten. Choose another --id, or remove it."
        )
    return get_root("nnUNet_raw") / f"Dataset{dataset_id:03}_{name}"


def find_dataset_directory(variable: str, dataset: str) -> Path | None:
    """Look under the root in the environment `variable` for `dataset`, an id or a name such as Dataset017_BTCV."""
    if not os.environ.get(variable):
        return None
    root = get_root(variable)
    candidates = sorted(root.glob(f"Dataset{int(dataset):03}_*")) if dataset.isdigit() else [root / dataset]
    matches = [directory for directory in candidates if directory.is_dir()]
    if len(matches) > 1:
        names = ", ".join(directory.name for directory in matches)
        raise InputError(f"Several datasets have the id {dataset}: {names}. Give the name instead of the id.")
    return matches[0] if matches else None


def _format_planning_hint(dataset: str) -> str:
    return (
        f"Run `{format_training_hint(dataset)}`, which also plans and preprocesses, or "
        f"`nnUNetv2_plan_and_preprocess -d {dataset} -pl WMCGPlanner`."
    )


def find_preprocessed_directory(dataset: str) -> Path:
    root = get_root("nnUNet_preprocessed")
    directory = find_dataset_directory("nnUNet_preprocessed", dataset)
    if directory is None:
        raise InputError(f"{root} has no dataset {dataset}. {_format_planning_hint(dataset)}")
    return directory


def find_plans_file(dataset: str, plans: str | None) -> Path:
    """Return the file of the plans named `plans`: by default WMCGPlans if they exist, and otherwise nnUNetPlans."""
    directory = find_preprocessed_directory(dataset)
    for name in [plans] if plans else [WMCG_PLANS, UPSTREAM_PLANS]:
        if (directory / f"{name}.json").is_file():
            return directory / f"{name}.json"
    raise InputError(f"{directory} has no {plans or 'plans'}. {_format_planning_hint(dataset)}")


def get_model_directory(parent: Path, trainer: str, plans: str, configuration: str) -> Path:
    return parent / convert_trainer_plans_config_to_identifier(trainer, plans, configuration)


def get_sibling_model(model_directory: Path, trainer: str | None = None, configuration: str | None = None) -> Path:
    """Return the directory of the model that differs from this one only in `trainer` or `configuration`."""
    current_trainer, *plans, current_configuration = model_directory.name.split("__")
    return get_model_directory(
        model_directory.parent, trainer or current_trainer, "__".join(plans), configuration or current_configuration
    )


def parse_model_name(model_directory: Path) -> tuple[str, str]:
    """Return the trainer and the configuration in the directory's name."""
    parts = model_directory.name.split("__")
    return parts[0], parts[-1]


def find_models(names: Sequence[str | Path]) -> list[Path]:
    """Return model directories. Each name is a model directory, a parent of several, or a dataset's id or name."""
    directories = []
    for name in map(str, names):
        directory = Path(name)
        if not directory.is_dir() and (name.isdigit() or (name.startswith("Dataset") and directory.name == name)):
            directory = get_root("nnUNet_results") / find_preprocessed_directory(name).name
        models = [plans.parent for plans in directory.glob("*/plans.json") if Fold.list_in(plans.parent)]
        # Sorting by trainer puts a model before the one that is retrained from it.
        directories += sorted(models, key=lambda model: model.name.split("__")) or [directory]
    return list(dict.fromkeys(directories))


@dataclass(frozen=True)
class Experiment:
    plans: Path
    configuration: str
    trainer: str

    @property
    def dataset(self) -> str:
        return self.plans.parent.name

    @property
    def model_directory(self) -> Path:
        dataset = get_root("nnUNet_results") / self.dataset
        return get_model_directory(dataset, self.trainer, self.plans.stem, self.configuration)

    def read_plans_and_dataset_json(self) -> tuple[dict[str, Any], dict[str, Any]]:
        return read_json(self.plans), read_json(self.plans.with_name("dataset.json"))

    def format_cv_command(self) -> str:
        return shlex.join(["wmcg", "cv", self.dataset, self.configuration, "-tr", self.trainer, "-p", self.plans.stem])

    def get_train_arguments(self, fold: int | str) -> list[str]:
        """Return the command-line arguments for nnUNetv2_train or `wmcg train`."""
        return [self.dataset, self.configuration, str(fold), "-tr", self.trainer, "-p", self.plans.stem]
