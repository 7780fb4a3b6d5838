"""Times each large Triton kernel under other tile sizes, warp counts and pipeline stages, at MedNeXt-L's shapes.

    python sweep_tiles.py OUTPUT.json [--tiny] [--match TEXT]

Worker processes compile the variants concurrently. This process then times them one by one, and compares each result
with that of the default configuration, which the kernels' tests compare with float64.
"""

import argparse
import os
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from multiprocessing import get_context
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import triton
from tile_cases import Case, list_cases
from torch.utils._pytree import tree_leaves
from triton.testing import do_bench

from wmcg_nnunet.diagnostics.machine import get_device_name
from wmcg_nnunet.files import write_json
from wmcg_nnunet.ops.comparison import TOLERANCE, compute_max_error
from wmcg_nnunet.versions import get_versions

get_cases = cache(list_cases)


def use_config(case: Case, config: triton.Config) -> Any:
    return patch(case.config_function, lambda *_: config)


def compile_variant(is_tiny: bool, case_index: int, config_index: int) -> str:
    """Fill Triton's cache by running the variant once. Return the error's text, or an empty string."""
    case = get_cases(is_tiny)[case_index]
    try:
        with use_config(case, case.configs[config_index]):
            tree_leaves(case.prepare()())[0].sum().item()
    except Exception as error:
        return repr(error)[:200]
    return ""


def measure_case(case: Case, failures: list[str], is_tiny: bool) -> list[dict[str, Any]]:
    run = case.prepare()
    expected = tree_leaves(run())

    def measure(description: str) -> dict[str, Any]:
        error = max(compute_max_error(*pair) for pair in zip(tree_leaves(run()), expected, strict=True))
        if not error <= TOLERANCE[torch.bfloat16]:
            return {"config": description, "failure": f"wrong result: relative error {error}"}
        microseconds = 0 if is_tiny else 1000 * do_bench(run, warmup=1, rep=6, return_mode="median")
        return {"config": description, "microseconds": round(microseconds, 1)}

    rows = [measure("default")]
    for config, failure in zip(case.configs, failures, strict=True):
        description = " ".join(f"{key}={value}" for key, value in config.all_kwargs().items() if key != "num_ctas")
        with use_config(case, config):
            rows.append({"config": description, "failure": failure} if failure else measure(description))
    return rows


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--tiny", action="store_true", help="one variant of each kernel, in Triton's interpreter")
    parser.add_argument("--match", default="", help="only the cases whose names contain this text")
    arguments = parser.parse_args()
    cases = {index: case for index, case in enumerate(get_cases(arguments.tiny)) if arguments.match in case.name}
    with ProcessPoolExecutor(min(os.cpu_count() or 1, 15), get_context("spawn")) as pool:
        futures = {
            index: [pool.submit(compile_variant, arguments.tiny, index, i) for i in range(len(case.configs))]
            for index, case in cases.items()
        }
    machine = {"device": get_device_name(torch.device("cpu" if arguments.tiny else "cuda"))} | get_versions()
    results = {}
    for index, case in cases.items():
        rows = measure_case(case, [future.result() for future in futures[index]], arguments.tiny)
        results[case.name] = rows
        write_json(arguments.output, {"machine": machine, "cases": results}, durable=False)
        best = min(rows, key=lambda row: row.get("microseconds", torch.inf))
        print(f"{case.name}: default {rows[0].get('microseconds')} µs, best {best}", flush=True)
    return int(any("wrong result" in row.get("failure", "") for rows in results.values() for row in rows))


if __name__ == "__main__":
    raise SystemExit(main())
