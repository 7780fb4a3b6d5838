"""Reproduces docs/evidence.md: python scripts/study/run.py Task04_Hippocampus OUTPUT. Run it again to resume."""

import os
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Annotated, Literal

import typer

from wmcg_nnunet.cli.options import Device, DeviceName


def main(
    task: Annotated[Path, typer.Argument(exists=True, file_okay=False, help="The Decathlon's Task04_Hippocampus.")],
    directory: Annotated[Path, typer.Argument(help="Output directory for the dataset, models and results.")],
    part: Annotated[
        Literal["recipes", "growth", "time", "partial", "audit", "review"], typer.Option(help="What to compare.")
    ] = "recipes",
    ct_directory: Annotated[
        Path, typer.Option("--ct", help="For the part review: the directory with TotalSegmentator's test CT.")
    ] = Path("abdomen_ct"),
    jobs: Annotated[int, typer.Option(min=1, help="Number of parallel runs, with one core each.")] = 2,
    device: Device = DeviceName.auto,
) -> None:
    """Run the study of docs/evidence.md. Run the same command again to resume."""
    directory = directory.absolute()
    # nnU-Net reads these variables on import, so the study's modules are imported afterwards.
    for name in ("raw", "preprocessed", "results"):
        (directory / name).mkdir(parents=True, exist_ok=True)
        os.environ[f"nnUNet_{name}"] = str(directory / name)
    os.environ |= {"nnUNet_n_proc_DA": "1", "nnUNet_def_n_proc": "1", "OMP_NUM_THREADS": "1"}
    os.environ["nnUNet_extTrainer"] = str(Path(__file__).absolute().with_name("trials"))
    from audit_scoring import evaluate_audit
    from comparisons import compare_growth, compare_partial_labels, compare_times
    from review_scores import measure_review_scores
    from stages import Study, compare_recipes
    from training import prepare_dataset

    parts = {
        "recipes": compare_recipes,
        "growth": compare_growth,
        "time": compare_times,
        "partial": compare_partial_labels,
        "audit": evaluate_audit,
        "review": partial(measure_review_scores, ct_directory=ct_directory),
    }
    prepare_dataset(task)
    os.environ["nnUNet_n_proc_DA"] = "0"  # without data workers, the seed determines the batches
    pool = ProcessPoolExecutor(jobs, get_context("spawn"))
    try:
        parts[part](Study(pool, device.resolve(), directory))
    finally:
        pool.shutdown(cancel_futures=True)


if __name__ == "__main__":
    typer.run(main)
