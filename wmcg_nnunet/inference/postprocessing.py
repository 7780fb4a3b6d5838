"""Applies the post-processing that nnUNetv2_find_best_configuration chose, without executing code from its pickle."""

import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self, SupportsInt

import numpy as np
from scipy.ndimage import find_objects

from wmcg_nnunet.errors import InputError
from wmcg_nnunet.files import read_json

# nnU-Net 2.8 writes both, and 2.9 only the second.
POSTPROCESSING_FILE_NAMES = ("postprocessing.pkl", "postprocessing.json")
LARGEST_COMPONENT_FUNCTION = "remove_all_but_largest_component_from_segmentation"
NUMPY_SCALARS = {"scalar": np.int64(0).__reduce__()[0], "dtype": np.dtype}


class _RestrictedUnpickler(pickle.Unpickler):
    """Loads only numbers and containers. nnU-Net's post-processing function is loaded as its name."""

    def find_class(self, module: str, name: str) -> object:
        if name == LARGEST_COMPONENT_FUNCTION:
            return name
        if module.partition(".")[0] == "numpy" and name in NUMPY_SCALARS:
            return NUMPY_SCALARS[name]
        raise pickle.UnpicklingError(f"it refers to {module}.{name}")


def _flatten_labels(labels: SupportsInt | list | tuple) -> list[int]:
    if isinstance(labels, list | tuple):
        return [label for item in labels for label in _flatten_labels(item)]
    return [int(labels)]


def _find_file(model_directories: Sequence[Path], folds: list[str]) -> Path | None:
    """Return the file that was chosen for exactly these folds, or else the one for the most folds."""
    if len(model_directories) == 1:
        candidates = list(model_directories[0].glob("crossval_results_folds_*"))
    else:
        names = sorted(directory.name for directory in model_directories)
        ensembles = model_directories[0].parent.glob("ensembles/ensemble___*")
        candidates = [ensemble for ensemble in ensembles if sorted(ensemble.name.split("___")[1:-1]) == names]
    paths = [
        path
        for directory in sorted(candidates)
        for name in POSTPROCESSING_FILE_NAMES
        if (path := directory / name).is_file()
    ]

    def rank_path(path: Path) -> tuple[bool, int]:
        chosen_folds = path.parent.name.rpartition("___")[2].removeprefix("crossval_results_folds_").split("_")
        return chosen_folds == folds, len(chosen_folds)

    return max(paths, key=rank_path, default=None)


def _read_steps(path: Path) -> list[list[int]]:
    if path.suffix == ".json":
        content = read_json(path)
        functions = content["postprocessing_fns"]
        arguments = content["postprocessing_kwargs"]
    else:
        with path.open("rb") as file:
            functions, arguments = _RestrictedUnpickler(file).load()
    if unknown := set(functions) - {LARGEST_COMPONENT_FUNCTION}:
        raise ValueError(f"it refers to {min(unknown)}")
    return [_flatten_labels(step["labels_or_regions"]) for step in arguments]


@dataclass
class Postprocessing:
    steps: list[list[int]]  # each step keeps the largest connected component of the union of its labels

    @classmethod
    def load(cls, model_directories: Sequence[Path], folds: list[str]) -> Self:
        """Return the steps for one model or an ensemble. There are none if nnU-Net has not chosen any."""
        path = _find_file(model_directories, folds)
        try:
            return cls(_read_steps(path) if path else [])
        except (pickle.UnpicklingError, EOFError, ValueError, TypeError, KeyError) as error:
            raise InputError(
                f"{path} is corrupt or is not nnU-Net's standard post-processing ({error}), and no code is run from "
                "it. Recreate it with nnUNetv2_find_best_configuration, or add --no-postprocess."
            ) from error

    def describe(self, names: dict[int, str]) -> str:
        descriptions = [
            "all labels together" if len(step) == len(names) > 1 else " with ".join(names[label] for label in step)
            for step in self.steps
        ]
        return f"nnU-Net's post-processing keeps the largest connected component of: {'; '.join(descriptions)}."

    def apply(self, mask: np.ndarray) -> None:
        """Apply the steps to `mask` in place. Each step processes only the bounding box of its labels."""
        if not self.steps:
            return
        # It is slow to import, and most models have no post-processing.
        from acvl_utils.morphology.morphology_helper import remove_all_but_largest_component

        boxes = find_objects(mask, max(map(max, self.steps)))
        for labels in self.steps:
            label_boxes = [box for label in labels if (box := boxes[label - 1])]
            if not label_boxes:
                continue
            bounding_box = tuple(
                slice(min(bounds.start for bounds in axis_bounds), max(bounds.stop for bounds in axis_bounds))
                for axis_bounds in zip(*label_boxes, strict=True)
            )
            crop = mask[bounding_box].T  # in nnU-Net's axis order
            is_selected = np.isin(crop, labels)
            crop[is_selected & ~remove_all_but_largest_component(is_selected)] = 0
