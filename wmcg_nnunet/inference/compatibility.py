"""Checks that the models of an ensemble are compatible, and that a case's channels match the model."""

import re
from collections.abc import Sequence
from itertools import combinations

import nibabel as nib
import numpy as np

from wmcg_nnunet.errors import InputError
from wmcg_nnunet.images.geometry import get_array
from wmcg_nnunet.results.models import MODALITIES, ModelDirectory, TrainedModel


def get_channel_names(model: ModelDirectory) -> list[str]:
    """Return the channel names in the order of the network's inputs."""
    names = model.dataset_json.get("modality") or model.dataset_json["channel_names"]
    return [names[index] for index in sorted(names, key=int)]


def get_channel_file_names(model: ModelDirectory) -> list[str]:
    """Return each channel's file name in the case directories that the model was trained from, if it records them."""
    names = model.dataset_json.get("channel_file_names", [])
    is_text_list = isinstance(names, list) and all(isinstance(name, str) for name in names)
    if not is_text_list or (names and not len(names) == len(set(map(str.casefold, names))) == model.channel_count):
        raise InputError(
            f"channel_file_names in {model.directory / 'dataset.json'} must list {model.channel_count} different "
            f"names, one per channel, got {names!r}."
        )
    return names


def get_unique_channel_names(model: ModelDirectory) -> list[str]:
    """Return the channel names. A name that several channels have gets the channel's number, as in MR_0001."""
    names = get_channel_names(model)
    return [name if names.count(name) == 1 else f"{name}_{index:04}" for index, name in enumerate(names)]


def get_channel_modality(model: ModelDirectory, index: int) -> str | None:
    """Return DICOM's code for the modality that the name of channel `index` implies, if any."""
    names = get_channel_names(model)[index : index + 1]
    matches = (code for code, pattern in MODALITIES.items() for name in names if re.fullmatch(pattern, name, re.I))
    return next(matches, None)


def _get_output_order(model: ModelDirectory) -> list[tuple[tuple[int, ...], int]]:
    """Return the labels and the mask value of each region, in the order of the network's outputs."""
    if not model.labels.has_regions:
        return []
    return list(zip(model.output_groups, model.labels.regions_class_order, strict=True))


def check_ensemble(models: Sequence[ModelDirectory]) -> None:
    """Refuse models whose inputs or outputs differ, since their probabilities cannot be averaged."""
    if not models or any(other.label_groups != models[0].label_groups for other in models):
        raise InputError("An ensemble requires one or more models that all have the same labels.")
    first = models[0]
    for other in models[1:]:
        first_names = get_channel_names(first)
        other_names = get_channel_names(other)
        if list(map(str.casefold, first_names)) != list(map(str.casefold, other_names)):
            raise InputError(
                f"An ensemble's models must take the same channels in the same order, but {first.directory} takes "
                f"{', '.join(first_names)} and {other.directory} takes {', '.join(other_names)}. Predict with "
                "each separately or, if only the names differ, make channel_names equal in their dataset.json."
            )
        if _get_output_order(first) != _get_output_order(other):
            raise InputError(
                f"{first.directory} and {other.directory} differ in the order of their regions or in "
                "regions_class_order, so they cannot be an ensemble. Predict with each separately."
            )


def check_channel_contents(model: TrainedModel, channels: Sequence[nib.Nifti1Image], check_units: bool) -> None:
    """Refuse a constant channel after the first and, with `check_units`, two identical channels."""
    arrays = [get_array(channel) for channel in channels]
    names = [f"{index:04} ({name})" for index, name in enumerate(get_channel_names(model))]
    for index, array in enumerate(arrays[1:], 1):
        # A channel that is not normalized can be a prior mask, which may be empty.
        is_image = model.configuration.normalization_schemes[index] != "NoNormalization"
        if is_image and array.min() == array.max():
            raise InputError(f"Channel {names[index]} is empty: every voxel is {array.min():g}. Export it again.")
    for first, second in combinations(range(len(arrays)), 2):
        if check_units and np.array_equal(arrays[first], arrays[second]) and arrays[first].any():
            raise InputError(
                f"The channels {names[first]} and {names[second]} are the same image. Replace the wrong one or, if "
                "that is intended, predict with --no-check-units."
            )
