"""Times one bispectral layer and the direct complex implementation, both in float32."""

from collections.abc import Iterator
from functools import partial

import torch

from wmcg_nnunet.diagnostics.benchmark.bispectral_reference import run_complex_forward
from wmcg_nnunet.diagnostics.benchmark.measure import measure_milliseconds, track_peak_memory
from wmcg_nnunet.diagnostics.benchmark.records import PACKAGE, Measurement, Sample, Timing, create_measurements
from wmcg_nnunet.diagnostics.benchmark.scheduling import reserve_device, run_candidates
from wmcg_nnunet.layers.bispectral import BispectralConv3d

# Input channels, output channels and the side of the patch: three of the U-Net's layers, then an odd size.
LAYER_SIZES = ((16, 16, 40), (48, 16, 40), (64, 64, 10), (5, 24, 27))
BATCH_SIZE = 2
UNITS = {"forward and backward": "ms", "forward": "ms", "memory": "MB"}


def _time_layer(candidate: str, sizes: tuple[int, int, int], timing: Timing) -> Iterator[Sample]:
    torch.backends.cudnn.benchmark = True
    in_channels, out_channels, side = sizes
    reserve_device()
    layer = BispectralConv3d(in_channels, out_channels).to(timing.device)
    run_layer = layer if candidate == PACKAGE else partial(run_complex_forward, layer)
    x = torch.randn(BATCH_SIZE, in_channels, side, side, side, device=timing.device, requires_grad=True)
    # A tiny call first, so that loading the libraries does not count as the layer's memory.
    run_layer(x[..., :3, :3, :3]).sum().backward()
    get_peak_memory = track_peak_memory(timing.device)
    for index in range(timing.repeat_count):
        sample = {"forward and backward": measure_milliseconds(lambda: run_layer(x).square().sum().backward(), timing)}
        with torch.inference_mode():
            sample["forward"] = measure_milliseconds(partial(run_layer, x), timing)
        if index == 0:
            sample["memory"] = 1000 * get_peak_memory()
        yield sample


def measure_bispectral(timing: Timing) -> Iterator[Measurement]:
    groups = [
        {(sizes, name): partial(_time_layer, name, sizes, timing) for name in (PACKAGE, "direct, complex")}
        for sizes in LAYER_SIZES
    ]
    for (sizes, name), result in run_candidates(groups, timing):
        prefix = "{} to {} channels, {}³: ".format(*sizes)
        yield from create_measurements(result, UNITS, f"Bispectral layer, batch {BATCH_SIZE}", name, prefix)
