"""The benchmark's input and output records."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import NotRequired, TypedDict

import torch

# The candidate that the others are compared with.
PACKAGE = "ours"
# The quantities that one repeat of a candidate has measured.
Sample = dict[str, float]


def format_shape(shape: Sequence[int]) -> str:
    return "×".join(map(str, shape))


@dataclass(frozen=True)
class Workload:
    patch: tuple[int, ...] = (48, 192, 192)
    batch_size: int = 2
    class_count: int = 14
    size: str = "S"
    kernel_size: int = 5

    def __str__(self) -> str:
        shape = format_shape([self.batch_size, *self.patch])
        return f"{self.size} k{self.kernel_size}, {shape}, {self.class_count} classes"


@dataclass(frozen=True)
class Timing:
    """Each candidate is timed `repeat_count` times on `device`, for at least `seconds` in total."""

    device: torch.device
    seconds: float
    repeat_count: int


@dataclass
class CandidateResult:
    samples: list[Sample] = field(default_factory=list)
    failure: str | None = None

    def get_values(self, quantity: str) -> list[float]:
        return [sample[quantity] for sample in self.samples if quantity in sample]


class Measurement(TypedDict):
    """One entry of `rows` in benchmark.json. `value` is the median of `repeats`, or None after a failure."""

    part: str
    case: str
    unit: str
    candidate: str
    value: float | None
    repeats: NotRequired[list[float]]
    failure: NotRequired[str]


def create_measurement(part: str, case: str, unit: str, candidate: str, *values: float) -> Measurement:
    measurement = Measurement(part=part, case=case, unit=unit, candidate=candidate, value=median(values))
    if len(values) > 1:
        measurement["repeats"] = list(values)
    return measurement


def create_measurements(
    result: CandidateResult, units: Mapping[str, str], part: str, candidate: str, case_prefix: str = ""
) -> Iterator[Measurement]:
    """Yield one measurement for each quantity in `units` that the candidate has measured, or its failure."""
    for quantity, unit in units.items():
        case = case_prefix + quantity
        if values := result.get_values(quantity):
            yield create_measurement(part, case, unit, candidate, *values)
        elif result.failure:
            yield Measurement(part=part, case=case, unit=unit, candidate=candidate, value=None, failure=result.failure)
