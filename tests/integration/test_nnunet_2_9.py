"""The commands and files that nnU-Net 2.9 added."""

import json
import os
import shutil
import signal
from functools import partial
from pathlib import Path

import faults
import nibabel as nib
import numpy as np
import pytest
import ranks
import torch
import yaml
from scans import load_voxels, save_scan
from workspace import DATASET, IS_NNUNET_2_9, TRAINER

from wmcg_nnunet import Predictor
from wmcg_nnunet.errors import InputError
from wmcg_nnunet.results import checkpoints
from wmcg_nnunet.results.models import TrainedModel

pytestmark = pytest.mark.end_to_end
needs_2_9 = pytest.mark.skipif(not IS_NNUNET_2_9, reason="nnU-Net 2.8 is installed")
needs_2_8 = pytest.mark.skipif(IS_NNUNET_2_9, reason="nnU-Net 2.9 is installed")
FORMAT_2 = Path(__file__).parents[1] / "golden/format_2"
FAST = f"{TRAINER}_Fast"


def install_format_2(workspace):
    shutil.copytree(FORMAT_2, workspace.model(trainer=FAST))
    shutil.copy(FORMAT_2 / "plans.json", workspace.plans_path)


@needs_2_9
def test_format_2_predicts_what_it_did_when_it_was_written_and_resumes(workspace):
    stored = np.load(FORMAT_2 / "prediction.npz")
    network = TrainedModel(FORMAT_2, checkpoint="latest").networks[0]
    np.testing.assert_allclose(network(torch.tensor(stored["image"]).float()).detach(), stored["logits"], atol=1e-3)
    install_format_2(workspace)
    assert checkpoints.get_record(workspace.checkpoint("latest", trainer=FAST))["average"]
    assert "Resuming from checkpoint_latest.safetensors at epoch 1, step 5" in workspace.train(trainer=FAST)
    final = workspace.checkpoint(trainer=FAST)
    assert checkpoints.get_optimizer_step_count(final) == 20
    assert "optimizer_state" not in final


@needs_2_8
def test_under_2_8_the_files_of_2_9_are_refused_with_the_reason(workspace, tmp_path):
    install_format_2(workspace)
    model = workspace.model(trainer=FAST)
    assert "nnU-Net 2.9" in workspace.train(trainer=FAST, status=1)
    (model / "fold_0/checkpoint_latest.safetensors").rename(model / "fold_0/checkpoint_final.safetensors")
    assert "nnU-Net 2.9" in workspace.predict(tmp_path / "masks", trainer=FAST, status=1)
    assert "nnU-Net 2.9" in workspace.run("wmcg", "report", 1, "-o", tmp_path / "report", status=1)
    with pytest.raises(InputError, match=r"nnU-Net 2\.9.*pip install"):
        Predictor(model)
    data_directory = workspace.preprocessed / "nnUNetPlans_3d_fullres"
    (data_directory / "phantom_000.pkl").rename(data_directory / "phantom_000_properties.json")
    with pytest.raises(InputError, match=r"preprocessed by nnU-Net 2\.9"):
        workspace.trainer()


@needs_2_9
def test_a_fold_that_nnunet_converted_stays_finished(trained, tmp_path):
    workspace = trained.copy(tmp_path / "study")
    for path in list(workspace.model("learned").glob("fold_*/*.safetensors")):
        checkpoints.write_checkpoint(path.with_suffix(".pth"), checkpoints.read_checkpoint(path))
        path.unlink()
    scan = workspace.raw / "imagesTs/phantom_010_0000.nii.gz"
    expected = np.asarray(Predictor(workspace.model("learned"), "cpu")(scan).dataobj)
    workspace.run("nnUNetv2_convert_checkpoints_to_safetensors", "-i", workspace.results)
    assert not list(workspace.results.rglob("checkpoint_final.pth"))
    assert "is finished" in workspace.train("learned", status=1)
    assert np.array_equal(Predictor(workspace.model("learned"), "cpu")(scan).dataobj, expected)
    workspace.run("wmcg", "report", 1, "-o", tmp_path / "report")
    assert "phantom_" in (tmp_path / "report/cases.csv").read_text()


@needs_2_9
def test_the_streaming_predictor_matches_predictor_in_any_orientation(trained, tmp_path):
    scan = nib.load(trained.raw / "imagesTs/phantom_010_0000.nii.gz")
    save_scan(scan, tmp_path / "scans/a_0000.nii.gz", "PIL")
    model = "-d", 1, "-c", "learned", "-tr", TRAINER, "-f", 0, 1, "-device", "cpu"
    trained.run("nnUNetv2_predict_streaming", "-i", tmp_path / "scans", "-o", tmp_path / "masks", *model)
    expected = np.asarray(Predictor(trained.model("learned"), "cpu")(scan).dataobj)
    assert expected.any()
    assert np.mean(load_voxels(tmp_path / "masks/a.nii.gz") == expected) > 0.999


def test_the_postprocessing_that_nnunet_wrote_as_json_is_applied(trained, tmp_path):
    model = shutil.copytree(trained.model("learned"), tmp_path / "model")
    (model / "crossval_results_folds_0_1").mkdir()
    path = model / "crossval_results_folds_0_1/postprocessing.json"
    functions = ["remove_all_but_largest_component_from_segmentation"] * 2
    arguments = [{"labels_or_regions": [1, 2, 3]}, {"labels_or_regions": 2}]
    path.write_text(json.dumps({"postprocessing_fns": functions, "postprocessing_kwargs": arguments}))
    assert Predictor(model, "cpu").postprocessing.steps == [[1, 2, 3], [2]]
    path.write_text(json.dumps({"postprocessing_fns": ["fill_holes"], "postprocessing_kwargs": arguments[:1]}))
    with pytest.raises(InputError, match="fill_holes"):
        Predictor(model, "cpu")


@needs_2_9
def test_sigusr1_to_the_launcher_saves_every_rank_and_exits_with_0(workspace):
    def train(**options):
        return workspace.run("nnUNetv2_train", 1, "tiny", 0, "-tr", TRAINER, "-num_gpus", 2, **options)

    workspace.configure("tiny", num_iterations_per_epoch=20)
    assert "Stopped" in train(prepare=partial(ranks.signal_launcher_at_step, signal.SIGUSR1, 2))
    assert (0, 0) < checkpoints.get_progress(workspace.checkpoint("latest")) < (1, 0)


def test_a_native_signal_handler_does_not_disable_the_stop_request(workspace):
    """Triton's compiler installs such handlers."""
    workspace.configure("tiny", num_iterations_per_epoch=4)
    workspace.train(prepare=partial(faults.signal_after_native_handler, signal.SIGTERM), status=143)
    assert checkpoints.get_progress(workspace.checkpoint("latest")) == (0, 3)


@needs_2_9
def test_a_hub_package_of_private_data_predicts_and_names_no_case(workspace, tmp_path):
    workspace.configure("tiny", num_epochs=1, retrain_from=os.fspath(tmp_path))
    for fold in range(5):
        workspace.train("tiny", fold)
    package = tmp_path / "package"
    command = "nnUNetv2_hub", "package", "-d", 1, "-o", package, "--private-data", "--device", "cpu"
    workspace.run(*command, status=1)  # writes the templates
    answers = {
        "dataset.yaml": {
            "description": "Phantoms",
            "data_permission": "Synthetic",
            "data_changes": "None",
            "share_predictions": False,
            "preview": "not allowed",
            "imaging_modality": {"0": "CT"},
            "labels": {name: name for name in ("liver", "spleen", "kidney")},
        },
        "hub.yaml": {
            "weights_license": "Apache-2.0",
            "external_trainer": {"url": "https://example.org", "commit": "0000000", "instructions": "pip install ."},
        },
    }
    for name, entries in answers.items():
        (package / name).write_text(yaml.safe_dump(yaml.safe_load((package / name).read_text()) | entries))
    workspace.run(*command)
    for path in filter(Path.is_file, package.rglob("*")):
        assert b"phantom_0" not in path.read_bytes(), path
        assert os.fsencode(tmp_path) not in path.read_bytes(), path
    model = package / DATASET / workspace.model().name
    scan = workspace.raw / "imagesTs/phantom_010_0000.nii.gz"
    expected = np.asarray(Predictor(workspace.model(), "cpu")(scan).dataobj)
    assert np.array_equal(Predictor(model, "cpu")(scan).dataobj, expected)
    options = "-i", scan.parent, "-device", "cpu", "-npp", 1, "-nps", 1
    for name, source in {"packaged": model, "original": workspace.model()}.items():
        workspace.run("nnUNetv2_predict_from_modelfolder", "-m", source, "-o", tmp_path / name, *options)
    assert np.array_equal(*(load_voxels(tmp_path / name / "phantom_010.nii.gz") for name in ("packaged", "original")))
