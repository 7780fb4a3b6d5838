"""Resolves the settings and builds the network for a trainer's variant and a plans configuration."""

from typing import Any

import torch
from torch import Tensor

from wmcg_nnunet.config import upstream_networks
from wmcg_nnunet.config.catalog import Variant
from wmcg_nnunet.config.recipes import read_recipe
from wmcg_nnunet.config.settings import Settings, get_settings_block, parse_settings
from wmcg_nnunet.errors import InputError
from wmcg_nnunet.network_architectures.conventions import SegmentationNetwork
from wmcg_nnunet.network_architectures.registry import BUILDERS, NetworkRequest
from wmcg_nnunet.ops.precision import resolve_precision


def resolve_settings(
    variant: Variant, plans: dict[str, Any], configuration: dict[str, Any], defaults: dict[str, Any] | None = None
) -> Settings:
    """Merge the settings. The configuration's block overrides `defaults`, which override the variant's defaults."""
    block = get_settings_block(plans, configuration)
    defaults = (read_recipe(variant.recipe) if variant.recipe else {}) | variant.defaults | (defaults or {})
    settings = parse_settings(defaults | block if isinstance(block, dict) else block)
    if settings.voxel_size == "plans":
        settings = settings.model_copy(update={"voxel_size": list(configuration["spacing"])})
    tap_count = variant.arguments.get("kernel_size", 7) ** 3
    if variant.wmcg and settings.num_bases > tap_count:
        raise InputError(
            f"num_bases must not exceed the {tap_count} taps of this network's kernels, got {settings.num_bases}."
        )
    if variant.transfer == "extend_bases" and not settings.num_bases <= settings.retrain_num_bases <= tap_count:
        raise InputError(
            f"retrain_num_bases must be between num_bases ({settings.num_bases}) and {tap_count}, got "
            f"{settings.retrain_num_bases}."
        )
    return settings


def make_network(
    variant: Variant,
    settings: Settings,
    configuration: dict[str, Any],
    in_channels: int,
    num_classes: int,
    deep_supervision: bool,
) -> SegmentationNetwork:
    """Build the variant's network. It computes in `settings.precision`, whatever the caller's autocast state."""
    num_bases = settings.retrain_num_bases if variant.transfer == "extend_bases" else settings.num_bases
    request = NetworkRequest(
        in_channels,
        num_classes,
        configuration["patch_size"],
        deep_supervision,
        extra_heads=settings.deep_supervision,
        base_channels=settings.base_channels,
        blocks=settings.blocks,
        activation_checkpointing=settings.activation_checkpointing,
        num_bases=num_bases if variant.wmcg else None,
        seed=settings.seed,
        options=settings.basis_options,
        **variant.arguments,
    )
    network: SegmentationNetwork
    if variant.network in upstream_networks.BUILDERS:
        network = upstream_networks.BUILDERS[variant.network](configuration["architecture"], request)
    else:
        network = BUILDERS[variant.network](request)
    network.precision = settings.precision
    return network


def require_finite(logits: Tensor, precision: str = "") -> None:
    """Raise InputError if `logits` are not finite. The argmax of NaNs is 0, which would look like background."""
    if not logits.sum(dtype=torch.float32).isfinite():
        hint = " fp16 can overflow, so try a GPU with bf16, or the CPU." if precision == "fp16" else ""
        raise InputError(f"The network's output is not finite. Check the scan's values and the checkpoint.{hint}")


def check_upstream_prediction(network: SegmentationNetwork, inputs: tuple, logits: object) -> Tensor | None:
    """A forward hook that rejects non-finite logits and casts them to fp32.

    nnU-Net's predictor checks for inf but not NaN, and sums the mirrored predictions in the logits' dtype.
    """
    if not (torch.is_inference_mode_enabled() and isinstance(logits, Tensor)):
        return None
    require_finite(logits, resolve_precision(logits.device, network.precision or "auto"))
    return logits.float()
