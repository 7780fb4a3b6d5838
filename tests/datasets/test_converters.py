import json
import shutil

import nibabel as nib
import numpy as np
import pytest
from commands import run_entry_point
from scans import add_hidden_files, create_zip, load_voxels, save_dicom, save_scan, truncate_file
from workspace import Workspace

from wmcg_nnunet.datasets.btcv import convert_btcv
from wmcg_nnunet.datasets.pancreas import convert_pancreas
from wmcg_nnunet.datasets.phantoms import make_phantom
from wmcg_nnunet.errors import InputError
from wmcg_nnunet.images.geometry import reorient_image


def make_case(case_id):
    return make_phantom(case_id, (40, 36, 20), (3.0, 3.0, 5.0))


def write_btcv_download(directory, case_ids=(1, 2), test_directory_name="Testing"):
    for case_id in case_ids:
        image, labels = make_case(case_id)
        save_scan(image, directory / f"Training/img/img{case_id:04}.nii.gz", "LAS")
        save_scan(labels, directory / f"Training/label/label{case_id:04}.nii.gz", "LAS")
    save_scan(make_case(61)[0], directory / f"{test_directory_name}/img/img0061.nii.gz")
    return directory


def write_pancreas_download(directory, case_ids=(1, 63), flip=()):
    """As in the real download, the label headers have the wrong geometry, and case 25 has no scan."""
    for case_id in (*case_ids, 25):
        image, labels = make_case(case_id)
        if case_id != 25:
            save_dicom(
                image, directory / f"manifest-1/Pancreas-CT/PANCREAS_{case_id:04}/11-24-2015-study/Pancreas-1", "LPI"
            )
        mask = np.flip(np.asarray(reorient_image(labels, "LPI").dataobj) == 3, flip).astype(np.int16)
        save_scan(
            nib.Nifti1Image(mask, np.eye(4)),
            directory / f"labels/TCIA_pancreas_labels/TCIA_pancreas_labels/label{case_id:04}.nii.gz",
        )
    return directory


def assert_cases_match(dataset, prefix, case_ids, only_label=None):
    for case_id in case_ids:
        image, labels = make_case(case_id)
        actual = nib.load(dataset / f"imagesTr/{prefix}_{case_id:04}_0000.nii.gz")
        assert np.array_equal(load_voxels(actual), load_voxels(image))
        assert np.allclose(actual.affine, image.affine)
        expected = load_voxels(labels) if only_label is None else load_voxels(labels) == only_label
        assert np.array_equal(load_voxels(dataset / f"labelsTr/{prefix}_{case_id:04}.nii.gz"), expected)
        assert (dataset / f"overlays/{prefix}_{case_id:04}.png").stat().st_size > 5000


def test_btcv_zip_passes_nnunet_integrity_check(tmp_path):
    download = write_btcv_download(tmp_path / "download/RawData").parent
    add_hidden_files(download)
    workspace = Workspace(tmp_path / "my study")
    archive = create_zip(download, tmp_path / "Raw Data.ZIP")
    assert "2 training and 1 test" in workspace.run("wmcg", "convert", "btcv", archive)
    dataset = workspace.raw.with_name("Dataset017_BTCV")
    assert_cases_match(dataset, "BTCV", (1, 2))
    description = json.loads((dataset / "dataset.json").read_text())
    assert description["channel_names"] == {"0": "CT"}
    assert description["labels"]["left adrenal gland"] == 13
    assert "WithReorient" in workspace.run(
        "nnUNetv2_extract_fingerprint", "-d", 17, "--verify_dataset_integrity", "-np", 1
    )
    assert "not overwritten" in workspace.run("wmcg", "convert", "btcv", archive, status=1)
    assert [path.name for path in dataset.parent.iterdir()] == [dataset.name]


def test_btcv_accepts_any_nesting_letter_case_orientation_and_dtype(tmp_path):
    raw_directory = write_btcv_download(tmp_path / "in/Abdomen/RawData", (2,), test_directory_name="Test")
    image, labels = make_case(1)
    save_scan(image, raw_directory / "Training/img/a.nii", "PIR", np.float64).rename(
        raw_directory / "Training/img/IMG0001.NII"
    )
    rounded = nib.Nifti1Image(np.asarray(labels.dataobj), labels.affine + 1e-4 * np.eye(4, k=3))
    save_scan(rounded, raw_directory / "Training/label/a.nii.gz", "LPS", np.float32).rename(
        raw_directory / "Training/label/Label0001.NII.GZ"
    )
    save_scan(image, tmp_path / "in/Abdomen/RegData/Training-Training/img/0002/img0001.nii.gz")
    add_hidden_files(tmp_path / "in")
    convert_btcv([tmp_path / "in"], tmp_path / "out")
    assert_cases_match(tmp_path / "out", "BTCV", (1, 2))


def shift_labels(raw_directory):
    labels = make_case(2)[1]
    save_scan(
        nib.Nifti1Image(np.asarray(labels.dataobj), labels.affine + 4 * np.eye(4, k=3)),
        raw_directory / "Training/label/label0002.nii.gz",
    )


def remove_rescale_intercept(raw_directory):
    image = make_case(2)[0]
    save_scan(nib.Nifti1Image(load_voxels(image) + 1024, image.affine), raw_directory / "Training/img/img0002.nii.gz")


def add_out_of_range_labels(raw_directory):
    labels = make_case(2)[1]
    save_scan(
        nib.Nifti1Image(np.asarray(labels.dataobj) * 7, labels.affine),
        raw_directory / "Training/label/label0002.nii.gz",
    )


@pytest.mark.parametrize(
    ("inject_fault", "message"),
    [
        (lambda root: (root / "Training/label/label0002.nii.gz").unlink(), "no label for the training images 0002"),
        (lambda root: (root / "Training/img/img0002.nii.gz").unlink(), "no image for the labels 0002"),
        (lambda root: truncate_file(root / "Training/img/img0002.nii.gz"), "img0002.nii.gz is truncated"),
        (lambda root: truncate_file(root / "Training/label/label0001.nii.gz", 0), "label0001.nii.gz is truncated"),
        (lambda root: (root / "Training/label").rename(root / "label_btcv_multiorgan"), "Zenodo"),
        (lambda root: shutil.copytree(root / "Training", root / "Copy"), "twice"),
        (lambda root: shutil.rmtree(root / "Training"), "contains no img0001"),
        (shift_labels, "BTCV_0002: The geometry .* 4.0 mm apart"),
        (add_out_of_range_labels, "Zenodo"),
        (remove_rescale_intercept, "BTCV_0002: .* Hounsfield"),
    ],
)
def test_invalid_btcv_download_writes_nothing(tmp_path, inject_fault, message):
    inject_fault(write_btcv_download(tmp_path / "RawData"))
    with pytest.raises(InputError, match=message):
        convert_btcv([tmp_path / "RawData"], tmp_path / "raw/Dataset017_BTCV")
    assert not list((tmp_path / "raw").iterdir())


def test_error_names_truncated_zip(tmp_path):
    archive = create_zip(write_btcv_download(tmp_path / "RawData"), tmp_path / "RawData.zip")
    truncate_file(archive)
    output = run_entry_point("wmcg", "convert", "btcv", archive, environment=Workspace(tmp_path).environment, status=1)
    assert "RawData.zip is truncated" in output
    assert "Traceback" not in output


@pytest.mark.parametrize("flip", [(), (1,), (1, 2)])
def test_pancreas_pairs_by_id_and_detects_flips(tmp_path, flip):
    download = write_pancreas_download(tmp_path / "in", flip=flip)
    add_hidden_files(download)
    workspace = Workspace(tmp_path)
    labels = create_zip(download / "labels", tmp_path / "labels.zip")
    output = workspace.run("wmcg", "convert", "pancreas", download / "manifest-1", labels)
    dataset = workspace.raw.with_name("Dataset082_Pancreas")
    assert_cases_match(dataset, "PANCREAS", (1, 63), only_label=3)
    assert ("flipped" in output) == bool(flip)
    assert "0025 have no scan" in output
    assert len(json.loads((dataset / "label_flips.json").read_text())) == (2 if flip else 0)
    assert json.loads((dataset / "splits_final.json").read_text()) == [
        {"train": ["PANCREAS_0001"], "val": ["PANCREAS_0063"]}
    ]


def test_pancreas_as_nifti(tmp_path):
    image, labels = make_case(4)
    save_scan(image, tmp_path / "in/PANCREAS_0004.nii.gz", "LPS")
    save_scan(
        nib.Nifti1Image(np.uint8(np.asarray(labels.dataobj) == 3), labels.affine),
        tmp_path / "in/label0004.nii.gz",
        "ASL",
    )
    convert_pancreas([tmp_path / "in"], tmp_path / "out")
    assert_cases_match(tmp_path / "out", "PANCREAS", (4,), only_label=3)


def find_slice_file(download, index):
    return next(download.rglob(f"PANCREAS_0001/*/*/1-{index * 37:04}.dcm"))


def move_label_into_air(download):
    mask = np.zeros((40, 36, 20), np.uint8)
    mask[:2, :2] = 1
    save_scan(nib.Nifti1Image(mask, np.eye(4)), next(download.rglob("label0001.nii.gz")))


@pytest.mark.parametrize(
    ("inject_fault", "message"),
    [
        (lambda download: next(download.rglob("label0001.nii.gz")).unlink(), "no label for the scans 0001"),
        (lambda download: find_slice_file(download, 7).unlink(), "some are missing"),
        (lambda download: find_slice_file(download, 0).unlink(), "geometry differs"),
        (lambda download: truncate_file(find_slice_file(download, 0), 0.1), "truncated"),
        (lambda download: truncate_file(find_slice_file(download, 7), 0.8), "truncated"),
        (move_label_into_air, "outlines no soft-tissue organ"),
    ],
)
def test_invalid_pancreas_download_writes_nothing(tmp_path, inject_fault, message):
    inject_fault(write_pancreas_download(tmp_path / "in", (1,)))
    with pytest.raises(InputError, match=message):
        convert_pancreas([tmp_path / "in"], tmp_path / "raw/out")
    assert not list((tmp_path / "raw").iterdir())
