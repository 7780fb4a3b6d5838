"""The baselines: MONAI's MedNeXt with nnU-Net's loss and training step, and nnU-Net's own U-Net."""

import warnings
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from nnunetv2.experiment_planning.experiment_planners.network_topology import get_pool_and_conv_props
from nnunetv2.training.lr_scheduler.polylr import PolyLRScheduler
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager
from torch import Tensor, nn

from wmcg_nnunet.config.settings import BLOCK

BTCV_SPACING = [3.0, 0.76, 0.76]
HEAD_SCALES = [[0.5**level] * 3 for level in range(5)]


def pad_for_monai(patch: Sequence[int]) -> tuple[int, ...]:
    """Round `patch` up to the multiples of 16 that MONAI requires. This package's MedNeXt pads by itself."""
    return tuple((length + 15) // 16 * 16 for length in patch)


class BaselineNetwork(nn.Module):
    """MONAI's MedNeXt with nnU-Net's `decoder.deep_supervision` switch."""

    def __init__(
        self, size: str, in_channels: int, classes: int, kernel_size: int, deep_supervision: bool = True
    ) -> None:
        super().__init__()
        with warnings.catch_warnings(action="ignore"):
            from monai.networks.nets.mednext import create_mednext

        self.network = create_mednext(size, 3, in_channels, classes, kernel_size, deep_supervision=True)
        self.decoder = SimpleNamespace(deep_supervision=deep_supervision)

    def forward(self, x: Tensor) -> Tensor | list[Tensor]:
        # MONAI returns all heads in training mode. None of its layers depends on the mode.
        self.network.training = self.decoder.deep_supervision
        return self.network(x)


def plan_upstream_unet(patch: Sequence[int]) -> tuple[dict[str, Any], tuple[int, ...]]:
    """Return the `architecture` entry that nnU-Net plans for BTCV's spacing, and its padded patch."""
    _, strides, kernels, padded, _ = get_pool_and_conv_props(BTCV_SPACING, list(patch), 4, 999)
    classes = {"conv_op": "torch.nn.Conv3d", "norm_op": "torch.nn.InstanceNorm3d", "nonlin": "torch.nn.LeakyReLU"}
    arguments = {
        "n_stages": len(strides),
        "features_per_stage": [min(32 << stage, 320) for stage in range(len(strides))],
        "kernel_sizes": kernels,
        "strides": strides,
        "n_conv_per_stage": 2,
        "n_conv_per_stage_decoder": 2,
        "conv_bias": True,
        "norm_op_kwargs": {"affine": True},
        "nonlin_kwargs": {"inplace": True},
    }
    architecture = {
        "network_class_name": "dynamic_network_architectures.architectures.unet.PlainConvUNet",
        "arch_kwargs": arguments | classes,
        "_kw_requires_import": list(classes),
    }
    return architecture, tuple(map(int, padded))


def create_upstream_unet(patch: Sequence[int], classes: int) -> tuple[nn.Module, tuple[int, ...], list[list[int]]]:
    """Return the U-Net of `plan_upstream_unet`, its padded patch, and the strides of its heads."""
    architecture, padded = plan_upstream_unet(patch)
    name, arguments, imported_arguments = architecture.values()
    network = get_network_from_plans(name, arguments, imported_arguments, 1, classes, False, deep_supervision=True)
    return network, padded, np.cumprod(arguments["strides"], 0)[:-1].tolist()


class nnUNetTrainerMonaiBaseline(nnUNetTrainer):
    """MONAI's MedNeXt-S k5 in nnU-Net's base trainer. It reads only the run's length from the `wmcg` block."""

    def initialize(self) -> None:
        for key, value in self.configuration_manager.configuration[BLOCK].items():
            if key.startswith("num_"):
                setattr(self, key, value)
        super().initialize()

    @staticmethod
    def build_network_architecture(
        plans_manager: PlansManager,
        configuration_manager: ConfigurationManager,
        in_channels: int,
        classes: int,
        enable_deep_supervision: bool = True,
    ) -> nn.Module:
        return BaselineNetwork("S", in_channels, classes, 5, enable_deep_supervision)

    def _get_deep_supervision_scales(self) -> list[list[float]]:
        return HEAD_SCALES

    def _do_i_compile(self) -> bool:
        return False

    def configure_optimizers(self) -> tuple:
        optimizer = torch.optim.AdamW(self.network.parameters(), 1e-3, eps=1e-4)
        return optimizer, PolyLRScheduler(optimizer, 1e-3, self.num_epochs)
