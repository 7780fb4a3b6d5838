"""The SE(3)-equivariant steerable convolution."""

from collections.abc import Sequence
from itertools import product
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from wmcg_nnunet.bases.steerable import compute_steerable_kernels
from wmcg_nnunet.errors import InputError
from wmcg_nnunet.layers.kernel_conv import ComputedConv

Fields = int | Sequence[int]


class SE3Conv3d(ComputedConv):
    """SE(3)-equivariant steerable convolution (Weiler et al. 2018). It has no bias.

    A field of order `l` has `2 * l + 1` channels. The fields are sorted by order along the channel axis.

    Shape:
        - Input: (N, C, D, H, W) or (C, D, H, W), where C is the channel count of `in_fields`.
        - Output: As for `nn.Conv3d`, with the channel count of `out_fields`.

    Args:
        in_fields: Number of scalar input fields, or a sequence with the number of fields of order 0, 1, 2, ...
        out_fields: The output fields, in the format of `in_fields`.
        *args: The arguments of `nn.Conv3d` from `kernel_size` on. The kernel must be cubic, with an odd size.
        **kwargs: Keyword arguments of `nn.Conv3d`. `bias` is ignored.

    Raises:
        InputError: If the kernel is not odd and cubic, or if `groups` is above 1 with fields that are not scalar.
    """

    def __init__(self, in_fields: Fields, out_fields: Fields, *args: Any, **kwargs: Any) -> None:
        in_counts = [in_fields] if isinstance(in_fields, int) else list(in_fields)
        out_counts = [out_fields] if isinstance(out_fields, int) else list(out_fields)
        channel_counts = [
            sum(count * (2 * order + 1) for order, count in enumerate(field_counts))
            for field_counts in (in_counts, out_counts)
        ]
        kwargs["bias"] = False
        super().__init__(*channel_counts, *args, **kwargs)
        if self.groups > 1 and len(in_counts + out_counts) > 2:
            raise InputError("groups above 1 needs scalar fields. Pass channel counts as fields, or set groups=1.")
        in_counts[0] //= self.groups
        self.order_counts = len(out_counts), len(in_counts)
        # Per pair of orders: the numbers of output fields, input fields and bases.
        self.block_shapes: list[tuple[int, int, int]] = []
        for out_order, in_order in product(*map(range, self.order_counts)):
            kernels = compute_steerable_kernels(out_order, in_order, self.kernel_size[0])
            kernels *= ((2 * out_order + 1) / (max(len(kernels), 1) * sum(in_counts))) ** 0.5
            self.register_buffer(f"kernels_{len(self.block_shapes)}", self.weight.new_tensor(kernels), persistent=False)
            self.block_shapes.append((out_counts[out_order], in_counts[in_order], len(kernels)))
        self.weight = nn.Parameter(self.weight.new_empty(sum(map(prod, self.block_shapes))))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight)

    def kernel(self) -> Tensor:
        """Return the kernel, of shape (out_channels, in_channels / groups, k, k, k)."""
        weights = self.weight.split([prod(shape) for shape in self.block_shapes])
        kernel_blocks = []
        with torch.autocast(self.weight.device.type, enabled=False):
            for index, shape in enumerate(self.block_shapes):
                kernel_block = torch.einsum(
                    "uvb,bijt->uivjt", weights[index].view(shape), getattr(self, f"kernels_{index}")
                )
                kernel_blocks.append(kernel_block.flatten(2, 3).flatten(0, 1))
        column_count = self.order_counts[1]
        rows = [
            torch.cat(kernel_blocks[start : start + column_count], 1)
            for start in range(0, len(kernel_blocks), column_count)
        ]
        return torch.cat(rows).view(self.kernel_shape)
