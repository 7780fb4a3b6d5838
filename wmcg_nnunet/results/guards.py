"""Refuses plans and settings that differ from those of a model's existing folds."""

from pathlib import Path
from typing import Any

from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from wmcg_nnunet.config.settings import BLOCK, Settings
from wmcg_nnunet.errors import InputError
from wmcg_nnunet.results.checkpoints import get_record
from wmcg_nnunet.results.folds import Fold

# The entries of a configuration, and of the top level of the plans, that a trained model depends on.
CONFIGURATION_KEYS = ("patch_size", "batch_size", "batch_dice", "spacing", "normalization_schemes", "use_mask_for_norm")
PLANS_KEYS = ("transpose_forward", "image_reader_writer", "foreground_intensity_properties_per_channel")


def _describe_experiment(plans: dict[str, Any], name: str, dataset_json: dict[str, Any]) -> dict[str, Any]:
    configuration = PlansManager(plans).get_configuration(name).configuration
    settings = Settings().model_dump() | configuration.get(BLOCK, {})
    entries = {key: configuration[key] for key in CONFIGURATION_KEYS} | {key: plans.get(key) for key in PLANS_KEYS}
    return settings | entries | {"labels": dataset_json["labels"]}


def find_raised_num_bases(model_directory: Path, configured_num_bases: int) -> int | None:
    """Return the number of bases that fine-tuning gave this model's folds instead of the configured number."""
    for fold in Fold.list_in(model_directory):
        checkpoint = fold.read_latest_metadata() or {}
        if get_record(checkpoint).get("configured_num_bases") == configured_num_bases:
            arguments = checkpoint["init_args"]
            return arguments["plans"]["configurations"][arguments["configuration"]][BLOCK]["num_bases"]
    return None


def has_fold_without_patch_growth(model_directory: Path) -> bool:
    for fold in Fold.list_in(model_directory):
        if checkpoint := fold.read_latest_metadata():
            stored = checkpoint["init_args"]
            return not stored["plans"]["configurations"][stored["configuration"]].get(BLOCK, {}).get("patch_growth")
    return False


def check_same_experiment(
    model_directory: Path, plans: dict[str, Any], configuration: str, dataset_json: dict[str, Any], ignored: set[str]
) -> None:
    """Reject settings that differ from an existing fold's. All folds share one plans.json, which each overwrites."""
    requested = _describe_experiment(plans, configuration, dataset_json)
    for fold in Fold.list_in(model_directory):
        if checkpoint := fold.read_latest_metadata():
            stored = checkpoint["init_args"]
            trained = _describe_experiment(stored["plans"], stored["configuration"], stored["dataset_json"])
            if keys := [key for key in requested if key not in ignored and trained[key] != requested[key]]:
                changes = "; ".join(f"{key} was {trained[key]} and is now {requested[key]}" for key in keys)
                raise InputError(
                    f"{fold.directory} was trained with other settings: {changes}. Restore them (planning again "
                    "erases the settings of nnU-Net's default configurations), or create a new configuration with "
                    "`wmcg configure`."
                )
