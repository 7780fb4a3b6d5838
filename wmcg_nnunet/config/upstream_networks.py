"""Wraps nnU-Net's networks, as the plans describe them, in the `SegmentationNetwork` interface."""

from collections.abc import Callable
from typing import Any

import numpy as np
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans
from torch import Tensor

from wmcg_nnunet.errors import InputError
from wmcg_nnunet.network_architectures.conventions import SegmentationNetwork
from wmcg_nnunet.network_architectures.registry import NetworkRequest

RESIDUAL_CLASS = "dynamic_network_architectures.architectures.unet.ResidualEncoderUNet"
RESIDUAL_BLOCKS = (1, 3, 4, *[6] * 10)  # per stage, as in nnU-Net's ResEnc planners


class UpstreamUNet(SegmentationNetwork):
    """Has the same state dict keys as the wrapped network, so it loads an upstream trainer's weights."""

    def __init__(self, architecture: dict[str, Any], request: NetworkRequest) -> None:
        super().__init__()
        arguments = dict(architecture["arch_kwargs"])
        if request.base_channels:
            widths = arguments["features_per_stage"]
            arguments["features_per_stage"] = [width * request.base_channels // widths[0] for width in widths]
        *self.head_strides, self.size_multiple = np.cumprod(arguments["strides"], 0).tolist()
        if any(np.remainder(request.patch_size, self.size_multiple)):
            raise InputError(
                f"patch_size must be a multiple of {self.size_multiple} for nnU-Net's network in these plans, got "
                f"{list(request.patch_size)}."
            )
        network = get_network_from_plans(
            architecture["network_class_name"],
            arguments,
            architecture["_kw_requires_import"],
            request.in_channels,
            request.num_classes,
            deep_supervision=request.deep_supervision,
        )
        self.encoder = network.encoder
        self.decoder = network.decoder
        # Unused heads get no gradient, which DDP rejects. nnU-Net's last head has the full resolution.
        self.decoder.seg_layers[:-1].requires_grad_(request.extra_heads)

    def _compute_logits(self, x: Tensor) -> Tensor | list[Tensor]:
        return self.decoder(self.encoder(x))


def _build_unet(architecture: dict[str, Any], request: NetworkRequest) -> UpstreamUNet:
    if architecture["network_class_name"] == RESIDUAL_CLASS:
        raise InputError("These plans describe a residual encoder. Train them with nnUNetTrainerResEnc.")
    return UpstreamUNet(architecture, request)


def _build_residual_unet(architecture: dict[str, Any], request: NetworkRequest) -> UpstreamUNet:
    """With plans for a plain U-Net, keep their stages and use the ResEnc planners' block counts."""
    if architecture["network_class_name"] != RESIDUAL_CLASS:
        arguments = {key: value for key, value in architecture["arch_kwargs"].items() if key != "n_conv_per_stage"}
        stage_count = arguments["n_stages"]
        arguments |= {
            "n_blocks_per_stage": RESIDUAL_BLOCKS[:stage_count],
            "n_conv_per_stage_decoder": [1] * (stage_count - 1),
        }
        architecture = architecture | {"network_class_name": RESIDUAL_CLASS, "arch_kwargs": arguments}
    return UpstreamUNet(architecture, request)


BUILDERS: dict[str, Callable[[dict[str, Any], NetworkRequest], UpstreamUNet]] = {
    "unet": _build_unet,
    "resenc": _build_residual_unet,
}
