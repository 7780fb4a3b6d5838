"""Collects the errors and warnings of a conversion, so that one run lists them all."""

from collections.abc import Mapping, Sequence

from wmcg_nnunet.datasets.checks.problems import Problem

MAX_LISTED_NAMES = 12


def format_names(names: Sequence[str]) -> str:
    remainder = f" and {len(names) - MAX_LISTED_NAMES} more" if len(names) > MAX_LISTED_NAMES else ""
    return ", ".join(names[:MAX_LISTED_NAMES]) + remainder


def format_count(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def format_case_counts(cases_by_structure: Mapping[str, Sequence[str]]) -> str:
    return format_names([f"{name} in {format_count(len(cases), 'case')}" for name, cases in cases_by_structure.items()])


class MessageLog:
    """Groups the cases that have the same message."""

    def __init__(self) -> None:
        self._cases: dict[tuple[str, bool], dict[str, None]] = {}

    def add(self, problem: Problem) -> None:
        self._cases.setdefault((problem.message, problem.is_error), {}).update(dict.fromkeys(problem.cases))

    def add_error(self, message: str, *cases: str) -> None:
        self.add(Problem(message, cases))

    def add_warning(self, message: str, *cases: str) -> None:
        self.add(Problem(message, cases, is_error=False))

    def add_structure_warning(self, text: str, cases_by_structure: Mapping[str, Sequence[str]], fix: str = "") -> None:
        """Add one warning for all structures, since a dataset can have a hundred."""
        cases = sorted({case for cases in cases_by_structure.values() for case in cases})
        self.add_warning(f"{text}: {format_case_counts(cases_by_structure)}.{fix}", *cases)

    @property
    def has_errors(self) -> bool:
        return any(is_error for _, is_error in self._cases)

    @property
    def problems(self) -> list[Problem]:
        """The errors, followed by the warnings."""
        problems = [Problem(message, tuple(cases), is_error) for (message, is_error), cases in self._cases.items()]
        return sorted(problems, key=lambda problem: not problem.is_error)
