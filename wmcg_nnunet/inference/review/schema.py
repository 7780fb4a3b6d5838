"""The result of reviewing one scan."""

from dataclasses import dataclass
from typing import Any, Self


@dataclass
class LabelReview:
    """How reliable the mask of one label or region is.

    Attributes:
        name: The name of the label or region.
        values: Its mask values.
        score: The reliability, from 0 to 1. It ranks masks, and is not an expected Dice.
        reasons: One sentence for each reason to distrust this label.
    """

    name: str
    values: list[int]
    score: float
    reasons: list[str]


@dataclass
class Review:
    """How reliable the mask of one scan is. `review.csv` holds the same values.

    Attributes:
        score: The mean score of the labels that the mask has or should have.
        flagged: Whether the whole mask is suspect: `reasons` is not empty, or at least half of the labels have reasons.
        reasons: One sentence for each reason to distrust the whole scan.
        labels: The review of each label or region, least reliable first.
    """

    score: float
    flagged: bool
    reasons: list[str]
    labels: list[LabelReview]

    @classmethod
    def from_dict(cls, content: dict[str, Any]) -> Self:
        """Return the review of which `content` is the result of `dataclasses.asdict`."""
        labels = [LabelReview(**label) for label in content["labels"]]
        return cls(content["score"], content["flagged"], content["reasons"], labels)
