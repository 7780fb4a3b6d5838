"""Training and evaluation on phantoms whose cases each lack a label."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from partial_dataset import erase_labels, set_record, use_upstream_validation_without_hook
from scans import load_voxels
from workspace import TRAINER

from wmcg_nnunet.config.undrawn_labels import UndrawnLabels
from wmcg_nnunet.datasets.checks import check_dataset
from wmcg_nnunet.errors import InputError
from wmcg_nnunet.evaluation.report.run import write_report
from wmcg_nnunet.evaluation.robustness.run import measure_robustness
from wmcg_nnunet.evaluation.robustness.transforms import SCALE, Transform
from wmcg_nnunet.trainers.loss import DiceCrossEntropy, MarginalLoss
from wmcg_nnunet.trainers.partial_labels import PartialSupervision
from wmcg_nnunet.trainers.trainer import find_trainer

LABELS = {"liver": 1, "spleen": 2, "kidney": 3}
RECORD = {f"phantom_{index:03}": ["liver" if index % 2 else "spleen"] for index in range(10)}
SPLIT = [{"train": list(RECORD)[3:], "val": list(RECORD)[:3]}]


@pytest.fixture(scope="module")
def partly_labeled(planned, tmp_path_factory):
    workspace = planned.copy(tmp_path_factory.mktemp("partly_labeled"))
    for case, (name,) in RECORD.items():
        erase_labels(workspace.raw / f"labelsTr/{case}.nii.gz", [LABELS[name]])
    set_record(workspace.raw, RECORD)
    workspace.plan()
    (workspace.preprocessed / "splits_final.json").write_text(json.dumps(SPLIT))
    return workspace


@pytest.fixture
def workspace(partly_labeled, tmp_path, monkeypatch):
    copy = partly_labeled.copy(tmp_path / "my study")
    for name, value in copy.environment.items():
        monkeypatch.setenv(name, value)
    return copy


def compute_expected_dice(workspace):
    """Return the Dice of each validation case and label, with NaN where the label is not drawn."""
    table = np.full((3, 3), np.nan)
    for row, case in enumerate(SPLIT[0]["val"]):
        predicted = load_voxels(workspace.model() / f"fold_0/validation/{case}.nii.gz")
        reference = load_voxels(workspace.raw / f"labelsTr/{case}.nii.gz")
        for name, label in LABELS.items():
            if name not in RECORD[case]:
                masks = predicted == label, reference == label
                table[row, label - 1] = 2 * np.sum(masks[0] & masks[1]) / np.sum(masks)
    return table


def assert_summary_matches(path, expected):
    summary = json.loads(path.read_text())
    actual = [[case["metrics"][str(label)]["Dice"] for label in LABELS.values()] for case in summary["metric_per_case"]]
    np.testing.assert_allclose(actual, expected)
    assert summary["foreground_mean"]["Dice"] == pytest.approx(np.nanmean(expected, 0).mean())


@pytest.mark.end_to_end
def test_a_model_trains_without_the_raw_data_and_is_scored_only_on_drawn_labels(workspace, tmp_path):
    workspace.configure("tiny", num_epochs=1, num_iterations_per_epoch=48, base_channels=4, initial_lr=0.01)
    output = workspace.train(environment={"nnUNet_raw": str(tmp_path / "missing")})
    assert "7 training cases have undrawn labels" in output
    model = workspace.model()
    # Scoring these undrawn labels would give false positives.
    assert any(
        LABELS[RECORD[case][0]] in load_voxels(model / f"fold_0/validation/{case}.nii.gz") for case in SPLIT[0]["val"]
    )
    expected = compute_expected_dice(workspace)
    assert np.nanmax(expected) > 0
    assert_summary_matches(model / "fold_0/validation/summary.json", expected)

    for path in (model / "dataset.json", model / "plans.json", model / "fold_0/debug.json"):
        assert "phantom_0" not in path.read_text()
    assert "phantom_0" not in repr(workspace.checkpoint()["init_args"])

    workspace.run("nnUNetv2_find_best_configuration", 1, "-c", "tiny", "-tr", TRAINER, "-f", 0, "-np", 1)
    assert_summary_matches(model / "crossval_results_folds_0/summary.json", expected)
    postprocessed = json.loads((model / "crossval_results_folds_0/postprocessed/summary.json").read_text())
    assert np.isnan(postprocessed["metric_per_case"][1]["metrics"]["1"]["Dice"])

    report = write_report([model], tmp_path / "report", postprocess=False)
    np.testing.assert_allclose(np.array([row["dice"] for row in report["cases"]], float), expected.ravel())
    robustness = measure_robustness(
        [model], [Transform(SCALE, 1, np.eye(3))], tmp_path / "robustness", torch.device("cpu"), postprocess=False
    )
    (rows,) = robustness["cases"].values()
    np.testing.assert_allclose(np.array([row["dice"] for row in rows[::2]], float), expected, atol=0.01)
    assert robustness["case_counts"] == {"liver": 2, "spleen": 1, "kidney": 3}

    workspace.train("tiny", 0, "--val", prepare=use_upstream_validation_without_hook)
    assert_summary_matches(model / "fold_0/validation/summary.json", compute_expected_dice(workspace))

    for directory in (workspace.raw, workspace.preprocessed):
        set_record(directory, dict(list(RECORD.items())[1:]))
    with pytest.raises(InputError, match="trained with other settings: undrawn_labels"):
        workspace.trainer()


@pytest.mark.parametrize("augment_on", ["device", "workers"])
def test_each_sample_gets_the_drawn_classes_of_its_case(workspace, augment_on):
    workspace.configure("tiny", augment_on=augment_on, batch_size=4)
    trainer = workspace.trainer()
    trainer.initialize()
    calls = []
    trainer.loss.register_forward_pre_hook(lambda _, args, kwargs: calls.append(kwargs["drawn"]), with_kwargs=True)
    for step, loader in zip((trainer.train_step, trainer.validation_step), trainer.get_dataloaders(), strict=True):
        batch = next(loader)
        assert step(batch)["loss"].isfinite()
        assert calls.pop().tolist() == [
            [False, *(name not in RECORD[case] for name in LABELS)] for case in batch["keys"]
        ]


@pytest.mark.parametrize("regions", [False, True])
def test_pseudo_dice_counts_only_drawn_labels_and_labeled_voxels(regions):
    labels = {"background": 0, "liver": [1, 2] if regions else 1, "tumor": 2, "kidney": 3, "ignore": 4}
    record = UndrawnLabels.parse({"labels": labels, "undrawn_labels": {"a": "kidney", "b": "tumor"}}, Path())
    manager = LabelManager(labels, [1, 2, 3])
    supervision = PartialSupervision(record, ["a", "b"], [], manager, torch.device("cpu"))
    logits = torch.randn(2, manager.num_segmentation_heads, 4, 5, 6)
    label_map = torch.stack([torch.tensor(ids)[torch.randint(4, (1, 4, 5, 6))] for ids in ([0, 1, 3, 4], [0, 1, 2, 4])])
    masks = torch.cat([torch.isin(label_map, torch.tensor(ids)) for ids in list(labels.values())[1:]], 1)
    batch = {"data": logits, "target": masks if regions else label_map, "keys": ["b", "a"]}
    actual = supervision.run_validation_step(torch.nn.Identity(), MarginalLoss([1], True, regions, 4), batch)
    for index, samples in enumerate([[0, 1], [1], [0]]):
        is_labeled = ~masks[samples, -1]
        predicted = (logits[:, index] > 0 if regions else logits.argmax(1) == index + 1)[samples][is_labeled]
        reference = masks[samples, index][is_labeled]
        expected = [predicted & reference, predicted & ~reference, ~predicted & reference]
        assert [actual[key][index] for key in ("tp_hard", "fp_hard", "fn_hard")] == [mask.sum() for mask in expected]


def test_upstream_trainers_refuse_the_dataset(workspace):
    with pytest.raises(InputError, match='nnUNetTrainer would learn the "undrawn_labels"'):
        workspace.trainer(trainer=nnUNetTrainer)
    assert not workspace.results.exists()


def test_a_subclass_that_replaces_the_loss_refuses_the_dataset(workspace):
    class CustomLoss(find_trainer(TRAINER)):
        def _build_loss(self):
            return torch.nn.CrossEntropyLoss()

    class DeclaredSupport(CustomLoss):
        supports_undrawn_labels = True

    with pytest.raises(InputError, match="CustomLoss overrides _build_loss"):
        workspace.trainer(trainer=CustomLoss)
    trainer = workspace.trainer(trainer=DeclaredSupport)
    trainer.initialize()
    with pytest.raises(InputError, match="loss is CrossEntropyLoss"):
        trainer.train_step(next(trainer.get_dataloaders()[0]))


def test_a_fold_needs_each_label_in_a_training_case(workspace):
    split = [{"train": list(RECORD)[::2], "val": list(RECORD)[1::2]}]
    (workspace.preprocessed / "splits_final.json").write_text(json.dumps(split))
    with pytest.raises(InputError, match="spleen is drawn in none of this fold's training cases"):
        workspace.trainer().initialize()


def test_a_record_with_nothing_undrawn_keeps_the_usual_loss(workspace):
    for directory in (workspace.raw, workspace.preprocessed):
        set_record(directory, {"phantom_000": []})
    trainer = workspace.trainer()
    trainer.initialize()
    assert type(trainer.loss) is DiceCrossEntropy
    assert not any("undrawn" in key for key in trainer.dataset_json)


def test_an_outdated_record_or_mask_stops_training(workspace, planned, monkeypatch):
    assert not check_dataset("1").problems
    # The liver has now been drawn in one case.
    mask_name = "labelsTr/phantom_001.nii.gz"
    (workspace.raw / mask_name).write_bytes((planned.raw / mask_name).read_bytes())
    record = RECORD | {"phantom_001": []}
    set_record(workspace.raw, record)
    with pytest.raises(InputError, match='has other "undrawn_labels" than its copy'):
        workspace.trainer()
    set_record(workspace.preprocessed, record)
    with pytest.raises(InputError, match="phantom_001: The mask has changed since preprocessing"):
        workspace.trainer()
    monkeypatch.delenv("nnUNet_raw")
    set_record(workspace.preprocessed, RECORD | {"phantom_002": ["kidney"], "phantom_20": ["liver"]})
    with pytest.raises(InputError, match=r"(?s)phantom_002: The mask holds kidney.*phantom_20: .* match no case"):
        workspace.trainer()
