"""DICOM SEG, RTSTRUCT and .seg.nrrd as label files: round trips, independent readers, and files of other tools."""

import shutil

import highdicom as hd
import nibabel as nib
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
import slicerio
from custom_sources import (
    BOXES,
    SHAPE,
    create_image,
    create_label_map,
    create_scan,
    outline_box,
    read_dataset_json,
    read_mask,
    read_structure,
    save_contours,
    save_series,
)
from hypothesis import given
from hypothesis import strategies as st
from pydicom.sr.codedict import codes
from scans import load_voxels, save_scan, truncate_file
from skimage.draw import polygon2mask

from wmcg_nnunet.errors import InputError
from wmcg_nnunet.images.contour_filling import fill_contours
from wmcg_nnunet.images.dicom.segmentation import save_dicom_seg
from wmcg_nnunet.images.dicom.structure_set import save_structure_set
from wmcg_nnunet.images.finding import find_scans
from wmcg_nnunet.images.slicer import save_slicer_segmentation

REGIONS = {"liver": [1, 3], "spleen": [2], "tumor": [3]}
UNEVEN_HEIGHTS = [0, 2, 4, 6, 12, 18, 24, 30]
TILTED_ORIENTATION = [1, 0, 0, 0, 0.984808, 0.173648]


def create_random_labels(shape):
    """Return blocks of 2 × 2 voxels, which form holes and islands. Some slices are empty."""
    blocks = np.random.default_rng(0).integers(0, 4, (shape[0] // 2 + 1, shape[1] // 2 + 1, shape[2]), np.uint8)
    voxels = blocks.repeat(2, 0).repeat(2, 1)[: shape[0], : shape[1]]
    voxels[:, :, [0, 2]] = 0
    return voxels


def read_itk_voxels(path):
    return sitk.GetArrayFromImage(sitk.DICOMOrient(sitk.ReadImage(path), "RAS")).T


@pytest.mark.parametrize("save", [save_dicom_seg, save_structure_set])
@pytest.mark.parametrize(
    ("orientation", "is_nifti"),
    [([1, 0, 0, 0, 1, 0], False), ([0, 1, 0, 0, 0, -1], True), ([0.8, 0.6, 0, -0.48, 0.64, 0.6], False)],
)
def test_dicom_labels_survive_a_round_trip(convert, source, tmp_path, save, orientation, is_nifti):
    series_directory = tmp_path / "series" if is_nifti else source / "a"
    for index, path in enumerate(save_series(series_directory, 0, ImageOrientationPatient=orientation)):
        data = pydicom.dcmread(path)
        data.ImagePositionPatient = (np.cross(orientation[:3], orientation[3:]) * 2.5 * index + 11).round(4).tolist()
        data.save_as(path)
    (case,) = find_scans(series_directory).cases
    (scan,) = case.read()
    if is_nifti:
        save_scan(scan, source / "a/ct.nii.gz", "SLA")
    mask = create_image(create_random_labels(scan.shape), scan.affine)
    save(source / "a/labels.dcm", mask, case.series, REGIONS | {"empty": [4]})
    result = convert(source)
    assert read_dataset_json(result)["labels"] == {"background": 0, "liver": [1, 3], "spleen": 2, "tumor": 3}
    assert np.array_equal(read_mask(result, "case_001"), load_voxels(mask))


@pytest.mark.parametrize("save", [save_dicom_seg, save_structure_set])
@pytest.mark.parametrize("tags", [{"heights": UNEVEN_HEIGHTS}, {"ImageOrientationPatient": TILTED_ORIENTATION}])
def test_dicom_labels_of_a_resampled_series_have_no_gaps(convert, source, save, tags):
    save_series(source / "a", 0, **tags)
    (case,) = find_scans(source).cases
    (scan,) = case.read()
    voxels = np.zeros(scan.shape, np.uint8)
    voxels[4:12, 6:12] = 1
    mask = create_image(voxels, scan.affine)
    save(source / "a/labels.dcm", mask, case.series, {"liver": [1]})
    actual = read_mask(convert(source), "case_001")
    # A tilted stack does not fill the outer slices of the orthogonal grid.
    inner_slices = np.s_[:, :, 2:-2] if "heights" not in tags else np.s_[:]
    assert np.array_equal(actual[inner_slices], load_voxels(mask)[inner_slices])


def test_a_slicer_file_survives_a_round_trip_and_slicerio_agrees(convert, source):
    save_scan(create_scan(0), source / "a/ct.nii.gz", "ILP")
    voxels = np.zeros(SHAPE, np.uint8)
    voxels[3:15, 2:12, 1:7] = create_random_labels((12, 10, 6))
    path = source / "a/Segmentation.seg.nrrd"
    save_slicer_segmentation(path, create_image(voxels).slicer[3:15, 2:12, 1:7], REGIONS)
    assert np.array_equal(read_mask(convert(source), "a"), voxels)
    segmentation = slicerio.read_segmentation(str(path))
    for segment in segmentation["segments"]:
        actual = segmentation["voxels"][segment["layer"]] == segment["labelValue"]
        assert np.array_equal(actual, np.isin(voxels[3:15, 2:12, 1:7], REGIONS[segment["name"]]))


@pytest.mark.parametrize("segmentation_type", ["BINARY", "FRACTIONAL", "LABELMAP"])
def test_each_type_of_dicom_seg_from_highdicom(convert, source, segmentation_type):
    empty_tags = dict.fromkeys(
        ["PatientBirthDate", "PatientSex", "AccessionNumber", "StudyID", "StudyDate", "StudyTime"]
    )
    paths = save_series(source, 0, PatientID="X1", PatientName="A^B", SliceThickness=9, **empty_tags)
    expected = create_label_map(liver=1, spleen=2)
    pixels = expected[::-1, ::-1].T
    if segmentation_type == "FRACTIONAL":
        pixels = np.stack([np.where(pixels == value, 0.6, 0.3) for value in (1, 2)], -1)
    descriptions = [
        hd.seg.SegmentDescription(number, name, codes.SCT.Organ, codes.SCT.Organ, "MANUAL")
        for number, name in enumerate(["liver", "spleen"], 1)
    ]
    sources = list(map(pydicom.dcmread, paths))
    arguments = "2.25.7", 2, "2.25.8", 1, "maker", "model", "1", "0"
    hd.seg.Segmentation(sources, pixels, segmentation_type, descriptions, *arguments).save_as(source / "seg.dcm")
    assert np.array_equal(read_mask(convert(source), "case_001"), expected)


@given(st.lists(st.tuples(st.integers(0, 60), st.integers(0, 60)), min_size=3, max_size=9), st.sampled_from([1, 4]))
def test_a_contour_is_filled_as_scikit_image_does(vertices, subdivision):
    polygon = np.array(vertices) / subdivision + 1
    first_index, pixels = fill_contours([polygon])
    actual = np.zeros((64, 64), bool)
    actual[tuple(map(slice, first_index, first_index + pixels.shape))] = pixels
    # scikit-image omits the pixels on which two edges coincide.
    centers = np.argwhere(actual != polygon2mask(actual.shape, polygon))[:, None]
    to_start, to_end = polygon - centers, np.roll(polygon, -1, 0) - centers
    is_collinear = to_start[..., 0] * to_end[..., 1] == to_start[..., 1] * to_end[..., 0]
    assert ((is_collinear & ((to_start * to_end).sum(-1) <= 0)).sum(1) >= 2).all()


def test_an_inner_contour_is_a_hole_and_an_unused_roi_can_lie_outside(convert, source):
    slices = save_series(source, 0)
    contours = {"liver": outline_box(BOXES["liver"]) + outline_box(BOXES["tumor"])}
    save_contours(source / "RS.dcm", slices[0], contours | {"couch": outline_box(np.s_[0:20, 16:30, 0:8])})
    with pytest.raises(InputError, match=r"couch in .* lies elsewhere"):
        convert(source)
    assert np.array_equal(read_mask(convert(source, drop="couch"), "case_001"), create_label_map(liver=1, tumor=0))


def test_a_truncated_structure_set_or_one_of_another_scan_is_refused(convert, source, tmp_path):
    contours = {"liver": outline_box(BOXES["liver"]), "spleen": outline_box(BOXES["spleen"])}
    path = save_contours(source / "a/RS.dcm", save_series(source / "a", 0)[0], contours)
    truncate_file(path, 0.7)
    save_series(source / "b", 1)
    save_contours(source / "b/RS.dcm", save_series(tmp_path / "other", 2)[0], contours)
    with pytest.raises(InputError, match=r"(?s)a/RS.dcm is truncated.*b/RS.dcm was drawn on another scan"):
        convert(source)


def test_real_dicom_segs_equal_the_label_maps_of_dcmqi(convert, source, real_data):
    directory = real_data / "segmentations/dcmqi"
    (source / "cases.csv").write_text(
        f"case,images,labels\na,{directory}/ct-3slice,{directory}/liver.dcm\n"
        f"b,{directory}/ct-3slice,{directory}/partial_overlaps.dcm"
    )
    assert np.array_equal(
        read_mask(convert(source / "cases.csv", keep="liver"), "a"), read_itk_voxels(directory / "liver_seg.nrrd")
    )
    layers = [read_itk_voxels(directory / f"partial_overlaps-{number}.nrrd") for number in (1, 2, 3)]
    expected = [layer == value for layer in layers for value in np.unique(layer)[1:]]
    actual = [
        read_mask(convert(source / "cases.csv", keep=name), "b")
        for name in ("green", "orange", "purple", "light blue", "dark blue")
    ]
    assert sorted(mask.astype(bool).tobytes() for mask in actual) == sorted(mask.tobytes() for mask in expected)


def test_a_real_structure_set_of_rt_utils(convert, source, real_data):
    shutil.copytree(real_data / "segmentations/rt-utils", source / "a")
    third_slice = pydicom.dcmread(source / "a/ct_2.dcm")  # a volume needs three
    third_slice.ImagePositionPatient[2] += 5
    third_slice.InstanceNumber = None
    third_slice.save_as(source / "ct_3.dcm")
    (source / "a").chmod(0o700)
    shutil.move(source / "ct_3.dcm", source / "a")
    actual = read_mask(convert(source), "case_001")[::-1, ::-1]
    expected = np.zeros_like(actual)
    for contour in pydicom.dcmread(source / "a/rt.dcm").ROIContourSequence[0].ContourSequence:
        points = (np.reshape(contour.ContourData, (-1, 3)) - (-125, -125, 60)) / (0.488281, 0.488281, 5)
        expected[:, :, round(points[0, 2])] ^= polygon2mask(expected.shape[:2], points[:, :2])
    assert 1000 < expected.sum() < 49**2  # a square with a hole
    assert np.array_equal(actual, expected)


def test_a_real_slicer_file_with_layers_equals_what_slicerio_reads(convert, source, real_data):
    for name in ("CTChest4.nrrd", "SegmentationOverlapping.seg.nrrd"):
        shutil.copyfile(real_data / "segmentations/slicerio" / name, source / name)
    result = convert(source, priority="overlapping sphere", regions=False)
    segmentation = slicerio.read_segmentation(str(source / "SegmentationOverlapping.seg.nrrd"))
    affine = np.diag([-1, -1, 1, 1]) @ segmentation["ijkToLPS"]
    masks = {
        segment["name"]: segmentation["voxels"][segment["layer"]] == segment["labelValue"]
        for segment in segmentation["segments"]
    }
    assert len(masks) == 8
    for name, mask in masks.items():
        visible = mask if name == "overlapping sphere" else mask & ~masks["overlapping sphere"]
        expected = load_voxels(nib.Nifti1Image(visible.astype(np.uint8), affine))
        assert np.array_equal(read_structure(result, "CTChest4", name), expected)
