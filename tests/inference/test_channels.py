"""A case's channels must match the model's, and an ensemble's models must have the same channels."""

import nibabel as nib
import numpy as np
import pytest
from scans import create_zip, load_voxels, save_dicom, save_scan
from untrained import write_untrained_model

from wmcg_nnunet import Predictor, predict_files
from wmcg_nnunet.datasets.phantoms import make_phantom
from wmcg_nnunet.errors import InputError
from wmcg_nnunet.images.finding import find_scans

FIRST_SCAN, SECOND_SCAN = (make_phantom(seed, (20, 18, 8), (4.0, 4.0, 13.0))[0] for seed in (1, 2))
EMPTY_SCAN = nib.Nifti1Image(np.zeros(FIRST_SCAN.shape, np.int16), FIRST_SCAN.affine)
LABELS = {"a": 1, "b": 2}


@pytest.fixture(scope="module")
def model(planned, tmp_path_factory):
    return write_untrained_model(planned, tmp_path_factory.mktemp("model"), LABELS, ["T1", "T2"])


@pytest.fixture(scope="module")
def predictor(model):
    return Predictor(model, "cpu")


def save_channels(directory, names):
    return [
        save_scan(image, directory / name)
        for name, image in zip(names, [FIRST_SCAN, SECOND_SCAN, FIRST_SCAN], strict=False)
    ]


@pytest.mark.parametrize(
    "names",
    [
        ["scan_0001.nii.gz", "scan_0002.nii.gz"],
        ["scan_0000.nii", "scan_0000.nii.gz"],
        ["visit_2023.nii.gz", "visit_2024.nii.gz"],
        ["scan.nii.gz", "scan_0001.nii.gz"],
        ["scan_0001.nii.gz"],
        ["scan_0000.nii.gz", "scan_0001.nii.gz", "scan_0001.nii"],
        ["a/b_0000.nii.gz", "a_b_0001.nii.gz"],
    ],
)
def test_files_that_are_not_the_channels_are_refused_by_name(predictor, tmp_path, names):
    save_channels(tmp_path / "in", names)
    (reason,) = predict_files(predictor, tmp_path / "in", tmp_path / "out").values()
    assert all(name in reason for name in names)
    assert not list((tmp_path / "out").glob("[!.]*"))
    with pytest.raises(InputError, match="channels"):
        predictor(tmp_path / "in")


def test_channels_are_ordered_by_number_in_any_letter_case(predictor, tmp_path):
    paths = save_channels(tmp_path / "in", ["scan_0000.nii.gz", "Scan_0001.nii"])
    expected = load_voxels(predictor(FIRST_SCAN, SECOND_SCAN))
    assert not np.array_equal(expected, load_voxels(predictor(SECOND_SCAN, FIRST_SCAN)))
    assert not predict_files(predictor, create_zip(tmp_path / "in", tmp_path / "in.zip"), tmp_path / "out")
    visits = save_channels(tmp_path, ["visit_2023.nii", "visit_2024.nii"])
    for mask in (tmp_path / "out/scan.nii.gz", predictor(tmp_path / "in"), predictor(*paths), predictor(*visits)):
        assert np.array_equal(load_voxels(mask), expected)


@pytest.mark.parametrize("numbers", [(1, 0), (1, 2), (0, 0)])
@pytest.mark.parametrize("load", [str, nib.load])
def test_arguments_whose_names_contradict_their_order_are_refused(predictor, tmp_path, numbers, load):
    paths = save_channels(tmp_path, [f"scan_{number:04}.nii" for number in numbers])
    with pytest.raises(InputError, match="in that order"):
        predictor(*map(load, paths))


def test_empty_and_repeated_channels_are_refused(model, predictor, planned, tmp_path):
    with pytest.raises(InputError, match=r"0001 \(T2\) is empty"):
        Predictor(model, "cpu", check_units=False)(FIRST_SCAN, EMPTY_SCAN)
    with pytest.raises(InputError, match="the same image"):
        predictor(FIRST_SCAN, FIRST_SCAN)
    with pytest.raises(InputError, match="takes 2 channels"):
        predictor(FIRST_SCAN)
    with_prior = write_untrained_model(planned, tmp_path, LABELS, ["CT", "noNorm"])
    assert Predictor(with_prior, "cpu")(FIRST_SCAN, EMPTY_SCAN).shape == FIRST_SCAN.shape


def test_a_ct_is_checked_and_read_from_dicom_in_any_channel(planned, tmp_path):
    predictor = Predictor(write_untrained_model(planned, tmp_path / "model", LABELS, ["PET", "CT"]), "cpu")
    uptake = nib.Nifti1Image(np.abs(load_voxels(SECOND_SCAN)) / 1000, SECOND_SCAN.affine)
    save_dicom(FIRST_SCAN, tmp_path / "ct")
    assert np.array_equal(load_voxels(predictor(uptake, tmp_path / "ct")), load_voxels(predictor(uptake, FIRST_SCAN)))
    with pytest.raises(InputError, match="Channel 0001 is not in the Hounsfield"):
        predictor(FIRST_SCAN, uptake)


def test_extra_channels_are_distinguished_from_a_numbered_cohort(tmp_path):
    save_channels(tmp_path, ["scan_0000.nii", "scan_0001.nii"])
    save_channels(tmp_path, ["visit_2023.nii", "visit_2024.nii"])
    save_scan(FIRST_SCAN, tmp_path / "patient_0000.nii")
    save_scan(FIRST_SCAN.slicer[2:], tmp_path / "patient_0001.nii")
    refused = {case.name: bool(case.problem) for case in find_scans(tmp_path, channels=1).cases}
    assert refused == {"scan": True} | dict.fromkeys(["visit_2023", "visit_2024", "patient", "patient_0001"], False)


def test_an_ensemble_needs_the_same_inputs_and_outputs(model, planned, tmp_path):
    swapped = write_untrained_model(planned, tmp_path / "swapped", LABELS, ["T2", "T1"])
    with pytest.raises(InputError, match=r"takes T1, T2 and .* takes T2, T1"):
        Predictor([model, swapped], "cpu")
    lowercase = write_untrained_model(planned, tmp_path / "lowercase", LABELS, ["t1", "t2"])
    assert Predictor([model, lowercase], "cpu")(FIRST_SCAN, SECOND_SCAN).shape == FIRST_SCAN.shape
    regions = {"a": [1, 2], "b": [3, 4]}
    models = [
        write_untrained_model(planned, tmp_path / "forward", regions, regions_class_order=[1, 3]),
        write_untrained_model(
            planned, tmp_path / "reverse", dict(reversed(regions.items())), regions_class_order=[3, 1]
        ),
    ]
    with pytest.raises(InputError, match="order of their regions"):
        Predictor(models, "cpu")
