"""Runs each benchmark candidate in its own process, which isolates its peak memory and its failures.

On a CPU the candidates' repeats are interleaved, so that a change in the machine's speed affects all of them.
On a GPU they compile concurrently and are then timed one at a time, because their memory would not fit together.
"""

import os
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, closing, suppress
from itertools import islice
from multiprocessing import get_context
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from filelock import BaseFileLock, FileLock

from wmcg_nnunet.diagnostics.benchmark.records import CandidateResult, Sample, Timing

# A picklable generator function that yields one sample per repeat.
Candidate = Callable[[], Iterator[Sample]]
MAX_FAILURE_LENGTH = 200

_device_lock: BaseFileLock | None = None


def reserve_device() -> None:
    """Block until no other candidate uses the device. The reservation lasts until this process exits."""
    if _device_lock is not None:
        _device_lock.acquire()


def compile_before_reserving(network: torch.nn.Module) -> Callable:
    """Return `torch.compile(network)`, whose first call compiles both passes and only then reserves the device."""
    from torch._functorch import config

    def compile_graph(graph: torch.fx.GraphModule, inputs: list[torch.Tensor]) -> Callable:
        with config.patch(force_non_lazy_backward_lowering=True):
            compiled = torch._dynamo.lookup_backend("inductor")(graph, inputs)
        reserve_device()
        return compiled

    return torch.compile(network, backend=compile_graph)


def _serve_samples(connection: Connection, candidate: Candidate, repeat_count: int, lock_path: Path | None) -> None:
    """Send a sample or the text of a failure, then wait for whether to continue."""
    global _device_lock
    _device_lock = FileLock(lock_path) if lock_path else None
    try:
        for sample in islice(candidate(), repeat_count):
            connection.send(sample)
            if not connection.recv():
                return
    except torch.OutOfMemoryError:
        connection.send("out of memory")
    except Exception as error:
        connection.send(repr(error)[:MAX_FAILURE_LENGTH])


def _request_samples(
    candidate: Candidate, repeat_count: int, result: CandidateResult, lock_path: Path | None = None
) -> Generator[None, None, None]:
    """Add one repeat to `result` per iteration. The candidate's process is idle between iterations."""
    context = get_context("spawn")
    connection, worker_connection = context.Pipe()
    process = context.Process(target=_serve_samples, args=(worker_connection, candidate, repeat_count, lock_path))
    process.start()
    worker_connection.close()
    try:
        for index in range(repeat_count):
            if index:
                connection.send(True)
            message = connection.recv()
            if isinstance(message, str):
                result.failure = message
                return
            result.samples.append(message)
            yield
    except (EOFError, ConnectionError):
        result.failure = "killed, probably for its memory"
    finally:
        with suppress(ConnectionError):
            connection.send(False)
        process.join()


def run_candidate(candidate: Candidate, repeat_count: int, lock_path: Path | None = None) -> CandidateResult:
    """Run all repeats of one candidate consecutively."""
    result = CandidateResult()
    for _ in _request_samples(candidate, repeat_count, result, lock_path):
        pass
    return result


def _run_interleaved[Key](candidates: Mapping[Key, Candidate], repeat_count: int) -> dict[Key, CandidateResult]:
    results = {key: CandidateResult() for key in candidates}
    with ExitStack() as stack:
        workers = [_request_samples(candidates[key], repeat_count, results[key]) for key in candidates]
        for worker in workers:
            stack.enter_context(closing(worker))
        for worker in workers * repeat_count:
            next(worker, None)
    return results


def _run_under_lock[Key](
    candidates: Mapping[Key, Candidate], repeat_count: int
) -> Iterator[tuple[Key, CandidateResult]]:
    with TemporaryDirectory() as directory, ThreadPoolExecutor(os.cpu_count()) as pool:
        lock_path = Path(directory, "device.lock")
        keys = {pool.submit(run_candidate, candidates[key], repeat_count, lock_path): key for key in candidates}
        try:
            for future in as_completed(keys):
                yield keys[future], future.result()
        finally:
            pool.shutdown(cancel_futures=True)


def run_candidates[Key](
    groups: Sequence[Mapping[Key, Candidate]], timing: Timing
) -> Iterator[tuple[Key, CandidateResult]]:
    """Yield each candidate's key and result. A group holds candidates that are compared with each other.

    A candidate calls `reserve_device` before it measures.
    """
    if timing.device.type == "cuda":
        yield from _run_under_lock({key: group[key] for group in groups for key in group}, timing.repeat_count)
        return
    for group in groups:
        yield from _run_interleaved(group, timing.repeat_count).items()
