"""Implements a trainer's data hooks: its split, its transforms, and its loaders for augmentation on the device."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch.nn.functional as F
from batchgenerators.dataloading.nondet_multi_threaded_augmenter import NonDetMultiThreadedAugmenter
from batchgenerators.dataloading.single_threaded_augmenter import SingleThreadedAugmenter
from batchgeneratorsv2.transforms.utils.compose import ComposeTransforms
from batchgeneratorsv2.transforms.utils.deep_supervision_downsampling import DownsampleSegForDSTransform
from nnunetv2.training.data_augmentation.compute_initial_patch_size import get_patch_size
from nnunetv2.training.dataloading.data_loader import nnUNetDataLoader
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.default_n_proc_DA import get_allowed_n_proc_DA
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager
from torch import Tensor

from wmcg_nnunet.config.settings import DEFAULT_ROTATION_SHARE
from wmcg_nnunet.errors import InputError
from wmcg_nnunet.network_architectures.equivariance import crop_central_patch
from wmcg_nnunet.results import splits
from wmcg_nnunet.results.folds import ALL
from wmcg_nnunet.trainers.augmentation import DeviceAugmenter, SourceLoader
from wmcg_nnunet.trainers.base import BaseTrainer
from wmcg_nnunet.trainers.loss import HeadTargets
from wmcg_nnunet.trainers.rotations import Rotations

MAX_WORKER_COUNT = 4
PREFETCHED_BATCH_COUNT = 6
POLL_SECONDS = 0.002
UPSTREAM_SCALE_RANGE = (0.85, 1.25)  # that nnU-Net's oversized patch allows for


def load_central_input(trainer: BaseTrainer, case: str) -> Tensor:
    """Return the central patch of a preprocessed case as a batch of one. A cascade's extra channels are zero."""
    image = trainer.dataset_class(trainer.preprocessed_dataset_folder, [case]).load_case(case)[0]
    patch = crop_central_patch(image, trainer.configuration_manager.patch_size)
    return F.pad(patch, (*[0] * 7, trainer.num_input_channels - patch.shape[1]))


@contextmanager
def override_patch_size(trainer: BaseTrainer, patch_size: Sequence[int]) -> Iterator[None]:
    """Make nnU-Net's data hooks see `patch_size`. The plans, which are stored with the model, do not change."""
    previous = trainer.configuration_manager
    trainer.configuration_manager = ConfigurationManager(previous.configuration | {"patch_size": list(patch_size)})
    try:
        yield
    finally:
        trainer.configuration_manager = previous


def get_oversized_patch(patch_size: Sequence[int], rotation: tuple[float, float], in_plane: bool) -> np.ndarray:
    """Return the size that nnU-Net crops before it rotates by angles in the range `rotation`."""
    size = get_patch_size(patch_size, rotation, rotation, rotation, UPSTREAM_SCALE_RANGE)
    if in_plane:
        size[0] = patch_size[0]
    return size


def stop_workers(*loaders: object) -> None:
    for loader in loaders:
        getattr(loader, "_finish", lambda: None)()


def replace_head_targets(pipeline: ComposeTransforms) -> ComposeTransforms:
    if isinstance(pipeline.transforms[-1], DownsampleSegForDSTransform):
        pipeline.transforms[-1] = HeadTargets(pipeline.transforms[-1].ds_scales)
    return pipeline


def create_device_loaders(trainer: BaseTrainer) -> tuple[Iterator[dict], Iterator[dict]]:
    """Return the training loader, which augments on the device, and the validation loader."""
    rotation, in_plane, oversized_patch, mirror_axes = (
        trainer.configure_rotation_dummyDA_mirroring_and_inital_patch_size()
    )
    patch_size = trainer.configuration_manager.patch_size
    labels = trainer.label_manager
    scales = trainer._get_deep_supervision_scales()
    use_mask = trainer.configuration_manager.use_mask_for_norm
    regions = labels.foreground_regions if labels.has_regions else None
    label_options = {"regions": regions, "ignore_label": labels.ignore_label}
    pipeline = trainer.get_training_transforms(
        patch_size, rotation, scales, mirror_axes, in_plane, use_mask, **label_options
    )
    loader_options = {
        "batch_size": trainer.batch_size,
        "final_patch_size": patch_size,
        "label_manager": labels,
        "oversample_foreground_percent": trainer.oversample_foreground_percent,
        "probabilistic_oversampling": trainer.probabilistic_oversampling,
    }
    training_set, validation_set = trainer.get_tr_and_val_datasets()
    training_loader = SourceLoader(training_set, patch_size=oversized_patch, pipeline=pipeline, **loader_options)
    transforms = trainer.get_validation_transforms(scales, **label_options)
    validation_loader = nnUNetDataLoader(validation_set, patch_size=patch_size, transforms=transforms, **loader_options)
    pin_memory = trainer.device.type == "cuda"
    augmenter = DeviceAugmenter(_start_workers(training_loader, pin_memory), pipeline, patch_size, trainer.device)
    return augmenter, _start_workers(validation_loader, pin_memory)


def _start_workers(loader: nnUNetDataLoader, pin_memory: bool) -> Iterator[dict]:
    worker_count = min(get_allowed_n_proc_DA(), MAX_WORKER_COUNT)
    if not worker_count:
        return SingleThreadedAugmenter(loader, None)
    batches = NonDetMultiThreadedAugmenter(
        loader, None, worker_count, num_cached=PREFETCHED_BATCH_COUNT, pin_memory=pin_memory, wait_time=POLL_SECONDS
    )
    next(batches)  # starts the workers now, as nnU-Net does
    return batches


def split_cases(trainer: BaseTrainer) -> tuple[list[str], list[str]]:
    """Return the training and validation cases. The upstream method fails on a byte order mark in the split."""
    training = validation = trainer.dataset_class.get_identifiers(trainer.preprocessed_dataset_folder)
    if trainer.fold != ALL:
        splits.ensure_split(trainer.dataset_directory, training)
        fold = splits.read_split(trainer.dataset_directory)[trainer.fold]
        training = fold["train"]
        validation = fold["val"]
    training = splits.select_subset(list(training), trainer.settings.num_training_cases, trainer.settings.seed)
    return training, list(validation)


def configure_rotations(
    trainer: BaseTrainer, rotation: tuple[float, float], in_plane: bool, has_custom_transforms: bool
) -> tuple[Rotations | tuple[float, float], np.ndarray]:
    """Return the settings' rotations, or else nnU-Net's range `rotation`, and the size to crop before them."""
    configuration = trainer.configuration_manager
    oversized_patch = get_oversized_patch(configuration.patch_size, rotation, in_plane)
    probability = trainer.settings.rotation_share
    degrees = trainer.settings.rotation_degrees
    if (probability, degrees) == (DEFAULT_ROTATION_SHARE, None):
        return rotation, oversized_patch
    if has_custom_transforms:
        raise InputError("This trainer has custom transforms. Remove rotation_degrees and rotation_share.")
    rotations = Rotations(probability, degrees, rotation, configuration.spacing)
    if degrees is not None:
        oversized_patch = rotations.get_oversized_patch(configuration.patch_size)
    return rotations, oversized_patch


def create_training_transforms(
    patch_size: Sequence[int], rotation: Rotations | tuple[float, float], *args: Any, **kwargs: Any
) -> ComposeTransforms:
    """Return nnU-Net's pipeline with `rotation`. The other arguments go to its `get_training_transforms`."""
    if not isinstance(rotation, Rotations):
        pipeline = nnUNetTrainer.get_training_transforms(patch_size, rotation, *args, **kwargs)
    else:
        pipeline = nnUNetTrainer.get_training_transforms(patch_size, rotation.default_range, *args, **kwargs)
        rotation.modify_pipeline(pipeline, patch_size)
    return replace_head_targets(pipeline)


def should_augment_on_device(trainer: BaseTrainer, has_custom_transforms: bool) -> bool:
    """Resolve the setting `augment_on`."""
    # The cascade's transforms need SciPy, and a subclass's transforms may need the CPU too.
    supports_device = not trainer.is_cascaded and not has_custom_transforms
    augment_on = trainer.settings.augment_on
    if augment_on == "device" and not supports_device:
        raise InputError("The cascade and custom training transforms run in workers. Set augment_on to 'auto'.")
    return augment_on == "device" or (augment_on == "auto" and supports_device and trainer.device.type == "cuda")
