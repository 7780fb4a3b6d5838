import json
import signal
from functools import partial

import faults
import numpy as np
import pytest
import torch
from numerics import assert_close
from scipy.ndimage import affine_transform
from scipy.spatial.transform import Rotation
from torch import nn

from wmcg_nnunet import SE3Conv3d, create_mednext, to_plain
from wmcg_nnunet.errors import InputError
from wmcg_nnunet.network_architectures.equivariance import (
    compute_layer_error,
    compute_network_error,
    draw_test_transforms,
    transform_volume,
)


def test_transform_matches_scipy():
    x = torch.randn(1, 1, 7, 9, 12, dtype=torch.float64)
    matrix = draw_test_transforms(1)[0]
    center = (np.array(x.shape[2:]) - 1) / 2
    inverse = np.linalg.inv(matrix)
    expected = affine_transform(x[0, 0].numpy(), inverse, center - inverse @ center, order=1, mode="grid-constant")
    assert_close(transform_volume(x, matrix)[0, 0], torch.tensor(expected), 1e-10)


def test_error_of_known_layers():
    rotation_90 = Rotation.from_euler("z", [[90]], degrees=True).as_matrix()
    x = torch.randn(1, 1, 12, 12, 12)
    assert compute_layer_error(SE3Conv3d(1, 2, 5, padding=2), x, rotation_90)["normalised"] < 1e-5
    # A rotated one-voxel shift reads a different voxel of white noise, so the difference has twice the variance.
    shift = nn.Conv3d(1, 1, 3, padding=1, bias=False)
    shift.weight.data.zero_()[0, 0, 0, 1, 1] = 3
    error = compute_layer_error(shift, x, rotation_90)
    assert (error["raw"], error["normalised"]) == pytest.approx((3 * 2**0.5, 2**0.5), rel=0.07)
    with pytest.raises(InputError, match="all border"):
        compute_layer_error(shift, x[:, :, :2], rotation_90)


def test_fused_and_plain_networks_have_the_same_error():
    network = create_mednext("S", 1, 2, base_channels=2, blocks=1)
    x = torch.randn(1, 1, 16, 16, 32)
    assert compute_network_error(network, x) == pytest.approx(
        compute_network_error(to_plain(network), x, "stages.0.0.conv1"), rel=1e-4
    )


def test_logging_resumes_and_command_plots_and_measures(workspace, tmp_path):
    workspace.configure("tiny", log_equivariance=True, num_epochs=3, initial_lr=0.05)
    workspace.train(prepare=partial(faults.send_signal_at_step, signal.SIGTERM, 3), status=143)
    workspace.train()
    run_equivariance = partial(workspace.run, "wmcg", "equivariance", "-o", tmp_path, "--device", "cpu")
    run_equivariance(workspace.model())
    (curves,) = json.loads((tmp_path / "curves.json").read_text()).values()
    assert len(set(curves["mge_raw"])) == 3
    assert (tmp_path / "curves.png").is_file()
    assert workspace.model().name in run_equivariance(workspace.model(), "--scans", workspace.raw / "imagesTs")
    run_equivariance("--scans", workspace.raw / "imagesTs")
    errors = {row["name"]: row["normalised"] for row in json.loads((tmp_path / "errors.json").read_text())}
    assert errors["fresh SE(3) k5"] < errors["fresh plain k5"]
