"""Resuming and repeating `wmcg convert custom`, its review page, and the command."""

import re

import numpy as np
import pytest
from commands import run_entry_point
from custom_sources import create_label_map, create_scan, read_channel, read_mask, save_labels
from scans import load_voxels, save_scan

from wmcg_nnunet.datasets.checks import check_raw_dataset
from wmcg_nnunet.datasets.custom import reading
from wmcg_nnunet.errors import InputError


def save_cases(source, seeds):
    for seed in seeds:
        save_scan(create_scan(seed), source / f"s{seed}/ct.nii.gz")
        save_labels(source / f"s{seed}/liver.nii.gz", liver=1)


def test_an_interrupted_run_resumes_and_only_changed_cases_are_read_again(convert, source, raw_root, monkeypatch):
    save_cases(source, range(3))
    read_cases = []
    original_read_channel = reading.read_channel

    def read_or_interrupt(path):
        read_cases.append(path.parent.name)
        if len(read_cases) == 3:
            raise KeyboardInterrupt
        return original_read_channel(path)

    monkeypatch.setattr(reading, "read_channel", read_or_interrupt)
    with pytest.raises(KeyboardInterrupt):
        convert(source)
    assert not list(raw_root.glob("Dataset*"))
    convert(source)
    save_labels(source / "s1/liver.nii.gz", spleen=1)
    result = convert(source, rename={"liver": "organ"})
    assert read_cases == ["s0", "s1", "s2", "s2", "s1"]
    assert np.array_equal(read_mask(result, "s1"), create_label_map(spleen=1))
    assert len(list((result.case_list.parent / "cache").iterdir())) == 3


def test_no_work_is_overwritten(convert, source, tmp_path):
    save_cases(source, range(2))
    result = convert(source)
    edited_text = result.case_list.read_text().replace("s0,", "first,")
    result.case_list.write_text(edited_text)
    assert convert(result.case_list).training_cases == ["first", "s1"]
    assert any("cases-edited-1.csv" in warning for warning in convert(source).warnings)
    assert result.case_list.with_name("cases-edited-1.csv").read_text() == edited_text

    save_cases(tmp_path / "other", [7])
    with pytest.raises(InputError, match="converted from other images"):
        convert(tmp_path / "other")
    preprocessed = tmp_path / "nnUNet_preprocessed" / result.directory.name
    preprocessed.mkdir(parents=True)
    with pytest.raises(InputError, match=r"nnUNet_preprocessed.* is not overwritten"):
        convert(source)
    preprocessed.rmdir()
    save_scan(create_scan(9), result.directory / "imagesTr/s0_0000.nii.gz")
    with pytest.raises(InputError, match="is not overwritten"):
        convert(source)
    result.directory.rename(tmp_path / "edited dataset")
    assert np.array_equal(read_channel(convert(source), "s0"), load_voxels(create_scan(0)))


def test_the_page_shows_outliers_first_and_escapes_names(convert, source):
    save_cases(source, range(4))
    save_labels(source / "s2/liver.nii.gz", tumor=1)
    page = convert(source, rename={"liver": "<b>liver"}).review_page.read_text("utf-8")
    assert re.findall(r'<section id="(\w+)"', page)[0] == "s2"
    assert "Volume of &lt;b&gt;liver: 0.162 mL, where the median is 3.24." in page  # 18 and 360 voxels of 9 mm³
    assert "20 × 18 × 8 voxels of 1.5 × 2 × 3 mm" in page
    assert "<b>" not in page
    assert page.startswith("<!doctype html>")


@pytest.mark.integration
def test_the_command_converts_in_worker_processes_and_leaves_the_source_unchanged(source, raw_root, tmp_path):
    save_cases(source, range(2))
    for seed in range(2):
        save_labels(source / f"s{seed}/Milz.nii.gz", spleen=255)
    contents = {path: path.is_file() and path.read_bytes() for path in source.rglob("*")}
    arguments = ["--id", 5, "--channels", "CT", "--rename", "milz=spleen", "--name", "Clinic", "--jobs", 2]
    output = run_entry_point("wmcg", "convert", "custom", source, *arguments, environment={"nnUNet_raw": str(raw_root)})
    assert "Reading cases: 2 of 2" in output
    assert "Next: wmcg cv 5" in output
    assert contents == {path: path.is_file() and path.read_bytes() for path in source.rglob("*")}
    assert not check_raw_dataset(raw_root / "Dataset005_Clinic").problems
    mask = load_voxels(raw_root / "Dataset005_Clinic/labelsTr/s1.nii.gz")
    assert np.array_equal(mask, create_label_map(liver=1, spleen=2))
    page = raw_root / "conversions/005/review.html"
    overlays = re.findall(r'<img src="([^"]+)"', page.read_text("utf-8"))
    assert [(page.parent / overlay).read_bytes()[1:4] for overlay in overlays] == [b"PNG"] * 2
