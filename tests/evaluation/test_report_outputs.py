"""The report's tables are consistent, edited files are kept, and its inputs are checked before they are loaded."""

import csv
import gzip
import pickle
import re
import shutil

import nibabel as nib
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from nnunetv2.postprocessing.remove_connected_components import remove_all_but_largest_component_from_segmentation
from scans import load_voxels, save_scan
from scipy.stats import wilcoxon

from wmcg_nnunet.errors import InputError
from wmcg_nnunet.evaluation.report import loading
from wmcg_nnunet.evaluation.report.entries import find_entries
from wmcg_nnunet.evaluation.robustness import transforms
from wmcg_nnunet.evaluation.robustness.run import measure_robustness
from wmcg_nnunet.evaluation.robustness.summary import summarize_scores
from wmcg_nnunet.evaluation.statistics import compute_mean_of_labels, compute_wilcoxon_p
from wmcg_nnunet.images import memory


def save_line(path, start, stop):
    """Save label 1 from `start` to `stop`, next to a constant label 2."""
    labels = np.zeros((20, 3, 3), np.uint8)
    labels[start:stop, 0] = 1
    labels[:, 2] = 2
    save_scan(nib.Nifti1Image(labels, np.eye(4)), path)


@pytest.fixture
def sources(tmp_path):
    """Five of eight cases have label 1. The second source also predicts it in a sixth."""
    for index in range(8):
        length = 10 if index < 5 else 0
        save_line(tmp_path / f"labels/{index}.nii.gz", 0, length)
        save_line(tmp_path / f"first/{index}.nii.gz", 2, 2 + length)
        save_line(tmp_path / f"second/{index}.nii.gz", 1, 1 + (3 if index == 5 else length))
    return "first", "second", "--labels", "labels"


def test_tables_are_consistent_and_show_case_counts(run_report, sources, tmp_path):
    report = run_report(*sources)
    texts = {name: (tmp_path / "out" / name).read_text("utf-8") for name in ("table.md", "table.tex", "report.html")}
    assert re.search(r"\| 1 \| 0\.833 ± \S+ \| 0\.750 ± \S+ \(-0\.083, p = \S+\) \| 6 \|", texts["table.md"])
    assert re.search(r"\n1 & 0\.833 .* & 0\.750 .*\(-0\.083, .* & 6 \\\\", texts["table.tex"])
    assert "<td>1</td><td>0.833</td><td>0.750 (-0.083)</td><td>6</td>" in texts["report.html"]
    assert "0.750 − 0.833 = -0.083" in texts["report.html"]

    rows = list(csv.DictReader((tmp_path / "out/comparison.csv").read_text().splitlines()))
    baseline = {(row["organ"], row["metric"]): row for row in rows if row["model"] == "first"}
    assert baseline["1", "dice"]["true_negatives"] == "1"
    for row in (row for row in rows if row["model"] == "second"):
        baseline_row = baseline[row["organ"], row["metric"]]
        assert row["cases"] == baseline_row["cases"]
        assert float(row["mean"]) - float(baseline_row["mean"]) == pytest.approx(float(row["difference"]))
    for row in report["differences"]:
        assert row["model_mean"] - row["baseline_mean"] == pytest.approx(row["mean"])
    cells = re.findall(r"\| ([\d.]+) ± \S+ \| ([\d.]+) ± \S+ \(([-+][\d.]+)", texts["table.md"])
    assert len(cells) == 9
    assert all(float(second) - float(first) == pytest.approx(float(change)) for first, second, change in cells)


def test_one_case_of_a_rare_label_is_not_a_significant_gain():
    """Every case's mean difference is negative, but the rare label makes the mean of labels positive."""
    differences = np.full((8, 3), np.nan)
    differences[:, :2] = -np.linspace(0.2, 0.3, 8)[:, None]
    differences[7, 2] = 0.55
    assert compute_mean_of_labels(differences) > 0
    assert wilcoxon(np.nanmean(differences, 1)).pvalue < 0.01
    assert compute_wilcoxon_p(differences) > 0.05


@given(st.integers(0, 999))
def test_robustness_differences_match_the_means(seed):
    """Label 2 is absent from the first two cases, and is predicted under some transforms."""
    generator = np.random.default_rng(seed)

    def draw_dice(case):
        return [generator.random(), generator.random() if case > 1 else generator.choice([None, None, None, 0.0])]

    rows_by_model = {
        model: [
            {"case": str(case), "family": family, "amount": amount, "rmse": 0.1}
            | {key: draw_dice(case) for key in ("dice", "dice_interpolated", "agreement")}
            for case in range(4)
            for family, amount in [("upright", 0), ("cone", 45), ("cone", 45), ("cone", 22.5)]
        ]
        for model in ("first", "second")
    }
    summary = summarize_scores(["1", "2"], rows_by_model, {})["summary"]
    for baseline_row, row in zip(summary["first"], summary["second"], strict=True):
        assert row["change"]["mean"] == pytest.approx(row["dice"]["mean"] - summary["second"][0]["dice"]["mean"])
        assert row["minus_first"]["mean"] == pytest.approx(row["dice"]["mean"] - baseline_row["dice"]["mean"])


def test_edited_files_are_kept(run_report, sources, tmp_path):
    run_report(*sources)
    run_report(*sources, "--tolerance", "2")
    for name in ("table.tex", "differences.csv"):
        path = tmp_path / "out" / name
        original = path.read_bytes()
        path.write_bytes(original + b"edited")
        expected = {file: file.read_bytes() for file in (tmp_path / "out").glob("[!.]*")}
        with pytest.raises(InputError, match=f"were edited.*: {name}"):
            run_report(*sources[1:])
        assert {file: file.read_bytes() for file in (tmp_path / "out").glob("[!.]*")} == expected
        path.write_bytes(original)
    run_report(*sources[1:])
    assert not (tmp_path / "out/differences.csv").exists()


def test_memory_is_checked_from_the_header(run_report, sources, tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "get_available_memory", lambda: 3000)
    assert loading.choose_worker_count(find_entries([tmp_path / "first"], tmp_path / "labels")) == 1

    # The file cannot be loaded, so the expected message can only come from its header.
    header = nib.Nifti1Header()
    header.set_data_shape((500, 500, 400))
    header.set_data_dtype(np.uint8)
    header.set_data_offset(352)
    content = gzip.compress(header.binaryblock + np.random.default_rng(0).bytes(200_000).rjust(200_004, b"\0"))
    (tmp_path / "second/7.nii.gz").write_bytes(content)
    monkeypatch.setattr(memory, "get_available_memory", lambda: 10**9)
    with pytest.raises(InputError, match=r"Scoring second/7\.nii\.gz needs about .* GB"):
        run_report(*sources)
    assert not (tmp_path / "out").exists()


@pytest.fixture
def model_copy(trained, tmp_path, monkeypatch):
    for name, value in trained.environment.items():
        monkeypatch.setenv(name, value)
    return shutil.copytree(trained.model("learned"), tmp_path / trained.model("learned").name)


def test_postprocessing_is_applied(run_report, trained, model_copy, tmp_path):
    """nnU-Net's function gives the expected masks. It keeps one component of all labels together."""
    (model_copy / "crossval_results_folds_0_1").mkdir()
    steps = [remove_all_but_largest_component_from_segmentation], [{"labels_or_regions": [1, 2, 3]}]
    (model_copy / "crossval_results_folds_0_1/postprocessing.pkl").write_bytes(pickle.dumps(steps))
    expected = {True: {}, False: {}}
    for path in sorted(model_copy.glob("fold_*/validation/*.nii.gz")):
        mask = load_voxels(path)
        reference = load_voxels(trained.raw / "labelsTr" / path.name)
        masks = {True: remove_all_but_largest_component_from_segmentation(mask, [1, 2, 3]), False: mask}
        for postprocess, labels in masks.items():
            overlaps = [np.sum((labels == label) & (reference == label)) for label in (1, 2, 3)]
            sizes = [np.sum(labels == label) + np.sum(reference == label) for label in (1, 2, 3)]
            expected[postprocess][path.name[:-7]] = (2 * np.divide(overlaps, sizes)).tolist()
    case = max(expected[True], key=lambda case: np.abs(np.subtract(expected[True][case], expected[False][case])).max())
    assert expected[True][case] != pytest.approx(expected[False][case], abs=0.02)

    for postprocess, option in {True: "--postprocess", False: "--no-postprocess"}.items():
        report = run_report(model_copy, option)
        assert [row["dice"] for row in report["cases"] if row["case"] == case] == pytest.approx(
            expected[postprocess][case]
        )
        # The second run must not reuse the first one's cached scores.
        robustness = measure_robustness(
            [model_copy],
            transforms.create_cone()[:1],
            tmp_path / "robustness",
            torch.device("cpu"),
            postprocess=postprocess,
        )
        actual = next(row["dice"] for row in robustness["cases"][model_copy.name] if row["case"] == case)
        assert actual == pytest.approx(expected[postprocess][case], abs=0.01)


def test_fold_all_has_no_held_out_cases(run_report, trained, model_copy, tmp_path):
    shutil.rmtree(model_copy / "fold_1")
    (model_copy / "fold_0").rename(model_copy / "fold_all")
    for source in (model_copy, model_copy / "fold_all"):
        with pytest.raises(InputError, match=r"Fold 'all' trained on every case.*wmcg predict"):
            run_report(source)
    with pytest.raises(InputError, match=r"Fold 'all' trained on every case.*--scans"):
        measure_robustness([model_copy], transforms.create_cone()[:1], tmp_path / "robustness", torch.device("cpu"))
    report = run_report(model_copy, trained.model("learned"), "--name", "final", "--name", "folds")
    assert report["baseline"] == "folds"
    assert report["missing_folds"]["final"] == []
    assert "no held-out cases" in report["models"]["final"]["notes"][0]
