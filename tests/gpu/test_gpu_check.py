import json
import subprocess
import sys
import time
from importlib import import_module
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parents[2] / "scripts"


@pytest.fixture
def jobs(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS / "gpu_check")
    return import_module("jobs")


def read_outcomes(directory):
    return [line.partition(" (")[0] for line in (directory / "summary.txt").read_text().splitlines()]


def test_fallbacks_run_until_one_passes_and_the_failure_is_kept(jobs, tmp_path):
    chain = [jobs.Job(name, [command]) for name, command in {"a": "false", "b": "true", "c": "true"}.items()]
    assert not jobs.run_with_fallbacks(chain, tmp_path, time.monotonic() + 60)
    assert read_outcomes(tmp_path) == ["a: FAILED", "b: ok"]


def test_a_job_that_reaches_its_timeout_leaves_its_log(jobs, tmp_path):
    assert not jobs.run_job(jobs.Job("slow", ["sh", "-c", "echo started; sleep 60"]), tmp_path, time.monotonic() + 1)
    assert read_outcomes(tmp_path) == ["slow: FAILED: timeout"]
    assert (tmp_path / "slow.log").read_text() == "started\n"


def test_every_stage_runs_after_one_has_failed(jobs, tmp_path, monkeypatch):
    stages = import_module("run_stages")
    monkeypatch.setattr(stages, "WMCG", ("sh", "-c", '[ "$0" != doctor ]'))
    monkeypatch.setattr(sys, "argv", ["gpu_check.sh", "--quick", str(tmp_path / "my results")])
    assert stages.main() == 1
    assert sorted(read_outcomes(tmp_path / "my results")) == ["demo: ok", "doctor: FAILED", "speed: ok"]


@pytest.mark.parametrize(
    "stage", ["tiles", *(pytest.param(name, marks=pytest.mark.slow) for name in ("correctness", "speed", "commands"))]
)
@pytest.mark.integration
def test_each_stage_passes_at_a_tiny_size(stage, tmp_path):
    subprocess.run([SCRIPTS / "gpu_check.sh", "--tiny", "--stages", stage, tmp_path], check=True)
    assert read_outcomes(tmp_path)
    if stage == "tiles":
        cases = json.loads((tmp_path / "tiles.json").read_text())["cases"]
        assert len(cases) == 11
        assert all("failure" not in row for rows in cases.values() for row in rows)
