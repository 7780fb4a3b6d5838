"""Reads a configuration from nnU-Net's plans."""

from collections.abc import Sequence
from typing import Any

from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from wmcg_nnunet.errors import InputError, format_suggestion

DEFAULT_EXPORT = "resample_data_or_seg_to_shape", {"is_seg": False, "order": 1, "order_z": 0, "force_separate_z": None}
TORCH_EXPORT = "resample_torch_fornnunet", {"is_seg": False, "force_separate_z": None}


def get_export_resampling(configuration: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    return configuration["resampling_fn_probabilities"], configuration["resampling_fn_probabilities_kwargs"]


def has_linear_export(configuration: dict[str, Any]) -> bool:
    """Return whether logits are resampled with nnU-Net's default interpolation."""
    function_name, arguments = get_export_resampling(configuration)
    return (function_name, arguments) == DEFAULT_EXPORT or (
        function_name == TORCH_EXPORT[0] and "mode" not in arguments
    )


def get_fast_export_entries(configuration: dict[str, Any]) -> dict[str, Any]:
    """Return plans entries that replace the default resampling of logits by nnU-Net's equivalent torch function."""
    if get_export_resampling(configuration) != DEFAULT_EXPORT:
        return {}
    return {"resampling_fn_probabilities": TORCH_EXPORT[0], "resampling_fn_probabilities_kwargs": dict(TORCH_EXPORT[1])}


def get_3d_configuration(plans: dict[str, Any], name: str) -> dict[str, Any]:
    """Return the configuration `name` with its inheritance resolved. Raise InputError if it is missing or 2D."""
    if name != "2d" and name not in plans["configurations"]:
        raise InputError(
            f"{plans['plans_name']} has no configuration {name!r}. {format_suggestion(name, plans['configurations'])}"
        )
    if name in plans["configurations"]:
        configuration = PlansManager(plans).get_configuration(name).configuration
        if len(configuration["patch_size"]) == 3:
            return configuration
    raise InputError(f"The configuration {name!r} is 2D and these networks are 3D. Use 3d_fullres or 3d_lowres.")


def resolve_spacing(planned_spacing: Sequence[float | None], case_spacing: Sequence[float]) -> list[float]:
    """Return the spacing of the network's grid for a case. Both arguments are in the plans' axis order.

    The case's spacing is kept along an axis that the plans omit (in 2D) or set to None.
    """
    planned = [None] * (len(case_spacing) - len(planned_spacing)) + list(planned_spacing)
    return [source if target is None else target for target, source in zip(planned, case_spacing, strict=True)]
