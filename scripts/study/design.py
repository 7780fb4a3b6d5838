"""The study's design: the arms to compare, and the split of the cases."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from wmcg_nnunet.config.recipes import read_recipe

DATASET_ID = 4
DATASET_NAME = "Dataset004_Hippocampus"
PLANS_NAME = "WMCGPlans"
TRAINING_CASE_COUNT = 16
VALIDATION_CASE_COUNT = 32
TEST_CASE_COUNT = 64
# The test results use separate seeds, so that a lucky run cannot be both selected and reported.
VALIDATION_SEEDS = (0, 1)
TEST_SEEDS = (2, 3, 4)
STEPS = 400
LONG_STEPS = 3000


@dataclass(frozen=True)
class Arm:
    """One training configuration of the study."""

    title: str
    trainer: str
    settings: dict[str, object] = field(default_factory=dict)
    steps: int = STEPS
    parent: str = "study"  # the preprocessed configuration

    def create_variant(self, title: str = "", trainer: str = "", steps: int = 0, **settings: object) -> "Arm":
        """Return a copy in which the given fields and settings are replaced."""
        fields = {"title": title or self.title, "trainer": trainer or self.trainer, "steps": steps or self.steps}
        return replace(self, settings=self.settings | settings, **fields)

    @property
    def learning_rate(self) -> float:
        learning_rate = self.settings["initial_lr"]
        assert isinstance(learning_rate, float)
        return learning_rate


WMCG_TRAINER = "nnUNetTrainerWMCG_S"
K5_TRAINER = "nnUNetTrainerMedNeXt_S_k5"
K3_TRAINER = "nnUNetTrainerMedNeXt_S_k3"
WINDOWED = read_recipe("windowed")
ADAMW = {"optimizer": "adamw", "initial_lr": 8e-3, "warmup_share": 0.05}
MUON = ADAMW | {"optimizer": "muon"}

BASELINE = Arm("Plain k5, AdamW", K5_TRAINER, ADAMW)
LONG_BASELINE = BASELINE.create_variant(steps=4 * STEPS)
WINDOWED_MUON = Arm("Windowed, Muon", WMCG_TRAINER, WINDOWED | MUON)
# Each arm gets a learning rate search, which starts at its `initial_lr`.
TUNED_ARMS = [
    WINDOWED_MUON,
    BASELINE,
    Arm("Plain k5, Muon", K5_TRAINER, MUON),
    Arm("Plain k3, AdamW", K3_TRAINER, ADAMW),
    Arm("Plain k3, Muon", K3_TRAINER, MUON),
    Arm("Windowed, AdamW", WMCG_TRAINER, WINDOWED | ADAMW),
    Arm("nnU-Net's U-Net, SGD", "nnUNetTrainerUNet", {"initial_lr": 0.04, "warmup_share": 0.05}),
]
# A loss plateau can mislead the U-Net's learning rate search, so it is also reported with nnU-Net's defaults.
UPSTREAM_UNET = Arm("nnU-Net's U-Net, untuned", "nnUNetTrainerUNet", {"initial_lr": 0.01})
VALIDATION_ONLY_TITLES = ("Windowed, Muon", "Windowed, AdamW")

# Each makes one change to WINDOWED_MUON. trials/trial_trainers.py defines the trainers.
TRIALS = [
    WINDOWED_MUON.create_variant("Weight decay 0.1", weight_decay=0.1),
    WINDOWED_MUON.create_variant("Average of the weights", average_share=0.1),
    WINDOWED_MUON.create_variant("Constant rate, then a linear decay", "nnUNetTrainerTrialPlateau"),
    WINDOWED_MUON.create_variant("Residual branches start at zero", "nnUNetTrainerTrialZero"),
    WINDOWED_MUON.create_variant("64 bases", num_bases=64),
    WINDOWED_MUON.create_variant("Frequency weighting 1", frequency_weighting=1.0),
]

FAST = Arm("Recipe fast", WMCG_TRAINER, read_recipe("fast"))
TILTED = Arm("Recipe tilted", WMCG_TRAINER, read_recipe("tilted"))
ROTATION_RANGE_ARMS = [
    FAST.create_variant(f"Up to {limit}°", rotation_degrees=limit, rotation_share=0.8) for limit in (50, 75)
]
MIRRORED = FAST.create_variant("Recipe fast, mirrored", steps=STEPS // 2, mirror_axes=[0, 1, 2])
FULL_SIZE = FAST.create_variant("Recipe fast, full size", steps=STEPS // 4, base_channels=32, blocks=2)


class CaseSplit(NamedTuple):
    """Disjoint lists of case names."""

    validation: list[str]  # for selecting settings; the "choice cases" of tables.md
    test: list[str]  # for the reported results; the "report cases" of tables.md
    training_by_seed: list[list[str]]


def split_cases(cases: list[str]) -> CaseSplit:
    shuffled = np.random.default_rng(0).permutation(sorted(cases)).tolist()
    held_out_count = VALIDATION_CASE_COUNT + TEST_CASE_COUNT
    starts = range(held_out_count, len(shuffled) - TRAINING_CASE_COUNT + 1, TRAINING_CASE_COUNT)
    return CaseSplit(
        validation=sorted(shuffled[:VALIDATION_CASE_COUNT]),
        test=sorted(shuffled[VALIDATION_CASE_COUNT:held_out_count]),
        training_by_seed=[sorted(shuffled[start : start + TRAINING_CASE_COUNT]) for start in starts],
    )
