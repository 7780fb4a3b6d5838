"""Ensemble rows, the ranking and the training time. nnU-Net's predictor writes the validation files."""

import csv
import html
import json
import pickle
import shlex
import shutil
from itertools import product

import nibabel as nib
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.postprocessing.remove_connected_components import remove_all_but_largest_component_from_segmentation
from scans import load_voxels, save_scan
from scipy.stats import bootstrap
from untrained import write_untrained_model

from wmcg_nnunet import Predictor
from wmcg_nnunet.datasets.phantoms import make_phantom
from wmcg_nnunet.errors import InputError
from wmcg_nnunet.evaluation.metrics import Score
from wmcg_nnunet.evaluation.report import ensemble_masks, ensembles, page, run
from wmcg_nnunet.evaluation.report.entries import MaskPair, ReportSource, find_entries
from wmcg_nnunet.evaluation.report.labeling import Labeling
from wmcg_nnunet.evaluation.report.probabilities import ProbabilitySource
from wmcg_nnunet.evaluation.report.run import print_report
from wmcg_nnunet.evaluation.report.scoring import ABSENT, ScoredEntry
from wmcg_nnunet.evaluation.report.summary import summarize_scores
from wmcg_nnunet.evaluation.report.text import list_comparison_tables
from wmcg_nnunet.evaluation.report.training_time import read_training_time
from wmcg_nnunet.evaluation.statistics import compute_mean_of_labels, compute_mean_with_interval
from wmcg_nnunet.images import memory
from wmcg_nnunet.images.label_lists import MEAN_ROW_NAME

DATASET = "Dataset001_Phantoms"
CASES = [f"case_{index}" for index in range(6)]
LABELS = {"labels": {"liver": 1, "spleen": 2, "kidney": 3}}
REGIONS = {"labels": {"organs": [1, 2, 3], "small": [2, 3], "kidney": 3}, "regions_class_order": [1, 2, 3]}
# By trainer name: the reader, and the fold that holds each case out.
MODELS = {"A": ("SimpleITKIO", [0, 0, 0, 1, 1, 1]), "B": ("NibabelIOWithReorient", [1, 0, 1, 0, 1, 0])}
EPOCH_SECONDS = 100
MEAN_DICE = MEAN_ROW_NAME, "dice"


def get_model_path(root, name):
    return root / "results" / DATASET / f"{name}__nnUNetPlans__3d_fullres"


def edit_checkpoint(fold_directory, change):
    checkpoint = torch.load(fold_directory / "checkpoint_final.pth")
    change(checkpoint)
    torch.save(checkpoint, fold_directory / "checkpoint_final.pth")


def balance_heads(checkpoint):
    """With its initial heads, a network predicts one label nearly everywhere."""
    for key, tensor in checkpoint["network_weights"].items():
        if ".seg_layers." in key:
            tensor -= tensor if key.endswith("bias") else tensor.mean(1, keepdim=True)


def write_validated_fold(planned, root, name, fold, dataset_fields):
    """Write a fold with random weights, and validate it with nnU-Net's predictor as `--npz` does."""
    reader, case_folds = MODELS[name]
    seed = 2 * list(MODELS).index(name) + fold
    source = write_untrained_model(planned, root / f"untrained_{seed}", seed=seed, **dataset_fields)
    model = get_model_path(root, name)
    shutil.copytree(source / "fold_0", model / f"fold_{fold}")
    shutil.copy(source / "dataset.json", model)
    plans = json.loads((source / "plans.json").read_text("utf-8")) | {"image_reader_writer": reader}
    (model / "plans.json").write_text(json.dumps(plans))
    starts = [10**6 * seed, 10**6 * seed + 5000]  # with downtime between the epochs
    history = {"epoch_start_timestamps": starts, "epoch_end_timestamps": [start + EPOCH_SECONDS for start in starts]}
    init_args = {"configuration": "3d_fullres", "plans": plans}
    metadata = {"current_epoch": 2, "init_args": init_args, "logging": history}
    edit_checkpoint(model / f"fold_{fold}", lambda checkpoint: checkpoint.update(metadata))
    edit_checkpoint(model / f"fold_{fold}", balance_heads)
    (model / f"fold_{fold}/debug.json").write_text(json.dumps({"gpu_name": f"GPU {name}", "device": "cuda:0"}))

    predictor = nnUNetPredictor(device=torch.device("cpu"), perform_everything_on_device=False, allow_tqdm=False)
    predictor.initialize_from_trained_model_folder(str(model), [fold], "checkpoint_final.pth")
    validation = model / f"fold_{fold}/validation"
    validation.mkdir()
    cases = [case for case, case_fold in zip(CASES, case_folds, strict=True) if case_fold == fold]
    for case in cases:
        scan_path = root / "raw" / DATASET / f"imagesTr/{case}_0000.nii.gz"
        image, properties = predictor.plans_manager.image_reader_writer_class().read_images([str(scan_path)])
        predictor.predict_single_npy_array(image, properties, None, str(validation / case), True)
    summary = {"metric_per_case": [{"prediction_file": f"{case}.nii.gz"} for case in cases]}
    (validation / "summary.json").write_text(json.dumps(summary, indent=2))


def write_study(planned, root, dataset_fields):
    """Write two models that differ in reader and split, and in `expected` the masks of `Predictor` for the pair."""
    raw = root / "raw" / DATASET
    for index, case in enumerate(CASES):
        scan, labels = make_phantom(index, (12, 10, 8), (5.0, 6.0, 7.0))
        save_scan(scan, raw / f"imagesTr/{case}_0000.nii.gz", "PSL")
        save_scan(labels, root / f"preprocessed/{DATASET}/gt_segmentations/{case}.nii.gz", "PSL")
    for name in MODELS:
        for fold in (0, 1):
            write_validated_fold(planned, root, name, fold, dataset_fields)
    # Without this list, nnU-Net starts a process pool to find the files.
    files = {case: {"images": [f"imagesTr/{case}_0000.nii.gz"], "label": ""} for case in CASES}
    (raw / "dataset.json").write_text(json.dumps({"dataset": files}))
    for index, case in enumerate(CASES):
        folds = [get_model_path(root, name) / f"fold_{case_folds[index]}" for name, (_, case_folds) in MODELS.items()]
        mask = Predictor(folds, "cpu", check_units=False)(raw / f"imagesTr/{case}_0000.nii.gz")
        save_scan(mask, root / f"expected/{case}.nii.gz")
    return root


@pytest.fixture(scope="module")
def label_study(planned, tmp_path_factory):
    return write_study(planned, tmp_path_factory.mktemp("labels"), LABELS)


@pytest.fixture(scope="module")
def region_study(planned, tmp_path_factory):
    return write_study(planned, tmp_path_factory.mktemp("regions"), REGIONS)


@pytest.fixture
def study(request, planned, tmp_path, monkeypatch):
    """A private copy, in a path that a shell command must quote."""
    root = shutil.copytree(request.getfixturevalue(getattr(request, "param", "label_study")), tmp_path / "Ann's study")
    for name in ("raw", "preprocessed", "results"):
        monkeypatch.setenv(f"nnUNet_{name}", str(root / name))
    return root


@pytest.fixture
def run_report(run_report, monkeypatch):
    """Skip the terminal's tables and the page's figures, which take most of the time."""
    monkeypatch.setattr(run, "print_report", lambda report: None)
    for name in ("_plot_label_scores", "_plot_learning_curves"):
        monkeypatch.setattr(page, name, lambda *arguments: "")
    return run_report


def get_dice(report, model):
    rows = [row for row in report["cases"] if row["model"] == model]
    return [row["dice"] for row in sorted(rows, key=lambda row: row["case"])]


def score_expected_masks(study):
    label_groups = json.loads((get_model_path(study, "A") / "dataset.json").read_text("utf-8"))["labels"]
    scores = []
    for case, labels in product(CASES, list(label_groups.values())[1:]):
        mask = np.isin(load_voxels(study / f"expected/{case}.nii.gz"), labels)
        reference = np.isin(load_voxels(study / f"preprocessed/{DATASET}/gt_segmentations/{case}.nii.gz"), labels)
        scores.append(2 * np.sum(mask & reference) / (mask.sum() + reference.sum()))
    return scores


def delete_probabilities(study, name):
    for path in get_model_path(study, name).glob("fold_*/validation/*.npz"):
        path.unlink()


def add_model_copy(study, name, source="B"):
    return shutil.copytree(get_model_path(study, source), get_model_path(study, name))


@pytest.mark.parametrize("study", ["label_study", "region_study"], indirect=True)
def test_ensemble_equals_predictor_from_stored_and_predicted_probabilities(run_report, study, tmp_path):
    expected = score_expected_masks(study)
    report = run_report("1")
    assert get_dice(report, "A + B") == pytest.approx(expected, abs=1e-3)
    assert all(get_dice(report, name) != pytest.approx(expected, abs=0.01) for name in MODELS)
    assert report["ensemble_notes"] == []
    assert "different splits" in report["models"]["A + B"]["notes"][0]

    shutil.rmtree(tmp_path / "out")
    for name in MODELS:
        delete_probabilities(study, name)
    assert get_dice(run_report("1", "--ensembles", "--device", "cpu"), "A + B") == pytest.approx(expected, abs=1e-3)
    assert not list(tmp_path.rglob("*.npz"))


def test_cache_is_used_until_a_checkpoint_changes(run_report, study):
    delete_probabilities(study, "B")
    report = run_report("1")
    assert list(report["models"]) == ["A", "B"]
    assert "(--npz): B. Add --ensembles" in report["ensemble_notes"][0]

    expected = get_dice(run_report("1", "--ensembles", "--device", "cpu"), "A + B")
    assert expected == pytest.approx(score_expected_masks(study), abs=1e-3)
    shutil.rmtree(study / "raw")
    assert get_dice(run_report("1"), "A + B") == expected

    edit_checkpoint(get_model_path(study, "B") / "fold_1", lambda checkpoint: checkpoint.update(current_epoch=3))
    with pytest.raises(InputError, match=r"lacks the scan of case_\d"):
        run_report("1", "--ensembles", "--device", "cpu")


def test_stale_and_truncated_probabilities_are_predicted_again(run_report, study):
    validation = get_model_path(study, "A") / "fold_0/validation"
    content = (validation / "case_0.npz").read_bytes()
    (validation / "case_1.npz").write_bytes(content)
    (validation / "case_2.npz").write_bytes(content[:2000])
    report = run_report("1")
    assert "A + B" not in report["models"]
    assert "case_1.npz is corrupt or from an earlier validation. Add --ensembles" in report["ensemble_notes"][0]
    actual = get_dice(run_report("1", "--ensembles", "--device", "cpu"), "A + B")
    assert actual == pytest.approx(score_expected_masks(study), abs=1e-3)


def test_postprocessing_is_that_of_the_pair(run_report, study):
    directory = study / "results" / DATASET / "ensembles"
    directory /= f"ensemble___{get_model_path(study, 'B').name}___{get_model_path(study, 'A').name}___0_1"
    directory.mkdir(parents=True)
    steps = [remove_all_but_largest_component_from_segmentation], [{"labels_or_regions": 1}]
    (directory / "postprocessing.pkl").write_bytes(pickle.dumps(steps))
    unprocessed = score_expected_masks(study)
    for path in (study / "expected").iterdir():
        image = nib.load(path)
        mask = remove_all_but_largest_component_from_segmentation(np.asarray(image.dataobj).T, 1).T
        save_scan(nib.Nifti1Image(mask, image.affine), path)
    expected = score_expected_masks(study)
    assert expected != pytest.approx(unprocessed, abs=2e-3)
    assert get_dice(run_report("1"), "A + B") == pytest.approx(expected, abs=1e-3)
    report = run_report("1", "--no-postprocess")
    assert get_dice(report, "A + B") == pytest.approx(unprocessed, abs=1e-3)
    assert all(row["predict_command"].endswith(" --no-postprocess") for row in report["ranking"])


def test_ensembles_leave_the_rows_of_models_unchanged(run_report, study, tmp_path, monkeypatch, capsys):
    add_model_copy(study, "C")
    expected = run_report("1", "--no-ensembles")
    expected_markdown = (tmp_path / "out/table.md").read_text("utf-8").partition("Ranking")[0]
    monkeypatch.setattr(ensemble_masks, "get_available_memory", lambda: 0)  # evicts every model that it can
    report = run_report("1")
    for key in ("comparison", "summary", "differences", "cases"):
        assert report[key][: len(expected[key])] == expected[key]
    assert (tmp_path / "out/table.md").read_text("utf-8").startswith(expected_markdown)
    assert get_dice(report, "B + C") == get_dice(report, "B")
    assert get_dice(report, "A + C") == get_dice(report, "A + B")

    means = {row["model"]: row for row in report["comparison"] if (row["organ"], row["metric"]) == MEAN_DICE}
    first_rejected = min((means[name] for name in ("A + B", "A + C", "B + C")), key=lambda row: row["p"])
    assert first_rejected["p_holm"] == pytest.approx(min(3 * first_rejected["p"], 1))

    rows = list(csv.DictReader((tmp_path / "out/ranking.csv").read_text("utf-8").splitlines()))
    assert [float(row["dice"]) for row in rows] == sorted((row["mean"] for row in means.values()), reverse=True)
    row = next(row for row in rows if row["model"] == "A + B")
    assert float(row["gain"]) == pytest.approx(means["A + B"]["mean"] - max(means["A"]["mean"], means["B"]["mean"]))
    paths = [str(get_model_path(study, name)) for name in MODELS]
    assert shlex.split(row["predict_command"]) == ["wmcg", "predict", *paths, "SCANS"]
    print_report(report)
    for output in (capsys.readouterr().out, html.unescape((tmp_path / "out/report.html").read_text("utf-8"))):
        assert row["predict_command"] in output
        assert "optimistic" in output


def test_only_the_best_models_are_paired_and_each_case_is_loaded_once(run_report, study, monkeypatch):
    add_model_copy(study, "C")
    add_model_copy(study, "D", source="A")
    monkeypatch.setattr(ensembles, "MAX_MEMBER_COUNT", 3)
    loaded_cases = []
    load_case = ProbabilitySource.load_case
    monkeypatch.setattr(
        ProbabilitySource, "load_case", lambda self, case: loaded_cases.append(case) or load_case(self, case)
    )
    report = run_report("1")
    best = [row["model"] for row in report["ranking"] if " + " not in row["model"]][:3]
    members = [model["members"] for model in report["models"].values() if model["members"]]
    assert len(members) == 3
    assert set().union(*members) == set(best)
    assert "Of 4 models, only the 3" in report["ensemble_notes"][0]
    assert len(loaded_cases) == 3 * len(CASES)


def test_impossible_ensembles_do_not_stop_the_report(run_report, study, monkeypatch):
    cascade = add_model_copy(study, "C")
    for fold in cascade.glob("fold_*"):
        edit_checkpoint(
            fold,
            lambda checkpoint: checkpoint["init_args"]["plans"]["configurations"]["3d_fullres"].update(
                previous_stage="3d_lowres"
            ),
        )
    dataset_path = add_model_copy(study, "D") / "dataset.json"
    dataset_path.write_text(dataset_path.read_text("utf-8").replace('"CT"', '"MR"'))
    monkeypatch.setattr(memory, "get_available_memory", lambda: 15 * 12 * 10 * 8)  # enough to score, not to ensemble
    report = run_report("1")
    assert list(report["models"]) == list("ABCD")
    expected_notes = ["C is in no ensemble", "the same channels", "the same channels", "Ensembling case_0 needs"]
    assert all(text in note for text, note in zip(expected_notes, report["ensemble_notes"], strict=True))
    cascade_row = next(row for row in report["ranking"] if row["model"] == "C")
    assert (cascade_row["time_excludes"], cascade_row["predict_command"]) == ("3d_lowres", None)


def test_ensemble_has_only_the_cases_that_both_models_held_out(run_report, study):
    report = run_report(get_model_path(study, "A"), get_model_path(study, "B") / "fold_1")
    assert {row["case"] for row in report["cases"] if row["model"] == "A + B, fold 1"} == set(CASES[::2])
    assert report["models"]["B, fold 1"]["training_time"]["seconds"] == 2 * EPOCH_SECONDS
    command = next(row["predict_command"] for row in report["ranking"] if row["gain"] is not None)
    assert shlex.split(command)[3] == str(get_model_path(study, "B") / "fold_1")


def test_training_time_excludes_downtime_and_counts_a_source_once(run_report, study, tmp_path):
    def read_times():
        return {name: model["training_time"] for name, model in run_report("1")["models"].items()}

    def record_source(fold, **record):
        record = {"started_from": "nnUNetTrainerA"} | record
        edit_checkpoint(get_model_path(study, "B") / f"fold_{fold}", lambda checkpoint: checkpoint.update(wmcg=record))

    record_source(0)
    times = read_times()
    assert [time["seconds"] for time in times.values()] == [400, 400, 800]
    assert [time["excluded"] for time in times.values()] == [[], ["nnUNetTrainerA"], ["nnUNetTrainerA"]]
    assert (times["A + B"]["devices"], times["A + B"]["fold_count"]) == (["GPU A", "GPU B"], 4)
    for name in ("table.md", "table.tex", "report.html"):
        assert "13.3 min, excluding nnUNetTrainerA" in (tmp_path / "out" / name).read_text("utf-8")

    for fold in (0, 1):
        record_source(fold, source_runs=[[10**6 * fold, 2 * EPOCH_SECONDS]])
    times = read_times()
    assert [(time["seconds"], time["source_seconds"]) for time in times.values()] == [(400, 0), (800, 400), (800, 0)]

    edit_checkpoint(get_model_path(study, "A") / "fold_1", lambda checkpoint: checkpoint.pop("logging"))
    assert read_training_time(*find_entries([get_model_path(study, "A")], None)) is None


def test_false_positive_of_an_ensemble_alone_changes_only_its_row(tmp_path):
    def create_source(name, scores, members=()):
        pairs = [MaskPair(case, None, tmp_path, tmp_path) for case in CASES[:2]]
        entry = ReportSource(name, tmp_path, pairs, members=[member.entry for member in members])
        scores_by_case = {pair.case: {"tumor": score} for pair, score in zip(pairs, scores, strict=True)}
        return ScoredEntry(entry, Labeling({"tumor": [1]}), scores_by_case)

    models = [create_source(name, [Score(0.6, 1.0, 0.6, "found"), ABSENT]) for name in MODELS]
    ensemble = create_source("A + B", [Score(0.8, 1.0, 0.8, "found"), Score(0.0, 9.0, 0.0, "false positive")], models)
    model_table, ensemble_table = list_comparison_tables(summarize_scores(models, 1.0, [ensemble]), ["dice"])
    assert model_table.rows[1] == ["tumor", "0.600", "0.600 (+0.000)", "1"]
    assert ensemble_table.rows[1] == ["tumor", "0.600", "0.400 (-0.400), n = 2", "1"]


@settings(max_examples=6)
@given(st.integers(5, 40), st.integers(1, 4), st.integers(0, 999))
def test_interval_equals_that_of_scipy(case_count, label_count, seed):
    generator = np.random.default_rng(seed)
    table = generator.random((case_count, label_count))
    table[:, 1:][generator.random((case_count, label_count - 1)) < 0.7] = np.nan
    expected = bootstrap(
        [np.arange(case_count)],
        lambda indices, axis: compute_mean_of_labels(table[indices]),
        n_resamples=4000,
        batch=250,
        method="percentile",
        rng=0,
    ).confidence_interval
    actual = compute_mean_with_interval(table)
    assert (actual["low"], actual["high"]) == pytest.approx(expected, abs=1e-12)
