"""The second step of a prediction: from the network's input to the mean logits of its folds, windows and mirrors."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from torch import Tensor, nn

from wmcg_nnunet.config.networks import require_finite
from wmcg_nnunet.inference.review.agreement import Agreement, convert_to_labels, sample_windows
from wmcg_nnunet.inference.sliding_window import DEFAULT_STEP, ProgressCallback, SlidingWindow
from wmcg_nnunet.ops.precision import DTYPES, autocast, resolve_precision

FAST_STEP = 0.8
EMPTY_MARGIN = 2.0  # a window is empty if the background logit leads by this margin in every voxel


class LogitPredictor:
    def __init__(
        self,
        networks: Sequence[nn.Module],
        labels: LabelManager,
        patch_size: Sequence[int],
        mirror_axes: Sequence[int],
        device: torch.device,
        fast: bool = False,
    ) -> None:
        """With `fast`, windows overlap less, and only the first network runs on windows that it predicts as empty."""
        self.networks = [network.to(device) for network in networks]
        self.labels = labels
        self.device = device
        self.fast = fast
        # This package's networks store their precision. Upstream trainers use fp16, but bf16 cannot overflow.
        self.precision = resolve_precision(device, getattr(networks[0], "precision", None) or "auto")
        self.is_2d = len(patch_size) == 2
        if self.is_2d:  # it runs as a 3D network whose patches are one slice thick
            patch_size = [1, *patch_size]
            mirror_axes = [axis + 1 for axis in mirror_axes]
        step = FAST_STEP if fast else DEFAULT_STEP
        class_count = labels.num_segmentation_heads
        self.window = SlidingWindow(self._average_folds, class_count, patch_size, list(mirror_axes), device, step)

    def _is_empty(self, logits: Tensor) -> Tensor:
        margin = -logits.amax(1) if self.labels.has_regions else logits[:, 0] - logits[:, 1:].amax(1)
        return margin.flatten(1).amin(1) > EMPTY_MARGIN

    def _run_network(self, network: nn.Module, batch: Tensor) -> Tensor:
        with autocast(self.device, DTYPES[self.precision]):
            return network(batch[:, :, 0])[:, :, None] if self.is_2d else network(batch)

    def _sample_mask(self, logits: Tensor) -> Tensor:
        return convert_to_labels(sample_windows(logits).transpose(0, 1), self.labels)

    def _average_folds(
        self, batch: Tensor, weights: Tensor | None = None, agreement: Agreement | None = None
    ) -> Tensor:
        first, *others = self.networks
        logits = self._run_network(first, batch).float()
        if not others:
            return logits
        selected: Tensor | slice = slice(None)
        if self.fast and (is_empty := self._is_empty(logits)).any():
            if is_empty.all():
                return logits
            selected = ~is_empty
        total = logits[selected]
        masks = [self._sample_mask(total)] if agreement else []
        for network in others:
            fold_logits = self._run_network(network, batch[selected])
            total += fold_logits
            if agreement:
                masks.append(self._sample_mask(fold_logits))
        if agreement and weights is not None:
            agreement.add(masks, sample_windows(weights)[selected])
        total /= len(self.networks)
        if isinstance(selected, Tensor):
            logits[selected] = total
        return logits

    @torch.inference_mode()
    def __call__(
        self, voxels: Tensor, progress: ProgressCallback | None = None, agreement: Agreement | None = None
    ) -> Iterator[Tensor]:
        """Yield the logits of `voxels` (channels, D, H, W) as consecutive slabs along D.

        The folds' masks of each window are added to `agreement`.
        """
        window = self.window
        if agreement:
            window = replace(window, predict=partial(self._average_folds, agreement=agreement), passes_weights=True)
        for slab in window.iterate_logits(voxels, progress):
            require_finite(slab, self.precision)
            yield slab
