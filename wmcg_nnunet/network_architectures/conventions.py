"""The interface that nnU-Net expects of a network, and the padding that lets a network take any patch size."""

from collections.abc import Callable, Sequence
from typing import ClassVar

import torch.nn.functional as F
from torch import Tensor, nn

from wmcg_nnunet.errors import InputError
from wmcg_nnunet.ops.precision import Precision, autocast, get_compute_dtype

# A callable that takes the arguments of `nn.Conv3d`.
ConvFactory = Callable[..., nn.Module]


class Decoder(nn.Module):
    """Container for the attributes that nnU-Net accesses: `seg_layers` (finest head first) and `deep_supervision`."""

    # The networks that have these parts assign them.
    ups: nn.ModuleList
    stages: nn.ModuleList
    last_up: nn.Module
    last: nn.Module

    def __init__(self, heads: Sequence[nn.Module], deep_supervision: bool) -> None:
        super().__init__()
        self.seg_layers = nn.ModuleList(heads)
        self.deep_supervision = deep_supervision

    @property
    def deep_supervision(self) -> bool:
        return self._deep_supervision

    @deep_supervision.setter
    def deep_supervision(self, enabled: bool) -> None:
        # Unused heads stay in the state dict, which must be the same in both modes. DDP requires them to be frozen.
        self._deep_supervision = enabled
        self.seg_layers[1:].requires_grad_(enabled)


class SegmentationNetwork(nn.Module):
    """Base class that zero-pads the input to a supported size, and crops each head's output to match the input."""

    decoder: Decoder
    head_strides: Sequence[Sequence[int]] = ((1, 1, 1),)
    size_multiple: Sequence[int] = (16, 16, 16)
    fixed_size: Sequence[int] = ()  # set if positional embeddings allow only one input size
    # Whether the blocks use the fused ops, with no dropout or running statistics. Such a network can be replayed as a
    # CUDA graph, and `torch.compile` would only delay its start.
    is_fused: ClassVar[bool] = False
    # The compute precision, which overrides the caller's autocast. None uses the caller's autocast.
    precision: Precision | None = None

    def compute_features(self, x: Tensor) -> Sequence[Tensor]:
        """Return the input of each head, finest first."""
        raise NotImplementedError

    def get_padded_size(self, size: Sequence[int]) -> list[int]:
        if self.fixed_size:
            if any(n > limit for n, limit in zip(size, self.fixed_size, strict=True)):
                raise InputError(f"This network was built for patches up to {self.fixed_size}, got {list(size)}.")
            return list(self.fixed_size)
        coarsest_size = get_head_size(size, self.size_multiple)
        # A spatial normalization needs more than one voxel at the coarsest level.
        if max(coarsest_size) <= 1:
            coarsest_size = [1, 1, 2]
        return [n * multiple for n, multiple in zip(coarsest_size, self.size_multiple, strict=True)]

    def forward(self, x: Tensor) -> Tensor | list[Tensor]:
        """Compute the logits.

        Args:
            x: Images of shape (N, in_channels, D, H, W).

        Returns:
            Logits of shape (N, num_classes, D, H, W). With deep supervision, a list with the logits of each head,
            finest first, whose spatial size is the input's divided by the head's stride and rounded up.
        """
        if x.ndim != 5:
            raise RuntimeError(f"Expected input of shape (batch, channels, D, H, W), got {tuple(x.shape)}")
        if self.precision is None:
            return self._compute_logits(x)
        with autocast(x.device, get_compute_dtype(x.device, self.precision)):
            return self._compute_logits(x)

    def _compute_logits(self, x: Tensor) -> Tensor | list[Tensor]:
        size = list(x.shape[2:])
        padded_size = self.get_padded_size(size)
        if padded_size != size:
            x = F.pad(x, [side for axis in (2, 1, 0) for side in (0, padded_size[axis] - size[axis])])
        features = self.compute_features(x)
        outputs = []
        for level in range(len(self.head_strides) if self.decoder.deep_supervision else 1):
            logits = self.decoder.seg_layers[level](features[level])
            d, h, w = get_head_size(size, self.head_strides[level])
            outputs.append(logits if padded_size == size else logits[:, :, :d, :h, :w])
        return outputs if self.decoder.deep_supervision else outputs[0]


def get_head_size(size: Sequence[int], strides: Sequence[int]) -> list[int]:
    """Return the spatial size of a head's output for an input of `size`."""
    return [(n + stride - 1) // stride for n, stride in zip(size, strides, strict=True)]
