import json
import shutil
from itertools import product

import blosc2
import numpy as np
import pytest
import torch
from custom_dataset import LABELS, CustomDataset, make_case, save_volume
from hypothesis import given, settings
from hypothesis import strategies as st
from nnunetv2.utilities.label_handling.label_handling import LabelManager

from wmcg_nnunet.datasets.checks import check_dataset, preprocessed
from wmcg_nnunet.datasets.checks.labels import check_declared_labels, find_distinct_values
from wmcg_nnunet.errors import InputError

pytestmark = pytest.mark.xdist_group("checks")


def list_findings(is_error=True):
    return [problem.format() for problem in check_dataset("1").problems if problem.is_error == is_error]


def assert_findings(findings, *expected):
    """Each entry of `expected` holds the words of exactly one finding."""
    for words in expected:
        assert sum(all(word in finding for word in words) for finding in findings) == 1, (words, findings)
    assert len(findings) == len(expected), findings


@pytest.fixture
def dataset(tmp_path, monkeypatch):
    dataset = CustomDataset(tmp_path / "my study")
    for name, value in dataset.environment.items():
        monkeypatch.setenv(name, value)
    dataset.add_cases(["RAS"] * 5)
    dataset.describe()
    return dataset


def test_a_correct_dataset_has_no_findings(workspace):
    assert "Checked 10 cases: 0 errors, 0 warnings" in workspace.run("wmcg", "check", 1)


def test_every_problem_of_the_raw_files_is_listed_at_once(dataset):
    image, mask = make_case(0)
    dataset.add_case("binary_a", mask=np.uint8(255) * (mask > 0))
    dataset.add_case("binary_b", mask=np.uint8(255) * (mask > 0))
    dataset.add_case("interpolated", mask=mask / np.float32(2))
    dataset.add_case("cropped", mask=mask[1:])
    dataset.add_case("flipped_with_header", mask_orientation="LAS")
    dataset.add_case("header_lost", "LPS")
    save_volume(dataset.raw / "labelsTr/header_lost.nii.gz", mask, affine=np.eye(4))
    dataset.add_case("truncated")
    (dataset.raw / "labelsTr/truncated.nii.gz").write_bytes(b"\x1f\x8b")
    save_volume(dataset.raw / "imagesTr/unlabeled_0000.nii.gz", image)
    save_volume(dataset.raw / "imagesTr/second_0001.nii.gz", image)
    save_volume(dataset.raw / "imagesTr/uncompressed_0000.nii", image)
    (dataset.raw / "imagesTr/._case_00_0000.nii.gz").touch()
    (dataset.raw / "imagesTr/.DS_Store").touch()
    dataset.describe()
    assert_findings(
        list_findings(),
        ("binary_a, binary_b:", "255"),
        ("interpolated:", "non-integer"),
        ("cropped:", "another shape"),
        ("header_lost:", "RAS", "LPS"),
        ("truncated:", "unreadable"),
        ("unlabeled:", "no mask"),
        ("second:", "_0000.nii.gz"),
        ("._case_00:", "hidden"),
    )
    assert_findings(list_findings(is_error=False), ("uncompressed_0000.nii",))
    assert "8 errors, 1 warnings" in dataset.run("wmcg", "check", 1, status=1)


@pytest.mark.parametrize(
    ("entries", "expected"),
    [
        ({"labels": {"background": 0, "a": 1, "b": 4}}, "consecutive"),
        ({"labels": {"0": "background", "1": "a"}}, "must map names to ids"),
        ({"labels": {"Background": 0, "a": 1}}, "lower case"),
        ({"labels": {"background": 0}}, "besides the background"),
        ({"labels": LABELS | {"ignore": "3"}}, "the number 3"),
        ({"labels": LABELS | {"ignore": 255}}, "the number 3"),
        ({"labels": {"background": 0, "all": [1, 2], "core": 2}}, "Set it to [1, 2]"),
        ({"labels": {"background": 0, "all": [1, 2], "core": 2}, "regions_class_order": [2, 1]}, "Set it to [1, 2]"),
        ({"labels": {"background": 0, "core": 2, "all": [1, 2]}, "regions_class_order": [2, 1]}, "before those"),
    ],
)
def test_faulty_labels_are_refused_before_any_work(workspace, entries, expected):
    assert_findings(list(check_declared_labels(entries)), (expected,))
    workspace.edit(workspace.preprocessed / "dataset.json", lambda content: content.update(entries))
    with pytest.raises(InputError) as error:
        workspace.trainer()
    assert expected in str(error.value)
    assert not workspace.results.exists()


@settings(max_examples=100)
@given(st.lists(st.sets(st.integers(1, 3), min_size=1), min_size=1, max_size=3).filter(lambda r: len(r[0]) > 1))
def test_a_region_order_passes_exactly_if_nnunet_restores_a_perfect_prediction(regions):
    labels = {"background": 0} | {f"region {index}": sorted(region) for index, region in enumerate(regions)}
    mask = np.array([0, *set().union(*regions)])
    truth = np.stack([np.isin(mask, list(region)) for region in regions])
    for order in map(list, product((1, 2, 3), repeat=len(regions))):
        written = LabelManager(labels, order).convert_probabilities_to_segmentation(torch.tensor(truth).float())
        is_restored = np.array_equal([np.isin(written, list(region)) for region in regions], truth)
        assert is_restored != any(check_declared_labels({"labels": labels, "regions_class_order": order}))


@given(st.lists(st.integers(-1, 300), min_size=1, max_size=50))
def test_distinct_values(values):
    assert find_distinct_values(np.array(values)) == sorted(set(values) - {0})


def test_training_names_the_broken_cases_without_the_raw_files(dataset):
    _, mask = make_case(0)
    dataset.add_case("binary", mask=np.uint8(255) * (mask > 0))
    dataset.add_case("interpolated", mask=mask / np.float32(2))
    dataset.add_case("flipped_mask", mask_orientation="LAS")
    dataset.add_case("not_a_number")
    dataset.describe()
    dataset.plan()
    shutil.rmtree(dataset.raw)
    (dataset.preprocessed / "nnUNetPlans_3d_fullres/case_01_seg.b2nd").write_bytes(b"")
    (dataset.preprocessed / "gt_segmentations/case_02.nii.gz").unlink()
    stored = blosc2.open(dataset.preprocessed / "nnUNetPlans_3d_fullres/not_a_number.b2nd", mode="a")
    stored[0, 0, 0, 0] = np.nan
    expected = [("binary:", "255"), ("interpolated:", "non-integer"), ("flipped_mask:", "LAS", "WMCGPlanner")]
    expected += [("not_a_number:", "NaN"), ("case_01:", "nnUNetv2_preprocess -d 1"), ("case_02:", "gt_segmentations")]
    assert_findings(dataset.train(status=1).partition("as it is:\n")[2].splitlines(), *expected)
    assert not dataset.results.exists()


def test_a_channel_in_another_orientation_is_found_under_nnunets_plans(dataset):
    for path in list(dataset.raw.glob("imagesTr/*")):
        orientation = "LAS" if "case_03" in path.name else "RAS"
        save_volume(path.with_name(path.name.replace("_0000", "_0001")), make_case(0)[0], orientation)
    dataset.describe(channel_names={"0": "T1", "1": "T2"})
    assert not list_findings()
    dataset.plan()
    with pytest.raises(InputError, match="case_03: Channel 1 is stored in the orientation LAS"):
        dataset.trainer()


def test_voxels_are_read_again_only_after_a_change(workspace, monkeypatch):
    assert not list_findings()
    shapes = []
    monkeypatch.setattr(preprocessed, "_is_finite", lambda image: shapes.append(image.shape))
    assert not list_findings()
    (workspace.preprocessed / "nnUNetPlans_3d_fullres/phantom_004.b2nd").touch()
    assert_findings(list_findings(), ("phantom_004:", "NaN"))
    assert len(shapes) == 1


TRAINING = [f"phantom_{index:03}" for index in range(9)]


@pytest.mark.parametrize(
    ("split", "expected"),
    [
        ([{"train": TRAINING, "val": ["phantom_09"]}], "phantom_09: .*closest to 'phantom_09' is 'phantom_009'"),
        ([{"train": TRAINING, "val": ["phantom_009", "phantom_001"]}], "phantom_001: .*its training cases"),
        ([{"train": TRAINING, "val": ["phantom_009"] * 2}], "phantom_009: .*repeats"),
        ([{"train": TRAINING, "val": []}], "needs a case"),
        ([{"train": TRAINING, "validation": ["phantom_009"]}], "must list quoted names"),
        ([{"train": [1, 2], "val": [3]}], "must list quoted names"),
        ({"train": TRAINING, "val": ["phantom_009"]}, "list of folds"),
    ],
)
def test_a_faulty_split_is_refused(workspace, split, expected):
    (workspace.preprocessed / "splits_final.json").write_text(json.dumps(split))
    with pytest.raises(InputError, match=expected) as error:
        workspace.trainer()
    assert "splits_final.json" in str(error.value).splitlines()[-1]


def test_a_split_with_a_byte_order_mark_trains_and_the_log_names_the_unused_cases(workspace):
    split = [{"train": TRAINING[:7], "val": ["phantom_009"]}]
    (workspace.preprocessed / "splits_final.json").write_text(json.dumps(split), encoding="utf-8-sig")
    shutil.copy(workspace.raw / "imagesTr/phantom_000_0000.nii.gz", workspace.raw / "imagesTr/added_0000.nii.gz")
    warnings = [line for line in workspace.train().splitlines() if "WARNING" in line]
    assert_findings(warnings, ("phantom_007, phantom_008:", "in no fold"), ("added:", "not preprocessed"))
    assert workspace.is_validated(0)
