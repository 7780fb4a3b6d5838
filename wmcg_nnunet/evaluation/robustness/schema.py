"""The records of robustness.json."""

from typing import NotRequired, TypedDict

from wmcg_nnunet.evaluation.statistics import Estimate


class TransformScores(TypedDict):
    """The scores of one case under one transform. Each list has one Dice per label.

    It is None if both maps lack the label, or if it is against a reference in which the label is not drawn.
    """

    dice: list[float | None]  # against the reference
    dice_interpolated: list[float | None]  # of the interpolation control, against the reference
    agreement: list[float | None]  # against the prediction for the untransformed scan
    rmse: float  # of the probabilities, against those for the untransformed scan


class CaseRow(TransformScores):
    case: str
    family: str
    amount: float
    matrix: list[list[float]]


class SummaryRow(TypedDict):
    """One model's means over the cases, for one group of transforms."""

    family: str
    amount: float | None  # None if the group is the entire family
    poses: int  # the number of transforms in the group
    dice: Estimate
    agreement: Estimate
    rmse: Estimate
    change: Estimate  # `dice` minus the Dice on the untransformed scan
    interpolation: Estimate  # the Dice of the interpolation control minus that on the untransformed scan
    minus_first: NotRequired[Estimate]  # `dice` minus that of the first model, which lacks this key


class RobustnessReport(TypedDict):
    organs: list[str]
    case_counts: dict[str, int]  # by label name
    trained_on: dict[str, list[str]]  # by model, the measured cases that it was trained on
    summary: dict[str, list[SummaryRow]]  # by model; the first row is the identity transform
    cases: dict[str, list[CaseRow]]  # by model
