"""Each channel's mean and mean square over space. On a GPU, the depthwise op also computes them at no extra cost."""

import torch
from torch import Tensor

from wmcg_nnunet.ops.custom_ops import define_op
from wmcg_nnunet.ops.dispatch import Operation
from wmcg_nnunet.ops.volumes import get_valid_voxel_mask, to_standard_layout

MOMENTS = Operation("the norm's statistics", __name__)


@define_op("wmcg::moments")
def moments(y: Tensor, front_padded: bool) -> Tensor:
    """Return the means and mean squares of `y`, as float64 of shape (2, batch, channels). The op has no gradient.

    If `front_padded`, the first plane of each spatial axis is excluded.
    """
    return MOMENTS.run("moments", to_standard_layout(y), *get_valid_voxel_mask(y, front_padded)).contiguous()


@moments.register_fake
def _(y: Tensor, front_padded: bool) -> Tensor:
    return y.new_empty((2, *y.shape[:2]), dtype=torch.float64)
