"""Every difference between nnU-Net 2.8 and 2.9 that this package meets. Delete this module once 2.9 is required.

It imports only `errors` from this package, so any layer may use it.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from batchgenerators.utilities.file_and_folder_operations import load_json, load_pickle, save_pickle
from torch import Tensor

from wmcg_nnunet.errors import InputError

IS_2_9 = find_spec("nnunetv2.hub") is not None
# In the order of preference. Checkpoints are written with the first.
CHECKPOINT_SUFFIXES = (".safetensors", ".pth") if IS_2_9 else (".pth", ".safetensors")
PROPERTIES_SUFFIXES = (".pkl", "_properties.json")
UPGRADE = "Upgrade with `pip install 'nnunetv2>=2.9.2,<2.10'`"
PLOT_INTERVAL_SECONDS = 60


def check_checkpoint_format(path: Path) -> None:
    if path.suffix == ".safetensors" and not IS_2_9:
        raise InputError(f"{path} is in the format of nnU-Net 2.9, which the installed 2.8 cannot read. {UPGRADE}.")


def check_preprocessed_format(directory: Path) -> None:
    if not IS_2_9 and any(directory.glob("*_properties.json")):
        raise InputError(
            f"{directory} was preprocessed by nnU-Net 2.9, which the installed 2.8 cannot read. {UPGRADE}, or "
            "preprocess again."
        )


def load_properties(stem: Path) -> dict[str, Any]:
    """Return the properties stored beside a case. `stem` is the case's path without a suffix."""
    if IS_2_9:
        return import_module("nnunetv2.utilities.serialization").load_properties(str(stem))
    return load_pickle(f"{stem}.pkl")


def save_properties(properties: dict[str, Any], stem: Path) -> None:
    if IS_2_9:
        import_module("nnunetv2.utilities.serialization").save_properties(properties, str(stem))
    else:
        save_pickle(properties, f"{stem}.pkl")


def index_sampling_locations(data_directory: Path, labels: Any, worker_count: int) -> None:
    """Write 2.9's index of the foreground voxels of all preprocessed cases. 2.8 stores them with each case."""
    if IS_2_9:
        module = import_module("nnunetv2.preprocessing.sampling_locations.extract_sampling_locations")
        module.extract_sampling_locations_for_folder(
            str(data_directory), labels.classes_or_regions_for_sampling, num_processes=worker_count
        )


def sample_patch(loader: Any, case: str, force_foreground: bool) -> tuple[Any, Any, list[int]]:
    """Return a case's image and mask, unread, and the start of a patch that nnU-Net's data `loader` draws."""
    image, mask, _, *properties = loader._data.load_case(case)
    if IS_2_9:
        start, _ = loader.get_bbox(case, image.shape[1:], force_foreground)
    else:
        start, _ = loader.get_bbox(image.shape[1:], force_foreground, properties[0]["class_locations"])
    return image, mask, start


def sum_over_ranks(tensor: Tensor) -> Tensor:
    """A differentiable all-reduce."""
    if IS_2_9:
        return import_module("nnunetv2.utilities.ddp").AllReduceGrad.apply(tensor)
    return import_module("nnunetv2.utilities.ddp_allgather").AllGatherGrad.apply(tensor).sum(0)


@contextmanager
def correct_ddp_setup(trainer: Any, device: torch.device) -> Iterator[None]:
    """Wrap `nnUNetTrainer.__init__`. 2.8 takes the global rank for the GPU's index, and 2.9 refuses DDP on a CPU."""
    if not torch.distributed.is_initialized():
        yield
    elif not IS_2_9:
        yield
        trainer.device = torch.device("cuda", torch.cuda.current_device()) if device.type == "cuda" else device
    elif device.type == "cuda":
        yield
    else:
        with patch("nnunetv2.training.nnUNetTrainer.nnUNetTrainer.dist", SimpleNamespace(is_available=lambda: False)):
            yield
        trainer.is_ddp = True
        vars(trainer).update(import_module("nnunetv2.utilities.ddp").get_ddp_topology()._asdict())


def allow_mixed_readers(ensemble_module: Any, prefixes: tuple[str, ...]) -> None:
    """2.9 refuses to ensemble models with different readers. Exempt the readers whose names start with `prefixes`."""
    if not IS_2_9:
        return
    upstream_check = ensemble_module._check_same_image_reader_writer

    def check_readers(plans_files: list[str]) -> None:
        names = [load_json(path)["image_reader_writer"] for path in plans_files if Path(path).is_file()]
        if not all(name.startswith(prefixes) for name in names):
            upstream_check(plans_files)

    ensemble_module._check_same_image_reader_writer = check_readers


def throttle_progress_plot(trainer: Any) -> None:
    """2.8 plots after every epoch, which takes much of a fast one. 2.9 plots once a minute and at the end."""
    if IS_2_9:
        return
    plot = trainer.logger.plot_progress_png
    last_time = time.monotonic()

    def plot_if_due(directory: str) -> None:
        nonlocal last_time
        if trainer.current_epoch == trainer.num_epochs - 1 or time.monotonic() - last_time >= PLOT_INTERVAL_SECONDS:
            plot(directory)
            last_time = time.monotonic()

    trainer.logger.plot_progress_png = plot_if_due
