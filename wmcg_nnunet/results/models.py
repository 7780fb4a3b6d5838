"""Loads a model directory that nnUNetv2_train wrote, without running code from its checkpoints."""

import os
import re
from collections.abc import Sequence
from math import ceil
from pathlib import Path
from typing import Any

import numpy as np
import torch
from nnunetv2.imageio.base_reader_writer import BaseReaderWriter
from nnunetv2.utilities.find_objects import recursive_find_trainer_class_by_name
from nnunetv2.utilities.label_handling.label_handling import determine_num_input_channels
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager
from torch import nn

from wmcg_nnunet.config.catalog import VARIANTS
from wmcg_nnunet.config.networks import make_network, resolve_settings
from wmcg_nnunet.config.readers import READER_PREFIX, find_reader_class
from wmcg_nnunet.errors import InputError
from wmcg_nnunet.files import read_json
from wmcg_nnunet.layers.basis import skip_basis_sampling
from wmcg_nnunet.layers.conversion import materialize_kernels
from wmcg_nnunet.results import checkpoints, leakage
from wmcg_nnunet.results.folds import ALL, Fold

PSEUDO_DICE_EPOCH_FRACTION = 0.1
MODALITIES = {"CT": r"ct", "MR": r"(mri?|t1|t2|flair|adc|dwi)\w*", "PT": r"pet|suv"}


def get_label_groups(dataset_json: dict[str, Any]) -> dict[str, list[int]]:
    entries = {name: value if isinstance(value, list) else [value] for name, value in dataset_json["labels"].items()}
    return {name: list(map(int, values)) for name, values in entries.items() if name not in ("background", "ignore")}


def get_names_by_label(label_groups: dict[str, list[int]]) -> dict[int, str]:
    """Return the name of each label id. An id in several regions gets the name of the smallest region."""
    largest_first = sorted(label_groups.items(), key=lambda group: -len(group[1]))
    return {label: name for name, labels in largest_first for label in labels}


class ModelDirectory:
    """A model's plans and labels. A fold directory selects its model, restricted to that fold."""

    def __init__(self, directory: Path) -> None:
        directory = directory.absolute()
        self.selected_fold = Fold.from_directory(directory)
        self.directory = directory.parent if self.selected_fold else directory
        if not all((self.directory / name).is_file() for name in ("plans.json", "dataset.json")):
            raise InputError(
                f"{directory} is not a model directory: plans.json or dataset.json is missing. Expected a path such "
                "as <nnUNet_results>/<dataset>/<trainer>__<plans>__<configuration>."
            )
        self.dataset_json = read_json(self.directory / "dataset.json")
        self.plans = PlansManager(read_json(self.directory / "plans.json"))
        self.labels = self.plans.get_label_manager(self.dataset_json)
        self.channel_count = len(self.dataset_json.get("modality") or self.dataset_json["channel_names"])

    @property
    def modality(self) -> str | None:
        """The DICOM modality code that the first channel's name implies, if any."""
        name = (self.dataset_json.get("modality") or self.dataset_json["channel_names"]).get("0", "")
        return next((code for code, pattern in MODALITIES.items() if re.fullmatch(pattern, name, re.IGNORECASE)), None)

    def list_folds(self) -> list[Fold]:
        return [fold for fold in Fold.list_in(self.directory) if self.selected_fold in (None, fold)]

    @property
    def preprocessed(self) -> Path:
        """The dataset's directory in nnUNet_preprocessed, which need not exist on this machine."""
        return Path(os.environ.get("nnUNet_preprocessed", ""), self.plans.dataset_name)

    def find_held_out_masks(self) -> tuple[dict[str, list[Path]], list[str]]:
        return leakage.find_held_out_masks(self.list_folds(), self.dataset_json["file_ending"], self.preprocessed)

    def create_reader(self) -> BaseReaderWriter:
        """Create the image reader and writer that the plans name."""
        return find_reader_class(self.plans.plans["image_reader_writer"])()

    @property
    def label_groups(self) -> dict[str, list[int]]:
        """The label ids of each foreground label or region, by name."""
        return get_label_groups(self.dataset_json)

    @property
    def label_names(self) -> dict[int, str]:
        return get_names_by_label(self.label_groups)

    @property
    def output_groups(self) -> list[tuple[int, ...]]:
        """The sorted label ids that each output of the network stands for."""
        outputs = self.labels.foreground_regions if self.labels.has_regions else self.labels.all_labels
        return [tuple(sorted(np.ravel(output).tolist())) for output in outputs]


def get_distinct_names(models: Sequence[ModelDirectory]) -> list[str]:
    """Return each model's directory name, or its path if two models have the same name."""
    suffixes = [f"/{model.selected_fold.directory.name}" if model.selected_fold else "" for model in models]
    names = [model.directory.name + suffix for model, suffix in zip(models, suffixes, strict=True)]
    return [
        name if names.count(name) == 1 else f"{model.directory}{suffix}"
        for model, name, suffix in zip(models, names, suffixes, strict=True)
    ]


class TrainedModel(ModelDirectory):
    """Holds one network per fold, with materialized kernels."""

    def __init__(self, directory: Path, folds: Sequence[int | str] | None = None, checkpoint: str = "final") -> None:
        super().__init__(directory)
        self.folds = self._select_folds([str(fold) for fold in folds or ()], checkpoint)
        self.checkpoints = [Fold(self.directory, fold).find_checkpoint(checkpoint) for fold in self.folds]
        stored = [checkpoints.read_checkpoint(path) for path in self.checkpoints]
        self.seen_cases = set[str]().union(*map(leakage.get_training_case_ids, stored))
        self.configuration = self.plans.get_configuration(stored[0]["init_args"]["configuration"])
        self.mirror_axes = tuple(stored[0].get("inference_allowed_mirroring_axes") or ())
        reorients = self.plans.plans["image_reader_writer"].endswith(("WithReorient", READER_PREFIX + "RAS"))
        self.orientation = "RAS" if reorients else checkpoints.get_record(stored[0]).get("orientation")
        self.records: list[dict[str, Any]] = [
            checkpoints.get_record(checkpoint) | {"average": None} for checkpoint in stored
        ]
        self.pseudo_dice = self._average_pseudo_dice(stored)
        self.in_channels = determine_num_input_channels(self.plans, self.configuration, self.dataset_json)
        with torch.random.fork_rng([]):
            network = self._build_network(stored[0]["trainer_name"]).eval()
        self.networks: list[nn.Module] = []
        for fold_checkpoint in stored:
            network.load_state_dict(fold_checkpoint["network_weights"])
            self.networks.append(materialize_kernels(network))

    def _average_pseudo_dice(self, stored: list[checkpoints.Checkpoint]) -> dict[tuple[int, ...], float]:
        """Return the mean Dice on the validation patches of the last epochs, by each foreground output's label ids."""
        rows = []
        for checkpoint in stored:
            epochs = checkpoint.get("logging", {}).get("dice_per_class_or_region", [])
            rows += epochs[-ceil(PSEUDO_DICE_EPOCH_FRACTION * len(epochs)) :]
        groups = [group for group in self.output_groups if any(group)]
        table = np.array([row for row in rows if len(row or ()) == len(groups)], float).reshape(-1, len(groups))
        columns = zip(groups, table.T, strict=True)
        return {group: float(np.nanmean(column)) for group, column in columns if np.isfinite(column).any()}

    def _select_folds(self, requested: list[str], checkpoint: str) -> list[str]:
        available = [fold.name for fold in Fold.list_in(self.directory) if fold.find_checkpoint(checkpoint).is_file()]
        if not requested or (requested == [ALL] and ALL not in available):
            numbered = [fold for fold in available if fold != ALL]
            requested = [self.selected_fold.name] if self.selected_fold else numbered or available
        if not available:
            raise InputError(
                f"No fold of {self.directory} has a {checkpoint} checkpoint. Finish the training, or add "
                "`--checkpoint best` or `--checkpoint latest`."
            )
        if not set(requested) <= set(available):
            raise InputError(
                f"{self.directory} has a {checkpoint} checkpoint for the folds [{', '.join(available)}], not "
                f"[{', '.join(requested)}]. Choose among those, finish the training, or add `--checkpoint best`."
            )
        return list(dict.fromkeys(requested))

    def _build_network(self, trainer_name: str) -> nn.Module:
        sizes = self.in_channels, self.labels.num_segmentation_heads
        if variant := VARIANTS.get(trainer_name):
            settings = resolve_settings(variant, self.plans.plans, self.configuration.configuration)
            with skip_basis_sampling():
                return make_network(variant, settings, self.configuration.configuration, *sizes, False)
        try:
            trainer = recursive_find_trainer_class_by_name(trainer_name)
        except RuntimeError:
            raise InputError(
                f"{self.directory} was trained by {trainer_name}, which is not installed. Set nnUNet_extTrainer to "
                "the directory that defines it."
            ) from None
        return trainer.build_network_architecture(self.plans, self.configuration, *sizes, False)
