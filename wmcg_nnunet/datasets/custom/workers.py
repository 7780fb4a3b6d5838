"""Runs a stage of the conversion in worker processes, and shows its progress."""

from collections.abc import Callable, Sequence
from concurrent.futures import BrokenExecutor
from math import ceil

from joblib import Parallel, cpu_count, delayed
from rich import get_console
from rich.progress import track

from wmcg_nnunet.errors import InputError
from wmcg_nnunet.images.memory import get_available_memory

BYTES_PER_WORKER = 2 * 10**9
LOG_LINE_COUNT = 10  # per stage, if the output is not a terminal


def choose_worker_count() -> int:
    return max(min(cpu_count(), get_available_memory() // BYTES_PER_WORKER), 1)


def run_stage[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], description: str, worker_count: int
) -> list[Result]:
    """Return `function` of each of `items`, in their order."""
    if not items:
        return []
    # Unlike multiprocessing's, joblib's workers do not import the caller's script, which thus needs no main guard.
    outputs = Parallel(worker_count, return_as="generator")(map(delayed(function), items))
    is_terminal = get_console().is_terminal
    results = []
    try:
        for result in track(outputs, description, len(items), disable=not is_terminal):
            results.append(result)
            if not is_terminal and (len(items) - len(results)) % ceil(len(items) / LOG_LINE_COUNT) == 0:
                print(f"{description}: {len(results)} of {len(items)}", flush=True)
    except (BrokenExecutor, MemoryError) as error:
        raise InputError(
            f"A worker process was killed or ran out of memory. Resume with fewer --jobs than {worker_count}."
        ) from error
    return results
