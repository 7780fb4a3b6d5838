"""The benchmark's parts `step` and `sizes`: lists the candidates of each workload and collects their results."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from wmcg_nnunet.config.settings import Settings
from wmcg_nnunet.diagnostics.benchmark.depthwise import LAYOUTS
from wmcg_nnunet.diagnostics.benchmark.exported import list_installed_runtimes, time_exported
from wmcg_nnunet.diagnostics.benchmark.records import PACKAGE, Measurement, Timing, Workload, create_measurements
from wmcg_nnunet.diagnostics.benchmark.scheduling import Candidate, run_candidates
from wmcg_nnunet.diagnostics.benchmark.step_timing import UNITS, time_kernels, time_monai, time_optimized, time_unet
from wmcg_nnunet.network_architectures.mednext import create_mednext

KERNEL_TIMES = "kernel times"


@dataclass(frozen=True)
class CandidateSelection:
    """`is_brief` keeps only this package and MONAI's MedNeXt, and on a CPU only MONAI's faster layout."""

    has_baselines: bool
    has_compiled_baselines: bool
    is_brief: bool = False


def _list_baselines(workload: Workload, is_cpu: bool, selection: CandidateSelection) -> dict[str, Callable]:
    candidates: dict[str, Callable] = {}
    for name in ["channels-last"] if selection.is_brief and is_cpu else LAYOUTS:
        candidates[f"MONAI, eager, {name}"] = partial(time_monai, LAYOUTS[name], False)
        if selection.has_compiled_baselines:
            candidates[f"MONAI, compiled, {name}"] = partial(time_monai, LAYOUTS[name], True)
    if not selection.is_brief and workload.size == "S":
        candidates |= {f"nnU-Net's U-Net, {name}": partial(time_unet, layout) for name, layout in LAYOUTS.items()}
    return candidates


def _list_candidates(workload: Workload, timing: Timing, selection: CandidateSelection) -> dict[str, Candidate]:
    is_cpu = timing.device.type == "cpu"
    build = partial(create_mednext, workload.size, 1, workload.class_count, workload.kernel_size, deep_supervision=True)
    candidates: dict[str, Callable] = {PACKAGE: partial(time_optimized, build, Settings())}
    if not selection.is_brief:
        candidates[f"{PACKAGE}, Muon"] = partial(time_optimized, build, Settings(optimizer="muon"))
        if is_cpu:
            build_plain = partial(build, num_bases=None)
            candidates[f"{PACKAGE}, plain kernels"] = partial(time_optimized, build_plain, Settings())
        else:
            candidates[KERNEL_TIMES] = partial(time_kernels, build)
    if selection.has_baselines:
        candidates |= _list_baselines(workload, is_cpu, selection)
    if selection.has_baselines and not selection.is_brief and is_cpu:
        installed = list_installed_runtimes()
        candidates |= {f"our export in {title}": partial(time_exported, title, build) for title in installed}
    return {name: partial(function, workload, timing) for name, function in candidates.items()}


def measure_steps(
    workloads: Sequence[Workload], timing: Timing, selection: CandidateSelection
) -> Iterator[Measurement]:
    groups = [
        {(workload, name): candidate for name, candidate in _list_candidates(workload, timing, selection).items()}
        for workload in workloads
    ]
    for (workload, name), result in run_candidates(groups, timing):
        if name == KERNEL_TIMES and result.samples:
            units = dict.fromkeys(result.samples[0], "ms")
            yield from create_measurements(result, units, f"Kernels of MedNeXt-{workload}", PACKAGE)
        elif selection.is_brief:
            yield from create_measurements(result, UNITS, "Other sizes", name, f"{workload}: ")
        else:
            yield from create_measurements(result, UNITS, f"MedNeXt-{workload}", name)
