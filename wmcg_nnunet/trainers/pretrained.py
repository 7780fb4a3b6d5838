"""Initializes a network from another model: basis extension, UpKern and pretrained weights."""

from pathlib import Path
from typing import Any

from torch import nn

from wmcg_nnunet.config.catalog import Variant
from wmcg_nnunet.config.settings import BLOCK, Settings
from wmcg_nnunet.errors import InputError
from wmcg_nnunet.layers.transfer import load_kernels, upsample_kernels
from wmcg_nnunet.network_architectures.mednext_weights import FIRST_HEAD, convert_state_dict
from wmcg_nnunet.results import checkpoints
from wmcg_nnunet.results.folds import Fold
from wmcg_nnunet.results.locations import get_sibling_model
from wmcg_nnunet.trainers.base import BaseTrainer

HEADS = ".seg_layers."
MAX_PROJECTION_ERROR = 1e-3  # relative; rounding gives about 1e-6


def read_source(target: Fold, variant: Variant, settings: Settings, command: str) -> tuple[Path, dict[str, Any]]:
    """Return the path and content of the checkpoint that initializes `target`. Errors suggest `command` to train it."""
    directory = get_sibling_model(target.model_directory, trainer=variant.source)
    if settings.retrain_from is not None:
        directory = Path(settings.retrain_from).expanduser()
    fold = Fold.from_directory(directory) or Fold(directory, target.name)
    if not fold.is_trained():
        raise InputError(
            f"The source model is {'unfinished' if fold.list_checkpoints() else 'missing'}: {fold.find_checkpoint()} "
            f"does not exist. Train it with `{command}`, or set retrain_from to another model."
        )
    checkpoint = checkpoints.read_checkpoint(fold.find_checkpoint())
    if not checkpoints.get_record(checkpoint):
        raise InputError(f"{fold.directory} was not trained by this package. Train a source model with `{command}`.")
    return fold.find_checkpoint(), checkpoint


def has_same_labels(checkpoint: dict[str, Any], dataset_json: dict[str, Any]) -> bool:
    source_labels = checkpoint.get("init_args", {}).get("dataset_json", {}).get("labels", {})
    # With regions, the order of the entries is that of the output channels.
    return list(source_labels.items()) == list(dataset_json["labels"].items())


def get_full_basis_size(variant: Variant) -> int | None:
    """Return the `num_bases` that can represent any kernel, if the variant has one kernel size."""
    return variant.arguments["kernel_size"] ** 3 if "kernel_size" in variant.arguments else None


def check_projection_error(path: Path, error: float, variant: Variant) -> None:
    if error <= MAX_PROJECTION_ERROR:
        return
    setting = "retrain_num_bases" if variant.transfer == "extend_bases" else "num_bases"
    size = get_full_basis_size(variant)
    fix = f"{setting}={size}, which represents any kernel, or with " if size else ""
    raise InputError(
        f"The configured bases cannot represent the kernels of {path} (relative error {error:.0%}), so its training "
        f"would be lost. Create a configuration with `wmcg configure`: with {fix}the source's num_bases, basis "
        "settings and seed."
    )


def transfer_weights(
    path: Path, checkpoint: dict[str, Any], network: nn.Module, resize: bool, keep_heads: bool
) -> float:
    """Load the checkpoint's weights into `network`, which keeps its bases. Return the kernels' relative error."""
    weights = checkpoint["network_weights"]
    weights = convert_state_dict(weights) if FIRST_HEAD in weights else weights
    target_heads = {key: value for key, value in network.state_dict().items() if HEADS in key}
    # In some networks, the number of heads depends on deep supervision.
    source_heads = {key: weights[key] for key in target_heads if key in weights} if keep_heads else {}
    weights = {key: value for key, value in weights.items() if HEADS not in key} | target_heads | source_heads
    try:
        return load_kernels(network, upsample_kernels(weights, network) if resize else weights)
    except (RuntimeError, KeyError) as error:
        sizes = "base_channels, blocks, input channels and classes" if keep_heads else "size and input channels"
        raise InputError(
            f"{path} ({checkpoint.get('trainer_name')}) does not fit this network. It must have the same architecture, "
            f"and the same {sizes}."
        ) from error


def load_source(trainer: BaseTrainer, source_name: str) -> None:
    """Initialize the network of a retraining variant from the model of the trainer `source_name`."""
    template = "nnUNetv2_train {dataset} {configuration} {fold} -p {plans}"
    command = trainer.format_command(template, source_name)
    path, checkpoint = read_source(trainer.results_fold, trainer.variant, trainer.settings, command)
    initialize_weights(trainer, path, checkpoint, retrain=True)


def initialize_weights(trainer: BaseTrainer, path: Path, checkpoint: dict[str, Any], retrain: bool) -> None:
    """Load `checkpoint`, read from `path`, into the trainer's network, and record its origin."""
    trainer.training_history.add_pretrained(path, checkpoint)
    resize = retrain and trainer.variant.transfer == "upkern"
    keep_heads = retrain or has_same_labels(checkpoint, trainer.dataset_json)
    error = transfer_weights(path, checkpoint, trainer.unwrap_network(), resize, keep_heads)
    if error > MAX_PROJECTION_ERROR and _raise_num_bases(trainer):
        error = transfer_weights(path, checkpoint, trainer.unwrap_network(), resize, keep_heads)
    check_projection_error(path, error, trainer.variant)
    trainer.started_from = checkpoint.get("trainer_name", path.name)
    trainer.print_to_log_file(f"Starting from {path}")


def _raise_num_bases(trainer: BaseTrainer) -> bool:
    """Rebuild the model with one basis per tap, unless the user or a sibling fold has fixed `num_bases`."""
    num_bases = get_full_basis_size(trainer.variant)
    has_checkpoints = any(fold.list_checkpoints() for fold in Fold.list_in(trainer.results_fold.model_directory))
    if not num_bases or has_checkpoints or trainer.variant.source or "num_bases" in trainer.settings.model_fields_set:
        return False
    trainer.print_to_log_file(f"num_bases is {num_bases} for this model, which keeps the source's kernels exact")
    trainer.settings = trainer.settings.model_copy(update={"num_bases": num_bases})
    for plans in (trainer.plans_manager.plans, trainer.my_init_kwargs["plans"]):
        plans["configurations"][trainer.configuration_name][BLOCK]["num_bases"] = num_bases
    trainer.configuration_manager.configuration[BLOCK]["num_bases"] = num_bases
    trainer.build_model()
    return True
