"""Several runs into one output directory lose no mask, and leave tables that describe the masks on disk."""

import csv
import itertools
import json
import shutil

import nibabel as nib
import nrrd
import numpy as np
import pydicom
import pytest
from scans import load_voxels, save_dicom, save_scan, truncate_file
from untrained import write_untrained_model

from wmcg_nnunet import Predictor, predict_files
from wmcg_nnunet.datasets.phantoms import make_phantom
from wmcg_nnunet.errors import InputError
from wmcg_nnunet.images import memory, overlay
from wmcg_nnunet.inference.outputs import PredictionWriter

FIRST_SCAN, SECOND_SCAN = (make_phantom(seed, (20, 18, 8), (4.0, 4.0, 13.0))[0] for seed in (1, 2))
VOXEL_ML = 4 * 4 * 13 / 1000
LABELS = {"liver": 1, "spleen": 2}


@pytest.fixture(scope="module")
def create_predictor(planned, tmp_path_factory):
    def create_untrained_predictor(labels=LABELS, **options):
        return Predictor(write_untrained_model(planned, tmp_path_factory.mktemp("model"), labels, **options), "cpu")

    return create_untrained_predictor


@pytest.fixture(scope="module")
def predictor(create_predictor):
    return create_predictor()


@pytest.fixture(scope="module")
def retrained(create_predictor):
    return create_predictor(seed=1)


@pytest.fixture(scope="module")
def first_run(predictor, tmp_path_factory):
    directory = tmp_path_factory.mktemp("first_run")
    scan = save_scan(FIRST_SCAN, directory / "first/ct.nii.gz")
    assert not predict_files(predictor, scan, directory / "out", ["nifti", "slicer"], probabilities=True)
    return directory


@pytest.fixture
def output(first_run, tmp_path):
    """The results of first/ct.nii.gz, which is in `tmp_path` too."""
    shutil.copytree(first_run, tmp_path, dirs_exist_ok=True)
    return tmp_path / "out"


def read_results(directory):
    return {path: path.read_bytes() for path in directory.rglob("*.*") if ".wmcg" not in path.parts}


def read_table(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def assert_volumes_describe_mask(directory):
    expected = [(load_voxels(directory / "ct.nii.gz") == label).sum() * VOXEL_ML for label in LABELS.values()]
    for name in ("volumes.csv", "ct_volumes.csv"):
        assert [float(row["volume_ml"]) for row in read_table(directory / name)] == pytest.approx(expected, abs=0.01)


def remove_provenance(directory):
    """Reduce the records to the keys that release 0.3.0 wrote."""
    for name in ("provenance.csv", "review.csv", "review.html"):
        (directory / name).unlink()
    for path in (directory / ".wmcg").glob("*.json"):
        record = json.loads(path.read_text())
        path.write_text(json.dumps({key: record[key] for key in ("name", "digests", "volumes")}))


@pytest.mark.parametrize("directory_name", ["first", "second"])
@pytest.mark.parametrize(
    "scan", [SECOND_SCAN, nib.Nifti1Image(load_voxels(FIRST_SCAN), FIRST_SCAN.affine + np.eye(4, k=3))]
)
def test_another_scan_with_the_same_name_replaces_nothing(predictor, output, directory_name, scan):
    before = read_results(output)
    (reason,) = predict_files(predictor, save_scan(scan, output.parent / directory_name / "ct.nii.gz"), output).values()
    assert "belongs to another scan" in reason
    assert "first/ct.nii.gz" in reason
    assert read_results(output) == before


def test_another_scan_is_refused_in_another_format_until_the_masks_are_moved(predictor, output):
    (output / "ct.nii.gz").unlink()
    scan = save_scan(SECOND_SCAN, output.parent / "second/ct.nii.gz")
    assert "ct.seg.nrrd belongs to another scan" in predict_files(predictor, scan, output)[str(scan)]
    (output / "ct.seg.nrrd").unlink()
    (output / "probabilities/ct.nii.gz").unlink()
    assert not predict_files(predictor, scan, output)
    assert_volumes_describe_mask(output)


def test_a_concurrent_run_is_detected_before_writing(predictor, tmp_path, monkeypatch):
    predict_preprocessed = predictor.predict_preprocessed
    other_scan = save_scan(FIRST_SCAN, tmp_path / "first/ct.nii")

    def predict_after_other_run(*arguments):
        monkeypatch.undo()
        assert not predict_files(predictor, other_scan, tmp_path / "out")
        return predict_preprocessed(*arguments)

    monkeypatch.setattr(predictor, "predict_preprocessed", predict_after_other_run)
    (reason,) = predict_files(predictor, save_scan(SECOND_SCAN, tmp_path / "second/ct.nii"), tmp_path / "out").values()
    assert "belongs to another scan" in reason
    assert np.array_equal(load_voxels(tmp_path / "out/ct.nii.gz"), load_voxels(predictor(FIRST_SCAN)))


def test_another_model_updates_every_format_of_a_moved_scan(retrained, output):
    before = load_voxels(output / "ct.nii.gz")
    scan = (output.parent / "first").rename(output.parent / "moved") / "ct.nii.gz"
    assert not predict_files(retrained, scan, output)
    mask = load_voxels(output / "ct.nii.gz")
    assert not np.array_equal(mask, before)
    assert np.array_equal(nrrd.read(str(output / "ct.seg.nrrd"))[0], mask)
    assert np.mean(load_voxels(output / "probabilities/ct.nii.gz").argmax(-1) == mask) > 0.99
    assert_volumes_describe_mask(output)
    rows = read_table(output / "provenance.csv")
    assert [(row["file"], row["source"]) for row in rows] == [("ct.nii.gz", str(scan)), ("ct.seg.nrrd", str(scan))]
    assert all(str(retrained.model.directory) in row["model"] for row in rows)


@pytest.mark.parametrize("removed", ["nothing", ".wmcg/*.json", "dataset.json"])
def test_a_model_with_other_labels_is_refused(create_predictor, output, removed):
    for path in output.glob(removed):
        path.unlink()
    for name in ("volumes.csv", "provenance.csv", "review.csv", "review.html"):
        (output / name).unlink()
    before = read_results(output)
    with pytest.raises(InputError, match=r"'spleen' is \[2\] there and \[1\] in the model"):
        predict_files(
            create_predictor({"spleen": 1, "liver": 2}), save_scan(SECOND_SCAN, output.parent / "b.nii"), output
        )
    assert read_results(output) == before


def test_other_labels_are_accepted_once_the_masks_are_gone(create_predictor, output):
    for name in ("ct.nii.gz", "ct.seg.nrrd"):
        (output / name).unlink()
    assert not predict_files(create_predictor({"lung": 1}), save_scan(SECOND_SCAN, output.parent / "b.nii"), output)
    assert json.loads((output / "dataset.json").read_text())["labels"] == {"background": 0, "lung": 1}


def test_results_without_a_source_are_replaced_only_if_reproduced(predictor, output):
    remove_provenance(output)
    before = (output / "ct.nii.gz").read_bytes()
    (reason,) = predict_files(predictor, save_scan(SECOND_SCAN, output.parent / "second/ct.nii.gz"), output).values()
    assert "no recorded source" in reason
    assert (output / "ct.nii.gz").read_bytes() == before
    assert_volumes_describe_mask(output)
    assert not predict_files(predictor, output.parent / "first", output)
    assert all(row["source"].endswith("first/ct.nii.gz") for row in read_table(output / "provenance.csv"))


def test_a_failed_write_changes_no_file(retrained, output, monkeypatch):
    def raise_disk_full(*_):
        raise OSError("No space left on device")

    before = read_results(output)
    monkeypatch.setattr(overlay, "save_overlay", raise_disk_full)
    assert predict_files(retrained, output.parent / "first", output)
    assert read_results(output) == before


def test_a_killed_run_leaves_no_outdated_table(retrained, output, monkeypatch):
    monkeypatch.setattr(PredictionWriter, "write_summaries", lambda _: None)
    assert not predict_files(retrained, output.parent / "first", output)
    assert not (output / "volumes.csv").exists()


@pytest.mark.parametrize("modify_file", [truncate_file, lambda path: path.unlink()])
def test_volumes_of_edited_or_deleted_masks_do_not_outlast_a_failed_run(predictor, output, modify_file):
    for name in ("ct.nii.gz", "ct.seg.nrrd"):
        modify_file(output / name)
    truncate_file(output.parent / "first/ct.nii.gz")
    assert predict_files(predictor, output.parent / "first", output)
    assert read_table(output / "volumes.csv") == []
    assert not (output / "ct_volumes.csv").exists()


@pytest.mark.parametrize("formats", [["dicom-seg"], ["nifti", "dicom-seg"]])
def test_a_failed_seg_leaves_volumes_only_if_a_mask_was_written(predictor, tmp_path, formats):
    for path in save_dicom(FIRST_SCAN, tmp_path / "ct"):
        data = pydicom.dcmread(path)
        data.FrameOfReferenceUID = ""
        data.save_as(path)
    (reason,) = predict_files(predictor, tmp_path / "ct", tmp_path / "out", formats).values()
    assert "no FrameOfReferenceUID" in reason
    assert {(tmp_path / "out" / name).exists() for name in ("ct.nii.gz", "ct_volumes.csv")} == {"nifti" in formats}


def test_nested_regions_in_volumes_and_the_overlay(create_predictor, tmp_path, monkeypatch):
    regions = {"whole tumor": [1, 2], "core": [2]}
    predictor = create_predictor(regions, regions_class_order=[1, 2])
    legends = []

    def record_legend(path, image, labels, names, title):
        path.touch()
        legends.append(names)

    monkeypatch.setattr(overlay, "save_overlay", record_legend)
    assert not predict_files(predictor, save_scan(FIRST_SCAN, tmp_path / "ct.nii"), tmp_path / "out")
    mask = load_voxels(tmp_path / "out/ct.nii.gz")
    expected = [np.isin(mask, labels).sum() * VOXEL_ML for labels in regions.values()]
    assert expected[0] > expected[1] > 0
    assert predictor.regions == regions
    assert [float(row["volume_ml"]) for row in read_table(tmp_path / "out/volumes.csv")] == pytest.approx(expected)
    assert legends == [predictor.labels] == [{1: "whole tumor without core", 2: "core"}]


def test_memory_for_prediction_is_checked_before_any_voxel_is_read(predictor, tmp_path, monkeypatch):
    """The file can be loaded in this memory, and its voxels are missing, so reading them would be another error."""
    path = save_scan(make_phantom(0, (64, 64, 16), (4.0, 4.0, 13.0))[0], tmp_path / "ct.nii.gz")
    truncate_file(path)
    monkeypatch.setattr(memory, "get_available_memory", lambda: 64 * 64 * 16 * 10)
    assert "GB are free" in predict_files(predictor, path, tmp_path / "out")[str(path)]
    for scan in (path, nib.load(path)):
        with pytest.raises(InputError, match="GB are free"):
            predictor(scan)


def test_a_scan_that_fits_only_after_the_previous_one_is_retried(predictor, tmp_path, monkeypatch):
    for name in "ab":
        save_scan(FIRST_SCAN, tmp_path / f"in/{name}.nii")
    load_channels = predictor.load_channels
    call_numbers = itertools.count()

    def load_unless_prefetching(*arguments):
        if next(call_numbers) == 1:
            raise memory.InsufficientMemoryError("The scan needs more memory.")
        return load_channels(*arguments)

    monkeypatch.setattr(predictor, "load_channels", load_unless_prefetching)
    assert not predict_files(predictor, tmp_path / "in", tmp_path / "out")
    assert (tmp_path / "out/b.nii.gz").is_file()
