"""Segments and their codes in Slicer, DICOM SEG and RTSTRUCT files, read with SimpleITK and pydicom."""

import nibabel as nib
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scans import rasterize_structure_set, save_dicom_with_frame_of_reference

from wmcg_nnunet.images.dicom.segmentation import save_dicom_seg
from wmcg_nnunet.images.dicom.structure_set import save_structure_set
from wmcg_nnunet.images.finding import find_scans
from wmcg_nnunet.images.segments import describe_labels
from wmcg_nnunet.images.slicer import save_slicer_segmentation

SHAPE = (8, 6, 4)
AFFINE = np.diag([-1.0, -2.0, 3.0, 1.0])
# SNOMED CT codes
LEFT = "7771000"
RIGHT = "24028007"
KIDNEY = "64033007"
LIVER = "10200004"
NEOPLASM = "108369006"
ANATOMY = "91723000"
ABNORMAL = "49755003"
TISSUE = "85756007"


@pytest.fixture(scope="module")
def series(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ct")
    save_dicom_with_frame_of_reference(nib.Nifti1Image(np.zeros(SHAPE, np.int16), AFFINE), directory)
    return find_scans(directory).cases[0].series


def read_slicer_segments(path):
    image = sitk.ReadImage(path)
    assert image.GetSize() == SHAPE
    assert image.GetSpacing() == (1, 2, 3)
    layers = sitk.GetArrayFromImage(image).reshape(*SHAPE[::-1], -1).T
    prefixes = [key.removesuffix("Name") for key in image.GetMetaDataKeys() if key.endswith("_Name")]
    fields = [[image.GetMetaData(prefix + key) for key in ("Name", "Layer", "LabelValue")] for prefix in prefixes]
    return {name: layers[int(layer)] == int(value) for name, layer, value in fields}


def read_dicom_segments(path):
    seg = pydicom.dcmread(path)
    names = {segment.SegmentNumber: segment.SegmentLabel for segment in seg.SegmentSequence}
    segments = {name: np.zeros(SHAPE, bool) for name in names.values()}
    for frame, pixels in zip(seg.PerFrameFunctionalGroupsSequence, seg.pixel_array, strict=True):
        groups = frame if "SegmentIdentificationSequence" in frame else seg.SharedFunctionalGroupsSequence[0]
        name = names[groups.SegmentIdentificationSequence[0].ReferencedSegmentNumber]
        segments[name][:, :, round(frame.PlanePositionSequence[0].ImagePositionPatient[2] / 3)] = pixels.T
    return segments


def read_rois(path, series):
    sources = sorted(map(pydicom.dcmread, series.directory.iterdir()), key=lambda data: data.InstanceNumber)
    return {name: counts.T for name, counts in rasterize_structure_set(path, sources).items()}


@settings(max_examples=12)
@given(st.lists(st.sets(st.integers(1, 4), min_size=1).map(sorted), min_size=1, max_size=4))
@example([[1, 2, 3], [2, 3], [3]])
@example([[1, 2], [3, 4]])
def test_each_segment_covers_all_labels_of_its_region(series, tmp_path_factory, regions):
    label_groups = {f"region {index}": labels for index, labels in enumerate(regions)}
    labels = np.random.default_rng(0).choice(sorted({0}.union(*regions)), SHAPE).astype(np.uint8)
    mask = nib.Nifti1Image(labels, AFFINE)
    directory = tmp_path_factory.mktemp("segments")
    save_slicer_segmentation(directory / "a.seg.nrrd", mask, label_groups)
    save_dicom_seg(directory / "a.seg.dcm", mask, series, label_groups)
    save_structure_set(directory / "a.rtstruct.dcm", mask, series, label_groups)
    expected = {name: np.isin(labels, values) for name, values in label_groups.items()}
    np.testing.assert_equal(read_slicer_segments(directory / "a.seg.nrrd"), expected)
    np.testing.assert_equal(read_dicom_segments(directory / "a.seg.dcm"), expected)
    np.testing.assert_equal(read_rois(directory / "a.rtstruct.dcm", series), expected)


@pytest.mark.parametrize(
    ("label_groups", "expected"),
    [
        ({"liver": [2], "spleen": [1]}, ["spleen", "liver"]),
        ({"whole": [1, 2, 3], "core": [2, 3], "rim": [3]}, ["whole without core", "core without rim", "rim"]),
        ({"a": [1, 2], "b": [2, 3]}, ["a without b", "a and b", "b without a"]),
    ],
)
def test_a_label_is_not_named_as_a_larger_region(label_groups, expected):
    assert describe_labels(label_groups) == dict(enumerate(expected, 1))


def test_segments_have_standard_codes_and_laterality(series, tmp_path):
    expected = {
        "kidney_left": [ANATOMY, KIDNEY, LEFT],
        "Right Kidney": [ANATOMY, KIDNEY, RIGHT],
        "Kidney_L": [ANATOMY, KIDNEY, LEFT],
        "LeftAdrenal": [ANATOMY, "23451007", LEFT],
        "urinary_bladder": [ANATOMY, "89837001"],
        "gall bladder": [ANATOMY, "28231008"],
        "lung_upper_lobe_right": [ANATOMY, "45653009", RIGHT],
        "left ventricle": [ANATOMY, "87878005"],
        "whole tumour": [ABNORMAL, NEOPLASM],
        "liver_tumor": [LIVER, ABNORMAL, NEOPLASM],
        "kidney_cyst_left": [KIDNEY, LEFT, ABNORMAL, "367643001"],
        "kidney and masses": [ANATOMY, KIDNEY],
        "liver without tumor": [ANATOMY, LIVER],
        "anterior": [TISSUE, TISSUE],
        "unlisted_right": [TISSUE, TISSUE, RIGHT],
    }
    label_groups = {name: [label] for label, name in enumerate(expected, 1)}
    save_dicom_seg(tmp_path / "a.dcm", nib.Nifti1Image(np.ones(SHAPE, np.uint8), AFFINE), series, label_groups)
    actual = {}
    for segment in pydicom.dcmread(tmp_path / "a.dcm").SegmentSequence:
        del segment.SegmentationAlgorithmIdentificationSequence
        actual[segment.SegmentLabel] = [item.value for item in segment.iterall() if item.keyword == "CodeValue"]
    assert actual == expected
