"""In-place GELU and its derivative, accurate to float32 rounding. They avoid the exponential that slows PyTorch's."""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from wmcg_nnunet.ops.block import reference
from wmcg_nnunet.ops.numba_support.threads import get_worker_count, jit_helper, jit_kernel, run_partitions
from wmcg_nnunet.ops.numba_support.vectors import clear_sign

# Up to LIMIT, the normal distribution function and GELU's slope are each 1/2 + x P(x^2) / Q(x^2) within 3e-7.
# The coefficients are minimax fits of P and Q, highest power first. Beyond LIMIT, both functions are 0 or 1.
LIMIT = np.float32(6)
HALF = np.float32(0.5)
DISTRIBUTION, SLOPE = (
    tuple(tuple(map(np.float32, coefficients)) for coefficients in polynomials)
    for polynomials in (
        (
            (2.0155606e-08, 6.5136877e-06, 0.00019913865, 0.0048628474, 0.036876817, 0.39894214),
            (1.1331829e-06, 8.3080084e-05, 0.0020574013, 0.03037679, 0.25910093, 1),
        ),
        (
            (1.9088792e-07, 3.5850831e-05, 2.4179144e-05, 0.014209192, -0.030743647, 0.79788452),
            (8.8875787e-06, 0.00019351938, 0.0035287492, 0.041064661, 0.29480539, 1),
        ),
    )
)
# With a leading coefficient of 1 in Q, its first step is an addition, which does not occupy a multiplier.
MONIC_DISTRIBUTION = tuple(tuple(map(float, row)) for row in np.array(DISTRIBUTION, float) / DISTRIBUTION[1][0])


@jit_kernel()
def _evaluate_rational(x: np.float32, polynomials: tuple) -> np.float32:
    numerator = polynomials[0][0]
    denominator = polynomials[1][0]
    for power in range(1, len(polynomials[0])):
        numerator = numerator * (x * x) + polynomials[0][power]
        denominator = denominator * (x * x) + polynomials[1][power]
    value = HALF + x * numerator / denominator
    return np.float32(x > 0) if abs(x) > LIMIT else value


@jit_helper
def compute_gelu(x: Any) -> Any:
    """Return the GELU of a vector as `x/2 + x^2 P(x^2) / Q(x^2)`. The second term is at most `|x|/2`."""
    square = x * x
    clamped = min(square, LIMIT * LIMIT)
    numerator = MONIC_DISTRIBUTION[0][0] * clamped + MONIC_DISTRIBUTION[0][1]
    denominator = clamped + MONIC_DISTRIBUTION[1][1]
    for power in range(2, len(MONIC_DISTRIBUTION[0])):
        numerator = numerator * clamped + MONIC_DISTRIBUTION[0][power]
        denominator = denominator * clamped + MONIC_DISTRIBUTION[1][power]
    half = HALF * x
    return half + min(square * numerator / denominator, clear_sign(half))


@jit_kernel()
def _activate_partition(worker: int, worker_count: int, values: np.ndarray, grads: np.ndarray) -> None:
    partition = slice(len(values) * worker // worker_count, len(values) * (worker + 1) // worker_count)
    values = values[partition]
    grads = grads[partition]
    for index in range(len(grads)):
        grads[index] *= _evaluate_rational(values[index], SLOPE)
    for index in range(len(values)):
        values[index] *= _evaluate_rational(values[index], DISTRIBUTION)


@jit_kernel(parallel=True)
def _activate_parallel(worker_count: int, values: np.ndarray, grads: np.ndarray) -> None:
    for worker in prange(worker_count):
        _activate_partition(np.intp(worker), worker_count, values, grads)


def activate(hidden: Tensor, grad: Tensor | None = None) -> None:
    """Like `reference.activate`, with a Numba kernel for float32."""
    if hidden.dtype != torch.float32:
        reference.activate(hidden, grad)
        return
    grads = np.empty(0, np.float32) if grad is None else grad.view(-1).numpy()
    run_partitions(_activate_partition, _activate_parallel, get_worker_count(), hidden.view(-1).numpy(), grads)
