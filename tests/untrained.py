"""Model directories with random weights, in nnU-Net's format, for tests that need no training."""

import json

import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager


def write_untrained_model(workspace, directory, labels, channels=("CT",), seed=0, **dataset_fields):
    """Write a small U-Net on the plans of `workspace`, and return `directory`."""
    plans = json.loads(workspace.plans_path.read_text())
    configuration = plans["configurations"]["3d_fullres"]
    schemes = {"CT": "CTNormalization", "noNorm": "NoNormalization"}
    configuration["normalization_schemes"] = [schemes.get(name, "ZScoreNormalization") for name in channels]
    configuration["use_mask_for_norm"] = [False] * len(channels)
    architecture = configuration["architecture"]["arch_kwargs"]
    architecture["features_per_stage"] = [4] * architecture["n_stages"]
    fingerprints = plans["foreground_intensity_properties_per_channel"]
    fingerprints |= {str(index): fingerprints["0"] for index in range(len(channels))}
    dataset = {"channel_names": dict(enumerate(channels)), "labels": {"background": 0} | labels}
    dataset |= {"file_ending": ".nii.gz"} | dataset_fields

    manager = PlansManager(plans)
    class_count = manager.get_label_manager(dataset).num_segmentation_heads
    torch.manual_seed(seed)
    network = nnUNetTrainer.build_network_architecture(
        manager, manager.get_configuration("3d_fullres"), len(channels), class_count, False
    )
    checkpoint = {
        "network_weights": network.state_dict(),
        "trainer_name": "nnUNetTrainer",
        "init_args": {"configuration": "3d_fullres"},
    }
    (directory / "fold_0").mkdir(parents=True)
    torch.save(checkpoint, directory / "fold_0/checkpoint_final.pth")
    (directory / "plans.json").write_text(json.dumps(plans))
    (directory / "dataset.json").write_text(json.dumps(dataset))
    return directory
