"""Plot the bases and some learned kernels: python scripts/plot_bases.py MODEL_DIRECTORY OUTPUT.png"""

import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from wmcg_nnunet.bases.sampling import sample_bases
from wmcg_nnunet.results.checkpoints import read_checkpoint

COLUMNS = 14
LAYER = "stages.0.0.conv1"


def main(model_directory: Path, output_path: Path) -> None:
    weights = read_checkpoint(model_directory / "fold_0/checkpoint_final.pth")["network_weights"]
    filters = weights[f"{LAYER}.basis.filters"].numpy()
    coefficients = weights[f"{LAYER}.weight"].numpy()[:, 0]
    rows = {
        "The first bases, untransformed": sample_bases(np.eye(3)[None], filters.shape[-1], COLUMNS)[0],
        "The same bases as one channel draws them: rotated, scaled, sheared and shifted": filters[0],
        "Learned kernels of the first layer, one per channel": np.einsum("cb,cb...->c...", coefficients, filters),
    }
    figure = Figure(figsize=(11, 8.5), layout="constrained")
    for subfigure, (title, kernels) in zip(figure.subfigures(len(rows)), rows.items(), strict=True):
        subfigure.suptitle(title)
        for axes, kernel in zip(subfigure.subplots(1, COLUMNS), kernels, strict=False):
            # Stack the kernel's planes vertically, separated by a row of NaN.
            planes = np.pad(kernel, ((0, 0), (0, 1), (0, 0)), constant_values=np.nan).reshape(-1, kernel.shape[-1])[:-1]
            axes.imshow(planes, "coolwarm", vmin=-abs(kernel).max(), vmax=abs(kernel).max())
            axes.set_axis_off()
    figure.savefig(output_path, dpi=80)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
