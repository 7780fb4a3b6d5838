"""The fixed filters of WMCG layers, and the pool through which layers share them."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from numbers import Integral
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from wmcg_nnunet.bases.affine import draw_transforms
from wmcg_nnunet.bases.options import BasisOptions
from wmcg_nnunet.bases.radial import compute_frequency_gains
from wmcg_nnunet.bases.sampling import require_memory, sample_bases
from wmcg_nnunet.errors import InputError

_is_sampling_skipped = ContextVar("is_sampling_skipped", default=False)


@contextmanager
def skip_basis_sampling() -> Iterator[None]:
    """Fill new bases with zeros instead of sampling them. For a network that loads a complete state dict next."""
    token = _is_sampling_skipped.set(True)
    try:
        yield
    finally:
        _is_sampling_skipped.reset(token)


def _compute_filters(
    matrices: np.ndarray, shifts: np.ndarray, kernel_size: int, num_bases: int, options: BasisOptions
) -> np.ndarray:
    if _is_sampling_skipped.get():
        return np.zeros((len(matrices), num_bases, *(kernel_size,) * 3), np.float32)
    filters = sample_bases(matrices, kernel_size, num_bases, options.basis)
    gains = compute_frequency_gains(options.basis, filters.shape[1], options.frequency_weighting)
    filters *= gains.reshape(-1, 1, 1, 1)
    for pair, shift in enumerate(shifts):
        filters[pair] = np.roll(filters[pair], shift, (1, 2, 3))
    return filters


def validate_basis_size(pair_count: int, kernel_size: int, num_bases: int) -> None:
    if not isinstance(num_bases, Integral) or not 1 <= num_bases <= kernel_size**3:
        raise InputError(f"num_bases must be from 1 to {kernel_size**3} at kernel_size {kernel_size}, got {num_bases}.")
    require_memory([(pair_count, num_bases, kernel_size)])


class Basis(nn.Module):
    """The fixed filters of every channel pair.

    It is a module so that layers still share it after `.to()`, `deepcopy` and pickling.
    """

    filters: Tensor  # (pair_count, num_bases, k, k, k)
    matrix_bits: Tensor  # float64 viewed as int64, which `.half()` and `.float()` leave exact
    shifts: Tensor

    def __init__(
        self, matrices: np.ndarray, shifts: np.ndarray, kernel_size: int, num_bases: int, options: BasisOptions
    ) -> None:
        super().__init__()
        validate_basis_size(len(matrices), kernel_size, num_bases)
        filters = _compute_filters(matrices, shifts, kernel_size, num_bases, options)
        self.options = options
        self.register_buffer("filters", torch.from_numpy(filters))
        self.register_buffer("matrix_bits", torch.tensor(matrices).view(torch.int64))
        self.register_buffer("shifts", torch.tensor(shifts))
        self._last_load: tuple[list[str], int] | None = None

    @classmethod
    def draw(cls, pair_count: int, kernel_size: int, num_bases: int, seed: int, options: BasisOptions) -> Self:
        validate_basis_size(pair_count, kernel_size, num_bases)
        matrices, shifts = draw_transforms(pair_count, kernel_size, seed, options)
        return cls(matrices, shifts, kernel_size, num_bases, options)

    @property
    def matrices(self) -> Tensor:
        return self.matrix_bits.cpu().view(torch.float64)

    def create_extended(self, num_bases: int) -> Self:
        """Return a basis with the same transforms and `num_bases` filters. The existing filters are copied exactly."""
        _, current_count, kernel_size = self.filters.shape[:3]
        if num_bases < current_count:
            raise InputError(
                f"Cannot extend {current_count} bases to {num_bases}. To lower num_bases, use to_wmcg(to_plain(model))."
            )
        extended = type(self)(self.matrices.numpy(), self.shifts.cpu().numpy(), kernel_size, num_bases, self.options)
        extended.to(self.filters.device, self.filters.dtype)
        if not torch.allclose(extended.filters[:, :current_count], self.filters, atol=1e-2):
            raise InputError(
                f"The loaded filters do not match basis {self.options.basis!r} with frequency_weighting "
                f"{self.options.frequency_weighting}. Build the model with the options that it was trained with."
            )
        extended.filters[:, :current_count] = self.filters
        return extended

    def extra_repr(self) -> str:
        return f"{self.options.basis}, pairs={len(self.filters)}, num_bases={self.filters.shape[1]}"

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        # PyTorch visits a shared module once per parent. `errors` is a new list in each `load_state_dict` call.
        errors = args[-1]
        loaded_filters = state_dict.get(prefix + "filters")
        if loaded_filters is not None and self._last_load is not None and self._last_load[0] is errors:
            if loaded_filters.data_ptr() != self._last_load[1] and not torch.equal(
                loaded_filters.to(self.filters), self.filters
            ):
                errors.append(f"{prefix}filters differs from the basis that this layer shares with an earlier one")
            return
        self._last_load = None if loaded_filters is None else (errors, loaded_filters.data_ptr())
        super()._load_from_state_dict(state_dict, prefix, *args)


class BasisPool:
    """A cache that gives all layers with the same shape, seed and options one shared `Basis`."""

    def __init__(self) -> None:
        self._bases: dict[tuple, Basis] = {}

    def get(
        self, like: Tensor, pair_count: int, kernel_size: int, num_bases: int, seed: int, options: BasisOptions
    ) -> Basis:
        """Return the result of `Basis.draw` on the device and in the dtype of `like`."""
        key = (like.device, like.dtype, pair_count, kernel_size, num_bases, seed, options)
        if key not in self._bases:
            basis = Basis.draw(pair_count, kernel_size, num_bases, seed, options)
            self._bases[key] = basis.to(like.device, like.dtype)
        return self._bases[key]
