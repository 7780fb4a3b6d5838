"""Exports one fold's network to ONNX or torch.export, for use without this package."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor, nn

from wmcg_nnunet.errors import InputError
from wmcg_nnunet.files import atomic_write
from wmcg_nnunet.layers.conversion import to_plain
from wmcg_nnunet.ops.comparison import compute_relative_error
from wmcg_nnunet.results.models import TrainedModel

MAX_RELATIVE_ERROR = 1e-3
ONNX_PACKAGES = ("onnx", "onnxscript", "onnxruntime")


def _check_target(target: Path) -> None:
    if target.suffix.lower() not in (".onnx", ".pt2"):
        raise InputError(f"{target} must end in .onnx for ONNX, or in .pt2 for a torch.export program.")
    if target.suffix.lower() == ".onnx" and not all(map(find_spec, ONNX_PACKAGES)):
        raise InputError(f"ONNX export requires optional packages. Run `pip install {' '.join(ONNX_PACKAGES)}`.")


def _run_exported_network(path: Path, image: Tensor) -> Tensor:
    if path.suffix.lower() == ".pt2":
        with path.open("rb") as file:
            return torch.export.load(file).module()(image)
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return torch.from_numpy(session.run(None, {"image": image.numpy()})[0])


@torch.no_grad()
def export_network(network: nn.Module, shape: Sequence[int], target: Path) -> float:
    """Export `network` with a dynamic batch size, and verify the saved file against it.

    Args:
        network: The network to export.
        shape: The shape of one input patch, (channels, D, H, W).
        target: The output path, with the suffix .onnx or .pt2.

    Returns:
        The relative error of the saved file's output on a random patch.

    Raises:
        InputError: If `target` has another suffix, or the ONNX packages are missing.
        RuntimeError: If the error exceeds MAX_RELATIVE_ERROR. No file is written then.
    """
    _check_target(target)
    target.parent.mkdir(parents=True, exist_ok=True)
    image = torch.randn(2, *shape, generator=torch.Generator().manual_seed(0))
    program = torch.export.export(to_plain(network).eval(), (image,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    program.example_inputs = None  # they would add two patches to the file
    with atomic_write(target) as temporary_path:
        if target.suffix.lower() == ".onnx":
            torch.onnx.export(
                program,
                (),
                temporary_path,
                input_names=["image"],
                output_names=["logits"],
                external_data=False,
                verbose=False,
            )
        else:
            with temporary_path.open("wb") as file:
                torch.export.save(program, file)
        error = compute_relative_error(_run_exported_network(temporary_path, image[:1]), network(image[:1]))
        if not error <= MAX_RELATIVE_ERROR:
            raise RuntimeError(f"The exported network differs from the trained one by {error:.1e}, so it was not kept.")
    return error


def export_model(
    directory: Path, target: Path, fold: str | None = None, checkpoint: str = "final"
) -> tuple[tuple[int, ...], float]:
    """Export one fold of the model in `directory`. Return the input patch shape and the saved file's relative error."""
    _check_target(target)
    model = TrainedModel(directory, [fold] if fold else None, checkpoint)
    if len(model.folds) > 1:
        raise InputError(f"The folds {', '.join(model.folds)} are finished. Choose one with --fold.")
    shape = model.in_channels, *model.configuration.patch_size
    return shape, export_network(model.networks[0], shape, target)
