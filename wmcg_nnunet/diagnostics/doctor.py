"""Shows what is installed and checks the ops against float64 on this machine."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from wmcg_nnunet.diagnostics.machine import describe_cuda, get_device_name
from wmcg_nnunet.integration import import_hook
from wmcg_nnunet.layers.conversion import to_plain
from wmcg_nnunet.network_architectures.mednext import create_mednext
from wmcg_nnunet.ops import depthwise
from wmcg_nnunet.ops.comparison import TOLERANCE, compare_with_float64, compute_max_error
from wmcg_nnunet.ops.dispatch import Backend, select_backend, use_backend
from wmcg_nnunet.ops.gpu import choose_device
from wmcg_nnunet.ops.overlap import compute_overlap_sums
from wmcg_nnunet.ops.precision import autocast, get_compute_dtype
from wmcg_nnunet.trainers import cuda_graphs
from wmcg_nnunet.versions import get_versions

BLOCK_PARAMETERS = (
    "conv1.weight",
    "conv2.weight",
    "conv3.weight",
    "conv2.bias",
    "conv3.bias",
    "norm.weight",
    "norm.bias",
)
FORMS: dict[str, Callable] = {
    "stride 1": depthwise.depthwise_conv3d,
    "stride 2": partial(depthwise.depthwise_conv3d, stride=2),
    "transposed": partial(depthwise.depthwise_conv_transpose3d, stride=2, output_padding=1),
}


@dataclass(frozen=True)
class KernelCheck:
    name: str
    function: Callable
    reference: Callable
    inputs: list[Tensor]

    def compute_error(self, backend: Backend) -> float:
        """Return the largest relative error of the output and every gradient against float64 on the CPU."""
        with use_backend("reference"):
            pairs = compare_with_float64(self.function, self.reference, self.inputs, use_backend(backend))
        errors = torch.tensor([compute_max_error(*pair) for pair in pairs])
        return float(errors.max())  # unlike Python's max, this propagates a NaN


def _call_block(block: nn.Module, context: Callable, x: Tensor, *tensors: Tensor) -> Tensor:
    """Call `block` on `x`. `tensors` holds the values of `BLOCK_PARAMETERS`, then the skip connection, if any."""
    parameters = dict(zip(BLOCK_PARAMETERS, tensors, strict=False))
    with context():
        return torch.func.functional_call(block, parameters, (x, *tensors[len(parameters) :]))


def _compute_sums(logits: Tensor, target: Tensor, regions: bool) -> Tensor:
    return compute_overlap_sums(logits, target.to(logits.device), regions)


def _list_checks(device: torch.device, dtype: torch.dtype) -> Iterator[KernelCheck]:
    make_volume = partial(torch.randn, device=device, dtype=dtype)
    # Widths that are multiples of 8 select the vectorized kernels, which training uses.
    for size, shape in [(3, (5, 7, 9)), (5, (5, 7, 9)), (5, (6, 20, 24)), (7, (6, 20, 24))]:
        for name, op in FORMS.items():
            weight = torch.randn(3, 1, size, size, size, device=device) / size
            yield KernelCheck(f"depthwise k{size}, {name}, {shape}", op, op, [make_volume(2, 3, *shape), weight])
    network = create_mednext("S", num_bases=None, blocks=1)
    blocks = {
        "block": (network.stages[0][0], [make_volume(2, 32, 4, 8, 8)]),
        "down block": (network.downs[1], [make_volume(2, 64, 8, 8, 8)]),
        "up block": (network.decoder.ups[1], [make_volume(2, 128, 2, 4, 4), make_volume(2, 64, 4, 8, 8)]),
        "wide block": (network.stages[3][0], [make_volume(2, 256, 2, 4, 4)]),
    }
    for name, (block, (x, *skip)) in blocks.items():
        reference = partial(_call_block, to_plain(block).double(), nullcontext)
        fused = partial(_call_block, block.to(device), partial(autocast, device, dtype))
        weights = [block.get_parameter(key).detach() for key in BLOCK_PARAMETERS]
        yield KernelCheck(f"fused {name}", fused, reference, [x, *weights, *skip])
    labels = torch.randint(14, (2, 1, 5, 8, 9), dtype=torch.int16)
    for name, target in {"labels": labels, "regions": labels == torch.arange(14).view(-1, 1, 1, 1)}.items():
        compute_sums = partial(_compute_sums, target=target, regions=name == "regions")
        yield KernelCheck(f"fused loss, {name}", compute_sums, compute_sums, [make_volume(2, 14, 5, 8, 9)])


def _check_trainer_lookup() -> bool:
    if import_hook.is_installed():
        print("nnU-Net finds the trainers: ok")
        return True
    directory = Path(cuda_graphs.__file__).with_name("external")
    print(f"nnU-Net cannot find the trainers. Install with `pip install .`, or set nnUNet_extTrainer={directory}")
    return False


def _check_kernels(device: torch.device, dtype: torch.dtype) -> bool:
    backend, reason = select_backend(device, dtype)
    print(f"Backend in {dtype}: {backend} ({reason})")
    outcomes = []
    for check in _list_checks(device, dtype):
        try:
            error = check.compute_error(backend)
            has_passed = error <= TOLERANCE[dtype]
            finding = f"relative error {error:.0e}"
        except Exception as failure:
            has_passed = False
            finding = f"{type(failure).__name__}: {failure}"
        print(f"  {'ok    ' if has_passed else 'FAILED'} {check.name}: {finding}", flush=True)
        outcomes.append(has_passed)
    return all(outcomes)


def _check_cuda_graphs(device: torch.device) -> bool:
    network = create_mednext("S", blocks=1, deep_supervision=True).to(device)
    example = torch.randn(2, 1, 32, 64, 64, device=device)
    is_captured = cuda_graphs.capture_graphs(network, example, partial(autocast, device, get_compute_dtype(device)))
    print(f"CUDA graphs: {'ok' if is_captured else 'FAILED'}")
    return is_captured


def run_doctor(device_choice: str = "auto") -> bool:
    """Print the findings, and return whether every check has passed.

    Raises:
        InputError: If the GPU or Triton cannot start.
    """
    print(*(f"{name} {version}" for name, version in get_versions().items()), sep=", ")
    print(*(f"{name}: {value}" for name, value in describe_cuda().items()), sep=", ", flush=True)
    device = choose_device(device_choice)
    print(f"Device: {get_device_name(device)}")
    outcomes = [_check_trainer_lookup()]
    # A model may have been trained in the default precision or in fp16.
    for dtype in dict.fromkeys([get_compute_dtype(device), get_compute_dtype(device, "fp16")]):
        outcomes.append(_check_kernels(device, dtype))
    if device.type == "cuda":
        outcomes.append(_check_cuda_graphs(device))
    return all(outcomes)
