"""Arguments and options that several commands share."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from wmcg_nnunet.errors import InputError

if TYPE_CHECKING:
    import torch


class DeviceName(StrEnum):
    auto = "auto"
    cuda = "cuda"
    cpu = "cpu"

    def resolve(self) -> "torch.device":
        from wmcg_nnunet.ops.gpu import choose_device

        return choose_device(self.value)


class CheckpointName(StrEnum):
    final = "final"
    best = "best"
    latest = "latest"


Device = Annotated[
    DeviceName, Option("--device", "-device", help="The device to run on. `auto` selects a GPU if there is one.")
]
Dataset = Annotated[str, Argument(help="The dataset's id or name, such as 17 or Dataset017_BTCV.")]
Plans = Annotated[
    str | None,
    Option("--plans", "-p", help="The name of the plans. Default: WMCGPlans if they exist, otherwise nnUNetPlans."),
]
Trainer = Annotated[str, Option("--trainer", "-tr", help="The name of the trainer. `wmcg trainers` lists them.")]
Model = Annotated[
    Path, Argument(help="The model directory, such as nnUNet_results/DATASET/TRAINER__PLANS__CONFIGURATION.")
]
Checkpoint = Annotated[CheckpointName, Option(help="The checkpoint to load from each fold.")]
OutputDirectory = Annotated[Path, Option("--output", "-o", help="The output directory.")]
Mirror = Annotated[bool, Option(help="Average the predictions over the mirror axes that training used.")]
Postprocess = Annotated[bool, Option(help="Apply the postprocessing that nnUNetv2_find_best_configuration selected.")]


def split_words(text: str | None) -> list[str]:
    return (text or "").replace(",", " ").split()


def parse_numbers(text: str | None, option: str, number_type: type = int) -> list | None:
    if text is None:
        return None
    try:
        return [number_type(word) for word in split_words(text)]
    except ValueError:
        expected = "integers such as 0,1,2" if number_type is int else "numbers separated by commas"
        raise InputError(f"{option} takes {expected}, got {text!r}.") from None


def parse_shape(text: str | None, option: str) -> tuple[int, ...] | None:
    sizes = parse_numbers(text and text.replace("x", ","), option)
    if sizes is not None and (len(sizes) != 3 or min(sizes) < 1):
        raise InputError(f"{option} takes three sizes such as 48,192,192, got {text!r}.")
    return tuple(sizes) if sizes else None
