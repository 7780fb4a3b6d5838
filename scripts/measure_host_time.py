"""Measures the host's time for the parts of a `fast` step of size S that no CUDA graph covers.

It runs them on a CPU with as many tensors as S has, but tiny ones, so that the time is Python's and the dispatcher's.
"""

import statistics
import time
from collections.abc import Callable
from itertools import count
from unittest.mock import patch

import numpy as np
import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from wmcg_nnunet import create_mednext
from wmcg_nnunet.config.recipes import read_recipe
from wmcg_nnunet.config.settings import Settings
from wmcg_nnunet.ops.overlap import reference
from wmcg_nnunet.trainers import data, optimizers, stepping
from wmcg_nnunet.trainers.augmentation import DeviceAugmenter
from wmcg_nnunet.trainers.loss import DiceCrossEntropy, compute_head_weights

PATCH = [4, 8, 8]
CLASS_COUNT = 14
WARP_PROBABILITY = 1 - 0.8**2  # nnU-Net rotates and scales a fifth of the patches each
CALL_COUNT = 100
REPEAT_COUNT = 5


def measure_milliseconds(function: Callable[[], object]) -> float:
    """Return the median over the repeats of the mean CPU time per call."""
    means = []
    for _ in range(REPEAT_COUNT):
        start = time.thread_time()
        for _ in range(CALL_COUNT):
            function()
        means.append(1000 * (time.thread_time() - start) / CALL_COUNT)
    return statistics.median(means)


def create_sample() -> tuple[torch.Tensor, torch.Tensor, np.ndarray | None]:
    matrix = 1.1 * np.eye(3) if np.random.uniform() < WARP_PROBABILITY else None
    return torch.randn(1, *PATCH), torch.randint(CLASS_COUNT, (1, *PATCH)).short(), matrix


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    np.random.seed(0)
    network = create_mednext("S", base_channels=1, deep_supervision=True)
    settings = Settings(**read_recipe("fast"))
    optimizer = optimizers.make_optimizer(network, 0, settings, 1e-3, 0.01, torch.float32)
    parameters = list(network.parameters())
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)

    scales = [[1 / stride for stride in head] for head in network.head_strides]
    pipeline = data.replace_head_targets(nnUNetTrainer.get_training_transforms(PATCH, (0, 1), scales, None, False))
    source = ({"samples": [create_sample(), create_sample()], "keys": []} for _ in count())
    augmenter = DeviceAugmenter(source, pipeline, PATCH, torch.device("cpu"))
    targets = next(augmenter)["target"]
    logits = [torch.randn(2, CLASS_COUNT, *target.shape[2:], requires_grad=True) for target in targets]
    loss = DiceCrossEntropy(compute_head_weights(len(scales)), True, False, None)
    average = optimizers.ModelEma(100)

    parts: dict[str, Callable[[], object]] = {
        "augmentation": lambda: next(augmenter),
        "loss, with its backward pass": lambda: torch.autograd.grad(loss(logits, targets), logits),
        "search for running statistics": lambda: stepping.list_running_statistics(network),
        "clipping": lambda: torch.nn.utils.clip_grad_norm_(parameters, stepping.MAX_GRADIENT_NORM, foreach=True),
        "Muon and AdamW": optimizer.step,
        "weight average": lambda: average.update(network),
    }
    # On a GPU, each pass of the loss's sums is one kernel, where the CPU has a loop of native operations.
    with (
        patch.object(reference, "forward", lambda x, *_: x.new_ones(5, *x.shape[:2])),
        patch.object(reference, "backward", lambda x, *_: torch.empty_like(x)),
    ):
        milliseconds = {name: measure_milliseconds(function) for name, function in parts.items()}
    for name, value in (milliseconds | {"total": sum(milliseconds.values())}).items():
        print(f"{name}: {value:.2f} ms")


if __name__ == "__main__":
    main()
