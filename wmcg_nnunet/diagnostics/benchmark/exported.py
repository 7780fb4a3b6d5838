"""Times the forward pass of the ONNX export in other runtimes, on a CPU and in float32."""

import sys
from collections.abc import Callable, Iterator
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType

import numpy as np
import torch

from wmcg_nnunet.diagnostics.benchmark.measure import measure_milliseconds
from wmcg_nnunet.diagnostics.benchmark.records import Sample, Timing, Workload
from wmcg_nnunet.inference.export import export_network


def _load_in_onnx_runtime(module: ModuleType, path: Path, x: np.ndarray) -> Callable[[], object]:
    options = module.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = module.InferenceSession(path, options, ["CPUExecutionProvider"])
    return lambda: session.run(None, {"image": x})


def _load_in_openvino(module: ModuleType, path: Path, x: np.ndarray) -> Callable[[], object]:
    core = module.Core()
    model = core.read_model(path)
    model.reshape(x.shape)
    options = {
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "INFERENCE_PRECISION_HINT": "f32",
        "ENABLE_HYPER_THREADING": True,
    }
    request = core.compile_model(model, "CPU", options).create_infer_request()
    return lambda: request.infer([x], share_inputs=True, share_outputs=True)


RUNTIMES = {"ONNX Runtime": ("onnxruntime", _load_in_onnx_runtime), "OpenVINO": ("openvino", _load_in_openvino)}


def list_installed_runtimes() -> list[str]:
    return [title for title, (module, _) in RUNTIMES.items() if find_spec(module) and find_spec("onnxscript")]


def load_exported(runtime: str, network: torch.nn.Module, workload: Workload) -> Callable[[], object]:
    """Export `network`, and return a function that runs it in `runtime` on a random batch."""
    module_name, load = RUNTIMES[runtime]
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # OpenVINO would report its import online
    x = torch.randn(workload.batch_size, 1, *workload.patch).numpy()
    with TemporaryDirectory() as directory:
        path = Path(directory, "model.onnx")
        export_network(network.eval(), x.shape[1:], path)
        return load(import_module(module_name), path, x)


def time_exported(
    runtime: str, build: Callable[..., torch.nn.Module], workload: Workload, timing: Timing
) -> Iterator[Sample]:
    run_forward = load_exported(runtime, build(deep_supervision=False), workload)
    for _ in range(timing.repeat_count):
        yield {"forward": measure_milliseconds(run_forward, timing)}
