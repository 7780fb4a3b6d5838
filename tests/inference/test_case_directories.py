"""Prediction from a directory per case, and the mean intensities in volumes.csv."""

import csv
import json
import shutil

import nibabel as nib
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from scans import (
    add_hidden_files,
    create_zip,
    load_voxels,
    rasterize_structure_set,
    save_dicom_with_frame_of_reference,
    save_scan,
    truncate_file,
)
from untrained import write_untrained_model

from wmcg_nnunet import Predictor, predict_files
from wmcg_nnunet.datasets.phantoms import make_phantom
from wmcg_nnunet.errors import InputError
from wmcg_nnunet.images.channel_names import check_argument_order
from wmcg_nnunet.images.finding import find_scans
from wmcg_nnunet.inference.measurements import compute_volume_rows, flatten_volume_rows

(T1, MASK), (T2, _) = (make_phantom(seed, (20, 18, 8), (4.0, 4.0, 13.0)) for seed in (1, 2))
LABELS = {"a": 1, "b": 2}
FILE_NAMES = ["T1", "T2"]


@pytest.fixture(scope="module")
def predictor(planned, tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    return Predictor(
        write_untrained_model(planned, directory, LABELS, ["MR", "MR"], channel_file_names=FILE_NAMES), "cpu"
    )


@pytest.fixture(scope="module")
def expected_mask(predictor):
    return load_voxels(predictor(T1, T2))


def save_files(directory, names):
    for name in names:
        save_scan(T1, directory / name)
    return directory


def save_series(image, directory, modality, series_uid, patient_id=""):
    for path in save_dicom_with_frame_of_reference(image, directory).iterdir():
        data = pydicom.dcmread(path)
        data.PatientID = patient_id
        data.Modality = modality
        data.SeriesInstanceUID = series_uid
        data.save_as(path)
    return directory


def find_problems(source, file_names=FILE_NAMES):
    return {case.name: case.problem for case in find_scans(source, len(file_names), None, None, file_names).cases}


def read_rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def test_stray_files_and_masks_do_not_change_the_prediction(predictor, expected_mask, tmp_path, capsys):
    source = tmp_path / "new cases"
    save_scan(T1, source / "p 1/T1.nii.gz")
    save_scan(T2, source / "p 1/T2.nii.gz")
    save_scan(T1, source / "site/p2/t1.NII")
    save_scan(T2, source / "site/p2/t2.nii.gz", "PIL", np.float32)
    save_scan(T1, source / "numbered_0000.nii.gz")
    save_scan(T2, source / "numbered_0001.nii.gz")
    for name in ("p 1/a.nii.gz", "p 1/lesion_0001.nii", "p 1/labels/T1.nii.gz", "site/p2/masks/b.nii", "atlas.nii"):
        save_scan(MASK, source / name)
    truncate_file(save_scan(T2, source / "p 1/T2_old.nii.gz"))
    (source / "p 1/backup.zip").write_text("not a zip file")
    (source / "notes.txt").write_text("notes")
    add_hidden_files(source)

    assert not predict_files(predictor, source, tmp_path / "out")

    masks = sorted((tmp_path / "out").glob("*.nii.gz"))
    assert [path.name for path in masks] == ["numbered.nii.gz", "p 1.nii.gz", "site_p2.nii.gz"]
    assert all(np.array_equal(load_voxels(path), expected_mask) for path in masks)
    assert "masks/b.nii: not a channel" in capsys.readouterr().out
    for index, part in enumerate([source / "site/p2", source / "site/p2/t2.nii.gz"]):
        assert not predict_files(predictor, part, tmp_path / f"out{index}")
        assert np.array_equal(load_voxels(tmp_path / f"out{index}/p2.nii.gz"), expected_mask)


def test_incomplete_and_ambiguous_cases_fail_with_their_cause(tmp_path):
    names = ["good/T1.nii", "good/T2.nii", "half/T1.nii", "half/T2w.nii", "misnamed/first.nii", "misnamed/x/second.nii"]
    source = save_files(tmp_path / "in", [*names, "twice/T1.nii", "twice/T2.nii", "twice/t2.nii.gz"])
    problems = find_problems(source)
    assert list(problems) == ["good", "half", "misnamed", "twice"]
    assert not problems["good"]
    assert "no T2" in problems["half"] and "T2w.nii" in problems["half"]
    assert "no T1" in problems["misnamed"]
    assert "2 volumes for T2" in problems["twice"]
    assert "each of: T1, T2" in find_problems(source / "misnamed")["first"]
    assert list(find_problems(create_zip(source, tmp_path / "in.zip"))) == list(problems)


def test_a_one_channel_model_skips_masks_only_beside_its_channel(tmp_path):
    source = save_files(tmp_path, ["s1/ct.nii.gz", "s1/segmentations/liver.nii.gz", "other/a.nii", "other/b.nii"])
    assert find_problems(source / "s1", ["CT"]) == {"s1": ""}
    assert find_problems(source / "other", ["CT"]) == {"a": "", "b": ""}


def test_a_channel_on_another_grid_is_resampled_by_world_coordinates(tmp_path):
    def create_ramp(shape, affine):
        positions = nib.affines.apply_affine(affine, np.moveaxis(np.indices(shape), 0, -1))
        return nib.Nifti1Image((positions @ [1, -2, 3]).astype(np.float32), affine)

    affine = T1.affine @ nib.affines.from_matvec(np.diag([1.5, 0.7, 2]), [-2, -2, -2])
    save_scan(T1, tmp_path / "T1.nii")
    save_scan(create_ramp((18, 32, 7), affine), tmp_path / "T2.nii", "SPL")
    (case,) = find_scans(tmp_path, 2, None, None, FILE_NAMES).cases
    np.testing.assert_allclose(load_voxels(case.read()[1]), load_voxels(create_ramp(T1.shape, T1.affine)), atol=0.01)
    save_scan(create_ramp((18, 32, 7), affine + 500 * np.eye(4, k=3)), tmp_path / "T2.nii")
    with pytest.raises(InputError, match="covers only 0%"):
        case.read()


def test_dicom_channels_give_an_rtstruct_that_refers_to_the_first(predictor, expected_mask, tmp_path, capsys):
    first = save_series(T1, tmp_path / "in/dicom/T1/series 3", "MR", "2.25.6")
    save_series(T2, tmp_path / "in/dicom/t2", "PT", "2.25.7")
    save_series(T2, tmp_path / "in/dicom/FLAIR", "MR", "2.25.8")
    save_scan(T1, tmp_path / "in/nifti/T1.nii")
    save_scan(T2, tmp_path / "in/nifti/T2.nii")

    assert not predict_files(predictor, tmp_path / "in", tmp_path / "out", ["nifti", "rtstruct"])

    assert "no RTSTRUCT: the scan is not DICOM" in capsys.readouterr().out
    sources = sorted(map(pydicom.dcmread, first.iterdir()), key=lambda data: data.InstanceNumber)
    rois = rasterize_structure_set(tmp_path / "out/dicom.rtstruct.dcm", sources)
    for name, label in LABELS.items():
        assert np.array_equal(rois[name].T[::-1, ::-1], expected_mask == label)
    (reason,) = predict_files(predictor, tmp_path / "in/nifti", tmp_path / "other", ["rtstruct"]).values()
    assert "requires a DICOM series" in reason


def test_channels_of_two_patients_are_refused(tmp_path):
    save_series(T1, tmp_path / "p/T1", "MR", "2.25.6", "17")
    save_series(T2, tmp_path / "p/T2", "MR", "2.25.7", "18")
    assert "differ in PatientID" in find_problems(tmp_path)["p"]


def test_a_predictor_takes_a_case_directory_and_checks_the_order_of_files(predictor, expected_mask, tmp_path):
    paths = save_scan(T1, tmp_path / "T1.nii"), save_scan(T2, tmp_path / "T2.nii")
    save_scan(MASK, tmp_path / "a.nii")
    for arguments in ([tmp_path], paths):
        assert np.array_equal(load_voxels(predictor(*arguments)), expected_mask)
    with pytest.raises(InputError, match="in that order"):
        predictor(*reversed(paths))


def test_swapped_channel_arguments_are_refused(tmp_path):
    check_argument_order([tmp_path / "t1.nii", tmp_path / "other.nii"], FILE_NAMES)
    with pytest.raises(InputError, match="Pass T1, T2, in that order"):
        check_argument_order([tmp_path / "t2.nii", tmp_path / "t1.nii"], FILE_NAMES)


def test_mean_intensities_are_in_the_units_of_each_file(predictor, tmp_path):
    """The second channel has a scale factor and another axis order. SimpleITK computes the expected means."""
    save_scan(T1, tmp_path / "p/T1.nii.gz")
    diffusion = nib.load(save_scan(T2, tmp_path / "stored.nii", "ILP", np.int16))
    diffusion.header.set_slope_inter(1e-6, 0.002)
    nib.save(diffusion, tmp_path / "p/T2.nii.gz")

    assert not predict_files(predictor, tmp_path / "p", tmp_path / "out")

    rows = read_rows(tmp_path / "out/volumes.csv")
    assert rows == read_rows(tmp_path / "out/p_volumes.csv")
    columns = ["mean_intensity_MR_0000", "mean_intensity_MR_0001"]
    assert list(rows[0]) == ["case", "organ", "volume_ml", "label", *columns]
    mask = sitk.DICOMOrient(sitk.ReadImage(tmp_path / "out/p.nii.gz"))
    for column, name in zip(columns, FILE_NAMES, strict=True):
        statistics = sitk.LabelStatisticsImageFilter()
        statistics.Execute(sitk.DICOMOrient(sitk.ReadImage(tmp_path / f"p/{name}.nii.gz")), mask)
        expected = [statistics.GetMean(label) for label in LABELS.values()]
        assert [float(row[column]) for row in rows] == pytest.approx(expected, rel=1e-5)


def test_a_region_is_averaged_over_all_its_labels_and_an_absent_label_has_no_mean():
    mask = nib.Nifti1Image(np.array([[[0, 1, 1, 2]]], np.uint8), np.eye(4))
    scan = nib.Nifti1Image(np.array([[[9, -30000, -30000, -3]]], np.int16), np.eye(4))
    rows = compute_volume_rows("p", mask, {"CT": scan}, {"whole": [1, 2], "core": [2], "absent": [3]})
    assert [row["mean_intensity_CT"] for row in flatten_volume_rows(rows)] == [-20001, -3, None]


def test_results_without_mean_intensities_keep_their_rows(predictor, tmp_path):
    save_scan(T1, tmp_path / "a/T1.nii")
    save_scan(T2, tmp_path / "a/T2.nii")
    assert not predict_files(predictor, tmp_path / "a", tmp_path / "out")
    for path in (tmp_path / "out/.wmcg").glob("*.json"):
        record = json.loads(path.read_text())
        for row in record["volumes"]:
            del row["mean_intensities"]
        path.write_text(json.dumps({key: record[key] for key in ("name", "digests", "volumes")}))

    assert not predict_files(predictor, shutil.copytree(tmp_path / "a", tmp_path / "b"), tmp_path / "out")
    has_mean = {row["case"]: bool(row["mean_intensity_MR_0001"]) for row in read_rows(tmp_path / "out/volumes.csv")}
    assert has_mean == {"a": False, "b": True}
    assert not predict_files(predictor, tmp_path / "a", tmp_path / "out")
    assert all(row["mean_intensity_MR_0001"] for row in read_rows(tmp_path / "out/volumes.csv"))
