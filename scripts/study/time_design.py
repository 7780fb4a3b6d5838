"""The arms of the study of Dice against training time."""

from dataclasses import replace

from design import FAST, Arm

STEPS = 200
# Short epochs let a short run follow the stages of patch growth.
SHORT_EPOCHS = {"num_iterations_per_epoch": 10}

MEDNEXT = FAST.create_variant("MedNeXt-S, fast", steps=STEPS, blocks=2, **SHORT_EPOCHS)
# The U-Net gets everything of `fast` that applies to it.
MUON = {"optimizer": "muon", "initial_lr": 8e-3, "warmup_share": 0.05, "average_share": 0.1, "weight_decay": 0.01}
UNET = Arm("U-Net, Muon", "nnUNetTrainerUNet", MUON | SHORT_EPOCHS, STEPS)
GROWING_UNET = UNET.create_variant("U-Net, Muon, nnU-Net's growth", "nnUNetTrainerTrialUNetPGPS")

# Each makes one change to MEDNEXT, with the number of steps that takes about the same time.
TRIALS = [
    MEDNEXT.create_variant("A norm before the heads", "nnUNetTrainerTrialHeadNorm"),
    MEDNEXT.create_variant("One block at the finest level", steps=240, blocks=[1, *[2] * 7, 1]),
    MEDNEXT.create_variant("One block per stage", steps=280, blocks=1),
    MEDNEXT.create_variant("Growth from 16 voxels per side", "nnUNetTrainerTrialSmallPatches", steps=320),
]

PLANNED_PATCH = replace(FAST, parent="planned_spacing").create_variant(
    steps=STEPS, patch_size=[48, 64, 48], **SHORT_EPOCHS
)
GROWTH_ARMS = [
    PLANNED_PATCH.create_variant("Without growth", patch_growth=False),
    PLANNED_PATCH.create_variant("With growth"),
]
