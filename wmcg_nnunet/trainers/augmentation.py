"""Runs nnU-Net's training augmentation on the training device.

The data workers only sample the affine transform and read the voxels that it needs.
"""

from collections.abc import Iterator
from copy import copy
from typing import Any

import numpy as np
import torch
from acvl_utils.cropping_and_padding.bounding_boxes import crop_and_pad_nd
from batchgeneratorsv2.transforms.noise.gaussian_blur import GaussianBlurTransform
from batchgeneratorsv2.transforms.utils.compose import ComposeTransforms
from batchgeneratorsv2.transforms.utils.seg_to_regions import ConvertSegmentationToRegionsTransform
from nnunetv2.training.dataloading.data_loader import nnUNetDataLoader
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.data import default_collate

from wmcg_nnunet.integration.compatibility import sample_patch
from wmcg_nnunet.ops.warp import warp_labels, warp_volume
from wmcg_nnunet.trainers.rotations import GEOMETRIC_TRANSFORMS, find_spatial_transform

OUTSIDE_LABEL = -1  # nnU-Net's label for voxels outside the image


class SourceLoader(nnUNetDataLoader):
    """Samples patch positions as nnU-Net does, but does not transform the patches.

    Each sample is an image crop, a label crop, and the affine matrix to warp them with (None for no warp).
    """

    def __init__(self, *args: Any, pipeline: ComposeTransforms, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.spatial = copy(find_spatial_transform(pipeline))
        # It only samples the matrix. A one-voxel patch makes the cost of its sampling grid negligible.
        self.spatial.patch_size = (1,) * len(self.spatial.patch_size)

    def sample_matrix(self) -> np.ndarray | None:
        axis_count = len(self.spatial.patch_size)
        affine = self.spatial.get_parameters(image=torch.empty((1,) * (axis_count + 1)))["affine"]
        if affine is None:
            return None
        matrix = np.eye(3)
        matrix[-axis_count:, -axis_count:] = affine
        return matrix

    def compute_source_box(self, start: np.ndarray, matrix: np.ndarray | None) -> list[list[int]]:
        """Return the bounds of the central region of nnU-Net's oversized patch that the warp reads."""
        oversized = np.array(self.patch_size)
        final = np.array(self.final_patch_size)
        if matrix is None:
            margin = oversized // 2 - final // 2
            size = final
        else:
            margin = np.floor((oversized - 1 - np.abs(matrix) @ (final - 1)) / 2).clip(0).astype(int)
            size = oversized - 2 * margin
        return np.stack([start + margin, start + margin + size], 1).tolist()

    def generate_train_batch(self) -> dict[str, Any]:
        keys = self.get_indices()
        samples = []
        for index, key in enumerate(keys):
            image, labels, start = sample_patch(self, key, self.get_do_oversample(index))
            matrix = self.sample_matrix()
            box = self.compute_source_box(np.array(start), matrix)
            image = crop_and_pad_nd(image, box, 0)
            labels = crop_and_pad_nd(labels, box, OUTSIDE_LABEL, cast_cropped_to=np.int16)
            samples.append((torch.from_numpy(image).float(), torch.from_numpy(labels).short(), matrix))
        return {"samples": samples, "keys": keys}


class _BlurOnDevice(GaussianBlurTransform):
    def _apply_to_image(self, img: Tensor, **params: Any) -> Tensor:
        with img.device:  # the upstream transform builds its kernel on the default device
            return super()._apply_to_image(img, **params)


class DeviceAugmenter:
    """Converts a `SourceLoader`'s batches into training batches: the warp, then nnU-Net's other transforms."""

    def __init__(
        self, source: Iterator[dict], pipeline: ComposeTransforms, size: list[int], device: torch.device
    ) -> None:
        self.source = source
        self.size = size
        self.device = device
        self.remaining_pipeline = ComposeTransforms(
            [transform for transform in pipeline.transforms if not isinstance(transform, GEOMETRIC_TRANSFORMS)]
        )
        for wrapper in self.remaining_pipeline.transforms:
            transform = getattr(wrapper, "transform", wrapper)
            if isinstance(transform, GaussianBlurTransform):
                transform.__class__ = _BlurOnDevice
                transform.benchmark = False
            elif isinstance(transform, ConvertSegmentationToRegionsTransform):
                transform.regions = [region.to(device) for region in transform.regions]
        # The upstream transforms synchronize with their stream, so it must not be the training stream.
        self.stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None

    def __iter__(self) -> "DeviceAugmenter":
        return self

    def __next__(self) -> dict[str, Any]:
        batch = next(self.source)
        if self.stream is None:
            return self._augment(batch)
        with torch.cuda.stream(self.stream):
            batch = self._augment(batch)
        training_stream = torch.cuda.current_stream(self.device)
        training_stream.wait_stream(self.stream)
        for tensor in tree_leaves((batch["data"], batch["target"])):
            tensor.record_stream(training_stream)
        return batch

    def _augment(self, batch: dict[str, Any]) -> dict[str, Any]:
        results = []
        for image, labels, matrix in batch["samples"]:
            image = image.to(self.device, non_blocking=True)
            labels = labels.to(self.device, non_blocking=True)
            if matrix is not None:
                image = warp_volume(image, matrix, self.size)
                labels = warp_labels(labels, matrix, self.size, OUTSIDE_LABEL)
            result = self.remaining_pipeline(image=image, segmentation=labels)
            results.append({"data": result["image"], "target": result["segmentation"]})
        return default_collate(results) | {"keys": batch["keys"]}

    def _finish(self) -> None:
        getattr(self.source, "_finish", lambda: None)()
