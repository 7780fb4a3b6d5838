"""The benchmark measures and reports. No test asserts a time."""

import json
import os
from functools import partial

import pytest
import torch
from commands import SERVER, run_entry_point

from wmcg_nnunet.diagnostics.benchmark.records import CandidateResult, Timing, create_measurements
from wmcg_nnunet.diagnostics.benchmark.results import build_tables
from wmcg_nnunet.diagnostics.benchmark.scheduling import run_candidates

TINY_OPTIONS = ("--patch", "16,16,32", "--scan", "8,20,20", "--batch", 1, "--seconds", 0, "--steps", 1, "--no-compile")
SLOW_PARTS = [
    pytest.param(part, marks=pytest.mark.slow) for part in ("forward", "commands", "predict", "bispectral", "scans")
]


@pytest.mark.parametrize("part", ["depthwise", "step", *SLOW_PARTS])
@pytest.mark.integration
def test_benchmark_writes_every_candidate(tmp_path, part):
    run_entry_point("wmcg", "benchmark", part, *TINY_OPTIONS, "--repeats", 2, "--device", "cpu", "-o", tmp_path)
    result = json.loads((tmp_path / "benchmark.json").read_text())
    table = (tmp_path / "benchmark.md").read_text("utf-8")
    assert "CPU" in result["machine"]["device"]
    assert len({row["candidate"] for row in result["rows"]}) >= (2 if part == "bispectral" else 3)
    for row in result["rows"]:
        assert row["value"] > 0
        assert row["case"] in table
        if row["unit"] == "ms":
            assert len(row["repeats"]) == 2
    assert (tmp_path / "benchmark.png").is_file()


@pytest.mark.integration
def test_repeats_are_interleaved_and_a_failure_stops_only_its_candidate(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(os.path.dirname(__file__))
    from candidates import log_repeats

    # The fork server also pickles the candidates, and has imported PyTorch already.
    monkeypatch.setattr("wmcg_nnunet.diagnostics.benchmark.scheduling.get_context", lambda _: SERVER)
    log_path = tmp_path / "order.txt"
    candidates = {name: partial(log_repeats, name, log_path) for name in "aexb"}
    results = dict(run_candidates([candidates], Timing(torch.device("cpu"), 0, 3)))
    assert log_path.read_text().split() == ["a0", "e0", "x0", "b0", "a1", "e1", "x1", "b1", "a2", "b2"]
    assert results["b"] == CandidateResult([{"index": 0}, {"index": 1}, {"index": 2}])
    assert results["e"] == CandidateResult([{"index": 0}], "ValueError('injected')")
    assert results["x"].failure.startswith("killed")


def test_a_cell_has_the_median_the_range_and_the_ratio():
    times = {"ours": [12, 10, 11], "other": [33, 20, 90]}
    rows = []
    for candidate, values in times.items():
        result = CandidateResult([{"step": value} for value in values])
        rows += create_measurements(result, {"step": "ms"}, "Part", candidate)
    (table,) = build_tables(rows)
    assert table.to_markdown().splitlines()[-1] == "| step (ms) | 11.0 [10.0–12.0] | 33.0 [20.0–90.0] (3.00×) |"


def test_profile_prints_the_counts_and_the_papers_figures():
    last_line = run_entry_point("wmcg", "profile", "nnUNetTrainerWMCG_S", "--no-time").splitlines()[-1]
    cells = [cell.strip() for cell in last_line.split("|")]
    assert (cells[2], cells[4], cells[5]) == ("5,564,806", "5.56", "141.94")
