"""Label lists, --organs and --map, as users write them."""

import json

import nibabel as nib
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scans import save_scan

from wmcg_nnunet.errors import InputError
from wmcg_nnunet.evaluation.report.labeling import parse_mappings
from wmcg_nnunet.images.label_lists import parse_label_selection, read_label_list


def save_planes(path, labels):
    """Save a label map with one plane per entry of `labels`."""
    save_scan(nib.Nifti1Image(np.tile(np.uint8(labels), (4, 4, 1)), np.eye(4)), path)


def get_dice(report):
    return {row["organ"]: row["dice"] for row in report["cases"]}


@pytest.mark.parametrize(
    "labels",
    [
        {"Background": 0, "liver": 1, "tumor": 2, "ignore": "4"},
        {"bg": "0", "liver": "1", "tumor": [2.0], "Ignore": [4]},
        {"0": "background", "1": "liver", "2": "tumor", "4": "ignore"},
    ],
)
def test_label_list_forms(run_report, tmp_path, labels):
    save_planes(tmp_path / "Task/labelsTr/a.nii.gz", [0, 1, 2, 4])
    save_planes(tmp_path / "masks/a.nii.gz", [0, 1, 2, 1])
    (tmp_path / "Task/dataset.json").write_text(json.dumps({"labels": labels}), "utf-8-sig")
    report = run_report("masks", "--labels", "Task/labelsTr")
    assert get_dice(report) == {"liver": 1, "tumor": 1}
    assert report["models"]["masks"]["notes"] == []
    assert get_dice(run_report("masks", "--labels", "Task/labelsTr", "--organs", "all=1+2")) == {"all": 1}


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ({"liver": "one"}, "gives 'liver' the id 'one'"),
        ({"liver": -1}, "the id -1"),
        ({"liver": 1.5}, "the id 1.5"),
        ({"liver": True}, "the id True"),
        ({"liver": []}, r"the id \[\]"),
        ({"liver": [0, 1]}, "must be 0"),
        ({"background": 2, "liver": 1}, "must be 0"),
        ({"liver": 1, "ignore": 1}, "one id that no other label has"),
        ({"background": 0}, "has no foreground label"),
        ({"Mean of organs": 1}, "reserved name"),
        (["background", "liver"], "needs an entry such as"),
    ],
)
def test_invalid_label_lists(tmp_path, labels, message):
    (tmp_path / "dataset.json").write_text(json.dumps({"labels": labels}))
    with pytest.raises(InputError, match=message):
        read_label_list(tmp_path / "dataset.json")


def test_real_decathlon_label_list(real_data):
    label_list = read_label_list(real_data / "Task04_Hippocampus/dataset.json")
    assert label_list.label_groups == {"Anterior": [1], "Posterior": [2]}


def test_unlisted_ids_are_scored_or_named(run_report, tmp_path):
    save_planes(tmp_path / "labels/a.nii.gz", [0, 1, 3, 3])
    save_planes(tmp_path / "masks/a.nii.gz", [255, 1, 3, 0])
    (tmp_path / "labels/dataset.json").write_text('{"labels": {"liver": 1}}')
    report = run_report("masks", "--labels", "labels")
    assert get_dice(report) == pytest.approx({"liver": 1, "3": 2 / 3, "255": 0})
    assert {row["mean"] for row in report["comparison"] if row["organ"] == "mean of organs"} == {1, 0}  # HD95 is 0
    assert "excluded from the mean of organs: 3, 255." in report["models"]["masks"]["notes"][0]

    report = run_report("masks", "--labels", "labels", "--organs", "liver=1")
    assert get_dice(report) == {"liver": 1}
    assert [note.partition(": ")[2] for note in report["models"]["masks"]["notes"]] == ["3.", "3, 255."]


def test_repeated_options_are_merged(run_report, tmp_path):
    save_planes(tmp_path / "labels/a.nii.gz", [0, 1, 2, 0])
    save_planes(tmp_path / "masks/a.nii.gz", [0, 5, 6, 1])
    options = "--organs", "liver=1", "--organs", "Background=0, tumor=2", "--map", "5=1", "--map", "6=2"
    report = run_report("masks", "--labels", "labels", *options)
    assert get_dice(report) == {"liver": 1, "tumor": 1}
    assert report["models"]["masks"]["notes"] == ["These labels occur in the masks, but are not scored: 1."]
    with pytest.raises(InputError, match="--labels applies to all sources"):
        run_report("masks", "--labels", "labels", "--labels", "masks")


@given(st.dictionaries(st.integers(1, 300), st.integers(0, 300), min_size=1), st.sampled_from(["", "a:b"]))
def test_mapping_is_independent_of_how_it_is_split(mapping, source_name):
    prefix = f"{source_name}:" if source_name else ""
    pairs = [f"{key}={target}" for key, target in mapping.items()]
    assert parse_mappings([prefix + ", ".join(pairs)]) == {source_name: mapping}
    assert parse_mappings([prefix + pair for pair in pairs]) == {source_name: mapping}


@pytest.mark.parametrize(
    ("parse", "texts", "message"),
    [
        (parse_mappings, ["5=1", "5=2"], "both 1 and 2"),
        (parse_mappings, ["5=1,5=2"], "both 1 and 2"),
        (parse_mappings, ["5"], "--map takes"),
        (parse_mappings, ["0=1"], "--map takes"),
        (parse_label_selection, ["liver=1", "Liver=2"], "distinct names"),
        (parse_label_selection, ["liver"], "--organs takes"),
    ],
)
def test_invalid_options(parse, texts, message):
    with pytest.raises(InputError, match=message):
        parse(texts)
