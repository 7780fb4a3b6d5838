"""How `wmcg convert custom` names, combines and aligns structures."""

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from custom_sources import (
    AFFINE,
    BOXES,
    SHAPE,
    create_image,
    create_label_map,
    create_scan,
    read_channel,
    read_dataset_json,
    read_mask,
    read_structure,
    save_labels,
)
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from scans import save_scan

from wmcg_nnunet.datasets.checks import check_raw_dataset
from wmcg_nnunet.datasets.custom.similar_names import find_similar_names
from wmcg_nnunet.errors import InputError


def save_case(source, seed, **boxes_by_file_name):
    """Write a mask for each keyword, of the box that its value names. None gives an empty mask."""
    save_scan(create_scan(seed), source / f"s{seed}/ct.nii")
    for file_name, box in boxes_by_file_name.items():
        save_labels(source / f"s{seed}/{file_name}.nii", **({box: 1} if box else {}))


def save_label_maps(source, *label_values):
    for seed, values in enumerate(label_values):
        save_scan(create_scan(seed), source / f"images/s{seed}.nii")
        save_labels(source / f"labels/s{seed}.nii", **values)


def edit_case_list(result, case, column, value):
    header, *rows = (line.split(",") for line in result.case_list.read_text().splitlines())
    next(row for row in rows if row[0] == case)[header.index(column)] = value
    result.case_list.write_text("\n".join(map(",".join, [header, *rows])))


def test_structures_are_renamed_merged_and_dropped(convert, source):
    save_case(source, 0, Leber="liver", rib_1="spleen", rib_2="tumor", couch="vessel")
    save_case(source, 1, liver="liver", Rib1="spleen", RIB_2="tumor")
    options = {"rename": {"leber": "liver"}, "merge": {"Ribs": ["rib*"]}}
    result = convert(source, drop="Couch", **options)
    assert read_dataset_json(result)["labels"] == {"background": 0, "liver": 1, "Ribs": 2}
    assert "undrawn_labels" not in read_dataset_json(result)
    for case in ("s0", "s1"):
        assert np.array_equal(read_mask(result, case), create_label_map(liver=1, spleen=2, tumor=2))
    assert read_dataset_json(convert(source, keep="ribs,liver", **options))["labels"]["Ribs"] == 1
    with pytest.raises(InputError, match=r"--drop has 'cuoch', which matches no structure. Did you mean 'couch'"):
        convert(source, drop="cuoch")


def test_similar_names_are_pointed_out(convert, source):
    save_case(source, 0, kidney_left="liver", spleen="spleen")
    save_case(source, 1, L_Kidney="liver", spleen="spleen")
    assert any("--rename 'L_Kidney=kidney_left'" in warning for warning in convert(source).warnings)
    names = ["liver", "livre", "liver_old", "lung_l", "lung_r", "rib_1", "rib_2", "iliac_vein", "iliac_vena"]
    assert set(find_similar_names(names, [names[-2:]])) == {("liver", "livre"), ("liver", "liver_old")}


def test_nested_structures_become_regions_and_other_overlaps_follow_the_priority(convert, source):
    save_case(source, 0, tumor="tumor", vessel="vessel", whole_liver="liver")
    result = convert(source)
    dataset_json = read_dataset_json(result)
    assert not check_raw_dataset(result.directory).problems
    assert any("vessel over whole_liver" in warning for warning in result.warnings)
    assert np.array_equal(read_structure(result, "s0", "whole_liver"), create_label_map(liver=1, vessel=0))
    assert np.array_equal(read_structure(result, "s0", "tumor"), create_label_map(tumor=1))
    # nnU-Net must turn a perfect prediction of the regions back into the mask.
    manager = LabelManager(dataset_json["labels"], dataset_json["regions_class_order"])
    mask = read_mask(result, "s0")
    probabilities = np.stack([np.isin(mask, region) for region in manager.foreground_regions]).astype(np.float32)
    assert np.array_equal(manager.convert_probabilities_to_segmentation(probabilities), mask)

    result = convert(source, priority="tumor,whole liver", regions=False)
    assert np.array_equal(read_mask(result, "s0"), create_label_map(vessel=2, liver=3, tumor=1))
    assert "regions_class_order" not in read_dataset_json(result)


def test_a_missing_mask_is_not_drawn_and_an_empty_one_is_absent(convert, source):
    save_case(source, 0, liver="liver", spleen="spleen")
    save_case(source, 1, liver="liver", spleen=None)
    save_case(source, 2, liver="liver")
    save_case(source, 3, spleen="spleen")
    result = convert(source)
    assert read_dataset_json(result)["undrawn_labels"] == {"s2": ["spleen"], "s3": ["liver"]}
    assert not check_raw_dataset(result.directory).problems
    assert any(warning.startswith("s2, s3:") and "not drawn" in warning for warning in result.warnings)
    assert "undrawn_labels" not in read_dataset_json(convert(source, missing="absent"))

    edit_case_list(result, "s0", "not_drawn", "Liver")
    edit_case_list(result, "s1", "not_drawn", "spleen")
    edit_case_list(result, "s2", "absent", "spleen")
    result = convert(result.case_list)
    assert read_dataset_json(result)["undrawn_labels"] == {"s0": ["liver"], "s1": ["spleen"], "s3": ["liver"]}
    assert np.array_equal(read_mask(result, "s0"), create_label_map(spleen=2))


def test_a_merged_structure_is_drawn_only_with_all_its_parts(convert, source):
    save_case(source, 0, liver="liver", left="spleen", right="vessel")
    save_case(source, 1, liver="liver", left="spleen")
    result = convert(source, merge={"kidneys": ["left", "right"]})
    assert read_dataset_json(result)["undrawn_labels"] == {"s1": ["kidneys"]}
    assert np.array_equal(read_mask(result, "s1"), create_label_map(liver=2))


def test_a_missing_value_of_a_label_map_is_never_interpreted_silently(convert, source):
    labels = {"liver": 1, "spleen": 2}
    save_label_maps(source, {"liver": 1}, {"spleen": 2})
    with pytest.raises(InputError, match="may be partly labeled"):
        convert(source, labels=labels)
    result = convert(source, labels=labels, missing="not-drawn")
    assert read_dataset_json(result)["undrawn_labels"] == {"s0": ["spleen"], "s1": ["liver"]}

    save_label_maps(source, labels)
    result = convert(source, labels=labels)
    assert "undrawn_labels" not in read_dataset_json(result)
    assert any(warning.startswith("s1:") and "drawn and absent" in warning for warning in result.warnings)


def test_label_values_are_named_and_renumbered(convert, source):
    save_label_maps(source, {"liver": 255}, {"liver": 1})
    with pytest.raises(InputError, match=r"without a name \(1, 255\), and each has only one"):
        convert(source)
    assert np.array_equal(read_mask(convert(source, labels="liver"), "s0"), create_label_map(liver=1))

    save_label_maps(source, *[{"liver": 60, "spleen": 5, "vessel": 7}] * 2)
    assert list(read_dataset_json(convert(source))["labels"]) == ["background", "label_5", "label_7", "label_60"]
    with pytest.raises(InputError, match="the value 7, which has no name"):
        convert(source, labels={"liver": 60, "spleen": 5})
    result = convert(source, labels={"liver": 60, "spleen": 5, "ignore": 7})
    assert read_dataset_json(result)["labels"] == {"background": 0, "spleen": 1, "liver": 2, "ignore": 3}
    assert np.array_equal(read_mask(result, "s0"), create_label_map(liver=2, spleen=1, vessel=3))


def test_labels_and_channels_are_aligned_by_world_coordinates(convert, source):
    save_scan(create_scan(0), source / "s0/T1.nii", "PIL")
    # A linear function of position is interpolated exactly.
    coarse_affine = nib.affines.from_matvec(np.diag([4.0, 5.0, 4.5]), [-20, 21, 1])
    coarse_positions = nib.affines.apply_affine(coarse_affine, np.moveaxis(np.indices((12, 11, 9)), 0, -1))
    save_scan(create_image(coarse_positions @ [1, -2, 3], coarse_affine), source / "s0/T2.nii", "SRP")
    cropped = create_image(create_label_map(liver=1)).slicer[BOXES["liver"]]
    save_scan(cropped, source / "s0/liver.nii", "LPI")
    fine_affine = AFFINE @ nib.affines.from_matvec(np.eye(3) / 3, [-1 / 3] * 3)
    fine_voxels = np.kron(create_label_map(spleen=1), np.ones((3, 3, 3), np.uint8))
    save_scan(create_image(fine_voxels, fine_affine), source / "s0/spleen.nii", "ASL")
    result = convert(source, channels="T1,T2")
    assert np.array_equal(read_mask(result, "s0"), create_label_map(liver=1, spleen=2))
    positions = nib.affines.apply_affine(AFFINE, np.moveaxis(np.indices(SHAPE), 0, -1))
    assert np.allclose(read_channel(result, "s0", 1), positions @ [1, -2, 3], atol=1e-3)
    for path in result.directory.rglob("*.nii.gz"):
        stored = sitk.ReadImage(path)
        assert (stored.GetOrigin(), stored.GetSpacing()) == ((12, -30, 7), (1.5, 2, 3))


@pytest.mark.parametrize(
    ("file_name", "image"),
    [
        ("liver", create_image(create_label_map(liver=1), np.eye(4))),
        ("liver", create_image(create_label_map(liver=1), AFFINE @ nib.affines.from_matvec(np.eye(3), [3, 0, 0]))),
        ("liver", create_image(np.ones((4, 4, 4), np.uint8), AFFINE @ nib.affines.from_matvec(np.eye(3), [0, 0, 6]))),
        ("liver", create_image(np.ones((4, 4, 4), np.uint8), AFFINE @ nib.affines.from_matvec(np.eye(3), [90, 0, 0]))),
        ("T2", create_image(np.asarray(create_scan(1).dataobj), np.eye(4))),
    ],
)
def test_a_label_or_channel_that_lies_elsewhere_is_refused(convert, source, file_name, image):
    save_scan(create_scan(0), source / "s0/T1.nii")
    save_scan(create_scan(1), source / "s0/T2.nii")
    save_labels(source / "s0/liver.nii", liver=1)
    save_scan(image, source / f"s0/{file_name}.nii")
    with pytest.raises(InputError, match=f"{file_name}.* lies elsewhere"):
        convert(source, channels="T1,T2")


def test_a_file_that_is_binary_in_most_cases_is_a_mask_in_all(convert, source):
    for seed in range(3):
        save_case(source, seed, lesion="tumor")
    save_labels(source / "s1/lesion.nii", tumor=1, spleen=2)
    result = convert(source)
    assert np.array_equal(read_mask(result, "s1"), create_label_map(tumor=1, spleen=1))
    assert "s1: Several nonzero values were all taken as lesion." in result.warnings


def test_a_probability_map_is_refused(convert, source):
    save_case(source, 0, liver="liver")
    save_labels(source / "s0/spleen.nii", dtype=np.float32, spleen=0.9, vessel=0.3)
    with pytest.raises(InputError, match="Threshold it"):
        convert(source)
