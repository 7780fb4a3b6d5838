"""A direct implementation of the bispectral layer's equations, with complex harmonics and SymPy's coefficients.

It is the tests' reference and the benchmark's baseline, so it shares only the weights with `BispectralConv3d`.
"""

from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from scipy.special import sph_harm_y
from sympy.physics.wigner import clebsch_gordan
from torch import Tensor

from wmcg_nnunet.layers.bispectral import BispectralConv3d

TRIPLES = ((0, 0, 0), (0, 1, 1), (0, 2, 2), (1, 1, 0), (1, 1, 2), (1, 2, 1), (1, 2, 3))


@cache
def _compute_coefficients(*degrees: int) -> Tensor:
    table = np.zeros([2 * n + 1 for n in degrees])
    for index in np.ndindex(table.shape):
        table[index] = clebsch_gordan(*degrees, *(m - n for m, n in zip(index, degrees, strict=True)))
    return torch.from_numpy(table)


def compute_complex_bispectrum(first: Tensor, second: Tensor, third: Tensor) -> Tensor:
    """Return [first x second] C third^H, for vectors whose last axis runs over m = -n ... n."""
    table = _compute_coefficients(*(vector.shape[-1] // 2 for vector in (first, second, third))).to(first)
    coupled = (first[..., :, None] * second[..., None, :]).flatten(-2) @ table.flatten(0, 1)
    return (coupled * third.conj()).sum(-1)


@cache
def _compute_kernels(degree: int, size: int) -> Tensor:
    x, y, z = np.indices((size,) * 3) - size // 2
    radius = np.sqrt(x**2 + y**2 + z**2)
    angles = np.arctan2(np.hypot(x, y), z), np.arctan2(y, x)
    harmonics = np.stack([sph_harm_y(degree, order, *angles) for order in range(-degree, degree + 1)])
    profiles = [np.maximum(0, 1 - abs(radius - shell)) for shell in range(1, size // 2 + 1)]
    return torch.from_numpy(np.stack([harmonics * profile / np.linalg.norm(profile) for profile in profiles]))


def run_complex_forward(layer: BispectralConv3d, x: Tensor) -> Tensor:
    vectors = []
    for degree in range(4):
        basis = _compute_kernels(degree, layer.kernel_size).to(x.device, x.dtype.to_complex())
        kernel = torch.einsum("ioj,jmxyz->omixyz", layer.weight[..., degree].to(basis.dtype), basis).flatten(0, 1)
        parts = (F.conv3d(x, part, padding=layer.kernel_size // 2) for part in (kernel.real, kernel.imag))
        vectors.append(torch.complex(*parts).unflatten(1, (layer.out_channels, -1)).movedim(2, -1))
    vectors[0] = vectors[0] + layer.centre(x)[..., None]
    values = torch.cat([compute_complex_bispectrum(*(vectors[n] for n in triple)).real for triple in TRIPLES], 1)
    return layer.projection(values.sign() * values.abs().log1p() + layer.bias.view(-1, 1, 1, 1))
