"""The CUDA branches at the paper's size, with no GPU. The bounds are on counts, never on times."""

import json
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import triton
from commands import run_entry_point
from packaging.version import Version
from workspace import IS_NNUNET_2_9

pytestmark = [pytest.mark.xdist_group("dry_run"), pytest.mark.integration]

DIRECTORY = Path(__file__).parent
MAX_SHARED_KB = {80: 163, 86: 99, 89: 99, 90: 227}  # per thread block, by compute capability
MAX_DEPTHWISE_SPILL = {80: 16, 86: 32, 89: 32, 90: 16}  # bytes per thread
MAX_SPILL = 256
SLOW = pytest.mark.slow
ELEMENTWISE_KERNELS = ("fold_kernel", "norm_grad_kernel", "finish_kernel")


class DryRun(NamedTuple):
    trainer: str
    settings: dict
    max_launch_count: int
    max_gigabytes: float


RUNS = {
    "S": DryRun("nnUNetTrainerWMCG_S", {}, 750, 4.6),
    "L": DryRun("nnUNetTrainerWMCG_L", {}, 1500, 7.0),
    "L, fast": DryRun("nnUNetTrainerWMCG_L_Fast", {}, 2250, 7.2),
    "S, fast": DryRun("nnUNetTrainerWMCG_S_Fast", {"blocks": 1}, 1000, 4.0),
    "k3, fp16": DryRun("nnUNetTrainerMedNeXt_S_k3", {"precision": "fp16", "blocks": 1}, 600, 4.0),
    "fp32": DryRun("nnUNetTrainerWMCG_S", {"precision": "fp32", "blocks": 1, "patch_size": [16, 32, 32]}, 4000, 1.0),
}


def compile_kernels(*arguments):
    """This needs a new interpreter: the fork server has imported Triton in its interpreter mode."""
    command = [sys.executable, DIRECTORY / "compile_kernels.py", *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-4000:]
    return process


@pytest.fixture(scope="module")
def get_result_path(planned, tmp_path_factory):
    workspace = planned.copy(tmp_path_factory.mktemp("dry_run"))
    labels = {f"organ {label}": label for label in range(4, 14)}
    workspace.edit(workspace.preprocessed / "dataset.json", lambda content: content["labels"].update(labels))

    def run_once(run):
        path = workspace.directory / f"{run}.json"
        if not path.exists():
            paper = {"patch_size": [48, 192, 192], "batch_dice": True, "base_channels": 32, "blocks": None}
            workspace.configure("paper", **paper | RUNS[run].settings)
            output = workspace.run(DIRECTORY / "dry_run.py", RUNS[run].trainer, "paper", path)
            path.with_suffix(".log").write_text(output)
        return path

    return run_once


def read_counts(path):
    return json.loads(path.read_text())["counts"]


@pytest.mark.parametrize("run", [pytest.param(run, marks=SLOW if run == "L, fast" else ()) for run in RUNS])
def test_a_step_never_synchronizes_and_stays_within_its_bounds(get_result_path, run):
    counts = read_counts(get_result_path(run))
    assert counts["step"]["synchronizations"] == {}
    assert "copy to the host" not in counts["save"]["synchronizations"]
    assert 100 < counts["step"]["launches"] <= RUNS[run].max_launch_count
    assert 0 < counts["step"]["peak_gb"] <= RUNS[run].max_gigabytes
    assert counts["start"]["peak_gb"] <= RUNS[run].max_gigabytes + 1.5
    assert list(counts["calls"]) == ["reference" if run == "fp32" else "triton"]
    assert counts["execution"] == "CUDA graphs"
    assert counts["start"]["synchronizations"], "synchronizations must be counted"


@pytest.mark.parametrize("run", ["S", "L"])
def test_validation_and_prediction_stay_within_their_bounds_without_warnings(get_result_path, run):
    counts = read_counts(get_result_path(run))
    upstream_copies = {} if IS_NNUNET_2_9 else {"copy to the host": 4}
    assert counts["validation"]["synchronizations"] == upstream_copies
    for phase in ("validation", "prediction"):
        assert counts[phase]["launches"] <= 520
        assert counts[phase]["peak_gb"] <= 3.2
    assert sum(counts["prediction"]["synchronizations"].values()) <= 3
    log = get_result_path(run).with_suffix(".log").read_text()
    assert "wmcg:" not in log
    assert "Warning" not in log


@pytest.mark.parametrize(("run", "dtype"), [("S", "bfloat16"), ("k3, fp16", "float16"), ("fp32", "float32")])
def test_the_training_precision_overrides_nnunets_fp16_autocast(get_result_path, run, dtype):
    counts = read_counts(get_result_path(run))
    for phase in ("step", "validation", "upstream prediction", "prediction"):
        assert counts[phase]["conv_dtypes"] == [f"torch.{dtype}"]


def check_kernels(output, expected_kernel_count, architecture):
    kernels = [json.loads(line) for line in output.splitlines()]
    assert len({kernel["kernel"] for kernel in kernels}) == expected_kernel_count
    for kernel in kernels:
        name = kernel["kernel"]
        if name.split(".")[0] in ("depthwise", "block") and not name.endswith(ELEMENTWISE_KERNELS):
            assert kernel["mma"], kernel
        assert kernel["shared"] <= MAX_SHARED_KB[architecture] * 1024, kernel
        if Version(triton.__version__) >= Version("3.8"):  # an older compiler's spills cost only time
            max_spill = MAX_DEPTHWISE_SPILL[architecture] if "depthwise" in name else MAX_SPILL
            assert kernel["spilled"] <= max_spill, kernel


@pytest.mark.parametrize("architecture", [80, pytest.param(86, marks=SLOW), pytest.param(89, marks=SLOW), 90])
def test_every_launched_kernel_compiles(get_result_path, architecture):
    runs = ["S", "L", "k3, fp16"] if architecture == 80 else ["S", "L"]
    process = compile_kernels(architecture, *map(get_result_path, runs))
    check_kernels(process.stdout, 13, architecture)
    assert "Warning" not in process.stderr


@pytest.mark.parametrize("architecture", [80, 90])
def test_the_kernels_that_mednext_k5_does_not_launch_compile(tmp_path, architecture):
    run_entry_point(DIRECTORY / "other_launches.py", tmp_path / "others.json")
    check_kernels(compile_kernels(architecture, tmp_path / "others.json").stdout, 4, architecture)
