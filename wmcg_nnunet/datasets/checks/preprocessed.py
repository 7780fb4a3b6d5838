"""Checks every preprocessed case of one configuration against the plans and dataset.json."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import nibabel as nib
import numpy as np
from nnunetv2.preprocessing.resampling.default_resampling import compute_new_shape
from nnunetv2.training.dataloading.nnunet_dataset import file_ending_dataset_mapping, infer_dataset_class
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from wmcg_nnunet.config.plans import resolve_spacing
from wmcg_nnunet.config.readers import is_reorienting_reader
from wmcg_nnunet.datasets.checks.alignment import REORIENT_FIX, check_alignment, read_grid
from wmcg_nnunet.datasets.checks.cache import FileResultCache
from wmcg_nnunet.datasets.checks.labels import check_mask_values, find_distinct_values, get_declared_ids
from wmcg_nnunet.datasets.checks.problems import Problem, check_cases
from wmcg_nnunet.datasets.checks.raw import READ_ERRORS, describe_read_error, get_channel_count, read_mask_values
from wmcg_nnunet.datasets.checks.undrawn import check_record_cases, check_undrawn_values, parse_record
from wmcg_nnunet.images.geometry import (
    get_loaded_affine,
    get_loaded_orientation,
    get_original_orientation,
    reorient_image,
)
from wmcg_nnunet.images.memory import VolumeHeader
from wmcg_nnunet.integration.compatibility import check_preprocessed_format, load_properties

OUTSIDE_LABEL = -1  # nnU-Net's mark for voxels outside the nonzero mask


def _is_finite(image: Any) -> bool:
    return all(np.isfinite(image[channel]).all() for channel in range(image.shape[0]))


class PreprocessedDataset:
    def __init__(
        self, directory: Path, plans: dict[str, Any], configuration: str, dataset_json: dict[str, Any]
    ) -> None:
        """`directory` is the dataset's directory in nnUNet_preprocessed."""
        self.directory = directory
        self.dataset_json = dataset_json
        self.undrawn_labels = parse_record(directory, dataset_json)
        self.plans = PlansManager(plans)
        self.reader_name = plans["image_reader_writer"]
        self.configuration = self.plans.get_configuration(configuration)
        self.data_directory = directory / self.configuration.data_identifier
        dataset_id = directory.name.removeprefix("Dataset").partition("_")[0].lstrip("0")
        self.preprocess_fix = (
            f"Run `nnUNetv2_preprocess -d {dataset_id} -plans_name {self.plans.plans_name} -c {configuration}`."
        )
        self.cases: list[str] = []
        # By case, the axis codes that the network sees. `check_files` fills this and `cases`.
        self.orientations: dict[str, str | None] = {}
        self._found_ids: set[float] = set()
        self._cache = FileResultCache(directory)

    def _check_against_plans(self, shape: tuple[int, ...], properties: dict[str, Any]) -> Iterator[str]:
        spacing = np.take(properties["spacing"], self.plans.transpose_forward)
        cropped_shape = properties["shape_after_cropping_and_before_resampling"]
        target_spacing = resolve_spacing(self.configuration.spacing, spacing.tolist())
        if tuple(compute_new_shape(cropped_shape, spacing, target_spacing)) != shape[1:]:
            yield f"Preprocessed at another spacing than the plans' {self.configuration.spacing}. {self.preprocess_fix}"
        is_reoriented = get_original_orientation(properties) is not None
        if get_loaded_orientation(properties) and is_reoriented != is_reorienting_reader(self.reader_name):
            yield f"Preprocessed with another reader than the plans' {self.reader_name}. {self.preprocess_fix}"
        if shape[0] != get_channel_count(self.dataset_json):
            yield (
                f"The case has {shape[0]} channels, and dataset.json names {get_channel_count(self.dataset_json)}. "
                "Add or remove its images, and preprocess again."
            )

    def _get_source_grid(self, properties: dict[str, Any]) -> nib.Nifti1Image | None:
        """Return an image without voxels on the grid of the case's first channel, as its file stores it."""
        affine = get_loaded_affine(properties)
        if affine is None:
            return None
        shape = np.take(properties["shape_before_cropping"], self.plans.transpose_backward)[::-1]
        grid = VolumeHeader(tuple(shape), np.dtype(np.uint8), affine).create_placeholder()
        original_orientation = get_original_orientation(properties)
        return reorient_image(grid, original_orientation) if original_orientation else grid

    def get_reference_path(self, case: str) -> Path:
        return self.directory / "gt_segmentations" / (case + self.dataset_json["file_ending"])

    def _check_masks(self, case: str, mask: Any, data_path: Path, properties: dict[str, Any]) -> Iterator[str]:
        """Training reads the preprocessed mask, and the final validation its copy in gt_segmentations."""
        declared_ids = get_declared_ids(self.dataset_json)
        mask_path = data_path.with_stem(f"{case}_seg") if data_path.suffix == ".b2nd" else data_path
        values = self._cache.get_result(mask_path, "values", lambda: find_distinct_values(mask[:]))
        self._found_ids.update(values)
        messages = list(check_mask_values([v for v in values if v != OUTSIDE_LABEL], declared_ids, "The mask"))
        yield from messages
        yield from check_undrawn_values(values, self.undrawn_labels.get_annotation(case))
        reference_path = self.get_reference_path(case)
        if not reference_path.is_file():
            yield f"gt_segmentations lacks its mask, which the final validation needs. {self.preprocess_fix}"
            return
        if not messages:
            read_values = partial(read_mask_values, reference_path, self.reader_name)
            values = self._cache.get_result(reference_path, "values", read_values)
            yield from check_mask_values(values, declared_ids, "The mask in gt_segmentations")
        grids = self._get_source_grid(properties), read_grid(reference_path, self.reader_name)
        yield from check_alignment(*grids, "The mask", get_original_orientation(properties) is not None)

    def _check_case(self, dataset: Any, suffix: str, case: str) -> Iterator[str]:
        data_path = self.data_directory / f"{case}.{suffix}"
        try:
            image, mask = dataset.load_case(case)[:2]
            properties = load_properties(self.data_directory / case)
            self.orientations[case] = get_loaded_orientation(properties)
            yield from self._check_against_plans(tuple(image.shape), properties)
            if not self._cache.get_result(data_path, "is_finite", partial(_is_finite, image)):
                yield "The image holds NaN or infinite values. Replace them, and plan again with --clean."
            yield from self._check_masks(case, mask, data_path, properties)
        except (*READ_ERRORS, UnpicklingError) as error:
            yield f"{describe_read_error(error)} {self.preprocess_fix}"

    def _check_orientations(self) -> Iterator[Problem]:
        groups = defaultdict(list)
        for case, orientation in sorted(self.orientations.items()):
            groups[orientation].append(case)
        orientations = sorted(groups, key=lambda orientation: len(groups[orientation]), reverse=True)
        for orientation in orientations[1:]:
            yield Problem(
                f"Stored in the orientation {orientation}, and {len(groups[orientations[0]])} other cases in "
                f"{orientations[0]}. {self.reader_name} does not reorient, so the network would confuse left and "
                f"right. {REORIENT_FIX}",
                tuple(groups[orientation]),
            )

    def _check_absent_labels(self) -> Iterator[Problem]:
        absent = sorted((get_declared_ids(self.dataset_json) or set()) - self._found_ids - {0})
        if absent and self.orientations:
            yield Problem(f"No mask holds the ids {absent}, which dataset.json declares.", is_error=False)

    def check_files(self) -> list[Problem]:
        """The first call reads all voxels. Later calls read only headers, and the files that have changed."""
        if not any(self.data_directory.glob("*")):
            return [Problem(f"{self.data_directory} is missing or empty. {self.preprocess_fix}")]
        check_preprocessed_format(self.data_directory)
        try:
            dataset_class = infer_dataset_class(str(self.data_directory))
        except (AssertionError, KeyError):
            return [Problem(f"{self.data_directory} holds files that nnU-Net did not write. Move them elsewhere.")]
        suffix = next(key for key, value in file_ending_dataset_mapping.items() if value is dataset_class)
        self.cases = sorted(dataset_class.get_identifiers(str(self.data_directory)))
        dataset = dataset_class(str(self.data_directory), self.cases)
        problems = check_cases(partial(self._check_case, dataset, suffix), self.cases)
        self._cache.save()
        problems += check_record_cases(self.undrawn_labels, self.cases)
        return [*self._check_absent_labels(), *problems, *self._check_orientations()]
