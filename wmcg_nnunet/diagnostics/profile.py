"""`wmcg profile`: the parameters, multiply-accumulates and step time of any trainer's network."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, TypedDict

import torch
from rich.progress import track
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from wmcg_nnunet.config import upstream_networks
from wmcg_nnunet.config.networks import make_network
from wmcg_nnunet.config.recipes import read_recipe
from wmcg_nnunet.config.settings import Settings
from wmcg_nnunet.diagnostics.benchmark.records import Sample, Timing, Workload
from wmcg_nnunet.diagnostics.benchmark.scheduling import run_candidate
from wmcg_nnunet.diagnostics.benchmark.step_timing import time_optimized
from wmcg_nnunet.diagnostics.machine import get_device_name
from wmcg_nnunet.errors import InputError
from wmcg_nnunet.launch.configure import PlansEntries
from wmcg_nnunet.layers.conversion import to_plain
from wmcg_nnunet.tables import Table
from wmcg_nnunet.trainers.trainer import find_trainer

CLASS_COUNTS = {"btcv": 14, "pancreas": 2}
# The paper's Tables 1 to 3 (Zhao et al. 2024): millions of parameters, and billions of multiply-accumulates.
PAPER = {
    "btcv": {
        "UNETR": (92.95, 149.08),
        "UNETRpp": (42.97, 77.30),
        "UXNet": (53.01, 1159.10),
        "RepUXNet": (65.83, 1410.37),
        "MedNeXt_S_k3": (5.56, 109.66),
        "MedNeXt_S_k5": (5.99, 141.94),
        "MedNeXt_S_k5_REP": (5.99, 141.94),
        "MedNeXt_S_k5_SE3": (5.63, 141.94),
        "WMCG_S": (5.56, 141.94),
        "MedNeXt_L_k3": (61.79, 419.46),
        "MedNeXt_L_k5": (63.01, 473.73),
        "MedNeXt_L_k5_SE3": (61.62, 473.73),
        "MedNeXt_L_k5_UpKern": (63.01, 473.73),
        "WMCG_L": (63.01, 473.73),
        "WMCG_L_BasesExt": (63.01, 473.73),
    },
    "pancreas": {
        "UNETR": (92.45, 63.53),
        "UNETRpp": (96.77, 102.44),
        "UXNet": (53.01, 579.55),
        "DLKA": (62.07, 166.63),
        "DLKA_SE3": (61.67, 168.04),
        "DLKA_WMCG": (62.39, 168.04),
        "MedNeXt_L_k3": (61.78, 209.44),
        "MedNeXt_L_k5": (62.99, 236.57),
        "MedNeXt_L_k5_UpKern": (62.99, 236.57),
        "MedNeXt_L_k5_SE3": (61.62, 236.57),
        "WMCG_L": (62.99, 236.57),
        "RepUXNet": (65.83, 704.68),
        "RepUXNet_SE3": (47.24, 679.04),
        "RepUXNet_WMCG": (50.51, 679.04),
    },
}
PREFIX = "nnUNetTrainer"


class OperationCounts(TypedDict):
    parameters: int
    macs: int


def _read_trainer_recipe(trainer: str, dataset: str) -> dict[str, Any]:
    return read_recipe("btcv_unetrpp" if (trainer, dataset) == (f"{PREFIX}UNETRpp", "btcv") else dataset)


def build_network(trainer: str, dataset: str, patch: tuple[int, ...]) -> tuple[nn.Module, Settings]:
    """Return the trainer's network and settings under the recipe of `dataset`. Unused heads are frozen."""
    trainer_class = find_trainer(trainer)
    recipe = _read_trainer_recipe(trainer, dataset)
    block = {key: value for key, value in recipe.items() if key not in PlansEntries.model_fields}
    settings = trainer_class.resolve_settings({}, {"wmcg": block})
    sizes = {"patch_size": patch}, 1, CLASS_COUNTS[dataset]
    return make_network(trainer_class.variant, settings, *sizes, settings.deep_supervision), settings


def count_operations(network: nn.Module, patch: tuple[int, ...]) -> OperationCounts:
    """Count the trainable parameters, and the multiply-accumulates of convolutions and matrix products per patch."""
    parameter_count = sum(parameter.numel() for parameter in network.parameters() if parameter.requires_grad)
    plain = to_plain(network).to("meta").eval()
    with FlopCounterMode(display=False) as counter:
        plain(torch.empty(1, 1, *patch, device="meta"))
    return OperationCounts(parameters=parameter_count, macs=counter.get_total_flops() // 2)


def _time_trainer(trainer: str, dataset: str, workload: Workload, timing: Timing) -> Iterator[Sample]:
    network, settings = build_network(trainer, dataset, workload.patch)
    return time_optimized(lambda: network, settings, workload, timing)


def _profile_trainer(
    trainer: str, dataset: str, patch: tuple[int, ...] | None, batch_size: int | None, timing: Timing | None
) -> list[str]:
    """Return the trainer's table row. It has the paper's figures only at the paper's patch."""
    if find_trainer(trainer).variant.network in upstream_networks.BUILDERS:
        raise InputError(f"{trainer}'s network depends on a dataset's plans. Run `wmcg profile DATASET -tr {trainer}`.")
    recipe = _read_trainer_recipe(trainer, dataset)
    paper_patch = tuple(recipe["patch_size"])
    workload = Workload(patch or paper_patch, batch_size or recipe["batch_size"], CLASS_COUNTS[dataset])
    network, _ = build_network(trainer, dataset, workload.patch)
    counts = count_operations(network, workload.patch)
    paper = PAPER[dataset].get(trainer.removeprefix(PREFIX)) if workload.patch == paper_patch else None
    paper_cells = [f"{figure:,.2f}" for figure in paper] if paper else ["", ""]
    step_cell = ""
    if timing:
        result = run_candidate(partial(_time_trainer, trainer, dataset, workload, timing), timing.repeat_count)
        step_cell = result.failure or f"{result.samples[0]['step']:,.0f}"
    return [trainer, f"{counts['parameters']:,}", f"{counts['macs'] / 1e9:,.1f}", *paper_cells, step_cell]


def profile_trainers(
    trainers: Sequence[str],
    dataset: str,
    device: torch.device,
    patch: tuple[int, ...] | None = None,
    batch_size: int | None = None,
    is_timed: bool | None = None,
    seconds: float = 5,
) -> Table:
    """Profile `trainers`, or else those of the paper's table. By default, steps are timed on a GPU or with `patch`."""
    if is_timed is None:
        is_timed = device.type == "cuda" or patch is not None
    timing = Timing(device, seconds, repeat_count=1) if is_timed else None
    names = track(trainers or [PREFIX + name for name in PAPER[dataset]], "Profiling", transient=True)
    rows = [_profile_trainer(name, dataset, patch, batch_size, timing) for name in names]
    header = ["Trainer", "Parameters", "MACs (G)", "Paper's (M)", "Paper's (G)", "Step (ms)"]
    return Table(f"Recipe {dataset}, on {get_device_name(device)}", header, rows)
