"""Compiles the Triton launches of dry runs, for a GPU that need not be present.

    python tests/gpu/compile_kernels.py 80 DRY_RUN.json ...

Prints a JSON line per kernel, with its registers, spills, shared memory and tensor-core instructions.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

os.environ.pop("TRITON_INTERPRET", None)

import torch
import triton
from triton.backends.compiler import GPUTarget


def set_target(architecture):
    target = GPUTarget("cuda", architecture, 32)
    driver = {"get_current_device": lambda: 0, "get_current_stream": lambda _: 0, "get_current_target": lambda: target}
    triton.runtime.driver.set_active(SimpleNamespace(**driver))


def compile_kernel(module, name, arguments, options):
    kernel = getattr(import_module(module), name)
    tensors = [triton.MockTensor(getattr(torch, a[1])) if isinstance(a, list | tuple) else a for a in arguments]
    return kernel.run(*tensors, grid=(1,), warmup=True, **options)


def describe_kernel(compiled):
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    registers, spilled = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    mma = len(re.findall(r"mma\.sync|wgmma\.mma", compiled.asm["ptx"]))
    row = {"registers": registers, "spilled": spilled, "shared": compiled.metadata.shared, "mma": mma}
    return row | {"warps": compiled.metadata.num_warps, "constants": str(list(compiled.src.constants.values()))}


if __name__ == "__main__":
    set_target(int(sys.argv[1]))
    hashes = set()
    for path in sys.argv[2:]:
        for module, name, *launch in json.loads(Path(path).read_text())["kernels"]:
            if (compiled := compile_kernel(module, name, *launch)).hash not in hashes:
                hashes.add(compiled.hash)
                print(json.dumps({"kernel": f"{module.split('.')[2]}.{name}"} | describe_kernel(compiled)), flush=True)
