"""The study of review scores: their rank correlation with the true Dice, and which inputs are flagged."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import nibabel as nib
import numpy as np
import torch
from design import FAST, PLANS_NAME, Arm
from review_data import TRAINING_CASE_COUNT, Scan, Source, iterate_degraded_scans, iterate_wrong_scans, list_sources
from scipy.stats import spearmanr
from stages import Study
from tables import write_tables
from training import BUDGET, configure_arm, get_plans_path

from wmcg_nnunet import Predictor, Review
from wmcg_nnunet.diagnostics.processes import run_command
from wmcg_nnunet.evaluation.metrics import compute_label_dice
from wmcg_nnunet.files import write_json
from wmcg_nnunet.images.geometry import get_array
from wmcg_nnunet.launch.configure import write_configuration
from wmcg_nnunet.launch.fold import make_trainer
from wmcg_nnunet.results.folds import Fold
from wmcg_nnunet.results.locations import get_root
from wmcg_nnunet.tables import Table

CLEAN = "clean"
# The folds that are trained, and the steps of each.
BUDGETS = {"Hippocampus": (5, 200), "Two channels": (1, 150), "CT": (3, 300)}


@dataclass
class Outcome:
    condition: str
    review: Review
    dice: float  # the mean over the labels; NaN for a wrong input
    confidence: float  # the mean of the highest softmax probability, over the scan
    foreground_confidence: float  # the same, over the predicted foreground


def _prepare_dataset(source: Source) -> None:
    plans_path = get_plans_path(source.dataset_name)
    marker = plans_path.with_name("prepared")
    if marker.is_file():
        return
    directory = get_root("nnUNet_raw") / source.dataset_name
    for name in ("imagesTr", "labelsTr"):
        (directory / name).mkdir(parents=True, exist_ok=True)
    for index in range(TRAINING_CASE_COUNT):
        scan = source.load(index)
        nib.save(scan.create_image(scan.mask), directory / f"labelsTr/case{index:02}.nii.gz")
        for channel, image in enumerate(scan.create_channel_images()):
            nib.save(image, directory / f"imagesTr/case{index:02}_{channel:04}.nii.gz")
    labels = {name: label for label, name in enumerate(["background", *source.label_names])}
    content = {"channel_names": dict(enumerate(source.channel_names)), "labels": labels, "file_ending": ".nii.gz"}
    write_json(directory / "dataset.json", content | {"numTraining": TRAINING_CASE_COUNT})
    dataset_id = source.dataset_name.removeprefix("Dataset").partition("_")[0]
    planning = "nnUNetv2_plan_and_preprocess", "-d", dataset_id, "-pl", "WMCGPlanner", "-npfp", 1, "--no_pp"
    run_command(*planning, environment={"nnUNet_n_proc_DA": "1"})
    spacing = [max(scan.spacing, length) for length in BUDGET["spacing"]]
    write_configuration(plans_path, "study", "3d_fullres", BUDGET | {"spacing": spacing}, replace=True)
    run_command("nnUNetv2_preprocess", "-d", dataset_id, "-plans_name", PLANS_NAME, "-c", "study", "-np", 1)
    marker.touch()


def train_model(title: str, source: Source, device: torch.device) -> Path:
    """Train folds of a five-fold split, unless they exist. Return the model directory."""
    fold_count, steps = BUDGETS[title]
    _prepare_dataset(source)
    arm: Arm = replace(FAST, steps=steps, dataset_name=source.dataset_name)
    experiment = configure_arm(arm, 0)
    for fold in range(fold_count):
        if not Fold(experiment.model_directory, str(fold)).is_trained():
            make_trainer(experiment, fold, device).run_training()
    return experiment.model_directory


def iterate_scans(source: Source, ct_directory: Path, is_report: bool) -> Iterator[tuple[str, Scan]]:
    for index in source.list_indices(is_report):
        scan = source.load(index)
        rng = np.random.default_rng(index)
        yield CLEAN, scan
        if len(scan.channels) == 1:
            yield from iterate_degraded_scans(scan, rng)
        yield from iterate_wrong_scans(scan, ct_directory, rng)


def measure_scan(predictor: Predictor, condition: str, scan: Scan) -> Outcome:
    mask_image, probabilities, review = predictor(*scan.create_channel_images(), probabilities=True, review=True)
    mask = get_array(mask_image)
    dice = [value for value in compute_label_dice(mask, scan.mask, predictor.regions) if value is not None]
    highest = get_array(probabilities).max(-1)
    foreground_confidence = highest[mask > 0].mean() if mask.any() else 0
    return Outcome(
        condition, review, np.mean(dice) if scan.mask.any() else np.nan, highest.mean(), foreground_confidence
    )


def _format_correlations(outcomes: list[Outcome]) -> list[str]:
    dice = [outcome.dice for outcome in outcomes]
    scores = zip(*((item.review.score, item.confidence, item.foreground_confidence) for item in outcomes), strict=True)
    return [str(len(outcomes)), *(f"{spearmanr(values, dice).statistic:.2f}" for values in scores)]


def build_tables(outcomes_by_model: dict[str, list[Outcome]]) -> list[Table]:
    correlation_rows = []
    flags: dict[str, dict[str, list[bool]]] = defaultdict(lambda: defaultdict(list))
    for name, outcomes in outcomes_by_model.items():
        scored = [outcome for outcome in outcomes if not np.isnan(outcome.dice)]
        clean = [outcome for outcome in outcomes if outcome.condition == CLEAN]
        if len(scored) > len(clean):
            correlation_rows += [[f"{name}: all", *_format_correlations(scored)]]
            correlation_rows += [[f"{name}: clean", *_format_correlations(clean)]]
        for outcome in outcomes:
            flags[outcome.condition][name].append(outcome.review.flagged)
    flag_rows = [
        [condition, *(f"{sum(row[name])} of {len(row[name])}" if name in row else "" for name in outcomes_by_model)]
        for condition, row in flags.items()
    ]
    header = ["Model and scans", "Scans", "Case score", "Softmax, whole scan", "Softmax, foreground"]
    return [
        Table("Spearman's correlation with the true Dice", header, correlation_rows),
        Table("Flagged scans", ["Input", *outcomes_by_model], flag_rows),
    ]


def measure_review_scores(study: Study, ct_directory: Path) -> None:
    outcomes = {}
    for title, source in list_sources(ct_directory).items():
        model_directory = train_model(title, source, study.device)
        for fold_count in sorted({BUDGETS[title][0], 1}, reverse=True):
            # The unit check would refuse some wrong inputs before they are reviewed.
            predictor = Predictor(model_directory, study.device, folds=range(fold_count), check_units=False)
            scans = iterate_scans(source, ct_directory, is_report=True)
            name = f"{title}, {fold_count} fold{'s' * (fold_count > 1)}"
            outcomes[name] = [measure_scan(predictor, *scan) for scan in scans]
    write_tables(build_tables(outcomes), study.output_directory / "review.md")
