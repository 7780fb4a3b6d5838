"""Measures a fold's training cases, so that `wmcg predict` can tell what is unusual in a new scan."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from math import ceil
from typing import Any

import numpy as np
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from wmcg_nnunet.config.undrawn_labels import UndrawnLabels
from wmcg_nnunet.inference.review.features import (
    Features,
    count_voxels,
    create_lattice,
    list_structures,
    measure_features,
)
from wmcg_nnunet.inference.review.statistics import TrainingStatistics

MAX_CASE_COUNT = 100  # more cases would delay the start of training, and hardly change the limits
THREAD_COUNT = 4
RIGHT_SIGNS = {"R": 1, "L": -1}


def _measure_case(trainer: nnUNetTrainer, undrawn_labels: UndrawnLabels, case: str) -> Features:
    dataset = trainer.dataset_class(trainer.preprocessed_dataset_folder, [case])
    image, segmentation, *_ = dataset.load_case(case)
    spacing = trainer.configuration_manager.spacing
    groups = list(list_structures(trainer.dataset_json).values())
    mask = segmentation[:][0]
    volumes_ml = count_voxels(mask, groups) * np.prod(spacing) / 1000
    sampled_mask = mask[create_lattice(mask.shape, spacing)].clip(0)
    features = measure_features(image[:], spacing, sampled_mask, volumes_ml, groups)
    annotation = undrawn_labels.get_annotation(case)
    is_undrawn = [not annotation.is_drawn(values) for values in groups]
    features.means[is_undrawn] = np.nan
    # With ignored voxels, as in scribbles, a mask shows only a part of each structure.
    ignore_label = trainer.label_manager.ignore_label
    is_incomplete = np.logical_or(is_undrawn, ignore_label is not None and (sampled_mask == ignore_label).any())
    for array in (features.volumes_ml, features.component_counts, features.centroids_mm):
        array[is_incomplete] = np.nan
    return features


def get_right_direction(orientation: str | None, transpose_forward: list[int]) -> np.ndarray:
    """Return the patient's right on the network's grid. nnU-Net reverses the axes, and then transposes them."""
    signs = [RIGHT_SIGNS.get(code, 0) for code in orientation or "???"]
    return np.array(signs[::-1], float)[transpose_forward]


def measure_training_cases(
    trainer: nnUNetTrainer, cases: list[str], undrawn_labels: UndrawnLabels, orientation: str | None
) -> dict[str, Any]:
    """Return the record of the `TrainingStatistics` of `cases`."""
    selected = sorted(cases)[:: ceil(len(cases) / MAX_CASE_COUNT)]
    with ThreadPoolExecutor(THREAD_COUNT) as pool:
        features = list(pool.map(partial(_measure_case, trainer, undrawn_labels), selected))
    right_direction = get_right_direction(orientation, trainer.plans_manager.transpose_forward)
    return TrainingStatistics.fit(features, right_direction).to_record()
