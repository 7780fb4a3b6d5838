"""`wmcg predict` and its steps agree with upstream nnU-Net."""

import csv
import shutil

import nibabel as nib
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from nnunetv2.preprocessing.resampling.default_resampling import resample_data_or_seg_to_shape
from scans import ORIENTATIONS, add_hidden_files, load_voxels, save_dicom, save_scan, truncate_file
from scipy.spatial.transform import Rotation

from wmcg_nnunet.datasets.phantoms import make_phantom
from wmcg_nnunet.errors import InputError
from wmcg_nnunet.images.geometry import reorient_image
from wmcg_nnunet.inference import resampling
from wmcg_nnunet.inference.segmenter import Segmenter
from wmcg_nnunet.inference.sliding_window import SlidingWindow
from wmcg_nnunet.ops.stitching import cpu as cpu_stitching
from wmcg_nnunet.ops.stitching import reference as reference_stitching
from wmcg_nnunet.results.models import TrainedModel

CPU = torch.device("cpu")
SHAPES = st.tuples(*[st.integers(2, 14)] * 3)
SPACINGS = st.sampled_from([(1, 1, 1), (5, 1, 1), (1, 1, 4)])


def create_scan():
    """Return a scan that is larger than a patch on every axis, and whose spacing differs from the model's."""
    return make_phantom(50, (45, 38, 23), (2.9, 3.1, 9.5))[0]


def run_predict(workspace, scans, output, *flags, **options):
    return workspace.run(
        "wmcg", "predict", workspace.model("learned"), scans, "-o", output, "--device", "cpu", *flags, **options
    )


@pytest.mark.parametrize(
    ("flags", "upstream_flags", "folds"), [((), (), (0, 1)), (("--no-mirror", "-f", "1"), ("--disable_tta",), (1,))]
)
def test_masks_match_the_upstream_predictor(trained, tmp_path, flags, upstream_flags, folds):
    scan = create_scan()
    save_scan(scan, tmp_path / "in/large_0000.nii.gz", "LPS")
    save_scan(scan.slicer[5:30, :, 8:14], tmp_path / "in/small_0000.nii.gz")
    save_scan(nib.Nifti1Image(np.pad(load_voxels(scan), 3), scan.affine), tmp_path / "in/framed_0000.nii.gz")
    trained.predict(
        tmp_path / "upstream", "learned", "--save_probabilities", *upstream_flags, scans=tmp_path / "in", folds=folds
    )
    run_predict(trained, tmp_path / "in", tmp_path / "wmcg", *flags)
    assert (load_voxels(tmp_path / "upstream/large.nii.gz") > 0).sum() > 1000
    for name in ("large", "small", "framed"):
        expected = load_voxels(tmp_path / f"upstream/{name}.nii.gz")
        actual = load_voxels(tmp_path / f"wmcg/{name}.nii.gz")
        second, best = np.sort(np.load(tmp_path / f"upstream/{name}.npz")["probabilities"], 0)[-2:]
        # nnU-Net sums its logits in fp16, so the masks may differ only where two classes are nearly tied.
        assert expected.any()
        assert (best - second).T[expected != actual].max(initial=0) < 0.01


def test_any_orientation_and_type_gives_the_same_mask(trained):
    segmenter = Segmenter(TrainedModel(trained.model("learned"), [0]), CPU, mirror=False)
    scan = make_phantom(3, (24, 20, 9), (4.5, 4.5, 15))[0]
    tilt = nib.affines.from_matvec(Rotation.from_rotvec([0.1, 0.2, 0.05]).as_matrix(), [3, -70, 12])
    scan = nib.Nifti1Image(load_voxels(scan), tilt @ scan.affine)
    expected = load_voxels(segmenter(scan))
    assert expected.any()
    for index, codes in enumerate(ORIENTATIONS):
        reoriented = reorient_image(scan, codes)
        dtype = [np.int16, np.int32, np.float32, np.float64][index % 4]
        reoriented = nib.Nifti1Image(np.asarray(reoriented.dataobj).astype(dtype), reoriented.affine)
        mask = segmenter(reoriented)
        assert mask.shape == reoriented.shape
        assert np.allclose(mask.affine, reoriented.affine, atol=1e-4)
        assert np.array_equal(load_voxels(mask), expected)


def test_scans_are_reoriented_to_the_training_orientation(workspace, tmp_path):
    for path in workspace.raw.glob("*Tr/*.nii.gz"):
        save_scan(nib.load(path, mmap=False), path, "LPI", np.int16)
    workspace.edit(
        workspace.raw / "dataset.json", lambda content: content.update(overwrite_image_reader_writer="SimpleITKIO")
    )
    workspace.plan()
    workspace.train()
    save_scan(create_scan(), tmp_path / "in/a_0000.nii.gz", "LPI")
    workspace.predict(tmp_path / "upstream", scans=tmp_path / "in")
    actual = Segmenter(TrainedModel(workspace.model()), CPU)(reorient_image(create_scan(), "ASR"))
    assert len(np.unique(load_voxels(actual))) > 1
    assert np.mean(load_voxels(actual) == load_voxels(tmp_path / "upstream/a.nii.gz")) > 0.995


def test_invalid_files_do_not_affect_the_other_scans_of_a_directory(trained, tmp_path):
    scan = create_scan()
    directory = tmp_path / "new scans"
    output_directory = directory / "masks"
    save_scan(scan, directory / "a.nii.gz", "PIR").rename(directory / "=Scan $1^$.NII.GZ")
    scaled = nib.Nifti1Image((load_voxels(scan) + 2048).astype(np.uint16), scan.affine)
    scaled.header.set_slope_inter(1, -2048)
    scaled.header["descrip"] = b"patient name"
    nib.save(scaled, directory / "scaled.nii")
    save_dicom(scan, directory / "patient 2/CT", "LPI")
    truncate_file(save_scan(scan, directory / "partial.nii.gz"))
    save_scan(nib.Nifti1Image(load_voxels(scan) + 2048, scan.affine), directory / "no_intercept.nii.gz")
    save_scan(scan, directory / "existing.nii.gz")
    add_hidden_files(directory)
    existing_bytes = save_scan(scan, output_directory / "existing.nii.gz").read_bytes()
    for _ in range(2):
        output = run_predict(trained, directory, output_directory, "--no-mirror", "-f", "0", status=1)
        assert "3 of 6 scans failed" in output
        assert "partial.nii.gz is truncated" in output
        assert "Hounsfield" in output
    assert (output_directory / "existing.nii.gz").read_bytes() == existing_bytes
    masks = [nib.load(output_directory / f"{name}.nii.gz") for name in ("=Scan $1^$", "scaled", "patient 2_CT")]
    assert all(np.array_equal(load_voxels(mask), load_voxels(masks[0])) for mask in masks)
    assert nib.aff2axcodes(masks[0].affine) == tuple("PIR")
    assert b"patient" not in masks[1].header.binaryblock
    liver = next(csv.DictReader((output_directory / "=Scan $1^$_volumes.csv").read_text().splitlines()))
    assert liver["case"] == "'=Scan $1^$"
    assert liver["organ"] == "liver"
    assert (output_directory / "scaled.png").is_file()
    assert float(liver["volume_ml"]) == pytest.approx(
        (load_voxels(masks[0]) == 1).sum() * 2.9 * 3.1 * 9.5 / 1000, abs=0.01
    )


def test_model_directories_and_folds_are_validated(trained, tmp_path):
    with pytest.raises(InputError, match=r"not a model directory"):
        TrainedModel(tmp_path)
    with pytest.raises(InputError, match=r"folds \[0, 1\], not \[0, 4\]"):
        TrainedModel(trained.model("learned"), [0, 4])
    moved = shutil.copytree(trained.model("learned"), tmp_path / "any name")
    assert TrainedModel(moved / "fold_1").folds == ["1"]
    shutil.copytree(moved / "fold_0", moved / "fold_0_backup")
    assert TrainedModel(moved).folds == ["0", "1"]


@settings(max_examples=60)
@given(SHAPES, SHAPES, SPACINGS, SPACINGS)
def test_images_are_resampled_as_by_nnunet(shape, new_shape, spacing, new_spacing):
    arguments = np.random.default_rng(0).normal(size=(2, *shape)).astype(np.float32), new_shape, spacing, new_spacing
    expected = resample_data_or_seg_to_shape(*arguments, **resampling.DEFAULT_IMAGE_RESAMPLING[1])
    np.testing.assert_allclose(resampling.resample_image(*arguments, device=CPU), expected, atol=1e-4)


@settings(max_examples=60)
@given(SHAPES, SHAPES, SPACINGS, st.integers(1, 5))
def test_logits_are_resampled_as_by_nnunet_in_any_slabs(shape, new_shape, spacing, slab_depth):
    def upstream_resample(*arguments):
        return resample_data_or_seg_to_shape(*arguments, order=1, force_separate_z=None)

    logits = torch.randn(3, *shape)
    positions = [
        resampling.compute_source_positions(upstream_resample, axis, shape[axis], new_shape[axis], spacing, spacing)
        for axis in range(3)
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(resampling, "CHUNK_VALUES", 300)
        chunks = list(resampling.iterate_sample_chunks(logits.split(slab_depth, 1), positions))
    expected = upstream_resample(logits.numpy(), new_shape, spacing, spacing)
    np.testing.assert_allclose(
        torch.cat([reference_stitching.interpolate(*chunk) for chunk in chunks], 1), expected, atol=1e-4
    )
    for kernels in (reference_stitching, cpu_stitching):
        labels = torch.cat([kernels.interpolate_argmax(*chunk) for chunk in chunks]).numpy()
        np.testing.assert_allclose(np.take_along_axis(expected, labels[None], 0)[0], expected.max(0), atol=1e-4)


@given(SHAPES, st.tuples(*[st.integers(1, 8)] * 3), st.sampled_from([0.5, 0.8]), st.sampled_from(["cpu", "stock"]))
def test_windows_of_a_voxelwise_network_give_its_logits(shape, patch, step, backend):
    image = torch.randn(2, *shape)
    network = torch.nn.Conv3d(2, 3, 1).requires_grad_(False)
    with pytest.MonkeyPatch.context() as environment:
        environment.setenv("WMCG_KERNELS", "stock" if backend == "stock" else "")
        slabs = list(SlidingWindow(network, 3, patch, [0, 2], CPU, step).iterate_logits(image))
    np.testing.assert_allclose(torch.cat(slabs, 1), network(image), atol=1e-5)
