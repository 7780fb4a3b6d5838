"""`Predictor`, and the results that `wmcg predict` writes through it."""

import csv
import json
import pickle
import shutil

import faults
import nibabel as nib
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from nnunetv2.postprocessing.remove_connected_components import remove_all_but_largest_component_from_segmentation
from scans import load_voxels, save_dicom_with_frame_of_reference, save_scan
from workspace import IS_NNUNET_2_9, TRAINER

from wmcg_nnunet import Predictor, predict_files
from wmcg_nnunet.datasets.phantoms import make_phantom
from wmcg_nnunet.errors import InputError
from wmcg_nnunet.evaluation.metrics import compute_dice
from wmcg_nnunet.images.geometry import describe_geometry_mismatch

SCAN = make_phantom(50, (36, 30, 14), (3.2, 3.3, 11.0))[0]


@pytest.fixture(scope="module")
def predictor(trained):
    return Predictor(trained.model("learned"), "cpu", folds=[0], mirror=False)


def test_every_input_type_gives_the_same_mask_in_the_matching_type(predictor, tmp_path):
    path = save_scan(SCAN, tmp_path / "scan.nii.gz", "PIR")
    mask, probabilities = predictor(nib.load(path), probabilities=True)
    assert load_voxels(mask).any()
    assert np.array_equal(mask.affine, nib.load(path).affine)
    assert np.array_equal(load_voxels(mask), load_voxels(probabilities).argmax(-1))
    assert np.array_equal(load_voxels(predictor(str(path))), load_voxels(mask))
    source = sitk.ReadImage(path)
    itk_mask, itk_probabilities = predictor(source, probabilities=True)
    assert itk_mask.IsSameImageGeometryAs(source)
    assert np.array_equal(sitk.GetArrayFromImage(itk_mask).T, mask.dataobj)
    assert np.array_equal(sitk.GetArrayFromImage(itk_probabilities)[..., 2].T, probabilities.dataobj[..., 2])
    assert predictor.labels == {1: "liver", 2: "spleen", 3: "kidney"}
    with pytest.raises(InputError, match="no geometry"):
        predictor(load_voxels(SCAN))


def test_a_sheared_scan_is_segmented_without_shear_and_its_mask_opens_in_itk(predictor, tmp_path):
    shear = np.eye(4) + 2 * np.outer(np.eye(4)[1], np.eye(4)[2])  # two voxels per slice
    values = np.full((36, 30 + 26, 14), -1000, np.int16)
    for index in range(14):
        values[:, 26 - 2 * index : 56 - 2 * index, index] = load_voxels(SCAN)[:, :, index]
    mask = predictor(nib.Nifti1Image(values, SCAN.affine @ shear))
    unsheared = np.stack([mask.dataobj[:, 26 - 2 * index : 56 - 2 * index, index] for index in range(14)], -1)
    # The network normalizes over its input, so the reference needs the same field of view as the sheared scan.
    padded = np.pad(load_voxels(SCAN), [(0, 0), (26, 26), (0, 0)], constant_values=-1000)
    expected = load_voxels(predictor(nib.Nifti1Image(padded, SCAN.affine)))[:, 26:56]
    assert compute_dice(unsheared == 1, expected == 1) > 0.8
    nib.save(mask, tmp_path / "mask.nii")
    assert sitk.ReadImage(tmp_path / "mask.nii").GetSize() == values.shape


@pytest.mark.end_to_end
def test_ensembles_zips_and_postprocessing_match_upstream(trained, tmp_path):
    workspace = trained.copy(tmp_path / "study")
    workspace.configure("other", base_channels=4, num_iterations_per_epoch=10, initial_lr=0.01)
    for fold in (0, 1):
        workspace.train("other", fold, "--npz")
    model_options = "-tr", TRAINER, "-p", "nnUNetPlans", "-f", 0, 1
    workspace.run("nnUNetv2_find_best_configuration", 1, "-c", "learned", "other", *model_options, "-np", 1)
    # The chosen steps depend on the training, so replace them with steps that change the mask.
    functions = [remove_all_but_largest_component_from_segmentation] * 2
    step_arguments = [{"labels_or_regions": [1, 2, 3]}, {"labels_or_regions": np.int64(1)}]
    (ensemble,) = workspace.results.glob("ensembles/*")
    for directory in (ensemble, workspace.model("learned") / "crossval_results_folds_0_1"):
        if IS_NNUNET_2_9:
            function_names = [function.__name__ for function in functions]
            content = {"postprocessing_fns": function_names, "postprocessing_kwargs": step_arguments}
            (directory / "postprocessing.json").write_text(json.dumps(content, default=int))
        else:
            (directory / "postprocessing.pkl").write_bytes(pickle.dumps((functions, step_arguments)))
    workspace.run(
        "nnUNetv2_export_model_to_zip", "-d", 1, "-c", "learned", *model_options, "-o", tmp_path / "model.zip"
    )

    repeated_scan = nib.Nifti1Image(np.concatenate([load_voxels(SCAN), load_voxels(SCAN)[:, :, 2:]], 2), SCAN.affine)
    scans = save_scan(repeated_scan, tmp_path / "in/scan_0000.nii.gz").parent
    for name in ("learned", "other"):
        workspace.predict(tmp_path / name, name, "--save_probabilities", scans=scans, folds=(0, 1))
    workspace.run(
        "nnUNetv2_ensemble", "-i", tmp_path / "learned", tmp_path / "other", "-o", tmp_path / "both", "-np", 1
    )
    models = {"learned": [tmp_path / "model.zip"], "both": [workspace.model("other"), workspace.model("learned")]}
    for name, paths in models.items():
        raw = expected = load_voxels(tmp_path / name / "scan.nii.gz")
        for function, arguments in zip(functions, step_arguments, strict=True):
            expected = function(expected, **arguments)
        output = workspace.run(
            "wmcg", "predict", *paths, scans, "-o", tmp_path / "wmcg", "--probabilities", "--device", "cpu"
        )
        assert "largest connected component of: all labels together; liver" in output
        assert np.mean(raw != expected) > 0.01
        assert np.mean(load_voxels(tmp_path / "wmcg/scan.nii.gz") != expected) < 1e-3
        assert np.mean(load_voxels(Predictor(paths, "cpu", postprocess=False)(repeated_scan)) != raw) < 1e-3
    upstream_probabilities = np.mean(
        [np.load(tmp_path / name / "scan.npz")["probabilities"] for name in ("learned", "other")], 0
    )
    np.testing.assert_allclose(
        load_voxels(tmp_path / "wmcg/probabilities/scan.nii.gz"), upstream_probabilities.T, atol=0.02
    )


def test_no_code_is_run_from_the_postprocessing(trained, tmp_path):
    directory = shutil.copytree(trained.model("learned"), tmp_path / "model") / "crossval_results_folds_0_1"
    directory.mkdir()
    (directory / "postprocessing.pkl").write_bytes(pickle.dumps(([faults.Payload(tmp_path / "ran")], [{}])))
    with pytest.raises(InputError, match="no code is run"):
        Predictor(directory.parent, "cpu")
    assert not (tmp_path / "ran").exists()


def test_every_format_is_readable_by_an_independent_library(trained, tmp_path):
    save_scan(SCAN, tmp_path / "in/a.nii.gz", "ASL")
    save_dicom_with_frame_of_reference(SCAN, tmp_path / "in/b")
    output_directory = tmp_path / "out"
    formats = ("--format", "nifti,slicer,dicom-seg")
    output = trained.run(
        "wmcg",
        "predict",
        trained.model("learned"),
        tmp_path / "in",
        "-o",
        output_directory,
        *formats,
        "--device",
        "cpu",
    )
    assert "no DICOM SEG" in output
    assert (
        pydicom.dcmread(output_directory / "b.seg.dcm").pixel_array.sum()
        == (load_voxels(output_directory / "b.nii.gz") > 0).sum()
    )
    for name in "ab":
        nifti, slicer = (sitk.ReadImage(output_directory / f"{name}{suffix}") for suffix in (".nii.gz", ".seg.nrrd"))
        assert slicer.IsSameImageGeometryAs(nifti, 1e-4)
        assert not describe_geometry_mismatch(nib.load(output_directory / f"{name}.nii.gz"), SCAN)
        assert np.array_equal(*map(sitk.GetArrayFromImage, (nifti, slicer)))
        assert [slicer.GetMetaData(f"Segment1_{key}") for key in ("Name", "LabelValue")] == ["spleen", "2"]
        assert len({slicer.GetMetaData(f"Segment{index}_Color") for index in range(3)}) == 3


def read_volumes(directory):
    return {
        (row["case"], row["label"]): row for row in csv.DictReader((directory / "volumes.csv").read_text().splitlines())
    }


def test_volumes_accumulate_across_runs_and_an_edited_mask_is_kept(predictor, tmp_path):
    output_directory = tmp_path / "out"
    for name in "aab":
        assert not predict_files(predictor, save_scan(SCAN, tmp_path / f"in/{name}.nii"), output_directory)
    assert sorted(read_volumes(output_directory)) == [(case, label) for case in "ab" for label in "123"]
    volume_ml = (load_voxels(output_directory / "b.nii.gz") == 1).sum() * 3.2 * 3.3 * 11 / 1000
    assert float(read_volumes(output_directory)["b", "1"]["volume_ml"]) == pytest.approx(volume_ml, abs=0.01)
    mask = nib.load(output_directory / "a.nii.gz")
    corrected = np.asarray(mask.dataobj)
    corrected[0, 0, 0] = 3
    nib.save(nib.Nifti1Image(corrected, mask.affine, mask.header), output_directory / "a.nii.gz")
    (reason,) = predict_files(predictor, tmp_path / "in", output_directory).values()
    assert "was edited" in reason
    assert load_voxels(output_directory / "a.nii.gz")[0, 0, 0] == 3
    assert len(read_volumes(output_directory)) == 3


def test_an_out_of_memory_error_does_not_affect_other_scans(predictor, tmp_path, monkeypatch):
    for name in "abc":
        save_scan(SCAN, tmp_path / f"in/{name}.nii")
    predict_logits = predictor.segmenters[0].predict_logits
    calls = []

    def fail_on_second_call(voxels, *arguments):
        calls.append(None)
        return voxels.new_empty(2**45) if len(calls) == 2 else predict_logits(voxels, *arguments)

    monkeypatch.setattr(predictor.segmenters[0], "predict_logits", fail_on_second_call)
    failures = predict_files(predictor, tmp_path / "in", tmp_path / "out")
    assert "out of memory" in failures.pop(str(tmp_path / "in/b.nii"))
    assert not failures
    assert len(read_volumes(tmp_path / "out")) == 6
    monkeypatch.setattr(predictor.segmenters[0], "estimate_host_bytes", lambda scan: 10**15)
    with pytest.raises(InputError, match="GB are free"):
        predictor(SCAN)


def test_fast_mode_runs_fewer_patches_and_keeps_the_mask(trained):
    scan = nib.Nifti1Image(np.pad(load_voxels(SCAN), [(0, 0), (0, 60), (0, 0)], constant_values=-1000), SCAN.affine)
    masks = []
    patches = []
    for fast in (False, True):
        predictor = Predictor(trained.model("learned"), "cpu", fast=fast)
        counts = [0, 0]
        for fold, network in enumerate(predictor.segmenters[0].logit_predictor.networks):

            def count_patches(_, inputs, logits, fold=fold, counts=counts):
                counts[fold] += len(logits)
                logits[inputs[0].flatten(1).std(1) < 0.01, 0] += 20  # no training patch was only air

            network.register_forward_hook(count_patches)
        masks.append(load_voxels(predictor(scan)))
        patches.append(counts)
    assert patches[0][0] == patches[0][1] > 2 * patches[1][0]
    assert 0 < patches[1][1] < patches[1][0]
    assert compute_dice(masks[0] == 1, masks[1] == 1) > 0.8
