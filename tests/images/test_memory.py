"""Volumes that cannot fit in memory are refused from their headers."""

import tracemalloc
import zipfile

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from scans import save_dicom

from wmcg_nnunet.errors import InputError
from wmcg_nnunet.images import memory
from wmcg_nnunet.images.files import read_image, read_image_header, read_labels
from wmcg_nnunet.images.finding import find_scans

FILE_NAMES = ["a.nii", "a.nii.gz", "a.hdr", "a.nrrd", "a.nhdr", "a.mha", "a.mhd", "dicom"]


def write_volume(directory, name, shape, zipped):
    """Write an int16 volume with SimpleITK, and return the directory or zip that holds it."""
    directory.mkdir()
    if name == "dicom":
        save_dicom(nib.Nifti1Image(np.zeros(shape, np.int16), np.diag([-1, -2, 3, 1])), directory)
    else:
        image = sitk.Image(shape, sitk.sitkInt16)
        image.SetSpacing((1, 2, 3))
        sitk.WriteImage(image, directory / name, useCompression=name.endswith("nrrd"))
    if not zipped:
        return directory
    with zipfile.ZipFile(directory.with_suffix(".zip"), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for path in directory.iterdir():
            archive.write(path, path.name)
    return directory.with_suffix(".zip")


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize("name", FILE_NAMES)
def test_header_matches_the_volume_and_refuses_it_before_loading(tmp_path, monkeypatch, name, zipped):
    shape = (512, 400, 10)
    (case,) = find_scans(write_volume(tmp_path / "scan", name, shape, zipped)).cases
    header = case.readers[0].read_header()
    (image,) = case.read()
    assert header.shape == image.shape == shape
    assert header.byte_count >= image.dataobj.nbytes
    np.testing.assert_allclose(header.affine, np.diag([-1, -2, 3, 1]), atol=1e-5)

    monkeypatch.setattr(memory, "get_available_memory", lambda: 10**6)
    monkeypatch.setattr("wmcg_nnunet.images.files.MAX_HEADER_BYTES", 2**16)
    tracemalloc.start()
    with pytest.raises(memory.InsufficientMemoryError, match=r"0\.001 GB are free"):
        case.read()
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < image.dataobj.nbytes / 4


def test_scaling_and_working_memory_are_counted(tmp_path, monkeypatch):
    image = nib.Nifti1Image(np.ones((10, 10, 10), np.int16), np.eye(4))
    image.header.set_slope_inter(2, 0)
    nib.save(image, tmp_path / "a.nii")
    header = read_image_header(tmp_path / "a.nii")
    assert header.dtype == read_image(tmp_path / "a.nii").dataobj.dtype == np.float64
    monkeypatch.setattr(memory, "get_available_memory", lambda: 20_000)
    memory.check_fits_in_memory(header, "a.nii", working_bytes_per_voxel=12)
    with pytest.raises(InputError, match=r"a\.nii needs about"):
        memory.check_fits_in_memory(header, "a.nii", working_bytes_per_voxel=13)
    monkeypatch.setattr(memory, "get_available_memory", lambda: 10_000)
    with pytest.raises(InputError, match="GB are free"):
        read_labels(tmp_path / "a.nii")


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/job/step",
            {"job/memory.max": "5000", "job/memory.stat": "anon 1000\nfile 3000", "job/step/memory.max": "max"},
        ),
        (
            "4:memory:/job\n3:cpu:/",
            {"memory/job/memory.limit_in_bytes": "5000", "memory/job/memory.stat": "cache 3000\ntotal_rss 1000"},
        ),
    ],
)
def test_cgroup_limit_bounds_the_available_memory(tmp_path, monkeypatch, membership, files):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(memory, "CGROUP_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(memory, "CGROUP_ROOT", tmp_path)
    assert memory.get_available_memory() == 4000
