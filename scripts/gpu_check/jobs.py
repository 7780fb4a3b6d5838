"""Runs commands under a deadline, each with its own log."""

import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]
PASSED = "ok"


@dataclass(frozen=True)
class Job:
    name: str
    command: Sequence[object]
    environment: Mapping[str, str] = field(default_factory=dict)


def run_job(job: Job, output_directory: Path, deadline: float) -> bool:
    """Write the job's log, append its outcome to summary.txt, and return whether it passed."""
    start = time.monotonic()
    with (output_directory / f"{job.name}.log").open("w") as log:
        process = subprocess.Popen(
            list(map(str, job.command)),
            cwd=REPOSITORY,
            env={**os.environ, "PYTHONUNBUFFERED": "1", **job.environment},
            stdout=log,
            stderr=subprocess.STDOUT,
            process_group=0,
        )
    try:
        outcome = "FAILED" if process.wait(deadline - start) else PASSED
    except subprocess.TimeoutExpired:
        outcome = "FAILED: timeout"
    finally:
        # Workers that outlive the job would hold GPU memory.
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    line = f"{job.name}: {outcome} ({time.monotonic() - start:.0f} s)"
    print(line, flush=True)
    with (output_directory / "summary.txt").open("a") as summary:
        print(line, file=summary)
    return outcome == PASSED


def run_with_fallbacks(jobs: Sequence[Job], output_directory: Path, deadline: float) -> bool:
    """Run `jobs` in order until one passes, so that one fault hides no other. Return whether the first passed."""
    for job in jobs:
        if run_job(job, output_directory, deadline):
            return job is jobs[0]
    return False
