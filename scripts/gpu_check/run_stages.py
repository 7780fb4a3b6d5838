"""Checks and times the GPU path in stages. Each leaves its logs and JSON even when it reaches its timeout."""

import argparse
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from jobs import Job, run_job, run_with_fallbacks

STAGE_TIMEOUT_SECONDS = 570
QUICK_TIMEOUT_SECONDS = 240
WMCG = (sys.executable, "-m", "wmcg_nnunet")
KERNEL_TESTS = ("ops/test_block.py", "ops/test_depthwise.py", "trainers/test_loss.py")
# Each configuration removes one more suspect than the previous one.
FALLBACKS = {
    "": ([], {}),
    "-without-graphs": (["--set", "cuda_graphs=false"], {}),
    "-reference-backend": (["--set", "cuda_graphs=false"], {"WMCG_KERNELS": "stock"}),
}
TINY_BENCHMARK = ("--patch", "16,16,32", "--scan", "16,32,32", "--batch", 1, "--steps", 1, "--networks", "S")


@dataclass(frozen=True)
class Stages:
    output_directory: Path
    temporary_directory: Path
    is_tiny: bool
    is_quick: bool

    @property
    def device(self) -> str:
        return "cpu" if self.is_tiny else "cuda"

    def check_correctness(self, deadline: float) -> bool:
        """Run the doctor, the kernels' tests, the demo and one distributed rank concurrently."""
        chains = [[Job("doctor", [*WMCG, "doctor", "--device", self.device])]]
        length = ["--epochs", 1] if self.is_tiny else []
        chains.append(self._make_training_jobs("demo", [*WMCG, "demo", "--device", self.device, *length]))
        if not self.is_quick:
            script = Path(__file__).with_name("train_one_rank.py")
            chains.append(self._make_training_jobs("distributed", [sys.executable, script, self.device]))
            selection = ["-k", "tiny and triton"] if self.is_tiny else ["-k", "triton or kernel or planes"]
            workers = ["--numprocesses", max(1, (os.cpu_count() or 1) // 2)]
            tests = [f"tests/{path}" for path in KERNEL_TESTS]
            chains.append([Job("tests", [sys.executable, "-m", "pytest", "-q", *workers, *selection, *tests])])
        with ThreadPoolExecutor(len(chains)) as pool:
            futures = [pool.submit(run_with_fallbacks, jobs, self.output_directory, deadline) for jobs in chains]
        return all(future.result() for future in futures)

    def _make_training_jobs(self, name: str, command: list[object]) -> list[Job]:
        """`command` takes a working directory and settings as its last arguments."""
        return [
            Job(name + suffix, [*command, self.temporary_directory / (name + suffix), *settings], environment)
            for suffix, (settings, environment) in FALLBACKS.items()
        ]

    def _run_benchmark(self, name: str, arguments: list[object], deadline: float) -> bool:
        if self.is_tiny:
            arguments = [*arguments, *TINY_BENCHMARK, "--seconds", 0, "--no-compile"]
        command = [*WMCG, "benchmark", *arguments, "--device", self.device, "-o", self.output_directory / name]
        return run_job(Job(name, command), self.output_directory, deadline)

    def measure_speed(self, deadline: float) -> bool:
        options = ["--networks", "S", "--no-compile"] if self.is_quick else []
        return self._run_benchmark("speed", ["step", "--seconds", 1.5, "--repeats", 2, *options], deadline)

    def measure_commands(self, deadline: float) -> bool:
        return self._run_benchmark("commands", ["commands", "--no-baselines"], deadline)

    def sweep_tiles(self, deadline: float) -> bool:
        command = [sys.executable, Path(__file__).with_name("sweep_tiles.py"), self.output_directory / "tiles.json"]
        job = Job("tiles", [*command, "--tiny"], {"TRITON_INTERPRET": "1"}) if self.is_tiny else Job("tiles", command)
        return run_job(job, self.output_directory, deadline)


STAGES = {
    "correctness": Stages.check_correctness,
    "speed": Stages.measure_speed,
    "commands": Stages.measure_commands,
    "tiles": Stages.sweep_tiles,
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/gpu_check.sh", description=__doc__)
    parser.add_argument("output_directory", nargs="?", type=Path, default=Path("wmcg-gpu-check"))
    parser.add_argument("--stages", help=f"some of {','.join(STAGES)}; default: all")
    parser.add_argument("--quick", action="store_true", help="the doctor, the demo and the step of S, in eight minutes")
    parser.add_argument("--tiny", action="store_true", help="try the stages at a tiny size on the CPU")
    arguments = parser.parse_args()
    names = ["correctness", "speed"] if arguments.quick else list(STAGES)
    if arguments.stages:
        names = arguments.stages.split(",")
    if not set(names) <= STAGES.keys():
        parser.error(f"--stages takes {','.join(STAGES)}, got {arguments.stages}")
    output_directory = arguments.output_directory.absolute()
    output_directory.mkdir(parents=True, exist_ok=True)
    (output_directory / "summary.txt").write_text("")
    timeout = QUICK_TIMEOUT_SECONDS if arguments.quick else STAGE_TIMEOUT_SECONDS
    with TemporaryDirectory() as temporary_directory:
        stages = Stages(output_directory, Path(temporary_directory), arguments.tiny, arguments.quick)
        outcomes = [STAGES[name](stages, time.monotonic() + timeout) for name in names]
    return 0 if all(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
