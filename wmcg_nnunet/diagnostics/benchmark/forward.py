"""The benchmark's part `forward`: the network alone as prediction runs it, against compiled MONAI and ONNX runtimes."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import nn

from wmcg_nnunet.diagnostics.benchmark.baselines import BaselineNetwork, pad_for_monai
from wmcg_nnunet.diagnostics.benchmark.depthwise import LAYOUTS
from wmcg_nnunet.diagnostics.benchmark.exported import list_installed_runtimes, load_exported
from wmcg_nnunet.diagnostics.benchmark.measure import iterate_milliseconds
from wmcg_nnunet.diagnostics.benchmark.records import (
    PACKAGE,
    Measurement,
    Sample,
    Timing,
    Workload,
    create_measurements,
)
from wmcg_nnunet.diagnostics.benchmark.scheduling import reserve_device, run_candidates
from wmcg_nnunet.diagnostics.benchmark.step import CandidateSelection
from wmcg_nnunet.layers.conversion import materialize_kernels
from wmcg_nnunet.network_architectures.mednext import create_mednext
from wmcg_nnunet.ops.precision import autocast, get_compute_dtype

Forward = Callable[[], object]


def _create_network(workload: Workload) -> nn.Module:
    return create_mednext(workload.size, 1, workload.class_count, workload.kernel_size)


def _bind_input(network: Callable, x: torch.Tensor) -> Forward:
    def run_forward() -> None:
        with torch.inference_mode(), autocast(x.device, get_compute_dtype(x.device)):
            network(x)
        if x.is_cuda:
            torch.cuda.synchronize(x.device)

    return run_forward


def _load_optimized(workload: Workload, device: torch.device) -> Forward:
    network = materialize_kernels(_create_network(workload)).eval().to(device)
    return _bind_input(network, torch.randn(workload.batch_size, 1, *workload.patch, device=device))


def _load_monai(layout: torch.memory_format, is_compiled: bool, workload: Workload, device: torch.device) -> Forward:
    torch.backends.cudnn.benchmark = True
    network = BaselineNetwork(workload.size, 1, workload.class_count, workload.kernel_size, deep_supervision=False)
    network.eval().to(device, memory_format=layout)  # type: ignore[call-overload]
    x = torch.randn(workload.batch_size, 1, *pad_for_monai(workload.patch), device=device).to(memory_format=layout)
    return _bind_input(torch.compile(network) if is_compiled else network, x)


def _load_runtime(runtime: str, workload: Workload, _: torch.device) -> Forward:
    return load_exported(runtime, _create_network(workload), workload)


def _time_forward(load: Callable[..., Forward], workload: Workload, timing: Timing) -> Iterator[Sample]:
    reserve_device()
    for milliseconds in iterate_milliseconds(load(workload, timing.device), timing):
        yield {"forward": milliseconds}


def measure_forward(workload: Workload, timing: Timing, selection: CandidateSelection) -> Iterator[Measurement]:
    loaders: dict[str, Callable[..., Forward]] = {PACKAGE: _load_optimized}
    if selection.has_baselines:
        mode = "compiled" if selection.has_compiled_baselines else "eager"
        for name, layout in LAYOUTS.items():
            loaders[f"MONAI, {mode}, {name}"] = partial(_load_monai, layout, selection.has_compiled_baselines)
    if selection.has_baselines and timing.device.type == "cpu":
        loaders |= {f"our export in {name}": partial(_load_runtime, name) for name in list_installed_runtimes()}
    candidates = {name: partial(_time_forward, load, workload, timing) for name, load in loaders.items()}
    for name, result in run_candidates([candidates], timing):
        yield from create_measurements(result, {"forward": "ms"}, f"Forward pass of MedNeXt-{workload}", name)
