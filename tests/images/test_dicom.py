"""DICOM series as scanners and archives write them. Intensities are linear in position, so any grid can be checked."""

import os
import shutil
import subprocess
import sys

import imagecodecs
import nibabel as nib
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from hypothesis import given, settings
from hypothesis import strategies as st
from pydicom import Dataset, FileMetaDataset, uid
from pydicom.encaps import encapsulate
from scans import rasterize_structure_set, truncate_file
from scipy.spatial.transform import Rotation

from wmcg_nnunet.errors import InputError
from wmcg_nnunet.images.dicom.segmentation import save_dicom_seg
from wmcg_nnunet.images.dicom.structure_set import save_structure_set
from wmcg_nnunet.images.finding import find_scans
from wmcg_nnunet.images.geometry import compute_shear, copy_geometry

GRADIENT = np.array([2.0, -3.0, 5.0])
COLUMNS = 14
ROWS = 12
EVEN_HEIGHTS = np.arange(8) * 3.0 - 9


def create_dataset(**tags):
    data = Dataset()
    for keyword, value in tags.items():
        setattr(data, keyword, value)
    return data


def compute_gradient_slice(origin, directions, spacing):
    """Return the intensities of one slice as (rows, columns)."""
    row, column = np.indices((ROWS, COLUMNS))
    return (
        origin + column[..., None] * spacing * directions[0] + row[..., None] * 1.5 * spacing * directions[1]
    ) @ GRADIENT


def create_series(heights=EVEN_HEIGHTS, tilt=0, spacings=None, offset=0, **tags):
    """Return the slices of a CT series, each with a different rescale slope and intercept."""
    directions = Rotation.from_euler("x", tilt, degrees=True).apply(np.eye(3)[:2])
    series_uid = uid.generate_uid()
    slices = []
    for index, height in enumerate(heights):
        spacing = spacings[index] if spacings else 2.0
        origin = np.array([0, 0, height]) - spacing * (
            (COLUMNS - 1) / 2 * directions[0] + 0.75 * (ROWS - 1) * directions[1]
        )
        slope = 0.25 / (1 + index % 2)
        intercept = -1024 - 8 * index
        data = create_dataset(
            SOPClassUID=uid.CTImageStorage,
            SOPInstanceUID=uid.generate_uid(),
            Modality="CT",
            StudyInstanceUID="2.25.1",
            FrameOfReferenceUID="2.25.2",
            SeriesInstanceUID=series_uid,
            SeriesNumber=2,
            InstanceNumber=index + 1,
            ImagePositionPatient=origin.round(4).tolist(),
            ImageOrientationPatient=directions.round(6).ravel().tolist(),
            PixelSpacing=[1.5 * spacing, spacing],
            SliceThickness=9,
            RescaleSlope=slope,
            RescaleIntercept=intercept,
        )
        data.file_meta = FileMetaDataset()
        stored = np.rint((compute_gradient_slice(origin, directions, spacing) + offset - intercept) / slope).astype(
            np.uint16
        )
        data.set_pixel_data(stored, "MONOCHROME2", 16, generate_instance_uid=False)
        data.update(create_dataset(**tags))
        slices.append(data)
    return slices


def save_slices(slices, directory, prefix="IM"):
    directory.mkdir(parents=True, exist_ok=True)
    for number, data in enumerate(slices):
        data.save_as(directory / f"{prefix}{number * 7 % 101}", enforce_file_format=True)
    return directory


def read_single_scan(directory):
    (case,) = find_scans(directory, modality="CT").cases
    return case.read()[0]


def assert_matches_gradient(scan, offset=0, radius=np.inf):
    positions = nib.affines.apply_affine(scan.affine, np.moveaxis(np.indices(scan.shape), 0, -1)) * (-1, -1, 1)
    inside = np.linalg.norm(positions, axis=-1) < radius
    assert inside.sum() > 20
    assert compute_shear(scan.affine) < 1e-3
    np.testing.assert_allclose(np.asarray(scan.dataobj)[inside], (positions @ GRADIENT + offset)[inside], atol=0.3)


@settings(max_examples=15)
@given(st.sampled_from([0, 12, -25]), st.sampled_from([2.0, 2.7, 3.0, 6.0]), st.sampled_from([2.0, 1.6]))
def test_tilt_and_changes_of_spacing_are_resampled_by_position(tmp_path_factory, tilt, later_gap, later_spacing):
    heights = np.cumsum([-12] + [3] * 4 + [later_gap] * 6)
    directory = save_slices(
        create_series(heights, tilt, [2.0] * 5 + [later_spacing] * 6), tmp_path_factory.mktemp("ct")
    )
    scan = read_single_scan(directory)
    assert_matches_gradient(scan, radius=7)
    assert np.allclose(np.abs(scan.affine[:3, :3]), np.diag(scan.header.get_zooms()), atol=1e-4)


def convert_to_enhanced(slices):
    shared = create_dataset(
        PlaneOrientationSequence=[create_dataset(ImageOrientationPatient=slices[0].ImageOrientationPatient)]
    )
    shared.PixelMeasuresSequence = [create_dataset(PixelSpacing=slices[0].PixelSpacing, SliceThickness=3)]
    frames = [
        create_dataset(
            PlanePositionSequence=[create_dataset(ImagePositionPatient=data.pop("ImagePositionPatient").value)],
            PixelValueTransformationSequence=[
                create_dataset(RescaleSlope=data.RescaleSlope, RescaleIntercept=data.RescaleIntercept)
            ],
        )
        for data in slices
    ]
    multiframe = slices[0]
    multiframe.set_pixel_data(np.stack([data.pixel_array for data in slices]), "MONOCHROME2", 16)
    multiframe.SOPClassUID = uid.EnhancedCTImageStorage
    multiframe.SharedFunctionalGroupsSequence = [shared]
    multiframe.PerFrameFunctionalGroupsSequence = frames
    return [multiframe]


def flatten_groups(slices):
    """Return one multi-frame file whose tags are directly in its per-frame and shared items."""
    (data,) = convert_to_enhanced(slices)
    for item in (*data.PerFrameFunctionalGroupsSequence, *data.SharedFunctionalGroupsSequence):
        for group in list(item):
            item.update(item.pop(group.tag).value[0])
    del data.ImageOrientationPatient, data.PixelSpacing
    return [data]


def create_encoder(syntax, encode):
    def encode_slices(slices):
        for data in slices:
            data.PixelData = encapsulate([bytes(encode(data.pixel_array))])
            data["PixelData"].is_undefined_length = True
            data.file_meta.TransferSyntaxUID = syntax
        return slices

    return encode_slices


@pytest.mark.parametrize(
    "transform",
    [
        lambda slices: slices[::-1] + slices[2:4],
        lambda slices: convert_to_enhanced(slices[::-1]),
        flatten_groups,
        lambda slices: [
            data.update(create_dataset(AcquisitionNumber=data.InstanceNumber // 4)) or data for data in slices
        ],
        lambda slices: [
            data.update(create_dataset(InstanceNumber=None, SeriesInstanceUID="")) or data for data in slices
        ],
        create_encoder(
            uid.JPEGLosslessSV1, lambda pixels: imagecodecs.jpeg8_encode(pixels, lossless=True, bitspersample=16)
        ),
        create_encoder(uid.JPEGLSLossless, imagecodecs.jpegls_encode),
        create_encoder(uid.JPEG2000Lossless, lambda pixels: imagecodecs.jpeg2k_encode(pixels, codecformat="j2k")),
    ],
)
def test_every_storage_form_gives_the_same_volume(tmp_path, transform):
    scan = read_single_scan(save_slices(transform(create_series()), tmp_path))
    assert scan.shape == (COLUMNS, ROWS, len(EVEN_HEIGHTS))
    assert_matches_gradient(scan)


def test_files_without_a_preamble_in_several_directories_form_one_volume(tmp_path):
    for number, data in enumerate(create_series()):
        del data.file_meta
        (tmp_path / str(number // 3)).mkdir(exist_ok=True)
        data.save_as(tmp_path / f"{number // 3}/{number}", implicit_vr=True, little_endian=True)
    assert read_single_scan(tmp_path).shape[2] == len(EVEN_HEIGHTS)
    assert_matches_gradient(read_single_scan(tmp_path))


def test_non_scan_series_are_skipped_with_a_reason(tmp_path):
    scan = create_series()
    color_slices = create_series()
    report = create_series([0], SOPClassUID=uid.SecondaryCaptureImageStorage)
    for data in color_slices:
        data.set_pixel_data(np.zeros((ROWS, COLUMNS, 3), np.uint8), "RGB", 8)
    del report[0].ImagePositionPatient
    index = create_dataset(FileSetID="", DirectoryRecordSequence=[])
    index.file_meta = FileMetaDataset(create_dataset(MediaStorageSOPClassUID=uid.MediaStorageDirectoryStorage))
    index.file_meta.MediaStorageSOPInstanceUID = "2.25.3"
    index.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    non_scans = {
        "a scout": create_series(
            [0], 90, ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"], SeriesInstanceUID=scan[0].SeriesInstanceUID
        ),
        "a projection": create_series(ImageType=["DERIVED", "SECONDARY", "MIP"]),
        "modality PT": create_series(Modality="PT"),
        "modality RTDOSE": create_series(Modality="RTDOSE"),
        "a color image": color_slices,
        "dose report": report,
        "an index file": [index],
        "too few": create_series([0, 3]),
    }
    for number, slices in enumerate([scan, *non_scans.values()]):
        save_slices(slices, tmp_path, f"{number}-")
    skipped = find_scans(tmp_path, modality="CT").skipped
    assert len(skipped) == len(non_scans)
    assert all(reason in "\n".join(skipped) for reason in non_scans)
    assert_matches_gradient(read_single_scan(tmp_path))


def test_acquisitions_are_split_and_a_file_selects_its_series(tmp_path):
    first = create_series(AcquisitionNumber=1)
    second = create_series(
        EVEN_HEIGHTS + 1, offset=40, AcquisitionNumber=2, SeriesInstanceUID=first[0].SeriesInstanceUID
    )
    directory = save_slices(first + second, tmp_path / "study")
    save_slices(create_series(offset=80, SeriesNumber=5), directory, "other")
    cases = {case.name: case for case in find_scans(directory).cases}
    names = ["study_series2_acquisition1", "study_series2_acquisition2", "study_series5"]
    assert sorted(cases) == names
    assert [case.name for case in find_scans(directory / "other0").cases] == names[2:]
    for name, offset in zip(names, (0, 40, 80), strict=True):
        assert_matches_gradient(cases[name].read()[0], offset)


@pytest.mark.parametrize("missing", [[1], [4], [3, 4], [3, 5], [2, 4, 6]])
def test_missing_slices_are_refused(tmp_path, missing):
    slices = create_series(np.arange(12) * 3.0)
    with pytest.raises(InputError, match="some are missing"):
        read_single_scan(save_slices([data for index, data in enumerate(slices) if index not in missing], tmp_path))


def set_instance_numbers(slices, numbers):
    for data, number in zip(slices, numbers, strict=True):
        data.InstanceNumber = int(number)
    return slices


@settings(max_examples=20)
@given(
    st.lists(st.sampled_from([1.0, 2.0, 3.0, 4.5, 6.0]), min_size=7, max_size=7),
    st.sampled_from([range(1, 9), range(8, 0, -1), range(10, 90, 10), [1, 5, 2, 6, 3, 7, 4, 8], None]),
)
def test_uneven_gaps_with_consecutive_numbers_are_resampled(tmp_path_factory, gaps, numbers):
    slices = create_series(np.cumsum([-sum(gaps) / 2, *gaps]))
    stored = convert_to_enhanced(slices) if numbers is None else set_instance_numbers(slices, numbers)
    assert_matches_gradient(read_single_scan(save_slices(stored, tmp_path_factory.mktemp("ct"))))


@pytest.mark.parametrize(
    ("heights", "numbers", "message"),
    [
        ([0, 3, 6, 9, 15, 21, 27, 33], [1, 2, 3, 4, 6, 7, 8, 9], "some are missing"),
        ([0, 3, 6, 9, 15, 18, 21, 24], [1] * 8, "some are missing"),
        ([0, 3, 6, 9, 109, 112, 115, 118], range(1, 9), "too wide to interpolate"),
    ],
)
def test_gaps_that_the_numbers_do_not_justify_are_refused(tmp_path, heights, numbers, message):
    with pytest.raises(InputError, match=message):
        read_single_scan(save_slices(set_instance_numbers(create_series(heights), numbers), tmp_path))


def test_a_missing_frame_is_detected_by_its_stack_position(tmp_path):
    numbers = [1, 2, 3, 5, 6, 7]
    (data,) = convert_to_enhanced(create_series(np.multiply(numbers, 3.0)))
    for item, number in zip(data.PerFrameFunctionalGroupsSequence, numbers, strict=True):
        item.FrameContentSequence = [create_dataset(InStackPositionNumber=number)]
    with pytest.raises(InputError, match="some are missing"):
        read_single_scan(save_slices([data], tmp_path))


def test_a_directory_named_dl_does_not_break_compressed_series(tmp_path):
    """The scan is read in a new process, which imports nibabel first, as nnU-Net does."""
    (tmp_path / "dl").mkdir()
    encode = create_encoder(
        uid.JPEGLosslessSV1, lambda pixels: imagecodecs.jpeg8_encode(pixels, lossless=True, bitspersample=16)
    )
    save_slices(encode(create_series()), tmp_path / "ct")
    script = (
        "import dl, nibabel, pathlib, sys; from wmcg_nnunet.images.finding import find_scans;"
        "print(find_scans(pathlib.Path('ct')).cases[0].read()[0].shape);"
        "import wmcg_nnunet.images.dicom.segmentation; assert sys.modules['dl'] is dl"
    )
    environment = os.environ | {"PYTHONSAFEPATH": ""}
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment, text=True)
    assert output.strip() == str((COLUMNS, ROWS, len(EVEN_HEIGHTS)))


@pytest.mark.parametrize("keyword", ["ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing"])
def test_a_missing_tag_is_named(tmp_path, keyword):
    slices = create_series()
    delattr(slices[-1], keyword)
    with pytest.raises(InputError, match=keyword):
        read_single_scan(save_slices(slices, tmp_path))


def test_two_volumes_without_a_distinguishing_tag_are_refused(tmp_path):
    first = create_series()
    with pytest.raises(InputError, match="different slices at one position"):
        read_single_scan(
            save_slices(first + create_series(offset=40, SeriesInstanceUID=first[0].SeriesInstanceUID), tmp_path)
        )


def test_a_truncated_last_file_never_shortens_the_scan(tmp_path):
    directory = save_slices(create_series(), tmp_path / "ct")
    last = shutil.copy(directory / "IM49", tmp_path / "intact")
    for fraction in np.linspace(0.15, 0.99, 40):
        truncate_file(shutil.copy(last, directory / "IM49"), fraction)
        with pytest.raises(InputError, match="IM49"):
            read_single_scan(directory)


@pytest.mark.parametrize("storage", ["classic", "enhanced", "flattened", "tilted"])
def test_dicom_seg_frames_align_with_their_source_slices(tmp_path, storage):
    """The SEG is read with pydicom only. The labels are bands of the intensity gradient."""
    slices = create_series(tilt=20 if storage == "tilted" else 0)[::-1]
    values = [data.pixel_array * data.RescaleSlope + data.RescaleIntercept for data in slices]
    stored = {"enhanced": convert_to_enhanced, "flattened": flatten_groups}.get(storage, list)(slices)
    (case,) = find_scans(save_slices(stored, tmp_path / "ct")).cases
    (scan,) = case.read()

    def label_intensity_bands(values):
        return np.select([(values > -30) & (values <= 0), (values > 0) & (values < 30)], [2, 7]).astype(np.uint8)

    mask = copy_geometry(scan, label_intensity_bands(np.asarray(scan.dataobj)))
    save_dicom_seg(tmp_path / "seg.dcm", mask, case.series, {"left kidney": [2], "Ösophagus": [7]})
    seg = pydicom.dcmread(tmp_path / "seg.dcm")
    assert [segment.SegmentLabel for segment in seg.SegmentSequence] == ["left kidney", "Ösophagus"]
    assert seg.SegmentSequence[0].SegmentedPropertyTypeCodeSequence[0].CodeMeaning == "Kidney"
    assert seg.ReferencedSeriesSequence[0].SeriesInstanceUID == stored[0].SeriesInstanceUID
    actual = np.zeros((len(slices), ROWS, COLUMNS), np.uint8)
    for frame, pixels in zip(seg.PerFrameFunctionalGroupsSequence, seg.pixel_array, strict=True):
        source = frame.DerivationImageSequence[0].SourceImageSequence[0]
        index = [data.SOPInstanceUID for data in stored].index(source.ReferencedSOPInstanceUID)
        index += int(source.get("ReferencedFrameNumber", 1)) - 1
        actual[index][pixels > 0] = [2, 7][frame.SegmentIdentificationSequence[0].ReferencedSegmentNumber - 1]
    assert np.mean(actual == label_intensity_bands(np.array(values))) >= (0.85 if storage == "tilted" else 1)
    nib.save(mask, tmp_path / "mask.nii.gz")
    assert sitk.ReadImage(tmp_path / "mask.nii.gz").GetSize() == mask.shape


@pytest.mark.parametrize("storage", ["classic", "enhanced", "tilted"])
def test_rtstruct_contours_lie_in_the_slices_that_they_reference(tmp_path, storage):
    slices = create_series(tilt=20 if storage == "tilted" else 0, PatientID="17", PatientName="Müller^Jürgen")[::-1]
    for data in slices:
        data.SpecificCharacterSet = "ISO_IR 100"
    values = np.array([data.pixel_array * data.RescaleSlope + data.RescaleIntercept for data in slices])
    stored = convert_to_enhanced(slices) if storage == "enhanced" else slices
    (case,) = find_scans(save_slices(stored, tmp_path / "ct")).cases
    (scan,) = case.read()
    mask = copy_geometry(scan, (np.abs(scan.dataobj) < 30).astype(np.uint8))

    save_structure_set(tmp_path / "rt.dcm", mask, case.series, {"Ösophagus": [1], "left kidney": [2]})

    actual = rasterize_structure_set(tmp_path / "rt.dcm", stored)
    assert np.mean(actual["Ösophagus"] == (np.abs(values) < 30)) >= (0.9 if storage == "tilted" else 1)
    assert not actual["left kidney"].any()
    structure_set = pydicom.dcmread(tmp_path / "rt.dcm")
    for keyword in ("PatientID", "PatientName", "StudyInstanceUID", "FrameOfReferenceUID"):
        assert structure_set.get(keyword) == stored[0].get(keyword)
    (study,) = structure_set.ReferencedFrameOfReferenceSequence[0].RTReferencedStudySequence
    (series,) = study.RTReferencedSeriesSequence
    assert series.SeriesInstanceUID == stored[0].SeriesInstanceUID != structure_set.SeriesInstanceUID
    assert len(series.ContourImageSequence) == len(slices)
