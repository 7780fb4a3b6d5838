"""The records of report.json. The keys of a row are also the columns of its CSV file."""

from typing import Literal, TypedDict

from wmcg_nnunet.evaluation.metrics import Outcome
from wmcg_nnunet.evaluation.statistics import Estimate
from wmcg_nnunet.images.label_lists import LabelGroups

FoldId = int | Literal["all"]
ALL_FOLDS: FoldId = "all"  # the rows that pool the cases of every fold


class MetricRow(Estimate):
    """The mean of one metric, for one model and one label."""

    model: str
    organ: str  # a label's name, or MEAN_ROW_NAME
    metric: str  # a key of METRICS


class SummaryRow(MetricRow):
    """A row of summary.csv, on all of the model's cases in `fold`."""

    fold: FoldId


class DifferenceRow(MetricRow):
    """A row of differences.csv: `mean` is the paired difference on the cases that the model and the baseline have."""

    minus: str  # the baseline's name
    model_mean: float | None
    baseline_mean: float | None


class ComparisonRow(MetricRow):
    """A row of comparison.csv, on the cases that all models have. The baseline has no difference and no p-value."""

    sd: float | None
    difference: float | None
    difference_low: float | None
    difference_high: float | None
    p: float | None
    p_holm: float | None
    true_negatives: int  # absent labels that count as a perfect score, because another model predicted them


class CaseRow(TypedDict):
    """A row of cases.csv. The metrics are None if `outcome` is "absent" or "not drawn"."""

    model: str
    fold: int | None  # None for a directory of masks, and for an ensemble of models with different splits
    case: str
    organ: str
    dice: float | None
    hd95: float | None  # in mm
    surface_dice: float | None
    outcome: Outcome


class RankingRow(TypedDict):
    """A row of ranking.csv: a source's means of labels on the cases that all models have, and its training time."""

    model: str
    cases: int
    dice: float | None
    dice_low: float | None
    dice_high: float | None
    hd95: float | None
    surface_dice: float | None
    gain: float | None  # an ensemble's Dice minus that of its better member
    gain_low: float | None
    gain_high: float | None
    training_seconds: float | None
    trained_folds: int | None
    devices: str
    time_excludes: str
    predict_command: str | None


class TrainingTime(TypedDict):
    """The duration of all epochs of the scored folds."""

    seconds: float
    source_seconds: float  # the part of `seconds` that trained the source models of a retraining
    fold_count: int
    devices: list[str]
    excluded: list[str]  # the pretrained sources and the cascade stages that `seconds` does not include


class TrainingBudget(TypedDict, total=False):
    """How a model was trained. It has either all keys or, for a source without a checkpoint, none."""

    trainer: str
    parameters: int
    epochs: int
    steps: int | None
    batch_size: int
    patch_size: list[int]
    mirror_axes: list[int]
    started_from: str | None  # the source of the pretrained weights
    settings: dict[str, object] | None
    ignores_settings: bool


class ModelDescription(TrainingBudget):
    folder: str
    notes: list[str]
    postprocessing: list[list[int]]
    members: list[str]  # the names of an ensemble's models; empty for any other source
    training_time: TrainingTime | None


class Report(TypedDict):
    dataset: str
    baseline: str
    versions: dict[str, str]
    surface_dice_definition: str
    surface_tolerance_mm: float
    organs: LabelGroups
    models: dict[str, ModelDescription]
    missing_folds: dict[str, list[int]]
    shared_cases: list[str]
    ensemble_notes: list[str]  # on the pairs of models that have no ensemble row
    ranking: list[RankingRow]
    comparison: list[ComparisonRow]
    summary: list[SummaryRow]
    differences: list[DifferenceRow]
    cases: list[CaseRow]
