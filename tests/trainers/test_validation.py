"""The final validation against nnU-Net's own."""

import json
import shutil

import faults
import numpy as np
import pytest
from scans import load_voxels

pytestmark = pytest.mark.end_to_end


def test_validation_writes_the_same_files_as_upstream(trained, tmp_path):
    workspace = trained.copy(tmp_path / "study")
    directory = workspace.model("learned") / "fold_0/validation"
    actual_directory = shutil.move(directory, tmp_path / "actual")
    workspace.train("learned", 0, "--val", "--npz", prepare=faults.use_upstream_validation)
    assert sorted(path.name for path in actual_directory.iterdir()) == sorted(path.name for path in directory.iterdir())
    for path in directory.glob("*.npz"):
        np.testing.assert_allclose(
            np.load(actual_directory / path.name)["probabilities"], np.load(path)["probabilities"], atol=2e-3
        )
    for path in directory.glob("*.nii.gz"):
        assert np.array_equal(load_voxels(actual_directory / path.name), load_voxels(path))
    actual = json.loads((actual_directory / "summary.json").read_text())
    expected = json.loads((directory / "summary.json").read_text())
    assert actual.keys() == expected.keys()
    assert (actual["mean"], actual["foreground_mean"]) == (expected["mean"], expected["foreground_mean"])
    assert [case["metrics"] for case in actual["metric_per_case"]] == [
        case["metrics"] for case in expected["metric_per_case"]
    ]
