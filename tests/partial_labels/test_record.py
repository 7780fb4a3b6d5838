"""The record of undrawn labels as a user writes it: its meaning, its checks, and reports on its references."""

import json
from pathlib import Path

import numpy as np
import pytest
from custom_dataset import LABELS, CustomDataset, make_case, save_volume
from hypothesis import given
from hypothesis import strategies as st

from wmcg_nnunet.config.undrawn_labels import UndrawnLabels
from wmcg_nnunet.datasets.checks import check_raw_dataset
from wmcg_nnunet.datasets.partial_labels import write_undrawn_labels
from wmcg_nnunet.errors import InputError
from wmcg_nnunet.evaluation.report.run import write_report
from wmcg_nnunet.images.label_lists import parse_label_selection
from wmcg_nnunet.results.summaries import summarize_cases

REGIONS = {"kidney": [1, 2, 3], "masses": [2, 3], "tumor": [3], "liver": [4]}
FULL_MASK = make_case(0)[1]
LEFT_MASK = FULL_MASK * (FULL_MASK == 1)


def parse_record(record, labels=LABELS):
    return UndrawnLabels.parse({"labels": labels, "undrawn_labels": record}, Path("dataset.json"))


@pytest.fixture
def dataset(tmp_path):
    dataset = CustomDataset(tmp_path)
    for name, mask in {"full": FULL_MASK, "site b_1": LEFT_MASK, "site b_2": LEFT_MASK, "absent": LEFT_MASK}.items():
        dataset.add_case(name, mask=mask)
    return dataset


def list_problems(dataset):
    return [problem.format() for problem in check_raw_dataset(dataset.raw).problems]


def test_the_writer_stores_only_undrawn_labels():
    dataset_json = {"labels": LABELS}
    assert write_undrawn_labels(Path(), dataset_json, {"a": []}) is dataset_json
    written = write_undrawn_labels(Path(), dataset_json, {"a": [], "b": ("kidney_left",)})
    assert written == {"labels": LABELS, "undrawn_labels": {"b": ["kidney_left"]}}
    assert dataset_json == {"labels": LABELS}
    with pytest.raises(InputError, match="'liver' for 'a'"):
        write_undrawn_labels(Path(), dataset_json, {"a": ["liver"]})


def test_a_case_lacks_the_labels_of_every_matching_key():
    record = parse_record({"a*": "tumor", "a[1]": ["liver"], "*z": ["masses"]}, REGIONS)
    undrawn = {case: list(record.get_annotation(case).undrawn) for case in ("a[1]", "a1", "az", "ba")}
    assert undrawn == {"a[1]": ["tumor", "liver"], "a1": ["tumor"], "az": ["masses", "tumor"], "ba": []}


@given(st.sets(st.sampled_from(list(REGIONS))), st.sets(st.integers(1, 4), min_size=1))
def test_a_group_of_ids_is_drawn_if_painting_the_drawn_regions_reproduces_it(undrawn, group):
    full_mask = np.arange(5)
    painted = np.zeros(5, int)
    for name, ids in REGIONS.items():
        if name not in undrawn:
            painted[np.isin(full_mask, ids)] = ids[0]
    annotation = parse_record({"a": sorted(undrawn)}, REGIONS).get_annotation("a")
    assert annotation.is_drawn(group) == np.array_equal(np.isin(painted, list(group)), np.isin(full_mask, list(group)))
    assert {name for name, ids in REGIONS.items() if not annotation.is_drawn(ids)} == undrawn
    assert not annotation.find_conflicts(painted)
    assert set(annotation.find_conflicts(full_mask)) == undrawn


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"undrawn_labels": ["site b_1"]}, "must map cases to lists of labels"),
        ({"undrawn_labels": {"site b_1": [2]}}, "must list quoted label names"),
        ({"undrawn_labels": {"site b_1": ["Kidney Right"]}}, "Did you mean 'kidney_right'?"),
        ({"undrawn_labels": {"site b_1": ["background"]}}, "not a foreground label"),
        ({"undrawn_labels": {"site b_1.nii.gz": ["kidney_right"]}}, "is 'site b_1'"),
        ({"undrawn_labels": {"site c_*": ["kidney_right"]}}, "match no case"),
        ({"undrawn_labels": {"full": ["kidney_right"]}}, "full: The mask holds kidney_right"),
        ({"undrawn_labels": {"absent": ["kidney_left", "kidney_right"]}}, "leaves no label drawn"),
        ({"undrawn_labels": {"*": ["kidney_right"]}}, "lists kidney_right for every case"),
        ({"Undrawn Labels": {"site b_1": ["kidney_right"]}}, 'Rename it to "undrawn_labels"'),
        ({"undrawn_labels_sha256": "0"}, "is a model's copy"),
    ],
)
def test_a_faulty_record_is_an_error(dataset, entries, message):
    dataset.describe(**entries)
    assert any(message in problem for problem in list_problems(dataset))


def test_a_repeated_case_is_an_error(dataset):
    dataset.describe(undrawn_labels={"site b_1": ["kidney_right"], "site b_2": []})
    assert not list_problems(dataset)
    path = dataset.raw / "dataset.json"
    path.write_text(path.read_text().replace('"site b_2": []', '"site b_2": "kidney_right", "site b_1": []'))
    assert "'site b_1' is repeated" in list_problems(dataset)[0]


def test_a_report_tells_undrawn_from_absent(dataset, tmp_path):
    dataset.describe(undrawn_labels={"site b_*": ["kidney_right"], "site c_1": ["kidney_right"]})
    references = dataset.raw / "labelsTr"
    for path in references.iterdir():
        save_volume(tmp_path / "both" / path.name, FULL_MASK)
        save_volume(tmp_path / "left" / path.name, LEFT_MASK)
    selection = parse_label_selection(["left=1,right=2,kidneys=1+2"])
    report = write_report([tmp_path / "both", tmp_path / "left"], tmp_path / "report", references, selection=selection)
    outcomes = {(row["case"], row["organ"]): row["outcome"] for row in report["cases"] if row["model"] == "both"}
    assert outcomes["absent", "right"] == "false positive"
    assert [outcomes["site b_1", name] for name in ("left", "right", "kidneys")] == ["found", "not drawn", "not drawn"]
    rows = [row for row in report["comparison"] if (row["organ"], row["metric"]) == ("right", "dice")]
    assert [(row["cases"], row["mean"]) for row in rows] == [(2, 0.5), (2, 0.5)]
    page = (tmp_path / "report/report.html").read_text("utf-8")
    assert "Not drawn in the reference, so not scored: right (2), kidneys (2)." in page
    assert "site c_1" in report["models"]["both"]["notes"][0]

    save_volume(references / "site b_1.nii.gz", FULL_MASK)
    with pytest.raises(InputError, match=r"site b_1\.nii\.gz holds kidney_right"):
        write_report([tmp_path / "both"], tmp_path / "report", references)


def test_the_foreground_mean_omits_a_label_that_no_case_has_drawn():
    results = [{"reference_file": "a.nrrd", "metrics": {1: {"Dice": 0.8}, 2: {"Dice": 0.0}}}]
    summary = summarize_cases(results, parse_record({"a": ["kidney_right"]}), ".nrrd")
    assert json.dumps(summary["mean"]) == '{"1": {"Dice": 0.8}, "2": {"Dice": NaN}}'
    assert summary["foreground_mean"] == {"Dice": 0.8}
