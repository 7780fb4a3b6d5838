"""The benchmark sets `nnUNet_extTrainer` to this directory, so that nnU-Net finds the baseline's trainer."""

from wmcg_nnunet.diagnostics.benchmark.baselines import nnUNetTrainerMonaiBaseline  # noqa: F401
