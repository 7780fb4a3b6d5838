"""Left and right are never swapped, whatever the orientation of the training cases and the new scans."""

import json
import shutil

import numpy as np
import pytest
from custom_dataset import CustomDataset, load_volume, make_case, save_volume
from hypothesis import given, settings
from hypothesis import strategies as st
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from scans import ORIENTATIONS
from torch import device
from workspace import TRAINER

from wmcg_nnunet import Predictor
from wmcg_nnunet.config.readers import find_reader_class, get_reorienting_reader_name
from wmcg_nnunet.errors import InputError

pytestmark = [pytest.mark.xdist_group("orientation"), pytest.mark.end_to_end]
FAST = f"{TRAINER}_Fast"
LEARNING = {"base_channels": 4, "num_epochs": 2, "num_iterations_per_epoch": 30}


def train_on_last_case(dataset, *flags):
    cases = sorted(path.name.removesuffix(dataset.suffix) for path in dataset.raw.glob("labelsTr/*"))
    (dataset.preprocessed / "splits_final.json").write_text(json.dumps([{"train": cases[:-1], "val": cases[-1:]}]))
    dataset.configure("tiny", **LEARNING)
    dataset.train("tiny", 0, "-p", dataset.plans_path.stem, "--npz", *flags, trainer=FAST)
    return dataset.results / f"{FAST}__{dataset.plans_path.stem}__tiny"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Train one model with WMCGPlans on mixed orientations, and one with nnUNetPlans on cases that are all LPS."""
    result = {}
    for name, orientations in {"mixed": ["LAS", "RAS", "LAS", "PIR", "RAS", "SLA"], "uniform": ["LPS"] * 6}.items():
        dataset = CustomDataset(tmp_path_factory.mktemp(name))
        dataset.add_cases(orientations)
        dataset.describe()
        if name == "mixed":
            dataset.plan_with_wmcg_planner()
        else:
            dataset.plan()
        result[name] = dataset, train_on_last_case(dataset)
    return result


@pytest.fixture(scope="module", params=["mixed", "uniform"])
def predictors(request, models):
    dataset, model = models[request.param]
    upstream = nnUNetPredictor(device=device("cpu"), allow_tqdm=False)
    upstream.initialize_from_trained_model_folder(str(model), [0])
    return dataset, model, upstream, Predictor(model, device="cpu")


@settings(max_examples=8)
@given(st.sampled_from(ORIENTATIONS))
def test_a_scan_gets_its_validation_mask_from_both_predictors_in_any_orientation(predictors, orientation):
    dataset, model, upstream, predictor = predictors
    expected = load_volume(model / "fold_0/validation/case_05.nii.gz")
    truth = make_case(0)[1]
    assert np.mean(expected[truth > 0] == truth[truth > 0]) > 0.9
    path = dataset.directory / "new_0000.nii.gz"
    save_volume(path, load_volume(dataset.raw / "imagesTr/case_05_0000.nii.gz"), orientation)
    upstream.predict_from_files_sequential([[str(path)]], [str(dataset.directory / "upstream")])
    assert np.array_equal(load_volume(dataset.directory / "upstream.nii.gz"), expected)
    predictor(path).to_filename(dataset.directory / "actual.nii.gz")
    # A tie can resolve differently, because nnU-Net sums its logits in fp16.
    assert np.sum(load_volume(dataset.directory / "actual.nii.gz") != expected) <= 1


def test_the_planner_measures_spacing_and_shape_after_reorienting(tmp_path):
    dataset = CustomDataset(tmp_path, ".nrrd")
    dataset.add_cases(["PIR", "PIR", "PIR", "ASL", "RAS"])
    dataset.describe()
    dataset.plan_with_wmcg_planner()
    configuration = json.loads(dataset.plans_path.read_text())["configurations"]["3d_fullres"]
    assert configuration["spacing"] == [5, 3, 2]
    assert configuration["median_image_size_in_voxels"] == [10, 12, 16]
    dataset.add_case("added", "PIR")
    assert "--clean" in dataset.run("nnUNetv2_plan_experiment", "-d", 1, "-pl", "WMCGPlanner", status=1)


def test_a_mixture_under_nnunets_plans_is_refused_wherever_it_starts(tmp_path, monkeypatch):
    dataset = CustomDataset(tmp_path)
    dataset.add_cases(["RAS"] * 27 + ["LAS"])
    dataset.describe()
    dataset.plan()
    assert "case_27: Stored in the orientation LAS" in dataset.run("wmcg", "cv", 1, "tiny", "--device", "cpu", status=1)
    for name, value in dataset.environment.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match=r"case_27: .*-pl WMCGPlanner"):
        dataset.trainer()
    dataset.edit(dataset.plans_path, lambda plans: plans.update(image_reader_writer="SimpleITKIOWithReorient"))
    with pytest.raises(InputError, match=r"another reader.*nnUNetv2_preprocess"):
        dataset.trainer()


def test_nnunet_ensembles_models_whose_probabilities_differ_in_orientation(models, tmp_path):
    shutil.copytree(models["uniform"][0].directory, tmp_path, dirs_exist_ok=True)
    dataset = CustomDataset(tmp_path)
    dataset.plan_with_wmcg_planner()
    train_on_last_case(dataset)
    options = "-c", "tiny", "-tr", FAST, "-p", "nnUNetPlans", "WMCGPlans", "-f", 0, "-np", 1
    dataset.run("nnUNetv2_find_best_configuration", 1, *options)
    scores = json.loads((dataset.results / "inference_information.json").read_text())["all_results"]
    assert len(scores) == 3
    assert min(scores.values()) > 0.8


def test_labels_above_255_survive_the_reorienting_writer(tmp_path):
    mask = make_case(0)[1].astype(np.uint16) * 150
    save_volume(tmp_path / "source.nrrd", mask, "LIP")
    reader = find_reader_class(get_reorienting_reader_name("SimpleITKIO", max_label=300))()
    voxels, properties = reader.read_seg(str(tmp_path / "source.nrrd"))
    reader.write_seg(voxels[0], str(tmp_path / "written.nrrd"), properties)
    assert np.array_equal(load_volume(tmp_path / "written.nrrd"), mask)
