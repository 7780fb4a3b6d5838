import json
import shutil

import nibabel as nib
import numpy as np
import pytest
import torch
from faults import shorten_upstream_training
from nnunetv2.training.dataloading.nnunet_dataset import nnUNetDatasetBlosc2
from scans import add_hidden_files, load_voxels, save_scan

from wmcg_nnunet.datasets.phantoms import make_phantom
from wmcg_nnunet.errors import InputError
from wmcg_nnunet.evaluation.robustness import transforms
from wmcg_nnunet.evaluation.robustness.measurement import CaseEvaluator, load_stages
from wmcg_nnunet.evaluation.robustness.summary import summarize_scores
from wmcg_nnunet.inference.segmenter import Segmenter
from wmcg_nnunet.results.models import TrainedModel

CPU = torch.device("cpu")
SCALE_ONLY_OPTIONS = "--no-cone", "--no-right-angles", "--scales", "1.2"


def run_robustness(workspace, output, *arguments):
    text = workspace.run("wmcg", "robustness", *arguments, "-o", output, "--device", "cpu")
    return text, json.loads((output / "robustness.json").read_text())


def compute_expected_dice(predicted, reference, labels=(1, 2, 3)):
    return [
        2
        * np.sum((predicted == label) & (reference == label))
        / (np.sum(predicted == label) + np.sum(reference == label))
        for label in labels
    ]


def assert_identity_matches_nnunet_validation(rows, model):
    expected = {
        case["prediction_file"][-18:-7]: [label_metrics["Dice"] for label_metrics in case["metrics"].values()]
        for summary in model.glob("fold_*/validation/summary.json")
        for case in json.loads(summary.read_text())["metric_per_case"]
    }
    actual = {row["case"]: row["dice"] for row in rows if row["family"] == "upright"}
    assert actual
    assert np.max(list(actual.values())) > 0.05
    for case, scores in actual.items():
        assert scores == pytest.approx(expected[case], abs=0.01)


def test_each_fold_scores_its_validation_cases_and_second_run_uses_cache(trained, tmp_path):
    arguments = trained.model("learned"), "--no-right-angles", "--shears", "15"
    text, report = run_robustness(trained, tmp_path, *arguments)
    (rows,) = report["cases"].values()
    assert len(rows) == 4 * (1 + 13 + 3)
    assert "cone, all 13" in text
    assert "trained on" not in text
    assert_identity_matches_nnunet_validation(rows, trained.model("learned"))
    assert (tmp_path / "robustness.png").is_file()
    assert "shear 15°" in (tmp_path / "robustness.csv").read_text("utf-8")
    modification_times = {path: path.stat().st_mtime_ns for path in (tmp_path / "measured").iterdir()}
    assert run_robustness(trained, tmp_path, *arguments)[1] == report
    assert len(modification_times) == 4
    assert all(path.stat().st_mtime_ns == modification_time for path, modification_time in modification_times.items())


def test_rotation_by_180_degrees_matches_the_rotated_file(trained):
    scan, labels = make_phantom(7, (28, 24, 12), (4.0, 4.0, 13.0))
    stages = load_stages(trained.model("learned"), None, CPU, mirror=True)
    row = CaseEvaluator(stages, [scan], labels).score_transform(
        transforms.Transform("any", 180, np.diag([-1.0, 1, -1]))
    )
    identity_mask = load_voxels(stages[0](scan))
    rotated_scan = nib.Nifti1Image(load_voxels(scan)[::-1, :, ::-1], scan.affine)
    restored = load_voxels(stages[0](rotated_scan))[::-1, :, ::-1]
    assert row["dice"] == pytest.approx(compute_expected_dice(restored, load_voxels(labels)))
    assert row["dice"] != row["dice_interpolated"]
    assert row["dice_interpolated"] == pytest.approx(compute_expected_dice(identity_mask, load_voxels(labels)))
    assert row["agreement"][0] == pytest.approx(compute_expected_dice(restored, identity_mask, [1])[0])
    assert 0 < row["rmse"] < 1


def test_equivariant_model_matches_the_interpolation_control(trained):
    """The logits are the intensities. Rotating a scan with thick slices causes a large interpolation error."""
    scan, labels = make_phantom(7, (28, 24, 12), (4.0, 4.0, 13.0))
    (stage,) = load_stages(trained.model("learned"), ["0"], CPU, mirror=False)
    stage.predict_logits = lambda image: [torch.cat([0 * image, image, 0 * image - 9, 0 * image - 9])]
    evaluator = CaseEvaluator([stage], [scan], labels)
    row = evaluator.score_transform(transforms.create_cone()[-1])
    identity_row = evaluator.score_transform(transforms.create_identity())
    assert row["dice"] == pytest.approx(row["dice_interpolated"], abs=2e-3)
    assert abs(row["dice"][0] - identity_row["dice"][0]) > 0.02
    assert identity_row["rmse"] == 0


def test_named_scans_in_any_orientation_with_hidden_files_and_changed_labels(trained, tmp_path):
    scan, labels = make_phantom(7, (24, 20, 9), (4.5, 4.5, 15))
    for name, orientation in {"one": "RAS", "Two": "SLP"}.items():
        save_scan(scan, tmp_path / f"my scans/{name}_0000.nii.gz", orientation)
        save_scan(labels, tmp_path / f"my scans/labels/{name.upper()}.nii", "LAI", np.float32)
    add_hidden_files(tmp_path / "my scans")
    arguments = (
        trained.model("learned"),
        "--scans",
        tmp_path / "my scans",
        "--labels",
        tmp_path / "my scans/labels",
        *SCALE_ONLY_OPTIONS,
    )
    (rows,) = run_robustness(trained, tmp_path / "out", *arguments)[1]["cases"].values()
    assert [row["dice"] for row in rows[:2]] == [row["dice"] for row in rows[2:]]
    assert rows[0]["dice"][0] > 0.1
    save_scan(
        nib.Nifti1Image(load_voxels(labels) * (load_voxels(labels) != 1), labels.affine),
        tmp_path / "my scans/labels/ONE.nii",
    )
    (rows,) = run_robustness(trained, tmp_path / "out", *arguments)[1]["cases"].values()
    assert {row["case"] for row in rows if row["dice"][0] == 0} == {"one"}


def test_upstream_2d_and_wmcg_models_are_compared_on_shared_cases(trained, tmp_path):
    workspace = trained.copy(tmp_path)
    workspace.run("nnUNetv2_preprocess", "-d", 1, "-c", "2d", "-np", 1)
    workspace.train("2d", trainer="nnUNetTrainer", prepare=shorten_upstream_training)
    models = workspace.model("2d", "nnUNetTrainer"), workspace.model("learned")
    text, report = run_robustness(workspace, tmp_path / "out", *models, *SCALE_ONLY_OPTIONS)
    for model in models:
        assert len(report["cases"][model.name]) == 2 * 2
        assert_identity_matches_nnunet_validation(report["cases"][model.name], model)
    assert text.count("first model's") == 1


def test_cascade_runs_both_stages(trained, tmp_path):
    workspace = trained.copy(tmp_path)

    def add_stage(plans):
        plans["configurations"]["second"] = {"inherits_from": "learned", "previous_stage": "learned"}

    workspace.edit(workspace.plans_path, add_stage)
    next_stage_directory = workspace.model("learned") / "predicted_next_stage/second"
    next_stage_directory.mkdir(parents=True)

    first_stage = Segmenter(TrainedModel(workspace.model("learned"), [0]), CPU)
    for path in workspace.raw.glob("imagesTr/*"):
        mask = np.asarray(first_stage(nib.load(path)).dataobj).T
        nnUNetDatasetBlosc2.save_seg(np.ascontiguousarray(mask), str(next_stage_directory / path.name[:11]))
    workspace.train("second")
    report = run_robustness(workspace, tmp_path / "out", workspace.model("second"), *SCALE_ONLY_OPTIONS)[1]
    assert_identity_matches_nnunet_validation(
        report["cases"][workspace.model("second").name], workspace.model("second")
    )
    shutil.rmtree(workspace.model("learned"))
    assert "needs its first stage" in workspace.run("wmcg", "robustness", workspace.model("second"), status=1)


def test_summary_pairs_cases_and_skips_absent_labels():
    def create_rows(gain):
        return [
            {"case": case, "family": family, "amount": amount, "rmse": 0.1, "agreement": [1, 1]}
            | {key: [level + gain - loss, None if case == "a" else 0.5] for key, loss in losses.items()}
            for case, level in {"a": 0.9, "b": 0.5}.items()
            for family, amount, losses in [
                ("upright", 0, {"dice": 0, "dice_interpolated": 0}),
                ("cone", 22.5, {"dice": 0.1, "dice_interpolated": 0.02}),
                ("cone", 45, {"dice": 0.3, "dice_interpolated": 0.02}),
            ]
        ]

    rows_by_model = {"first": create_rows(0), "second": create_rows(0.06)[::-1]}
    family_row = summarize_scores(["liver", "spleen"], rows_by_model, {})["summary"]["second"][1]
    assert (family_row["family"], family_row["amount"], family_row["poses"]) == ("cone", None, 2)
    means = [family_row[key]["mean"] for key in ("dice", "change", "interpolation", "minus_first")]
    assert means == pytest.approx([(0.56 + 0.5) / 2, -0.1, -0.01, 0.03])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--scales", "nan"), "--scales must be from 0.5"),
        (("--shears", "ten"), "--shears takes numbers"),
        (("--no-cone", "--no-right-angles"), "No transform is selected"),
        (("--scans", "."), "must be given together"),
    ],
)
def test_invalid_options(trained, arguments, message):
    assert message in trained.run("wmcg", "robustness", trained.model("learned"), *arguments, status=1)


def test_invalid_labels(trained):
    scan, labels = make_phantom(7, (24, 20, 9), (4.5, 4.5, 15))
    stages = load_stages(trained.model("learned"), ["0"], CPU, mirror=False)
    for invalid_labels, message in [
        (labels.slicer[1:], "scan's grid"),
        (nib.Nifti1Image(load_voxels(labels) * 5, labels.affine), "contain the id 5"),
    ]:
        with pytest.raises(InputError, match=message):
            CaseEvaluator(stages, [scan], invalid_labels)


def test_saved_results_record_training_cases(trained, tmp_path):
    arguments = (
        "--scans",
        trained.raw / "imagesTr",
        "--labels",
        trained.raw / "labelsTr",
        "--cases",
        1,
        *SCALE_ONLY_OPTIONS,
    )
    output, report = run_robustness(trained, tmp_path, trained.model("learned"), *arguments)
    assert list(report["trained_on"].values()) == [["phantom_000"]]
    assert "is optimistic" in output
    assert (tmp_path / "robustness.csv").read_text("utf-8").splitlines()[1].endswith(",1")
