"""The review of trained models, through `wmcg predict` and `Predictor`."""

import csv
import json
import re
import shutil
from dataclasses import asdict
from urllib.parse import unquote

import nibabel as nib
import numpy as np
import pytest
from scans import load_voxels, save_scan
from untrained import write_untrained_model

from wmcg_nnunet import Predictor, predict_files
from wmcg_nnunet.datasets.phantoms import make_phantom
from wmcg_nnunet.errors import InputError
from wmcg_nnunet.inference.review.statistics import RECORD_KEY, TrainingStatistics

SCANS = [make_phantom(seed, (28, 24, 12), (4.0, 4.0, 13.0))[0] for seed in (50, 51)]
SHUFFLED = nib.Nifti1Image(
    np.random.default_rng(0).permutation(load_voxels(SCANS[0]).ravel()).reshape(28, 24, 12), SCANS[0].affine
)
MARKUP_NAME = "=a <b>#1%20"


@pytest.fixture(scope="module")
def predictor(trained):
    return Predictor(trained.model("learned"), "cpu")


def read_rows(directory):
    return list(csv.DictReader((directory / "review.csv").read_text("utf-8").splitlines()))


def test_the_command_lists_noise_first_with_the_scores_of_the_predictor(trained, predictor, tmp_path):
    save_scan(SCANS[0], tmp_path / "in/clean.nii.gz", "PIR")
    save_scan(SHUFFLED, tmp_path / "in/noise.nii.gz")
    save_scan(SCANS[1], tmp_path / f"in/{MARKUP_NAME}.nii.gz")
    text = trained.run("wmcg", "predict", trained.model("learned"), tmp_path / "in", "-o", tmp_path / "out")
    assert "Flagged noise. The channel CT " in text
    rows = read_rows(tmp_path / "out")
    assert list(rows[0])[:2] == ["case", "label"]
    assert {row["case"] for row in rows} == {"clean", "noise", f"'{MARKUP_NAME}"}
    scores = [float(row["score"]) for row in rows]
    assert scores == sorted(scores)
    assert min(rows, key=lambda row: float(row["case_score"]))["case"] == "noise"
    assert all(row["flagged"] == "1" and "The channel CT" in row["reasons"] for row in rows if row["case"] == "noise")
    mask, review = predictor(SCANS[0], review=True)
    assert not review.reasons
    assert np.array_equal(load_voxels(mask), load_voxels(predictor(SCANS[0])))
    actual = {row["organ"]: (float(row["score"]), row["reasons"]) for row in rows if row["case"] == "clean"}
    assert actual == {
        label.name: (pytest.approx(label.score, abs=2e-3), " ".join(label.reasons)) for label in review.labels
    }
    page = (tmp_path / "out/review.html").read_text("utf-8")
    assert "<b>" not in page
    pictures = [unquote(url) for url in re.findall(r'<img src="([^"]+)"', page)]
    assert pictures[0] == "./noise.png"
    assert len(pictures) == 3
    assert all((tmp_path / "out" / name).is_file() for name in pictures)


def test_a_checkpoint_describes_only_its_folds_training_cases(trained):
    record = trained.checkpoint(configuration="learned", fold=1)["wmcg"][RECORD_KEY]
    cases = json.loads((trained.preprocessed / "splits_final.json").read_text())[1]["train"]
    masks = [load_voxels(trained.raw / f"labelsTr/{case}.nii.gz") for case in cases]
    log_volumes = np.log([[(mask == label).sum() * 4 * 4 * 13 / 1000 for label in (1, 2, 3)] for mask in masks])
    statistics = TrainingStatistics.from_records([record])
    assert statistics.log_volumes.mean == pytest.approx(log_volumes.mean(0), abs=1e-3)
    assert statistics.is_right_of[0].tolist() == [False, True, True]
    assert "phantom" not in json.dumps(record)


def test_the_list_covers_earlier_runs_but_no_edited_mask_and_an_edited_list_is_kept(predictor, tmp_path):
    output = tmp_path / "out"
    for name, scan in zip("abc", [*SCANS, SHUFFLED], strict=True):
        if name == "c":
            shutil.copy(output / "b.nii.gz", output / "a.nii.gz")
        assert not predict_files(predictor, save_scan(scan, tmp_path / f"{name}.nii"), output)
    assert {row["case"] for row in read_rows(output)} == {"b", "c"}
    (output / "review.csv").write_text("my notes")
    with pytest.raises(InputError, match=r"review\.csv was edited"):
        predict_files(predictor, tmp_path / "b.nii", output)
    assert (output / "review.csv").read_text() == "my notes"


def test_an_ensemble_scores_lower_if_its_models_disagree(trained, planned, tmp_path):
    model = trained.model("learned") / "fold_0"
    untrained = write_untrained_model(planned, tmp_path, {"liver": 1, "spleen": 2, "kidney": 3})
    scores = [
        {label.name: label.score for label in Predictor(models, "cpu")(SCANS[0], review=True)[1].labels}
        for models in ([model, model], model, [untrained, model])
    ]
    assert scores[0]["liver"] > scores[1]["liver"] > scores[2]["liver"]


@pytest.mark.parametrize("labels", [{"tumor": 2, "liver": 1}, {"tumor": 2, "organ": [1, 2], "ignore": 3}])
def test_an_upstream_model_without_statistics_gets_scores(planned, tmp_path, labels):
    predictor = Predictor(write_untrained_model(planned, tmp_path, labels, regions_class_order=[2, 1]), "cpu")
    _, probabilities, review = predictor(SCANS[0], probabilities=True, review=True)
    assert "no statistics" in " ".join(predictor.describe())
    assert load_voxels(probabilities).ndim == 4
    assert {label.name for label in review.labels} == labels.keys() - {"ignore"}
    assert all(0 < label.score < 1 for label in review.labels)
    assert json.dumps(asdict(review), allow_nan=False)
