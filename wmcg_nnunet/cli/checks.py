"""Commands that check and time an installation."""

import re
from collections.abc import Mapping
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option, Typer

from wmcg_nnunet.cli.options import Device, DeviceName, Plans, parse_shape
from wmcg_nnunet.errors import InputError

app = Typer()


@app.command()
def demo(
    directory: Annotated[Path, Argument(help="Directory for the phantoms, the model and the predictions.")] = Path(
        "wmcg-demo"
    ),
    device: Device = DeviceName.auto,
    epochs: Annotated[int | None, Option(min=1, help="Number of epochs. Default: the demo recipe's.")] = None,
    settings: Annotated[list[str] | None, Option("--set", help="KEY=VALUE; may be repeated.")] = None,
) -> None:
    """Plan, train and predict on synthetic CTs, with nnU-Net's own commands."""
    from wmcg_nnunet.diagnostics.demo import run_demo

    run_demo(directory, device.resolve().type, epochs, settings or ())


@app.command()
def doctor(device: Device = DeviceName.auto) -> None:
    """Show the versions, the device and the backend, and check the kernels on this hardware."""
    from wmcg_nnunet.diagnostics.doctor import run_doctor

    raise Exit(0 if run_doctor(device.value) else 1)


class Part(StrEnum):
    depthwise = "depthwise"
    step = "step"
    forward = "forward"
    sizes = "sizes"
    bispectral = "bispectral"
    scans = "scans"
    commands = "commands"
    predict = "predict"


@app.command()
def benchmark(
    parts: Annotated[list[Part] | None, Argument(help="Parts to run. Default: all.")] = None,
    output: Annotated[Path, Option("--output", "-o", help="Output directory.")] = Path("wmcg-benchmark"),
    patch: Annotated[str | None, Option(help="Patch size. Default: 48,192,192 on a GPU and 48,64,48 on a CPU.")] = None,
    batch: Annotated[int, Option(min=1, help="Batch size.")] = 2,
    classes: Annotated[int, Option(min=2, help="Number of classes, with the background.")] = 14,
    kernel: Annotated[int, Option(min=3, help="Depthwise kernel size.")] = 5,
    networks: Annotated[
        str | None, Option(help="MedNeXt sizes for `step` and `forward`. Default: S,L on a GPU and S on a CPU.")
    ] = None,
    compiled: Annotated[bool, Option("--compile/--no-compile", help="Also time MONAI under torch.compile.")] = True,
    seconds: Annotated[float, Option(min=0, help="Minimum time for all repeats of a step.")] = 10,
    repeats: Annotated[int, Option(min=1, help="Repeats of each candidate, interleaved on a CPU.")] = 3,
    steps: Annotated[int | None, Option(min=1, help="Steps per epoch. Default: 250 on a GPU and 5 on a CPU.")] = None,
    scan: Annotated[
        str | None, Option(help="Scan shape. Default: 148,512,512 on a GPU and 48,104,104 on a CPU.")
    ] = None,
    windows: Annotated[
        str | None, Option(help="Windows along each axis for `predict`, such as 3,2,2. Default: as at BTCV's spacing.")
    ] = None,
    mirror: Annotated[bool, Option(help="Predict with mirroring in `commands` and `predict`.")] = True,
    baselines: Annotated[bool, Option(help="Also time MONAI's MedNeXt and nnU-Net's U-Net.")] = True,
    device: Device = DeviceName.auto,
) -> None:
    """Time this package and its baselines side by side, and write a table, a plot and JSON."""
    from wmcg_nnunet.diagnostics.benchmark.records import Timing, Workload
    from wmcg_nnunet.diagnostics.benchmark.run import DEFAULTS, Benchmark
    from wmcg_nnunet.diagnostics.benchmark.step import CandidateSelection

    timing = Timing(device.resolve(), seconds, repeats)
    defaults = DEFAULTS[timing.device.type]
    Benchmark(
        parts=[str(part) for part in parts or Part],
        workload=Workload(parse_shape(patch, "--patch") or defaults.patch, batch, classes, kernel_size=kernel),
        network_sizes=(networks or defaults.networks).upper().split(","),
        timing=timing,
        selection=CandidateSelection(baselines, compiled),
        step_count=steps or defaults.step_count,
        scan_shape=parse_shape(scan, "--scan") or defaults.scan_shape,
        use_mirroring=mirror,
        window_counts=parse_shape(windows, "--windows"),
    ).run(output)


class PaperDataset(StrEnum):
    btcv = "btcv"
    pancreas = "pancreas"


def _reject_options(options: Mapping[str, object], context: str) -> None:
    if given := [name for name, value in options.items() if value is not None]:
        raise InputError(f"{given[0]} has no effect {context}")


@app.command()
def profile(
    names: Annotated[
        list[str] | None,
        Argument(
            metavar="[DATASET [CONFIGURATION] | TRAINER...]",
            help="A dataset's id or name and a configuration, or trainers. Default: the trainers of the paper's table.",
        ),
    ] = None,
    trainer: Annotated[
        str | None, Option("--trainer", "-tr", help="The trainer for a dataset. Default: the recommended one.")
    ] = None,
    plans: Plans = None,
    recipe: Annotated[PaperDataset | None, Option(help="The paper's recipe to profile. Default: btcv.")] = None,
    patch: Annotated[str | None, Option(help="Patch size, such as 32,64,64. Default: the recipe's.")] = None,
    batch: Annotated[int | None, Option(min=1, help="Batch size. Default: the recipe's.")] = None,
    timed: Annotated[bool | None, Option("--time/--no-time", help="Default: on a GPU, or with --patch.")] = None,
    seconds: Annotated[float, Option(min=0, help="Minimum time for which a step is repeated.")] = 5,
    device: Device = DeviceName.auto,
) -> None:
    """Estimate the time and memory of a training on a dataset, or compare trainers' networks with the paper's."""
    names = names or []
    if names and re.fullmatch(r"\d+|Dataset\d+_.*", names[0]):
        from wmcg_nnunet.diagnostics.training_estimate import print_training_estimate

        paper_options = {"--recipe": recipe, "--patch": patch, "--batch": batch, "--time/--no-time": timed}
        _reject_options(paper_options, "with a dataset. Create a configuration with `wmcg configure`, and name it.")
        dataset, *configurations = names
        if len(configurations) > 1 or any(name.startswith("nnUNetTrainer") for name in configurations):
            raise InputError(f"Expected DATASET [CONFIGURATION] -tr TRAINER, got {' '.join(names)}.")
        configuration = configurations[0] if configurations else "3d_fullres"
        print_training_estimate(dataset, configuration, trainer, plans, device.resolve(), seconds)
        return
    from wmcg_nnunet.diagnostics.profile import profile_trainers

    _reject_options({"--trainer": trainer, "--plans": plans}, "without a dataset. Pass its id as the first argument.")
    size = parse_shape(patch, "--patch")
    table = profile_trainers(names, str(recipe or PaperDataset.btcv), device.resolve(), size, batch, timed, seconds)
    print(f"{table.title}\n\n{table.to_markdown()}", end="")
