"""What a dataset check finds, and how it is reported."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from wmcg_nnunet.errors import InputError

MAX_LISTED_CASES = 20
THREAD_COUNT = 4


@dataclass(frozen=True)
class Problem:
    message: str  # the cause and the fix
    cases: tuple[str, ...] = ()
    is_error: bool = True  # a warning does not stop training

    def format(self, max_case_count: int | None = None) -> str:
        names = ", ".join(self.cases[:max_case_count])
        if max_case_count is not None and len(self.cases) > max_case_count:
            names += f" and {len(self.cases) - max_case_count} more"
        return f"{names}: {self.message}" if names else self.message


def check_cases(check_case: Callable[[str], Iterable[str]], cases: Sequence[str]) -> list[Problem]:
    """Run `check_case` on all cases in threads, and group the cases by error message."""
    with ThreadPoolExecutor(THREAD_COUNT) as pool:
        results = pool.map(lambda case: list(check_case(case)), cases)
    problems: dict[str, Problem] = {}
    for case, messages in zip(cases, results, strict=True):
        for message in messages:
            problem = problems.get(message, Problem(message))
            problems[message] = replace(problem, cases=(*problem.cases, case))
    return list(problems.values())


def raise_errors(problems: Sequence[Problem], dataset_name: str) -> None:
    """Raise one InputError that lists every problem that is an error."""
    if errors := [problem.format(MAX_LISTED_CASES) for problem in problems if problem.is_error]:
        raise InputError("\n  - ".join([f"{dataset_name} cannot be trained on as it is:", *errors]))
