"""Times one network's training step (loss, backward, clipping, optimizer) and forward pass, repeat by repeat."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from importlib import import_module
from statistics import median
from typing import Any

import torch
from nnunetv2.training.loss.compound_losses import DC_and_CE_loss
from nnunetv2.training.loss.deep_supervision import DeepSupervisionWrapper
from nnunetv2.training.loss.dice import MemoryEfficientSoftDiceLoss
from torch import Tensor, nn
from torch.optim import Optimizer

from wmcg_nnunet.config.settings import Settings
from wmcg_nnunet.diagnostics.benchmark.baselines import BaselineNetwork, create_upstream_unet, pad_for_monai
from wmcg_nnunet.diagnostics.benchmark.kernel_times import measure_kernel_times
from wmcg_nnunet.diagnostics.benchmark.measure import measure_milliseconds, measure_seconds, track_peak_memory
from wmcg_nnunet.diagnostics.benchmark.records import Sample, Timing, Workload
from wmcg_nnunet.diagnostics.benchmark.scheduling import compile_before_reserving, reserve_device
from wmcg_nnunet.network_architectures.conventions import get_head_size
from wmcg_nnunet.network_architectures.mednext import MedNeXt
from wmcg_nnunet.ops.dispatch import select_backend, use_backend
from wmcg_nnunet.ops.precision import autocast, get_compute_dtype
from wmcg_nnunet.trainers import stepping
from wmcg_nnunet.trainers.loss import DiceCrossEntropy, compute_head_weights
from wmcg_nnunet.trainers.optimizers import make_optimizer

UNITS = {"step": "ms", "host time": "ms", "forward": "ms", "peak memory": "GB", "first step": "s"}
WARMUP_PATCH = (16, 64, 64)  # the smallest whose levels all select the same compiled kernels as the paper's patch

# Any module with nnU-Net's `decoder.deep_supervision`, compiled or not.
Network = Any
Strides = Sequence[Sequence[int]]
Step = Callable[[], object]


def _make_targets(x: Tensor, strides: Strides, class_count: int) -> list[Tensor]:
    shapes = [(len(x), 1, *get_head_size(x.shape[2:], head)) for head in strides]
    return [torch.randint(class_count, shape, device=x.device, dtype=torch.int16) for shape in shapes]


def _make_step(
    network: Network, loss: nn.Module, optimizer: Optimizer, x: Tensor, targets: Tensor | list[Tensor]
) -> Step:
    dtype = get_compute_dtype(x.device)
    scaler = stepping.make_scaler(x.device, dtype)
    return partial(stepping.run_train_step, network, loss, optimizer, scaler, dtype, x, targets)


def _measure_host_time(step: Step, device: torch.device) -> float:
    """Return the milliseconds that the host needs to enqueue a step on an idle GPU."""
    durations = []
    for _ in range(3):
        torch.cuda.synchronize(device)
        durations.append(measure_seconds(step))
    return 1000 * median(durations)


def _measure_forward(network: Network, x: Tensor, timing: Timing) -> float:
    deep_supervision = network.decoder.deep_supervision
    network.eval()
    network.decoder.deep_supervision = False
    with torch.inference_mode(), autocast(x.device, get_compute_dtype(x.device)):
        milliseconds = measure_milliseconds(partial(network, x), timing)
    network.train()
    network.decoder.deep_supervision = deep_supervision
    return milliseconds


def _iterate_samples(
    step: Step, network: Network | None, x: Tensor, timing: Timing, get_peak_memory: Callable[[], float]
) -> Iterator[Sample]:
    """Time the step and, unless `network` is None, the forward pass. Only the first sample has the step's memory."""
    for index in range(timing.repeat_count):
        sample = {"step": measure_milliseconds(step, timing)}
        if index == 0:
            sample["peak memory"] = get_peak_memory()
        if x.is_cuda:
            sample["host time"] = _measure_host_time(step, x.device)
        if network is not None:
            sample["forward"] = _measure_forward(network, x, timing)
        yield sample


def _prepare_network(build: Callable[[], Network], workload: Workload, device: torch.device) -> tuple[Network, Tensor]:
    """Build the network and its input, fill Triton's cache while another candidate has the GPU, and reserve it."""
    torch.backends.cudnn.benchmark = True
    network = build().to(device)
    if device.type == "cuda" and getattr(network, "is_fused", False):
        dtype = get_compute_dtype(device)
        with use_backend(select_backend(device, dtype)[0]), autocast(device, dtype):
            outputs = network(torch.randn(workload.batch_size, 1, *WARMUP_PATCH, device=device))
            torch.autograd.backward([output.sum() for output in outputs])
        network.zero_grad()
    reserve_device()
    return network, torch.randn(workload.batch_size, 1, *workload.patch, device=device)


def _make_trainer_step(network: Network, x: Tensor, class_count: int, settings: Settings) -> Step:
    dtype = get_compute_dtype(x.device)
    deep_supervision = network.decoder.deep_supervision
    strides = network.head_strides if deep_supervision else network.head_strides[:1]
    targets = _make_targets(x, strides, class_count)
    is_compiled = stepping.should_compile(network, x.device)
    network, _ = stepping.accelerate_network(network, x.shape, dtype, is_compiled, settings.cuda_graphs)
    optimizer = make_optimizer(network, 1, settings, settings.initial_lr, settings.weight_decay, dtype)
    loss = DiceCrossEntropy(compute_head_weights(len(strides)), True, False, None).to(x.device)
    return _make_step(network, loss, optimizer, x, targets if deep_supervision else targets[0])


def time_optimized(
    build: Callable[[], Network], settings: Settings, workload: Workload, timing: Timing
) -> Iterator[Sample]:
    """Time the network as the trainers run it under `settings`."""
    get_peak_memory = track_peak_memory(timing.device)
    network, x = _prepare_network(build, workload, timing.device)
    start = time.perf_counter()
    step = _make_trainer_step(network, x, workload.class_count, settings)
    startup: Sample = {}
    if x.is_cuda:
        step()
        torch.cuda.synchronize(x.device)
        startup["first step"] = time.perf_counter() - start
    samples = _iterate_samples(step, network, x, timing, get_peak_memory)
    yield startup | next(samples)
    yield from samples


def time_kernels(build: Callable[[], Network], workload: Workload, timing: Timing) -> Iterator[Sample]:
    """Profile a step without CUDA graphs, which would hide each kernel's operation and shape."""
    network, x = _prepare_network(build, workload, timing.device)
    step = _make_trainer_step(network, x, workload.class_count, Settings(cuda_graphs=False))
    step()
    for _ in range(timing.repeat_count):
        yield measure_kernel_times(step, x.device)


def _make_upstream_loss(x: Tensor, targets: list[Tensor], class_count: int, is_compiled: bool) -> nn.Module:
    dice = {"batch_dice": True, "smooth": 1e-5, "do_bg": False, "ddp": False}
    compound = DC_and_CE_loss(dice, {}, dice_class=MemoryEfficientSoftDiceLoss)
    loss = DeepSupervisionWrapper(compound, compute_head_weights(len(targets)))
    if is_compiled and x.is_cuda:
        # nnU-Net compiles the Dice term with the network. This call compiles it before the device is reserved.
        compound.dc = torch.compile(compound.dc)
        dtype = get_compute_dtype(x.device)
        layout = torch.channels_last_3d if x.stride(1) == 1 else torch.contiguous_format
        logits = [x.new_zeros(len(x), class_count, *target.shape[2:], dtype=dtype) for target in targets]
        with autocast(x.device, dtype):
            value = loss([head.to(memory_format=layout).requires_grad_() for head in logits], targets)
        value.backward()
    return loss


def _time_baseline(
    network: Network,
    optimizer: Optimizer,
    strides: Strides,
    layout: torch.memory_format,
    is_compiled: bool,
    workload: Workload,
    timing: Timing,
    get_peak_memory: Callable[[], float],
) -> Iterator[Sample]:
    torch.backends.cudnn.benchmark = True
    network.to(timing.device, memory_format=layout)
    x = torch.randn(workload.batch_size, 1, *workload.patch, device=timing.device).to(memory_format=layout)
    targets = _make_targets(x, strides, workload.class_count)
    loss = _make_upstream_loss(x, targets, workload.class_count, is_compiled)
    if is_compiled:
        network = compile_before_reserving(network)
    else:
        reserve_device()
    step = _make_step(network, loss, optimizer, x, targets)
    # On a GPU, a forward pass would compile a second graph while the other candidates wait.
    forward_network = None if is_compiled and x.is_cuda else network
    return _iterate_samples(step, forward_network, x, timing, get_peak_memory)


def time_unet(layout: torch.memory_format, workload: Workload, timing: Timing) -> Iterator[Sample]:
    """Time nnU-Net's own network for this patch, with its loss and optimizer, compiled where nnU-Net would."""
    get_peak_memory = track_peak_memory(timing.device)
    network, patch, strides = create_upstream_unet(workload.patch, workload.class_count)
    optimizer = torch.optim.SGD(network.parameters(), 0.01, 0.99, nesterov=True)
    is_compiled = stepping.should_compile(network, timing.device)
    padded = replace(workload, patch=patch)
    return _time_baseline(network, optimizer, strides, layout, is_compiled, padded, timing, get_peak_memory)


def time_monai(layout: torch.memory_format, is_compiled: bool, workload: Workload, timing: Timing) -> Iterator[Sample]:
    """Time MONAI's MedNeXt with nnU-Net's loss."""
    import_module("monai.networks.nets")  # so that the import does not count as the network's memory
    get_peak_memory = track_peak_memory(timing.device)
    network = BaselineNetwork(workload.size, 1, workload.class_count, workload.kernel_size)
    optimizer = torch.optim.AdamW(network.parameters())
    padded = replace(workload, patch=pad_for_monai(workload.patch))
    strides = MedNeXt.head_strides
    return _time_baseline(network, optimizer, strides, layout, is_compiled, padded, timing, get_peak_memory)
