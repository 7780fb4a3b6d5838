"""Plans for MedNeXt: nnU-Net's spacing and preprocessing, with patch sizes that can be halved four times."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from nnunetv2.experiment_planning.experiment_planners.default_experiment_planner import ExperimentPlanner
from nnunetv2.experiment_planning.experiment_planners.network_topology import get_pool_and_conv_props
from nnunetv2.imageio.base_reader_writer import BaseReaderWriter

from wmcg_nnunet.config.readers import find_reader_class, get_reorienting_reader_name, is_reorienting_reader
from wmcg_nnunet.datasets.checks import check_raw_dataset
from wmcg_nnunet.datasets.checks.alignment import read_grid
from wmcg_nnunet.datasets.checks.labels import get_declared_ids
from wmcg_nnunet.datasets.checks.problems import MAX_LISTED_CASES, raise_errors
from wmcg_nnunet.errors import InputError
from wmcg_nnunet.trainers.patch_growth import shrink_patch

PAPER_PATCH_VOXELS = 48 * 192 * 192
PAPER_BATCH_SIZE = 2
PAPER_MEMORY_GB = 16
PATCH_MULTIPLE = 16
DOWNSAMPLING_COUNT = 4


def fit_patch(median_shape: Sequence[float], spacing: Sequence[float], max_voxels: float) -> list[int]:
    """Start from the median image shape, and shorten the side that is longest in mm until it fits in `max_voxels`."""
    patch = np.ceil(np.divide(median_shape, PATCH_MULTIPLE)).astype(int) * PATCH_MULTIPLE
    return shrink_patch(patch.tolist(), spacing, max_voxels, [PATCH_MULTIPLE] * 3, PATCH_MULTIPLE)


def get_ras_axis_order(image: nib.Nifti1Image) -> list[int]:
    """Return the permutation of an array's axes that reorienting makes. nnU-Net's arrays have their axes reversed."""
    ras_axes = nib.io_orientation(image.affine)[::-1, 0]
    return np.argsort(-ras_axes).tolist()


class WMCGPlanner(ExperimentPlanner):
    """`-gpu_memory_target` scales the patch: the default of 16 gives the paper's number of voxels."""

    def __init__(
        self,
        dataset_name_or_id: str | int,
        gpu_memory_target_in_gb: float = PAPER_MEMORY_GB,
        preprocessor_name: str = "DefaultPreprocessor",
        plans_name: str = "WMCGPlans",
        overwrite_target_spacing: Sequence[float] | None = None,
        suppress_transpose: bool = False,
    ) -> None:
        super().__init__(
            dataset_name_or_id,
            gpu_memory_target_in_gb,
            preprocessor_name,
            plans_name,
            overwrite_target_spacing,
            suppress_transpose,
        )

    def determine_reader_writer(self) -> type[BaseReaderWriter]:
        """Return a reorienting reader. Without one, left and right could be swapped between cases."""
        max_label = max(get_declared_ids(self.dataset_json) or {0})
        return find_reader_class(get_reorienting_reader_name(self._fingerprint_reader_name, max_label))

    @cached_property
    def _fingerprint_reader_name(self) -> str:
        return super().determine_reader_writer().__name__

    def _reorient_fingerprint(self) -> None:
        """Permute each case's spacing and shape, which the fingerprint holds as stored, into the axis order of RAS."""
        reader_name = self._fingerprint_reader_name
        if is_reorienting_reader(reader_name):
            return
        grids = [read_grid(Path(case["images"][0]), reader_name) for case in self.dataset.values()]
        if reader_name == "SimpleITKIO" and None in grids:
            raise InputError("WMCGPlanner needs one 3D volume per file. Use nnU-Net's planner for 2D or 4D files.")
        orders = [get_ras_axis_order(grid) for grid in grids if grid is not None]
        if all(order == [0, 1, 2] for order in orders):
            return
        spacings = self.dataset_fingerprint["spacings"]
        stored_spacings = [nib.affines.voxel_sizes(grid.affine)[::-1] for grid in grids if grid is not None]
        if len(spacings) != len(grids) or not np.allclose(spacings, stored_spacings, rtol=0.01):
            raise InputError("The cases have changed since dataset_fingerprint.json was written. Plan with --clean.")
        for key in ("spacings", "shapes_after_crop"):
            self.dataset_fingerprint[key] = np.take_along_axis(
                np.array(self.dataset_fingerprint[key]), np.array(orders), 1
            )

    def plan_experiment(self) -> dict[str, Any]:
        result = check_raw_dataset(Path(self.raw_dataset_folder), self.determine_reader_writer().__name__)
        raise_errors(result.problems, self.dataset_name)
        for problem in result.problems:
            print(f"WARNING: {problem.format(MAX_LISTED_CASES)}")
        self._reorient_fingerprint()
        return super().plan_experiment()

    @staticmethod
    def static_estimate_VRAM_usage(*_: object) -> int:
        """Skip the estimate. It is slow, and the upstream U-Net's memory does not predict MedNeXt's."""
        return 1

    def get_plans_for_configuration(
        self,
        spacing: Sequence[float],
        median_shape: Sequence[float],
        data_identifier: str,
        approximate_n_voxels_dataset: float,
        _cache: dict,
    ) -> dict[str, Any]:
        plan = super().get_plans_for_configuration(
            spacing, median_shape, data_identifier, approximate_n_voxels_dataset, _cache
        )
        if len(spacing) == 2:
            return plan
        max_voxels = PAPER_PATCH_VOXELS * self.UNet_vram_target_GB / PAPER_MEMORY_GB
        patch = fit_patch(median_shape, spacing, max_voxels)
        voxels_per_batch = min(PAPER_BATCH_SIZE * max_voxels, approximate_n_voxels_dataset * self.max_dataset_covered)
        plan |= {"patch_size": patch, "batch_size": max(PAPER_BATCH_SIZE, int(voxels_per_batch // np.prod(patch)))}
        # The architecture keeps the plans usable with upstream trainers, for baselines with the same patch size.
        _, strides, kernels, _, _ = get_pool_and_conv_props(
            spacing, patch, self.UNet_featuremap_min_edge_length, DOWNSAMPLING_COUNT
        )
        stage_count = len(strides)
        plan["architecture"]["arch_kwargs"] |= {
            "n_stages": stage_count,
            "features_per_stage": [
                min(self.UNet_base_num_features << i, self.UNet_max_features_3d) for i in range(stage_count)
            ],
            "kernel_sizes": kernels,
            "strides": strides,
            "n_conv_per_stage": self.UNet_blocks_per_stage_encoder[:stage_count],
            "n_conv_per_stage_decoder": self.UNet_blocks_per_stage_decoder[: stage_count - 1],
        }
        return plan

    def save_plans(self, plans: dict[str, Any]) -> None:
        del plans["configurations"]["2d"]
        if not plans["configurations"]:
            raise InputError("This dataset is 2D, and WMCGPlanner plans 3D networks. Use nnU-Net's default planner.")
        super().save_plans(plans)
