"""Reports on 3D Slicer segmentations."""

import json
import shutil

import nibabel as nib
import nrrd
import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st
from scans import save_scan, truncate_file

from wmcg_nnunet.errors import InputError
from wmcg_nnunet.evaluation.masks import read_label_map
from wmcg_nnunet.images.slicer import save_slicer_segmentation
from wmcg_nnunet.images.slicer_reader import read_segmentation, read_segmentation_header

AFFINE = np.diag([2.0, 2, 3, 1])
LABELS = np.zeros((10, 9, 8), np.uint8)
LABELS[2:8, 1:7, 2:7] = 1
LABELS[3:5, 2:5, 3:5] = 2
LIVER = LABELS == 1
TUMOR = LABELS == 2
ORGANS_OPTION = "--organs", "liver=1,tumor=2"


def save_segments(path, *layers, start=(0, 0, 0), has_values=True, **fields):
    """Save layers of {name: boolean mask} as Slicer does, cropped to the voxels from the index `start`."""
    header = {"space": "left-posterior-superior", "space origin": np.multiply(start, [-2.0, -2, 3]), **fields}
    header["space directions"] = np.vstack([np.full((int(len(layers) > 1), 3), np.nan), np.diag([-2.0, -2, 3])])
    voxels = np.zeros((len(layers), *LABELS.shape), np.uint8)
    index = 0
    for layer_index, layer in enumerate(layers):
        for value, (name, mask) in enumerate(layer.items(), 1):
            voxels[layer_index, mask] = value
            header[f"Segment{index}_Name"] = name
            if has_values:
                header |= {f"Segment{index}_LabelValue": value, f"Segment{index}_Layer": layer_index}
            index += 1
    voxels = voxels[:, start[0] :, start[1] :, start[2] :]
    path.parent.mkdir(exist_ok=True)
    with path.open("wb") as file:
        nrrd.write(file, voxels if len(layers) > 1 else voxels[0], header)
    return path


@pytest.fixture(autouse=True)
def label_maps(tmp_path):
    for case in "ab":
        save_scan(nib.Nifti1Image(LABELS, AFFINE), tmp_path / f"nifti/{case}.nii.gz", "SLP")


def get_dice(report):
    return {(row["case"], row["organ"]): row["dice"] for row in report["cases"]}


def assert_perfect(report, label_names=("liver", "tumor")):
    assert get_dice(report) == {(case, name): 1 for case in "ab" for name in label_names}


@pytest.mark.parametrize("file_name", ["B.SEG.NRRD", "b.nrrd", "b.nii.seg.nrrd"])
def test_segments_are_matched_by_name(run_report, tmp_path, file_name):
    save_segments(tmp_path / "slicer/a.seg.nrrd", {"liver": LIVER, "tumor": TUMOR, "Background": LABELS == 0})
    save_segments(tmp_path / "slicer" / file_name, {"Tumor": TUMOR, "LIVER": LIVER}, start=(2, 1, 1))
    (tmp_path / "slicer/._a.seg.nrrd").write_bytes(b"\0")
    assert_perfect(run_report("slicer", "--labels", "nifti", *ORGANS_OPTION))
    report = run_report("nifti", "--labels", "slicer", *ORGANS_OPTION)
    assert [row["dice"] for row in report["cases"]] == [1] * 4
    with pytest.raises(InputError, match="values differ between files"):
        run_report("slicer", "--labels", "nifti")


@pytest.mark.parametrize("has_values", [True, False])
def test_overlapping_segments_are_regions(run_report, tmp_path, has_values):
    for case in "ab":
        path = tmp_path / f"slicer/{case}.seg.nrrd"
        save_segments(path, {"tumor": TUMOR}, {"whole_liver": LIVER | TUMOR}, has_values=has_values)
    report = run_report("slicer", "--labels", "nifti", "--organs", "whole liver=1+2,tumor=2")
    assert_perfect(report, ["whole liver", "tumor"])
    assert_perfect(run_report("slicer", "--labels", "slicer"), ["whole_liver", "tumor"])
    with pytest.raises(InputError, match="only a part of the segment 'whole liver'"):
        run_report("slicer", "--labels", "nifti", "--organs", "whole liver=1+2,tumor=2,parenchyma=1")
    with pytest.raises(InputError, match="repeat across its layers"):
        run_report("slicer", "--labels", "nifti", "--map", "1=2")


@pytest.mark.parametrize(("names", "label_names"), [(("liver", "tumor"),) * 2, (("Segment_1", "Segment_2"), "12")])
def test_consistent_values_need_no_label_list(run_report, tmp_path, names, label_names):
    for case in "ab":
        save_segments(tmp_path / f"slicer/{case}.seg.nrrd", dict(zip(names, [LIVER, TUMOR], strict=True)))
    assert_perfect(run_report("slicer", "--labels", "nifti"), label_names)


def test_unknown_name_is_rejected_only_if_it_could_be_a_synonym(run_report, tmp_path):
    save_segments(tmp_path / "slicer/a.seg.nrrd", {"liver": LIVER, "tumor": TUMOR, "body": LABELS == 0})
    save_segments(tmp_path / "slicer/b.seg.nrrd", {"liver": LIVER, "lesion": TUMOR})
    with pytest.raises(InputError, match=r"b\.seg\.nrrd has the segment 'lesion'.*no segment for 'tumor'"):
        run_report("slicer", "--labels", "nifti", *ORGANS_OPTION)
    assert_perfect(run_report("slicer", "--labels", "nifti", *ORGANS_OPTION, "--map", "lesion=2"))
    with pytest.raises(InputError, match="Did you mean 'lesion'"):
        run_report("slicer", "--labels", "nifti", *ORGANS_OPTION, "--map", "leson=2")

    save_segments(tmp_path / "slicer/b.seg.nrrd", {"liver": LIVER, "body": LABELS == 0})
    report = run_report("slicer", "--labels", "nifti", *ORGANS_OPTION)
    assert get_dice(report)["b", "tumor"] == 0
    assert report["models"]["slicer"]["notes"] == ["These labels occur in the masks, but are not scored: body."]


def test_different_names_in_masks_and_references_are_rejected(run_report, tmp_path):
    save_segments(tmp_path / "first/a.seg.nrrd", {"liver": LIVER, "tumor": TUMOR})
    save_segments(tmp_path / "second/a.seg.nrrd", {"liver": LIVER, "lesion": TUMOR})
    with pytest.raises(InputError, match=r"'lesion'.*no segment for 'tumor'"):
        run_report("first", "--labels", "second")


def test_non_ascii_names_and_ignored_segment(run_report, tmp_path):
    for case, name in {"a": "Läsion".encode(), "b": rb"L\xe4sion"}.items():
        layer = {"liver": LIVER, "NAME": TUMOR}
        ignored = np.zeros_like(LIVER)
        ignored[7:] = True
        layer["liver"] = LIVER & ~ignored
        path = save_segments(tmp_path / f"slicer/{case}.seg.nrrd", layer, {"ignore": ignored})
        path.write_bytes(path.read_bytes().replace(b"NAME", name))
    assert_perfect(run_report("nifti", "--labels", "slicer", "--organs", "liver=1,läsion=2"), ["liver", "läsion"])


def test_cropped_files_keep_the_scans_diagonal(run_report, tmp_path):
    geometry = "Reference image geometry|" + "".join(f"{n:g};" for n in [*AFFINE.ravel(), 0, 9, 0, 8, 0, 7]) + "|"
    fields = {"Segmentation_ConversionParameters": geometry}
    save_segments(tmp_path / "first/a.seg.nrrd", {"liver": LIVER, "tumor": TUMOR & False}, start=(1, 1, 2), **fields)
    save_segments(tmp_path / "second/a.seg.nrrd", {"liver": LIVER, "tumor": TUMOR}, start=(2, 1, 1), **fields)
    report = run_report("first", "--labels", "second")
    assert [row["hd95"] for row in report["cases"]] == pytest.approx([0, np.linalg.norm([20, 18, 24])])


def test_case_in_both_formats_must_agree(run_report, tmp_path):
    path = save_segments(tmp_path / "nifti/a.seg.nrrd", {"tumor": TUMOR}, {"liver": LIVER | TUMOR})
    assert_perfect(run_report("nifti", "--labels", "nifti", *ORGANS_OPTION))
    save_segments(path, {"liver": LIVER | TUMOR, "tumor": np.roll(TUMOR, 1, 0)})
    with pytest.raises(InputError, match="same case, but differ"):
        run_report("nifti", "--labels", "nifti", *ORGANS_OPTION)


def test_corrupt_and_displaced_files_are_rejected(run_report, tmp_path):
    path = save_segments(tmp_path / "slicer/a.seg.nrrd", {"liver": LIVER, "tumor": TUMOR})
    content = path.read_bytes()
    for old, new, message in [
        (b"origin: (-0,", b"origin: (1,", "differ in their geometry"),
        (b"Segment1_LabelValue:=2", b"Segment1_LabelValue:=3", "value 2, which no segment"),
        (b"Segment1_Layer:=0", b"Segment1_Layer:=1", "in layer 1"),
        (b"NRRD000", b"", "unreadable"),
    ]:
        path.write_bytes(content.replace(old, new))
        with pytest.raises(InputError, match=message):
            run_report("slicer", "--labels", "nifti", *ORGANS_OPTION)
    path.write_bytes(content)
    truncate_file(path, 0.9)
    with pytest.raises(InputError, match="truncated"):
        run_report("slicer", "--labels", "nifti", *ORGANS_OPTION)


@given(st.integers(0, 999), st.integers(1, 9))
def test_each_segment_is_recovered(tmp_path, seed, layer_count):
    values = np.random.default_rng(seed).integers(0, 3, (layer_count, *LABELS.shape))
    layers = [{f"{index} {value}": layer == value for value in (1, 2)} for index, layer in enumerate(values)]
    path = save_segments(tmp_path / "a.seg.nrrd", *layers)
    image, segment_labels = read_segmentation(path, read_segmentation_header(path))
    expected = [mask for layer in layers for mask in layer.values()]
    np.testing.assert_array_equal([np.isin(image.dataobj, labels) for labels in segment_labels], expected)
    np.testing.assert_allclose(image.affine, AFFINE)


@pytest.mark.parametrize(
    "label_groups",
    [
        {"liver": [1], "Läsion": [2], "absent": [4], "vessel": [3]},
        {"whole": [1, 2, 3], "core": [2, 3], "enhancing": [3]},
        {"first": [1, 2], "second": [2, 3]},
    ],
)
def test_predicted_segmentation_scores_as_its_label_map(run_report, tmp_path, label_groups):
    mask = nib.Nifti1Image(np.random.default_rng(0).integers(0, 4, LABELS.shape, np.uint8), AFFINE)
    save_scan(mask, tmp_path / "masks/a.nii.gz")
    (tmp_path / "masks/dataset.json").write_text(json.dumps({"labels": label_groups}))
    expected = run_report("masks", "--labels", "nifti")["cases"]
    save_slicer_segmentation(tmp_path / "masks/a.seg.nrrd", mask, label_groups)
    assert run_report("masks", "--labels", "nifti")["cases"] == expected
    (tmp_path / "masks/a.nii.gz").unlink()
    assert run_report("masks", "--labels", "nifti")["cases"] == expected


def test_conversion_to_a_models_label_map(tmp_path):
    grid = nib.Nifti1Image(LABELS, AFFINE)
    path = save_segments(tmp_path / "a.seg.nrrd", {"tumor": TUMOR}, {"liver": LIVER | TUMOR}, start=(1, 1, 1))
    np.testing.assert_array_equal(read_label_map(path, {"liver": [1, 2], "tumor": [2]}, None, grid).dataobj, LABELS)
    with pytest.raises(InputError, match="Remove the overlap"):
        read_label_map(path, {"liver": [1], "tumor": [2]}, None, grid)
    with pytest.raises(InputError, match="'tumor', which the model lacks"):
        read_label_map(path, {"liver": [1], "lesion": [2]}, None, grid)


def test_real_slicer_files(run_report, tmp_path, real_data):
    source = real_data / "segmentations/slicerio"
    for directory, name in {"layered": "SegmentationOverlapping", "flat": "Segmentation"}.items():
        (tmp_path / directory).mkdir()
        shutil.copyfile(source / f"{name}.seg.nrrd", tmp_path / directory / "chest.seg.nrrd")
    dice = get_dice(run_report("flat", "--labels", "layered", draw_images=True))
    assert dice.pop(("chest", "overlapping sphere")) == 0
    assert list(dice.values()) == [1] * 7

    (tmp_path / "sphere").mkdir()
    layers = sitk.ReadImage(source / "SegmentationOverlapping.seg.nrrd")
    sitk.WriteImage(sitk.VectorIndexSelectionCast(layers, 1), tmp_path / "sphere/chest.nii.gz")
    report = run_report("sphere", "--labels", "layered", "--organs", "overlapping sphere=1")
    assert get_dice(report) == {("chest", "overlapping sphere"): 1}
