"""The signed logarithms of the seven bispectra, from the 16 Fourier components of degree 0 to 3."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from wmcg_nnunet.bases.bispectra import BISPECTRA, MULTIPLES, compute_bispectrum_coefficients


def _list_rows(*degrees: int) -> list[tuple[int, list[tuple[float, int, int]]]]:
    """A bispectrum is the sum of F[a] * factor * F[b] * F[c]. Return each a with its nonzero (factor, b, c)."""
    a, b, c = (degree**2 for degree in degrees)
    return [
        (a + i, [(float(matrix[j, k]), b + int(j), c + int(k)) for j, k in np.argwhere(abs(matrix) > 1e-9)])
        for i, matrix in enumerate(compute_bispectrum_coefficients(*degrees))
    ]


INDEPENDENT_ROWS = {triple: _list_rows(*triple) for triple in BISPECTRA if triple not in MULTIPLES}


def _add_product(total: Tensor | None, left: Tensor, right: Tensor, factor: float = 1) -> Tensor:
    if total is None:
        return left * right if abs(factor - 1) < 1e-12 else (left * right).mul_(factor)
    return total.addcmul_(left, right, value=factor)


class _LogBispectra(torch.autograd.Function):
    """Manual gradient: autograd needs three times the memory passes, and gives sign(b) log(1 + |b|) slope 0 at 0."""

    @staticmethod
    def forward(ctx: Any, *fourier: Tensor) -> Tensor:
        # Cubes overflow fp16.
        components = [component.to(torch.promote_types(component.dtype, torch.float32)) for component in fourier]
        values: dict[tuple, Any] = dict.fromkeys(BISPECTRA)
        row_sums = []
        for triple, rows in INDEPENDENT_ROWS.items():
            for a, terms in rows:
                row_sum = None
                for factor, b, c in terms:
                    row_sum = _add_product(row_sum, components[b], components[c], factor)
                row_sums.append(row_sum)
                values[triple] = _add_product(values[triple], components[a], row_sums[-1])  # type: ignore[arg-type]
        for triple, (source, factor) in MULTIPLES.items():
            values[triple] = values[source] * factor
        magnitudes = [value.abs().add_(1) for value in values.values()]
        ctx.save_for_backward(*components, *magnitudes, *row_sums)
        logs = [
            magnitude.log().mul_(value.sign_()) for magnitude, value in zip(magnitudes, values.values(), strict=True)
        ]
        return torch.cat(logs, 1).to(fourier[0].dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple:  # type: ignore[override]
        saved = ctx.saved_tensors
        component_count = len(ctx.needs_input_grad)
        components = saved[:component_count]
        magnitudes = saved[component_count : component_count + len(BISPECTRA)]
        row_sums = saved[component_count + len(BISPECTRA) :]
        by_triple = zip(BISPECTRA, magnitudes, grad.chunk(len(BISPECTRA), 1), strict=True)
        grads = {
            triple: torch.empty_like(magnitude).copy_(component).div_(magnitude)
            for triple, magnitude, component in by_triple
        }
        for triple, (source, factor) in MULTIPLES.items():
            grads[source].add_(grads.pop(triple), alpha=factor)
        result: list[Any] = [None] * component_count
        rows = [(grads[triple], *row) for triple, rows in INDEPENDENT_ROWS.items() for row in rows]
        for (grad_bispectrum, a, terms), row_sum in zip(rows, row_sums, strict=True):
            result[a] = _add_product(result[a], grad_bispectrum, row_sum)
            grad_row_sum = grad_bispectrum * components[a]
            for factor, b, c in terms:
                result[b] = _add_product(result[b], grad_row_sum, components[c], factor)
                result[c] = _add_product(result[c], grad_row_sum, components[b], factor)
        return tuple(result)


def compute_log_bispectra(fourier: list[Tensor]) -> Tensor:
    """Return sign(b) log(1 + |b|) for each bispectrum b, as (batch, 7 * C, D, H, W), grouped by bispectrum.

    `fourier` holds 16 tensors of shape (batch, C, D, H, W), in the order of `compute_real_harmonics`.
    """
    return _LogBispectra.apply(*fourier)
