"""Collects what a review needs while one model predicts one scan. It keeps sums and a coarse mask, but no logits."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from wmcg_nnunet.inference.review.agreement import Agreement, convert_to_labels
from wmcg_nnunet.inference.review.features import count_voxels, create_lattice, list_structures
from wmcg_nnunet.results.models import TrainedModel

# Over a large background, the sum of smaller probabilities would exceed a structure's volume.
MIN_PROBABILITY = 0.02
MAX_CHUNK_VALUES = 2**22


class Evidence:
    def __init__(self, model: TrainedModel, voxels: np.ndarray, spacing: Sequence[float]) -> None:
        """`voxels` is the network's input, as (channels, D, H, W) with `spacing`."""
        self.labels = model.labels
        self.groups = list(list_structures(model.dataset_json).values())
        self.output_indices = [model.output_groups.index(tuple(values)) for values in self.groups]
        self.voxels = voxels
        self.spacing = spacing
        self.lattice = create_lattice(voxels.shape[1:], spacing)
        value_count = max(self.labels.all_labels) + 1
        self.agreement = Agreement(len(model.networks), self.labels) if len(model.networks) > 1 else None
        self._masks: list[np.ndarray] = []
        # For each mask value and each output of the network, the sum of the probabilities.
        self._sums = torch.zeros(value_count, self.labels.num_segmentation_heads)
        self._maxima = torch.zeros(self.labels.num_segmentation_heads)

    def observe(self, slabs: Iterable[Tensor]) -> Iterator[Tensor]:
        """Yield `slabs`, which are the consecutive parts of the logits along D."""
        depth_slice, *in_plane_slices = self.lattice
        start = 0
        for slab in slabs:
            samples = slab[:, -start % depth_slice.step :: depth_slice.step, *in_plane_slices]
            start += slab.shape[1]
            if samples.numel():
                for chunk in samples.split(max(MAX_CHUNK_VALUES // samples[:, 0].numel(), 1), 1):
                    self._add_samples(chunk.contiguous())
            yield slab

    @torch.inference_mode()
    def _add_samples(self, logits: Tensor) -> None:
        mask = convert_to_labels(logits, self.labels)
        self._masks.append(mask.short().cpu().numpy())
        probabilities = self.labels.apply_inference_nonlin(logits).flatten(1)
        foreground = probabilities if self.labels.has_regions else probabilities[1:]
        selected = (foreground.amax(0) > MIN_PROBABILITY).nonzero()[:, 0]
        if len(selected):
            probabilities = torch.threshold(probabilities[:, selected], MIN_PROBABILITY, 0).T.cpu()
            self._sums.index_add_(0, mask.flatten()[selected].long().cpu(), probabilities)
            torch.maximum(self._maxima, probabilities.amax(0), out=self._maxima)

    def get_sampled_mask(self) -> np.ndarray:
        return np.concatenate(self._masks)

    def compute_soft_dice(self) -> np.ndarray:
        """Return each structure's Dice between its probabilities and its mask."""
        sums = self._sums.numpy()[:, self.output_indices]
        overlaps = [sums[values, index].sum() for index, values in enumerate(self.groups)]
        voxel_counts = count_voxels(self.get_sampled_mask(), self.groups)
        return 2 * np.array(overlaps) / (voxel_counts + sums.sum(0)).clip(1e-12)

    def compute_confidences(self, is_present: np.ndarray) -> np.ndarray:
        """Return the model's confidence, from 0 to 1, in each structure's mask, or in its absence."""
        confidences = self.compute_soft_dice()
        if self.agreement:
            confidences = (confidences + self.agreement.compute_dice(self.groups)) / 2
        return np.where(is_present, confidences, 1 - self._maxima[self.output_indices].numpy())
