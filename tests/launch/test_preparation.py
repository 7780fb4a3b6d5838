"""Planning and preprocessing on demand. The expected files are those that nnU-Net's own command wrote."""

import json
import shutil

import blosc2
import numpy as np
import pytest
from commands import _reduce_intensity_samples
from workspace import TRAINER

from wmcg_nnunet.errors import InputError
from wmcg_nnunet.launch.cross_validation import plan_jobs
from wmcg_nnunet.launch.planning import ensure_plans
from wmcg_nnunet.launch.preprocessing import ensure_preprocessed
from wmcg_nnunet.results.locations import Experiment

DATA = "nnUNetPlans_3d_fullres"


def read_file_versions(directory):
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in directory.rglob("*") if path.is_file()}


def list_files(directory):
    return sorted(path.relative_to(directory) for path in directory.rglob("*"))


def test_interrupted_preprocessing_resumes_and_equals_upstream(workspace, planned, capsys):
    for name in (DATA, "gt_segmentations"):
        shutil.rmtree(workspace.preprocessed / name)
    experiment = Experiment(workspace.plans_path, "tiny", TRAINER)
    image_path = workspace.raw / "imagesTr/phantom_009_0000.nii.gz"
    image_bytes = image_path.read_bytes()
    image_path.write_bytes(image_bytes[:200])
    with pytest.raises(InputError, match="phantom_009 cannot be preprocessed"):
        plan_jobs(experiment, [0])
    assert not (workspace.preprocessed / DATA).exists()
    image_path.write_bytes(image_bytes)
    (workspace.raw / "labelsTr/phantom_000.nii.gz").touch()

    plan_jobs(experiment, [0])

    assert "Preprocessing 2 of 10 cases" in capsys.readouterr().out
    for name in (DATA, "gt_segmentations"):
        assert list_files(workspace.preprocessed / name) == list_files(planned.preprocessed / name)
    for path in (planned.preprocessed / DATA).glob("*.b2nd"):
        assert np.array_equal(blosc2.open(workspace.preprocessed / DATA / path.name, "r")[:], blosc2.open(path, "r")[:])
    assert not list(workspace.preprocessed.glob(".preprocessing*"))


def test_existing_plans_and_data_are_not_touched(workspace):
    (workspace.preprocessed / DATA / "phantom_000.b2nd").unlink()
    before = read_file_versions(workspace.preprocessed)
    assert ensure_plans("1", None) == workspace.plans_path
    ensure_preprocessed(Experiment(workspace.plans_path, "tiny", TRAINER))
    assert read_file_versions(workspace.preprocessed) == before


def test_a_changed_reference_mask_is_not_overwritten(workspace):
    shutil.rmtree(workspace.preprocessed / DATA)
    before = read_file_versions(workspace.preprocessed / "gt_segmentations")
    shutil.copy(workspace.raw / "labelsTr/phantom_001.nii.gz", workspace.raw / "labelsTr/phantom_000.nii.gz")
    with pytest.raises(InputError, match=r"phantom_000.nii.gz has changed"):
        ensure_preprocessed(Experiment(workspace.plans_path, "tiny", TRAINER))
    assert read_file_versions(workspace.preprocessed / "gt_segmentations") == before


def test_planning_is_refused_with_its_cause(workspace):
    with pytest.raises(InputError, match="wmcg convert"):
        ensure_plans("2", None)
    with pytest.raises(InputError, match="has no OtherPlans"):
        ensure_plans("1", "OtherPlans")
    workspace.edit(workspace.raw / "dataset.json", lambda content: content["labels"].update(extra=4))
    with pytest.raises(InputError, match=r"dataset.json differs"):
        ensure_plans("1", "WMCGPlans")


@pytest.mark.integration
def test_configure_plans_beside_other_plans_and_names_the_recommended_trainer(workspace):
    split = [{"train": [f"phantom_00{index}" for index in range(9)], "val": ["phantom_009"]}]
    (workspace.raw / "splits_final.json").write_text(json.dumps(split))
    before = read_file_versions(workspace.preprocessed)
    abandoned_directory = workspace.preprocessed / ".planning" / workspace.raw.name
    abandoned_directory.mkdir(parents=True)
    (abandoned_directory / "dataset_fingerprint.json").write_text("{")
    arguments = "wmcg", "configure", 1, "short", "--set", "num_epochs=3", "-p", "WMCGPlans"

    output = workspace.run(*arguments, prepare=_reduce_intensity_samples)

    assert "wmcg cv Dataset001_Phantoms short -tr nnUNetTrainerWMCG_S_Fast -p WMCGPlans" in output
    assert before.items() <= read_file_versions(workspace.preprocessed).items()
    plans = json.loads((workspace.preprocessed / "WMCGPlans.json").read_text())
    assert {"3d_fullres", "short"} <= plans["configurations"].keys()
    assert json.loads((workspace.preprocessed / "splits_final.json").read_text()) == split
