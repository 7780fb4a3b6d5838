"""Chooses the workloads and runs the benchmark's parts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

import torch

from wmcg_nnunet.diagnostics.benchmark.bispectral import measure_bispectral
from wmcg_nnunet.diagnostics.benchmark.commands import measure_commands
from wmcg_nnunet.diagnostics.benchmark.depthwise import measure_depthwise
from wmcg_nnunet.diagnostics.benchmark.forward import measure_forward
from wmcg_nnunet.diagnostics.benchmark.prediction import measure_prediction
from wmcg_nnunet.diagnostics.benchmark.records import Measurement, Timing, Workload
from wmcg_nnunet.diagnostics.benchmark.results import format_markdown, write_results
from wmcg_nnunet.diagnostics.benchmark.scans import measure_scans
from wmcg_nnunet.diagnostics.benchmark.step import CandidateSelection, measure_steps
from wmcg_nnunet.diagnostics.machine import describe_cuda, get_device_name
from wmcg_nnunet.errors import InputError
from wmcg_nnunet.files import write_json
from wmcg_nnunet.network_architectures.mednext import SIZES
from wmcg_nnunet.ops.precision import get_compute_dtype
from wmcg_nnunet.versions import get_versions


@dataclass(frozen=True)
class DeviceDefaults:
    patch: tuple[int, ...]
    scan_shape: tuple[int, ...]
    networks: str
    step_count: int


# The paper's workload on a GPU. On a CPU, one that the baselines finish in minutes.
DEFAULTS = {
    "cuda": DeviceDefaults((48, 192, 192), (148, 512, 512), "S,L", 250),
    "cpu": DeviceDefaults((48, 64, 48), (48, 104, 104), "S", 5),
}
OTHER_WORKLOADS = (
    Workload((32, 48, 32), batch_size=8, class_count=3),
    Workload((37, 61, 45), batch_size=1),
    Workload((32, 64, 64), kernel_size=3),
    Workload((32, 64, 64), kernel_size=7),
    Workload((32, 64, 64), class_count=100),
    Workload((96, 96, 96), batch_size=1),
    Workload((128, 128, 128), batch_size=1),
)
PARTS_WITH_MONAI = {"step", "forward", "sizes", "commands", "predict"}


@dataclass(frozen=True)
class Benchmark:
    parts: Sequence[str]
    workload: Workload
    network_sizes: Sequence[str]
    timing: Timing
    selection: CandidateSelection
    step_count: int
    scan_shape: tuple[int, ...]
    use_mirroring: bool
    window_counts: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        if not set(self.network_sizes) <= SIZES.keys():
            raise InputError(f"--networks takes sizes among {','.join(SIZES)}, got {','.join(self.network_sizes)}.")
        if self.workload.kernel_size % 2 == 0:
            raise InputError(f"--kernel must be odd, got {self.workload.kernel_size}.")
        if self.selection.has_baselines and PARTS_WITH_MONAI & set(self.parts) and find_spec("monai") is None:
            raise InputError("The baseline is MONAI's MedNeXt. Run `pip install '.[monai]'`, or add --no-baselines.")

    def _measure_parts(self) -> Iterator[Measurement]:
        timing = self.timing
        if "depthwise" in self.parts:
            yield from measure_depthwise(self.workload, replace(timing, seconds=timing.seconds / 10))
            torch.cuda.empty_cache()
        if "step" in self.parts:
            workloads = [replace(self.workload, size=size) for size in self.network_sizes]
            yield from measure_steps(workloads, timing, self.selection)
        if "forward" in self.parts:
            for size in self.network_sizes:
                yield from measure_forward(replace(self.workload, size=size), timing, self.selection)
        if "sizes" in self.parts:
            yield from measure_steps(OTHER_WORKLOADS, timing, replace(self.selection, is_brief=True))
        if "bispectral" in self.parts:
            yield from measure_bispectral(replace(timing, seconds=timing.seconds / 4))
        if "scans" in self.parts:
            yield from measure_scans()
        if "commands" in self.parts:
            yield from measure_commands(
                self.workload,
                timing.device,
                self.step_count,
                self.scan_shape,
                self.use_mirroring,
                self.selection.has_baselines,
            )
        if "predict" in self.parts:
            yield from measure_prediction(
                self.workload,
                timing.device,
                self.scan_shape,
                self.window_counts,
                self.use_mirroring,
                self.selection.has_baselines,
            )

    def run(self, output_directory: Path) -> None:
        output_directory.mkdir(parents=True, exist_ok=True)
        device = self.timing.device
        machine = {"device": get_device_name(device), "precision": str(get_compute_dtype(device))} | get_versions()
        if device.type == "cuda":
            machine |= describe_cuda()
        rows: list[Measurement] = []
        try:
            for row in self._measure_parts():
                result = row.get("failure") or f"{row['value']:.2f} {row['unit']}"
                print(f"{row['part']} | {row['case']} | {row['candidate']}: {result}", flush=True)
                rows.append(row)
                # An interrupted run keeps what it has measured.
                write_json(output_directory / "benchmark.json", {"machine": machine, "rows": rows})
        finally:
            if rows:
                write_results(machine, rows, output_directory)
                print(f"\n{format_markdown(machine, rows)}\nWrote benchmark.md, .json and .png to {output_directory}")
