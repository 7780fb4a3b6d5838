"""`wmcg export` writes a network that runs without this package."""

import onnxruntime
import pytest
import torch
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from numerics import assert_close


@pytest.mark.parametrize("suffix", ["onnx", "pt2"])
def test_the_exported_file_matches_the_network(trained, tmp_path, suffix):
    target = tmp_path / f"my net.{suffix}"
    trained.run("wmcg", "export", trained.model("learned"), "-o", target, "--fold", 1)
    predictor = nnUNetPredictor(device=torch.device("cpu"))
    predictor.initialize_from_trained_model_folder(str(trained.model("learned")), [1])
    patches = torch.randn(3, 1, *predictor.configuration_manager.patch_size)
    if suffix == "onnx":
        actual = torch.tensor(onnxruntime.InferenceSession(target).run(None, {"image": patches.numpy()})[0])
    else:
        actual = torch.export.load(target).module()(patches)
    assert_close(actual, predictor.network(patches), 1e-4)
    assert list(tmp_path.iterdir()) == [target]


def test_an_ambiguous_fold_and_an_unknown_suffix_are_refused(trained, tmp_path):
    for name, message in [("a.onnx", "Choose one with --fold"), ("a.pth", "must end in")]:
        assert message in trained.run("wmcg", "export", trained.model("learned"), "-o", tmp_path / name, status=1)
