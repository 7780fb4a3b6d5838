"""Reading each file format, and rejecting unreadable files, ambiguous geometry and implausible units."""

import os
import tracemalloc

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from scans import create_zip, load_voxels, save_dicom, save_scan, truncate_file

from wmcg_nnunet.datasets.phantoms import make_phantom
from wmcg_nnunet.errors import InputError
from wmcg_nnunet.images.files import read_image
from wmcg_nnunet.images.finding import find_scans
from wmcg_nnunet.images.geometry import describe_geometry_mismatch, get_spacing_in_mm
from wmcg_nnunet.images.units import ABDOMEN_FINGERPRINT, check_hounsfield, check_spacing


@pytest.mark.parametrize("codes", ["LPS", "LPI", "RAS", "LIP", "PIL"])
def test_dicom_is_read_in_any_slice_orientation(tmp_path, codes):
    image = make_phantom(0, (12, 14, 9), (1.0, 2.0, 3.0))[0]
    save_dicom(image, tmp_path, codes)
    ((result,),) = (case.read() for case in find_scans(tmp_path).cases)
    assert not describe_geometry_mismatch(image, result)
    assert np.array_equal(load_voxels(result), load_voxels(image))


def test_a_trailing_axis_is_dropped_and_meters_are_converted(tmp_path):
    image = nib.Nifti1Image(np.ones((3, 4, 5, 1), np.int16), np.diag([0.001, 0.002, 0.003, 1]))
    image.header.set_xyzt_units("meter")
    nib.save(image, tmp_path / "a.nii")
    result = read_image(tmp_path / "a.nii")
    assert result.shape == (3, 4, 5)
    assert get_spacing_in_mm(result) == pytest.approx([1, 2, 3])


@pytest.mark.parametrize(
    ("values", "affine", "message"),
    [
        (np.ones((3, 3, 3, 2)), np.eye(4), "one 3D volume"),
        (np.ones((3, 3)), np.eye(4), "one 3D volume"),
        (np.full((3, 3, 3), np.nan), np.eye(4), "NaN"),
        (np.ones((3, 3, 3)), None, "has no orientation"),
    ],
)
def test_invalid_nifti_files_are_refused(tmp_path, values, affine, message):
    nib.save(nib.Nifti1Image(values, affine), tmp_path / "a.nii")
    with pytest.raises(InputError, match=message):
        read_image(tmp_path / "a.nii")


def test_a_huge_scan_is_refused_from_its_header(tmp_path):
    header = nib.load(save_scan(make_phantom(0)[0], tmp_path / "a.nii")).header
    header.set_data_shape((3000, 3000, 3000))
    (tmp_path / "b.nii").write_bytes(header.binaryblock + bytes(8))
    with pytest.raises(InputError, match="27,000,000,000 voxels"):
        read_image(tmp_path / "b.nii")


def test_every_format_is_found_in_directories_symlinks_and_zips(tmp_path):
    image = make_phantom(0, (12, 14, 9), (1.0, 2.0, 3.0))[0]
    directory = tmp_path / "in/plain"
    itk = sitk.ReadImage(save_scan(image, directory / "a.nii.gz", "LIP"))
    for name in ("b.nrrd", "c.nhdr", "d.mha", "e.mhd", "f.hdr"):
        sitk.WriteImage(itk, directory / name)
    nib.save(nib.Nifti2Image(load_voxels(image).astype(">f4"), image.affine), directory / "g.nii")
    save_dicom(image, directory / "h")
    (directory / "b.nrrd").rename(directory / os.fsdecode(b"K\xf6rper.NRRD"))
    (directory / "e.mhd").rename(directory / "i.mhd")
    (directory / "f.img").rename(directory / "F.IMG")
    (tmp_path / "in/link").symlink_to(directory)
    (directory / "loop").symlink_to(directory.parent)
    cases = find_scans(tmp_path / "in").cases
    (directory / os.fsdecode(b"K\xf6rper.NRRD")).rename(directory / "b.nrrd")
    zipped = find_scans(create_zip(directory, tmp_path / "all.ZIP")).cases
    (directory / "b.nrrd").rename(directory / os.fsdecode(b"K\xf6rper.NRRD"))
    names = ["K%F6rper", *"acdfghi"]
    assert {case.name for case in cases} == {f"{prefix}_{name}" for prefix in ("link", "plain") for name in names}
    assert sorted(case.name for case in zipped) == list("abcdfghi")
    for case in [*cases, *zipped, *find_scans(directory / "F.IMG").cases]:
        (result,) = case.read()
        assert not describe_geometry_mismatch(image, result), case.name
        assert np.array_equal(load_voxels(result), load_voxels(image)), case.name


def test_an_unreadable_path_does_not_affect_other_cases(tmp_path):
    save_scan(make_phantom(0)[0], tmp_path / "good.nii")
    (tmp_path / "truncated.zip").write_bytes(b"PK\x03\x04")
    (tmp_path / "unmounted").symlink_to(tmp_path / "nowhere")
    has_problem = {case.name: bool(case.problem) for case in find_scans(tmp_path).cases}
    assert has_problem == {"good": False, "truncated": True, "unmounted": True}


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz", "a.nrrd", "a.mha"])
def test_truncated_files_and_oversized_headers_are_refused(tmp_path, name):
    path = tmp_path / name
    sitk.WriteImage(sitk.ReadImage(save_scan(make_phantom(0)[0], tmp_path / "source.nii")), path)
    intact_bytes = path.read_bytes()
    truncate_file(path)
    with pytest.raises(InputError, match="truncated"):
        read_image(path)
    if ".nii" in name:
        header = nib.load(tmp_path / "source.nii").header
        header.set_data_shape((1000, 1000, 1000))
        with nib.openers.Opener(path, "wb") as file:
            file.write(header.binaryblock + bytes(8))
    else:
        path.write_bytes(intact_bytes.replace(b"32 32 32", b"1000 1000 1000", 1))
    tracemalloc.start()
    with pytest.raises(InputError, match="too small for 1,000,000,000 voxels"):
        read_image(path)
    assert tracemalloc.get_traced_memory()[1] < 10**7
    tracemalloc.stop()


@pytest.mark.parametrize(("scales", "agrees"), [((-1, 1, 1), False), ((1, 1, 1.2), False), ((1, 1, 1.001), True)])
def test_a_qform_must_agree_with_the_sform(tmp_path, scales, agrees):
    image = make_phantom(0)[0]
    image.set_qform(np.diag([*scales, 1]) @ image.affine, 1, update_affine=False)
    image.header["xyzt_units"] = 2 | 56
    nib.save(image, tmp_path / "a.nii")
    if agrees:
        assert get_spacing_in_mm(read_image(tmp_path / "a.nii")) == pytest.approx([6, 6, 6])
    else:
        with pytest.raises(InputError, match=r"sform .* contradicts its qform"):
            read_image(tmp_path / "a.nii")


def test_headers_without_geometry_are_refused(tmp_path):
    (tmp_path / "a.nrrd").write_bytes(
        b"NRRD0004\ntype: uchar\ndimension: 3\nsizes: 2 2 2\nencoding: raw\n\n" + bytes(8)
    )
    nib.save(nib.AnalyzeImage(np.ones((3, 3, 3), np.int16), np.eye(4)), tmp_path / "b.hdr")
    for name, message in {"a.nrrd": "space directions", "b.hdr": "has no orientation"}.items():
        with pytest.raises(InputError, match=message):
            read_image(tmp_path / name)


def shift_keeping_one_negative_voxel(values):
    values = values.clip(-1024) + 1024
    values[0, 0, 0] = -1
    return values


@pytest.mark.parametrize(
    "transform",
    [
        shift_keeping_one_negative_voxel,
        lambda values: np.where(np.indices(values.shape)[0] < 3, -2000, values + 1024),
        lambda values: values + 32768,
        lambda values: (values.clip(-160, 240) + 160) / 400,
        lambda values: (values.clip(-160, 240) + 160) * 255 / 400,
        lambda values: (values - values.mean()) / values.std(),
    ],
)
def test_values_outside_the_hounsfield_scale_are_refused(transform):
    image = make_phantom(0)[0]
    changed = transform(load_voxels(image).astype(np.float32))
    for valid_values in (
        load_voxels(image),
        load_voxels(image).clip(-160, 240),
        np.where(load_voxels(image) < -900, -8192, load_voxels(image)),
    ):
        check_hounsfield(nib.Nifti1Image(valid_values, image.affine), ABDOMEN_FINGERPRINT)
    with pytest.raises(InputError, match="Hounsfield"):
        check_hounsfield(nib.Nifti1Image(changed, image.affine), ABDOMEN_FINGERPRINT)


def test_a_model_trained_on_rescaled_cts_accepts_only_that_scale():
    image, labels = make_phantom(0)
    for transform in (lambda values: values + 1024, lambda values: (values.clip(-160, 240) + 160) / 400):
        values = transform(load_voxels(image).astype(np.float32))
        keys = ("min", "percentile_00_5", "median", "percentile_99_5", "max")
        fingerprint = dict(
            zip(keys, np.percentile(values[load_voxels(labels) > 0], (0, 0.5, 50, 99.5, 100)), strict=True)
        )
        check_hounsfield(nib.Nifti1Image(values, image.affine), fingerprint)
        with pytest.raises(InputError, match="Hounsfield"):
            check_hounsfield(image, fingerprint)


def test_millimeters_declared_as_meters_are_refused():
    image = make_phantom(0)[0]
    image.header.set_xyzt_units("meter")
    with pytest.raises(InputError, match=r"6000 .*'meter'"):
        check_spacing(image, (1, 1, 3))
