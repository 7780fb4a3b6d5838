"""The catalog of trainers: each one's network, pretrained source and default settings."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

DEFAULT_TRAINER = "nnUNetTrainerWMCG_S"


@dataclass(frozen=True)
class Variant:
    description: str
    network: str  # a key of network_architectures.registry.BUILDERS, or of config.upstream_networks.BUILDERS
    arguments: dict[str, Any] = field(default_factory=dict)  # fields of a NetworkRequest
    wmcg: bool = False  # whether the network has WMCG layers
    source: str | None = None  # the trainer whose finished model initializes this one
    transfer: Literal["extend_bases", "upkern"] | None = None
    defaults: dict[str, Any] = field(default_factory=dict)  # default values of settings
    recipe: str | None = None  # the recipe that provides further defaults


def _create_mednext_variants(size: str) -> dict[str, Variant]:
    wmcg_name = f"nnUNetTrainerWMCG_{size}"
    fast_name = f"{wmcg_name}_Fast"
    plain_name = f"nnUNetTrainerMedNeXt_{size}"
    title = f"MedNeXt-{size}"
    k3 = {"size": size, "kernel_size": 3}
    k5 = {"size": size, "kernel_size": 5}
    return {
        wmcg_name: Variant(f"{title} k5, 27 sFB bases", "mednext", k5, wmcg=True),
        f"{wmcg_name}_BasesExt": Variant(
            f"{title} k5, retrained with 125 bases", "mednext", k5, wmcg=True, source=wmcg_name, transfer="extend_bases"
        ),
        fast_name: Variant(f"{title} k5, recipe `fast`", "mednext", k5, wmcg=True, recipe="fast"),
        f"{fast_name}_BasesExt": Variant(
            f"{title} k5, `fast`, retrained with 125 bases",
            "mednext",
            k5,
            wmcg=True,
            source=fast_name,
            transfer="extend_bases",
            recipe="fast",
        ),
        f"{plain_name}_k3": Variant(f"{title} k3, plain", "mednext", k3),
        f"{plain_name}_k5": Variant(f"{title} k5, plain", "mednext", k5),
        f"{plain_name}_k5_UpKern": Variant(
            f"{title} k5, retrained from k3", "mednext", k5, source=f"{plain_name}_k3", transfer="upkern"
        ),
    }


def _derive_layer_variant(base: Variant, layer: str) -> Variant:
    title = {"se3": "SE(3) steerable layers", "rep": "reparameterized kernels"}[layer]
    description = f"{base.description.removesuffix(', plain')}, {title} (inferred design)"
    return replace(base, description=description, arguments=base.arguments | {"layer": layer})


VARIANTS = {name: variant for size in "SBML" for name, variant in _create_mednext_variants(size).items()}
_UPSTREAM_SGD = {"optimizer": "sgd", "initial_lr": 0.01, "momentum": 0.99, "nesterov": True, "weight_decay": 3e-5}
VARIANTS |= {
    "nnUNetTrainerUNet": Variant("nnU-Net's U-Net and optimizer, as a baseline", "unet", defaults=_UPSTREAM_SGD),
    "nnUNetTrainerResEnc": Variant("nnU-Net's residual-encoder U-Net, as a baseline", "resenc", defaults=_UPSTREAM_SGD),
    "nnUNetTrainerUNETR": Variant("UNETR, from MONAI", "unetr"),
    "nnUNetTrainerUNETRpp": Variant("UNETR++", "unetrpp"),
    "nnUNetTrainerUXNet": Variant("3D UX-Net", "uxnet"),
    "nnUNetTrainerRepUXNet": Variant("RepUX-Net", "repuxnet"),
    "nnUNetTrainerRepUXNet_WMCG": Variant(
        "RepUX-Net, 27 sFB bases (inferred design)", "repuxnet", {"kernel_size": 5}, wmcg=True
    ),
    "nnUNetTrainerDLKA": Variant("D-LKA Net", "dlka", defaults={"deep_supervision": False}),
    "nnUNetTrainerDLKA_WMCG": Variant(
        "D-LKA Net, 343 sFB bases (inferred design)",
        "dlka",
        wmcg=True,
        defaults={"deep_supervision": False, "num_bases": 343},
    ),
    "nnUNetTrainerBispectral": Variant(
        "Bispectral U-Net, equivariant under right-angle rotations; cannot tell left from right",
        "bispectral",
        # The network is equivariant under mirroring too, so mirror augmentation would only cost time.
        defaults={"optimizer": "adam", "weight_decay": 3e-5, "mirror_axes": []},
    ),
}
for _name, _layer in [
    ("nnUNetTrainerMedNeXt_S_k5", "se3"),
    ("nnUNetTrainerMedNeXt_L_k5", "se3"),
    ("nnUNetTrainerMedNeXt_S_k5", "rep"),
    ("nnUNetTrainerRepUXNet", "se3"),
    ("nnUNetTrainerDLKA", "se3"),
]:
    VARIANTS[f"{_name}_{_layer.upper()}"] = _derive_layer_variant(VARIANTS[_name], _layer)
