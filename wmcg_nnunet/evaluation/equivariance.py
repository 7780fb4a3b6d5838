"""`wmcg equivariance`: measures the mean group-equivariant error (mGE) on scans, or plots it by epoch."""

from collections.abc import Sequence
from pathlib import Path
from typing import TypedDict

import numpy as np
import torch
from matplotlib import rc_context
from matplotlib.figure import Figure
from torch import nn

from wmcg_nnunet.errors import InputError
from wmcg_nnunet.evaluation.outputs import ResultWriter
from wmcg_nnunet.images.finding import Case, find_scans
from wmcg_nnunet.images.geometry import get_array, reorient_image
from wmcg_nnunet.inference.compatibility import get_channel_file_names
from wmcg_nnunet.inference.segmenter import Segmenter
from wmcg_nnunet.layers.optimized import OptimizedConv3d
from wmcg_nnunet.layers.steerable import SE3Conv3d
from wmcg_nnunet.layers.wmcg import WMCGConv3d
from wmcg_nnunet.network_architectures.equivariance import compute_network_error, crop_central_patch
from wmcg_nnunet.results.models import ModelDirectory, TrainedModel, get_distinct_names

# The class and the kernel size of each layer that is measured when no model is given.
UNTRAINED_LAYERS = {
    "plain k3": (OptimizedConv3d, 3),
    "plain k5": (OptimizedConv3d, 5),
    "WMCG k5": (WMCGConv3d, 5),
    "SE(3) k5": (SE3Conv3d, 5),
}
UNTRAINED_CHANNEL_COUNT = 32
UNTRAINED_PATCH_SIZE = (96, 96, 96)
CURVE_TITLES = {"mge_raw": "mGE", "mge_normalised": "mGE divided by the output's standard deviation"}

# One value per epoch, for each key of CURVE_TITLES.
Curves = dict[str, list[float]]


class ErrorRow(TypedDict):
    """One entry of errors.json: the results of `compute_network_error`, averaged over the scans."""

    name: str
    scans: int
    raw: float
    normalised: float
    output_rms: float


def _average_errors(name: str, scan_count: int, errors: list[dict[str, float]]) -> ErrorRow:
    return ErrorRow(
        name=name,
        scans=scan_count,
        raw=float(np.mean([error["raw"] for error in errors])),
        normalised=float(np.mean([error["normalised"] for error in errors])),
        output_rms=float(np.mean([error["output_rms"] for error in errors])),
    )


def _read_standardized_patch(case: Case) -> torch.Tensor:
    image = reorient_image(case.read()[0], "RAS")
    voxels = get_array(image).T[None].astype(np.float32)
    patch = crop_central_patch(voxels, UNTRAINED_PATCH_SIZE)
    return (patch - patch.mean()) / patch.std().clamp_min(1e-8)


def measure_untrained_layers(scans: Path, output: Path, device: torch.device) -> list[ErrorRow]:
    """Measure each untrained depthwise layer after the same untrained pointwise stem, as in MedNeXt."""
    patches = [_read_standardized_patch(case).to(device) for case in find_scans(scans, output=output).cases]
    channel_count = UNTRAINED_CHANNEL_COUNT
    rows = []
    for name, (layer_class, kernel_size) in UNTRAINED_LAYERS.items():
        torch.manual_seed(0)
        stem = OptimizedConv3d(1, channel_count, 1)
        layer = layer_class(channel_count, channel_count, kernel_size, padding=kernel_size // 2, groups=channel_count)
        network = nn.Sequential(stem, layer).to(device)
        errors = [compute_network_error(network, patch) for patch in patches]
        rows.append(_average_errors(f"fresh {name}", len(patches), errors))
    return rows


def measure_model(directory: Path, scans: Path, output: Path, device: torch.device, layer: str | None) -> ErrorRow:
    """Average the error over the finished folds, on the central patch of each preprocessed scan."""
    model = TrainedModel(directory)
    segmenter = Segmenter(model, device)
    if segmenter.logit_predictor.is_2d:
        raise InputError(f"{directory} is a 2D model, and the error is defined in 3D. Use `wmcg robustness`.")
    cases = find_scans(scans, model.channel_count, model.modality, output, get_channel_file_names(model)).cases
    errors = []
    for case in cases:
        voxels = segmenter.preprocessor(case.read()).voxels
        patch = crop_central_patch(voxels, model.configuration.patch_size).to(device)
        errors += [compute_network_error(network, patch, layer) for network in segmenter.logit_predictor.networks]
    return _average_errors(model.directory.name, len(cases), errors)


def read_logged_errors(directory: Path) -> Curves:
    """Return the logged errors averaged over the folds, for the epochs that every fold has finished."""
    folds = ModelDirectory(directory).list_folds()
    histories = [metadata["logging"] for fold in folds if (metadata := fold.read_latest_metadata())]
    if not histories or not all(history.get("mge_raw") for history in histories):
        raise InputError(
            f"{directory} has no logged error. Train with the setting log_equivariance, or measure with --scans."
        )
    curves = {}
    for key in CURVE_TITLES:
        errors_by_epoch = list(zip(*(history[key] for history in histories), strict=False))
        curves[key] = np.mean(errors_by_epoch, 1).tolist()
    return curves


def _plot_curves(curves_by_model: dict[str, Curves], path: Path) -> None:
    with rc_context({"text.parse_math": False}):
        figure = Figure(figsize=(10, 3.6 + 0.2 * len(curves_by_model)), layout="constrained")
        panels = figure.subplots(1, len(CURVE_TITLES))
        for axes, (key, title) in zip(panels, CURVE_TITLES.items(), strict=True):
            for name, curves in curves_by_model.items():
                axes.plot(curves[key], label=name)
            axes.set(title=title, xlabel="epochs trained", ylim=(0, None))
            axes.locator_params("x", integer=True)
        figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", frameon=False)
        figure.savefig(path, dpi=90)


def plot_logged_errors(models: Sequence[Path], output: Path) -> Path:
    """Write the errors that training logged to curves.json and curves.png in `output`, and return the plot's path."""
    if not models:
        raise InputError("Pass model directories to plot, or --scans to measure on, or both.")
    names = get_distinct_names([ModelDirectory(directory) for directory in models])
    curves_by_model = {name: read_logged_errors(directory) for name, directory in zip(names, models, strict=True)}
    writer = ResultWriter(output, ["curves.json", "curves.png"])
    writer.write_json("curves.json", curves_by_model)
    writer.write_file("curves.png", lambda path: _plot_curves(curves_by_model, path))
    return output / "curves.png"


def measure_equivariance(
    models: Sequence[Path], scans: Path, output: Path, device: torch.device, layer: str | None
) -> list[ErrorRow]:
    """Measure the error on scans, and write errors.json.

    Args:
        models: Model directories. If there are none, the layers of UNTRAINED_LAYERS are measured.
        scans: A scan or a directory of scans, as for `wmcg predict`.
        output: The output directory.
        device: The device that runs the networks.
        layer: The name of the module to measure in each model. Default: the first hidden layer.

    Returns:
        The content of errors.json, with one row per model or untrained layer.

    Raises:
        InputError: If a model is 2D, `layer` cannot be measured, or errors.json exists and was edited.
    """
    writer = ResultWriter(output, ["errors.json"])
    if models:
        rows = [measure_model(directory, scans, output, device, layer) for directory in models]
    else:
        rows = measure_untrained_layers(scans, output, device)
    writer.write_json("errors.json", rows)
    return rows
