import csv
import json
import shutil

import faults
import nibabel as nib
import numpy as np
import pytest
from commands import run_entry_point
from scans import load_voxels, save_scan, truncate_file
from scipy.stats import bootstrap, wilcoxon

from wmcg_nnunet.datasets.phantoms import make_phantom
from wmcg_nnunet.errors import InputError
from wmcg_nnunet.evaluation.metrics import compute_label_dice, score_case
from wmcg_nnunet.evaluation.report.run import write_report
from wmcg_nnunet.evaluation.statistics import apply_holm_correction, compute_mean_with_interval


def test_scores_of_absent_missed_ignored_and_region_labels():
    reference, predicted = np.zeros((2, 4, 3, 1), np.int16)
    reference[:, :, 0] = [[1], [2], [9], [0]]
    predicted[:, :, 0] = [[1], [0], [1], [4]]
    label_groups = {"correct": [1], "missed": [2], "absent": [3], "spurious": [4], "both": [1, 2]}
    scores = score_case(predicted, reference, label_groups, (1, 1, 12), 1.0, ignore_label=9)
    assert [score.outcome for score in scores.values()] == ["found", "missed", "absent", "false positive", "found"]
    np.testing.assert_allclose([score.dice for score in scores.values()], [1, 0, np.nan, 0, 2 / 3])
    assert scores["missed"].hd95 == 13
    assert compute_label_dice(predicted, reference, label_groups, reference != 9) == pytest.approx(
        [1, 0, None, 0, 2 / 3]
    )


def test_intervals_match_scipy_and_skip_absent_labels():
    values = np.random.default_rng(1).beta(8, 2, 30)
    actual = compute_mean_with_interval(values[:, None])
    expected = bootstrap([values], np.mean, method="percentile", rng=0)
    assert (actual["low"], actual["high"]) == pytest.approx(expected.confidence_interval, abs=0.003)
    assert compute_mean_with_interval(np.array([[1.0, np.nan], [0.8, 0.5]]))["mean"] == pytest.approx(0.7)
    assert compute_mean_with_interval(np.full((3, 1), np.nan)) == {"mean": None, "low": None, "high": None, "cases": 0}


def test_report_of_two_models(trained, tmp_path):
    """The second model predicts the reference on fold 0, and its fold 1 is unfinished."""
    workspace = trained.copy(tmp_path / "study")
    first = workspace.model("learned")
    second = workspace.results / "<b>[red]$x^$"
    name = "=1+1<script>[/x]"
    workspace.edit(first / "dataset.json", lambda content: content["labels"].update({name: 4}))
    shutil.copytree(first, second)
    next(second.glob("fold_1/checkpoint_final.*")).unlink()
    for path in second.glob("fold_0/validation/*.nii.gz"):
        shutil.copy(workspace.raw / "labelsTr" / path.name, path)
    output = workspace.run("wmcg", "report", first, second, "-o", tmp_path / "out")
    assert "Missing folds: 2, 3, 4" in output
    assert "Missing folds: 1, 2, 3, 4" in output
    assert name in output

    report = json.loads((tmp_path / "out/report.json").read_text())
    upstream_summary = json.loads((first / "fold_0/validation/summary.json").read_text())

    def get_mean_dice(table_name, **keys):
        (row,) = (row for row in report[table_name] if keys.items() <= row.items() and row["metric"] == "dice")
        return row["mean"]

    assert get_mean_dice("summary", model="WMCG_S", fold=0, organ="liver") == pytest.approx(
        upstream_summary["mean"]["1"]["Dice"]
    )
    assert get_mean_dice("summary", model="WMCG_S", fold=0, organ="mean of organs") == pytest.approx(
        upstream_summary["foreground_mean"]["Dice"]
    )
    assert get_mean_dice("summary", model="WMCG_S", fold="all", organ=name) is None
    assert get_mean_dice("differences", organ="liver") == pytest.approx(1 - upstream_summary["mean"]["1"]["Dice"])
    assert f"'{name}" in {row["organ"] for row in csv.DictReader((tmp_path / "out/cases.csv").read_text().splitlines())}
    page = (tmp_path / "out/report.html").read_text("utf-8")
    assert "<script>" not in page
    assert "<b>" not in page
    assert "&lt;script&gt;" in page
    assert page.count("src=") == page.count('src="data:image/png') == 1 + (1 + 3) + (1 + 2)


def test_holm_correction_matches_textbook_example():
    assert apply_holm_correction([0.01, 0.04, 0.03, 0.005]) == pytest.approx([0.03, 0.06, 0.06, 0.02])


def get_comparison_row(report, model, organ):
    return next(
        row for row in report["comparison"] if (row["model"], row["organ"], row["metric"]) == (model, organ, "dice")
    )


@pytest.fixture
def cohort(tmp_path):
    """Write references, masks shifted by one voxel, and masks shifted by two with other ids, format and names."""
    for index in range(8):
        labels = make_phantom(index, (24, 22, 12))[1]
        save_scan(labels, tmp_path / f"labels/case{index}.nii.gz")
        save_scan(
            nib.Nifti1Image(np.roll(load_voxels(labels), 1, 0), labels.affine), tmp_path / f"near/case{index}.nii.gz"
        )
        far_mask = nib.Nifti1Image(np.uint8([0, 5, 1, 9])[np.roll(load_voxels(labels), 2, 0)], labels.affine)
        save_scan(far_mask, tmp_path / f"far/CASE{index + (index == 7)}.nii", "LPS", np.float32)
    return tmp_path


def test_mask_directories_are_compared_on_their_shared_cases(cohort):
    name = r"50% \input{x} | _far_"
    output_directory = cohort / "out"
    options = "--labels", cohort / "labels", "--name", "near", "--name", name, "--map", f"{name}:5=1,1=2,9=3"
    output = run_entry_point(
        "wmcg",
        "report",
        cohort / "near",
        cohort / "far",
        *options,
        "--organs",
        "liver=1,rest=2+3",
        "-o",
        output_directory,
    )
    assert "no reference and are not scored: CASE8" in output
    assert "no mask and are not scored: case7" in output
    report = json.loads((output_directory / "report.json").read_text())
    livers = [load_voxels(cohort / f"labels/case{index}.nii.gz") == 1 for index in range(7)]
    near = np.array([(liver & np.roll(liver, 1, 0)).sum() / liver.sum() for liver in livers])
    far = np.array([(liver & np.roll(liver, 2, 0)).sum() / liver.sum() for liver in livers])
    row = get_comparison_row(report, name, "liver")
    assert report["baseline"] == "near"
    assert get_comparison_row(report, "near", "liver")["mean"] == pytest.approx(near.mean())
    assert (row["mean"], row["sd"], row["difference"]) == pytest.approx(
        (far.mean(), far.std(ddof=1), (far - near).mean())
    )
    assert row["p"] == pytest.approx(wilcoxon(far, near).pvalue)
    assert row["p_holm"] == pytest.approx(2 * row["p"])
    assert r"50\% \textbackslash{}input\{x\} \textbar{} \_far\_" in (output_directory / "table.tex").read_text()
    assert r"50% \\input{x} \| \_far\_" in (output_directory / "table.md").read_text("utf-8")


def test_unnamed_labels_few_cases_and_invalid_files(cohort):
    for path in sorted((cohort / "near").iterdir())[3:]:
        path.unlink()
    report = write_report([cohort / "near"], cohort / "out", cohort / "labels")
    assert list(report["organs"]) == ["1", "2", "3"]
    assert get_comparison_row(report, "near", "2")["low"] is None
    path = cohort / "near/case0.nii.gz"
    mask = nib.load(path)
    save_scan(nib.Nifti1Image(load_voxels(mask), mask.affine + 6 * np.eye(4, k=3)), path)
    with pytest.raises(InputError, match="differ in their geometry"):
        write_report([cohort / "near"], cohort / "out", cohort / "labels")
    truncate_file(path)
    with pytest.raises(InputError, match=r"case0\.nii\.gz is truncated"):
        write_report([cohort / "near"], cohort / "out", cohort / "labels")


def test_test_set_is_scored_with_model_label_names(trained, tmp_path):
    options = "-o", tmp_path / "masks", "--format", "nifti,slicer"
    trained.run("wmcg", "predict", trained.model("learned"), trained.raw / "imagesTs", *options)
    labels = shutil.copytree(trained.raw / "labelsTs", tmp_path / "labels")
    report = write_report([tmp_path / "masks"], tmp_path / "out", labels)
    assert report["shared_cases"] == ["phantom_010", "phantom_011"]
    assert get_comparison_row(report, "masks", "liver")["mean"] > 0.5
    for path in (tmp_path / "masks").glob("*.nii.gz"):
        path.unlink()
    assert write_report([tmp_path / "masks"], tmp_path / "out", labels)["cases"] == report["cases"]


def test_only_held_out_cases_of_each_fold_are_scored(trained, tmp_path):
    workspace = trained.copy(tmp_path / "study")
    model = workspace.model("learned")
    labels = workspace.raw / "labelsTr"
    held_out = {
        fold: sorted(path.name[:-7] for path in model.glob(f"fold_{fold}/validation/*.nii.gz")) for fold in (0, 1)
    }

    def score_source(source, labels=labels):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("nnUNet_preprocessed", workspace.environment["nnUNet_preprocessed"])
            report = write_report([source], tmp_path / "out", labels)
        return sorted(row["case"] for row in report["cases"] if row["organ"] == "liver"), report

    stale_mask = next(path for path in sorted(labels.iterdir()) if path.name[:-7] not in held_out[0] + held_out[1])
    shutil.copy(stale_mask, model / "fold_0/validation")
    assert score_source(model)[0] == sorted(held_out[0] + held_out[1])
    assert score_source(model / "fold_1")[0] == held_out[1]

    def swap_cases(folds):
        folds[0]["val"][0], folds[0]["train"][0] = folds[0]["train"][0], folds[0]["val"][0]
        folds.append(folds[4])

    workspace.edit(workspace.preprocessed / "splits_final.json", swap_cases)
    cases, report = score_source(model)
    assert cases == sorted(held_out[0] + held_out[1])
    assert report["missing_folds"]["WMCG_S"] == [2, 3, 4, 5]
    assert not workspace.is_validated(0, "learned")
    assert workspace.is_validated(1, "learned")
    shutil.copytree(model / "fold_1", model / "fold_5")
    cases, report = score_source(model)
    assert cases == sorted(held_out[0] + held_out[1])
    assert "another fold validated too" in report["models"]["WMCG_S"]["notes"][0]


def test_report_shows_actual_budget_of_upstream_trainer(workspace, tmp_path):
    workspace.train(trainer="nnUNetTrainer", prepare=faults.shorten_upstream_training)
    workspace.train()
    models = write_report(["1"], tmp_path / "out")["models"]
    assert [(model["steps"], model["mirror_axes"]) for model in models.values()] == [(15, [0, 1, 2]), (4, [])]
    trainer = workspace.trainer()
    trainer.initialize()
    assert models["WMCG_S"]["parameters"] == sum(parameter.numel() for parameter in trainer.network.parameters())
    assert models["nnU-Net"]["ignores_settings"]
    assert models["WMCG_S"]["settings"]["num_epochs"] == 2
