"""Converts a checkpoint of the original MedNeXt, or of MONAI's, into pretrained weights for the trainers."""

import shlex
from pathlib import Path

from torch import Tensor

from wmcg_nnunet.config.settings import Settings
from wmcg_nnunet.errors import InputError
from wmcg_nnunet.network_architectures.mednext import SIZES, MedNeXt
from wmcg_nnunet.network_architectures.mednext_weights import FIRST_HEAD, LEVELS, convert_state_dict
from wmcg_nnunet.results import checkpoints

STAGES = [f"stages.{level}" for level in range(LEVELS)] + [f"decoder.stages.{n}" for n in reversed(range(LEVELS - 1))]


def _find_weights(stored: object) -> dict[str, Tensor] | None:
    """Return MedNeXt's state dict from any depth of `stored`, without the key prefix that wrappers add."""
    if not isinstance(stored, dict):
        return None
    for key in stored:
        if str(key).endswith(FIRST_HEAD):
            prefix = key.removesuffix(FIRST_HEAD)
            return {name.removeprefix(prefix): value for name, value in stored.items() if name.startswith(prefix)}
    return next(filter(None, map(_find_weights, stored.values())), None)


def _build_matching_network(weights: dict[str, Tensor]) -> tuple[MedNeXt, list[int], list[int]]:
    """Return a MedNeXt with these weights, its expansion ratios and its block counts."""
    state = convert_state_dict(weights)
    width, in_channels = state["stem.weight"].shape[:2]
    expansion_shapes = [state[f"{stage}.0.conv2.weight"].shape for stage in STAGES]
    ratios = [shape[0] // shape[1] for shape in expansion_shapes]
    blocks = [sum(key.startswith(f"{stage}.") and key.endswith("conv1.weight") for key in state) for stage in STAGES]
    class_count = len(state["decoder.seg_layers.0.weight"])
    kernel_size = state["stages.0.0.conv1.weight"].shape[-1]
    network = MedNeXt(
        in_channels, class_count, ratios, blocks, kernel_size=kernel_size, base_channels=width, deep_supervision=True
    )
    network.load_state_dict(weights)
    return network, ratios, blocks


def import_checkpoint(source: Path, target: Path) -> list[str]:
    """Convert the checkpoint `source`, write it to `target`, and return the lines to print."""
    if not source.is_file():
        raise InputError(f"SOURCE must be a checkpoint file, got {source}.")
    if target.exists():
        raise InputError(f"{target} already exists. Choose another path with --output.")
    weights = _find_weights(checkpoints.load_file(source))
    if weights is None:
        raise InputError(
            f"{source} contains no weights of the original MedNeXt or of MONAI's. This package's checkpoints need "
            "no import."
        )
    try:
        network, ratios, blocks = _build_matching_network(weights)
    except (KeyError, RuntimeError) as error:
        raise InputError(
            f"{source} is not the MedNeXt of the paper: {' '.join(str(error).split())[:200]}. Only 3D networks with "
            "group norms, residual resampling blocks and no global response norm are supported, and of MONAI's "
            "sizes only S."
        ) from error
    sizes = [size for size, (size_ratios, _) in SIZES.items() if list(size_ratios) == ratios]
    if not sizes:
        raise InputError(f"{source} has the expansion ratios {ratios}, which none of the sizes S, B, M and L has.")
    size = next((size for size in sizes if list(SIZES[size][1]) == blocks), sizes[0])
    kernel_size = network.stages[0][0].conv1.kernel_size[0]
    width = network.stem.out_channels
    if kernel_size not in (3, 5):
        raise InputError(f"The kernel size of {source} must be 3 or 5, got {kernel_size}.")
    plain_trainer = f"nnUNetTrainerMedNeXt_{size}_k{kernel_size}"
    target.parent.mkdir(parents=True, exist_ok=True)
    checkpoints.write_checkpoint(target, {"network_weights": network.state_dict(), "trainer_name": source.name})

    notes = [f"Wrote {target}: MedNeXt-{size} k{kernel_size}, with {network.stem.in_channels} input channels."]
    if (width, blocks) != (Settings().base_channels, list(SIZES[size][1])):
        counts = ",".join(map(str, blocks))
        notes.append(f"It needs `wmcg configure DATASET NAME --set base_channels={width} --set 'blocks=[{counts}]'`.")
    return [
        *notes,
        f"Train with `-tr {plain_trainer} -pretrained_weights {shlex.quote(str(target))}`, or with "
        f"-tr nnUNetTrainerWMCG_{size}, which keeps its kernels exact with 125 bases.",
        "The checkpoint does not list its training cases. Make sure that none of them is a validation case.",
    ]
