"""Queries on a model's folds, shared by reports and robustness measurements."""

from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager

from wmcg_nnunet.config.plans import has_linear_export
from wmcg_nnunet.inference.postprocessing import Postprocessing
from wmcg_nnunet.results.checkpoints import Checkpoint
from wmcg_nnunet.results.folds import ALL
from wmcg_nnunet.results.models import ModelDirectory

FOLD_ALL_NOTE = f"Fold '{ALL}' trained on every case, so it has no held-out cases to score."


def has_only_fold_all(model: ModelDirectory) -> bool:
    return [fold.name for fold in model.list_folds()] == [ALL]


def get_trained_configuration(checkpoint: Checkpoint) -> ConfigurationManager:
    init_args = checkpoint["init_args"]
    return PlansManager(init_args["plans"]).get_configuration(init_args["configuration"])


def is_supported_by_predictor(configuration: ConfigurationManager) -> bool:
    return not configuration.previous_stage_name and has_linear_export(configuration.configuration)


def load_postprocessing(model: ModelDirectory, *other_members: ModelDirectory) -> Postprocessing:
    """Return the post-processing that `wmcg predict` applies for `model` or an ensemble, without loading networks."""
    folds = [fold.name for fold in model.list_folds() if fold.is_trained() and fold.name != ALL]
    return Postprocessing.load([member.directory for member in (model, *other_members)], folds or [ALL])
