"""Experimental trainers that the study compares, and that the package does not include."""

from typing import Any
from unittest.mock import patch

from nnunetv2.training.lr_scheduler.polylr import PolyLRScheduler
from nnunetv2.training.nnUNetTrainer.variants.patch_size.nnUNetTrainer_PGPS import PGPSEfficiencyMixin
from torch import nn

from wmcg_nnunet.trainers import nnUNetTrainerUNet, nnUNetTrainerWMCG_S, patch_growth

DECAY_FRACTION = 0.4


class ConstantThenLinearScheduler(PolyLRScheduler):
    """Keeps the learning rate constant, then decays it linearly to 0 over the last DECAY_FRACTION of the epochs."""

    def step(self, current_step: int | None = None) -> None:
        remaining_fraction = 1 - (current_step or 0) / self.max_steps
        for group in self.optimizer.param_groups:
            group["lr"] = self.initial_lr * min(1, remaining_fraction / DECAY_FRACTION)


class nnUNetTrainerTrialPlateau(nnUNetTrainerWMCG_S):
    def configure_optimizers(self) -> tuple:
        optimizer, _ = super().configure_optimizers()
        return optimizer, ConstantThenLinearScheduler(optimizer, self.initial_lr, self.num_epochs)


class nnUNetTrainerTrialZero(nnUNetTrainerWMCG_S):
    """Initializes the last convolution of each residual branch to zero."""

    def initialize(self) -> None:
        super().initialize()
        for name, parameter in self.network.named_parameters():
            if ".conv3." in name:
                nn.init.zeros_(parameter)


class nnUNetTrainerTrialHeadNorm(nnUNetTrainerWMCG_S):
    """Puts an instance norm before each head."""

    @classmethod
    def build_network_architecture(cls, *arguments: Any, **options: Any) -> nn.Module:
        network = super().build_network_architecture(*arguments, **options)
        heads = network.decoder.seg_layers
        for level, head in enumerate(heads):
            heads[level] = nn.Sequential(nn.GroupNorm(head.in_channels, head.in_channels), head)
        return network


class nnUNetTrainerTrialSmallPatches(nnUNetTrainerWMCG_S):
    """Lets the first stages' patches shrink to 16 voxels per side."""

    def create_patch_schedule(self) -> patch_growth.PatchSchedule:
        with patch.object(patch_growth, "MIN_SIDE", 16):
            return super().create_patch_schedule()


class nnUNetTrainerTrialUNetPGPS(PGPSEfficiencyMixin, nnUNetTrainerUNet):
    """nnU-Net's U-Net with nnU-Net 2.9's own patch growth."""
