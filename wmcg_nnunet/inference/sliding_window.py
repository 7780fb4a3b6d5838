"""nnU-Net's sliding window, batched over patches and mirrors. It holds one patch's depth of logits at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations, pairwise, product
from math import prod

import torch
from acvl_utils.cropping_and_padding.padding import pad_nd_image
from nnunetv2.inference.sliding_window_prediction import compute_gaussian, compute_steps_for_sliding_window
from torch import Tensor

from wmcg_nnunet.ops.stitching import get_kernels
from wmcg_nnunet.ops.volumes import allocate_volume

GPU_BATCH_VOXELS = 2**23
CPU_BATCH_VOXELS = 2**18
MAX_BATCH_SIZE = 32
DEFAULT_STEP = 0.5  # as a fraction of the patch size

ProgressCallback = Callable[[int, int], object]  # receives the completed and the total number of patches


@dataclass
class SlidingWindow:
    """Averages `predict` over overlapping, Gaussian-weighted windows. A row is all windows with one start along D."""

    predict: Callable[..., Tensor]  # from (batch, channels, *patch_size) to (batch, class_count, *patch_size)
    class_count: int
    patch_size: Sequence[int]
    mirror_axes: Sequence[int]
    device: torch.device
    step: float = DEFAULT_STEP
    passes_weights: bool = False  # whether `predict` also gets each voxel's weight in the mean, as one channel

    def _iterate_row_weights(self, starts: list[list[int]], shape: Sequence[int]) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield for each row the Gaussian, and its sum over all windows that cover the row's voxels."""
        depth, height, width = self.patch_size
        gaussian = compute_gaussian(tuple(self.patch_size), 1 / 8, 10, device=torch.device("cpu"))
        gaussian = gaussian.to(self.device, torch.float32)
        row_weights = gaussian.new_zeros(depth, *shape[1:])
        for top, left in product(*starts[1:]):
            row_weights[:, top : top + height, left : left + width] += gaussian
        for start in starts[0]:
            weight_sum = torch.zeros_like(row_weights)
            for shift in (other - start for other in starts[0] if abs(other - start) < depth):
                weight_sum[max(shift, 0) : depth + shift] += row_weights[max(-shift, 0) : depth - max(shift, 0)]
            yield gaussian, weight_sum

    def _list_flips(self) -> list[list[int]]:
        """Return every subset of `mirror_axes`, as dimensions of a (channels, D, H, W) tensor."""
        return [
            [axis + 1 for axis in axes]
            for axis_count in range(len(self.mirror_axes) + 1)
            for axes in combinations(self.mirror_axes, axis_count)
        ]

    def _compute_batch_size(self) -> int:
        batch_voxels = CPU_BATCH_VOXELS if self.device.type == "cpu" else GPU_BATCH_VOXELS
        return min(MAX_BATCH_SIZE, max(1, batch_voxels // prod(self.patch_size)))

    def _predict_windows(
        self, patches: list[Tensor], weights: list[Tensor], flips: list[list[int]]
    ) -> Iterator[Tensor]:
        """Predict each of `patches` flipped along its `flips`, and flip its logits back."""
        inputs = [patches, [weight[None] for weight in weights]] if self.passes_weights else [patches]
        batches = [torch.stack(list(map(Tensor.flip, tensors, flips))) for tensors in inputs]
        for logits, axes in zip(self.predict(*batches), flips, strict=True):
            yield logits[None].flip([axis + 1 for axis in axes])[0] if axes else logits

    def iterate_logits(self, image: Tensor, progress: ProgressCallback | None = None) -> Iterator[Tensor]:
        """Yield the mean logits of `image` (channels, D, H, W) as consecutive float32 slabs along D, on the device."""
        image, unpadded_slices = pad_nd_image(image, list(self.patch_size), "constant", {"value": 0}, True, None)
        _, depth_slice, *in_plane_slices = unpadded_slices
        depth, height, width = self.patch_size
        shape = image.shape[1:]
        starts = compute_steps_for_sliding_window(shape, tuple(self.patch_size), self.step)
        # nnU-Net repeats each start along an axis where the patch is one slice thick.
        starts = [sorted(set(axis_starts)) for axis_starts in starts]
        flips = self._list_flips()
        row_windows = list(product(starts[1], starts[2], flips))
        batch_size = self._compute_batch_size()

        # A slab lies between two consecutive row boundaries, so a row covers it either completely or not at all.
        boundaries = sorted({boundary for start in starts[0] for boundary in (start, start + depth)})
        slabs: dict[tuple[int, int], Tensor] = {}
        rows = zip(starts[0], [*starts[0][1:], shape[0]], self._iterate_row_weights(starts, shape), strict=True)
        for row_index, (start, next_start, (gaussian, weight_sum)) in enumerate(rows):
            row = image[:, start : start + depth].to(self.device)
            weight_sum.mul_(len(flips))
            for low, high in pairwise(boundaries):
                if start <= low < start + depth and (low, high) not in slabs:
                    slab_shape = self.class_count, high - low, *shape[1:]
                    slabs[low, high] = allocate_volume(weight_sum, 1, *slab_shape)[0].zero_()
            for batch_start in range(0, len(row_windows), batch_size):
                windows = row_windows[batch_start : batch_start + batch_size]
                boxes = [(slice(top, top + height), slice(left, left + width)) for top, left, _ in windows]
                patches = [row[:, :, *box] for box in boxes]
                batch_weights = [gaussian / weight_sum[:, *box] for box in boxes]
                batch_logits = self._predict_windows(patches, batch_weights, [axes for *_, axes in windows])
                for (top, left, _), logits, weights in zip(windows, batch_logits, batch_weights, strict=True):
                    for (low, high), slab in slabs.items():
                        planes = slice(low - start, high - start)
                        get_kernels(slab).add_window(slab, logits[:, planes], weights[planes], top, left)
                if progress:
                    completed_count = row_index * len(row_windows) + batch_start + len(windows)
                    progress(completed_count, len(starts[0]) * len(row_windows))
            for low, high in [bounds for bounds in slabs if bounds[1] <= next_start]:
                planes = slice(max(depth_slice.start - low, 0), max(depth_slice.stop - low, 0))
                yield slabs.pop((low, high))[:, planes, *in_plane_slices]
