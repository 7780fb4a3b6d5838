"""Real CTs. The abdominal ones are TotalSegmentator's test files (Wasserthal et al. 2023), model-labelled."""

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from scans import create_zip, load_voxels, save_scan

from wmcg_nnunet.datasets.btcv import convert_btcv
from wmcg_nnunet.datasets.pancreas import FLIP_AXES, choose_flip
from wmcg_nnunet.errors import InputError
from wmcg_nnunet.images.finding import find_scans
from wmcg_nnunet.images.units import ABDOMEN_FINGERPRINT, check_hounsfield

PANCREAS_ID = 7
# From TotalSegmentator's ids to BTCV's. This scan has no esophagus label.
BTCV_IDS = {1: 1, 2: 2, 3: 3, 4: 4, 5: 6, 6: 7, 52: 8, 63: 9, 64: 10, 7: 11, 8: 12, 9: 13}


@pytest.fixture
def abdomen(real_data):
    image = nib.load(real_data / "abdomen_ct/images/example_ct_sm.nii.gz")
    labels = nib.load(real_data / "abdomen_ct/labels/example_seg.nii.gz")
    return image, labels


def test_btcv_layout_of_a_real_ct(abdomen, tmp_path):
    image, labels = abdomen
    mask = sum(np.uint8(btcv_id) * (load_voxels(labels) == source_id) for source_id, btcv_id in BTCV_IDS.items())
    save_scan(image, tmp_path / "in/RawData/Training/img/img0001.nii.gz", "LAS")
    save_scan(nib.Nifti1Image(mask, labels.affine), tmp_path / "in/RawData/Training/label/label0001.nii.gz", "LPS")
    convert_btcv([create_zip(tmp_path / "in", tmp_path / "RawData.zip")], tmp_path / "out")
    assert np.array_equal(load_voxels(tmp_path / "out/imagesTr/BTCV_0001_0000.nii.gz"), load_voxels(image))
    assert np.array_equal(load_voxels(tmp_path / "out/labelsTr/BTCV_0001.nii.gz"), mask)


@pytest.mark.parametrize("flip", FLIP_AXES)
def test_flip_of_real_pancreas_is_detected(abdomen, flip):
    image, labels = map(load_voxels, abdomen)
    assert choose_flip(image, np.flip(labels == PANCREAS_ID, FLIP_AXES[flip]).astype(np.uint8)) == flip


def test_dicom_without_suffixes_whose_thickness_is_not_its_spacing(real_data):
    directory = real_data / "abdomen_ct/images/example_ct_dicom"
    (case,) = find_scans(directory).cases
    (scan,) = case.read()
    assert scan.shape[2] == 20
    assert scan.header.get_zooms()[2] == pytest.approx(2)
    expected = sitk.DICOMOrient(sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(directory))), "RAS")
    assert np.array_equal(load_voxels(scan), sitk.GetArrayFromImage(expected).T)


def test_hounsfield_check_accepts_real_cts_and_rejects_rescaled_ones(real_data):
    for path in real_data.glob("*_ct/images/*.nii.gz"):
        scan = nib.load(path)
        check_hounsfield(scan, ABDOMEN_FINGERPRINT)
        for rescaled in (
            load_voxels(scan) + 1024,
            load_voxels(scan).clip(-160, 240) * 0.6 + 96,
            load_voxels(scan) / 1000,
        ):
            with pytest.raises(InputError, match="Hounsfield"):
                check_hounsfield(nib.Nifti1Image(rescaled.astype(np.float32), scan.affine), ABDOMEN_FINGERPRINT)
