"""Scores a trained arm with the functions of `wmcg robustness`."""

from pathlib import Path

import numpy as np
import torch
from design import DATASET_NAME, VALIDATION_SEEDS, split_cases

from wmcg_nnunet import Predictor
from wmcg_nnunet.evaluation.metrics import compute_label_dice
from wmcg_nnunet.evaluation.robustness.cases import LabeledCase, find_named_cases
from wmcg_nnunet.evaluation.robustness.measurement import load_stages
from wmcg_nnunet.evaluation.robustness.run import measure_case
from wmcg_nnunet.evaluation.robustness.transforms import create_cone, create_identity
from wmcg_nnunet.files import read_json, write_json
from wmcg_nnunet.images.geometry import get_array
from wmcg_nnunet.results.folds import Fold
from wmcg_nnunet.results.locations import get_root
from wmcg_nnunet.results.models import ModelDirectory


def _find_cases(model: ModelDirectory, output_directory: Path) -> dict[str, LabeledCase]:
    raw_directory = get_root("nnUNet_raw") / DATASET_NAME
    cases = find_named_cases(raw_directory / "imagesTr", raw_directory / "labelsTr", model, output_directory)
    return {case.name: case for case in cases}


def score_fold(fold: Fold, tilted: bool, device: torch.device, output_directory: Path) -> np.ndarray:
    """Return the Dice in percent as (cases, labels), on the validation or the test cases, depending on the seed.

    With `tilted`, the cases cycle through the four tilts by 45 degrees.
    """
    cache_path = fold.directory / ("tilted.json" if tilted else "upright.json")
    if not cache_path.is_file():
        stages = load_stages(fold.model_directory, [fold.name], device, mirror=False)
        cases = _find_cases(stages[0].model, output_directory)
        split = split_cases(list(cases))
        case_names = split.validation if int(fold.name) in VALIDATION_SEEDS else split.test
        transforms = create_cone()[-4:] if tilted else [create_identity()]
        scores = []
        for index, name in enumerate(case_names):
            transform = transforms[index % len(transforms)]
            (row,) = measure_case(stages, cases[name], [transform], output_directory / "measured")
            scores.append(row["dice"])
        write_json(cache_path, scores)
    return 100 * np.array(read_json(cache_path), float)


def score_ensemble(model_directory: Path, fast: bool, device: torch.device) -> np.ndarray:
    """Return the Dice in percent of the ensemble of all folds, as (test cases, labels)."""
    predictor = Predictor(model_directory, device, fast=fast)
    cases = _find_cases(predictor.model, model_directory)
    scores = []
    for name in split_cases(list(cases)).test:
        scan, labels = cases[name].read()
        scores.append(compute_label_dice(get_array(predictor(scan)), get_array(labels), predictor.model.label_groups))
    return 100 * np.array(scores)
