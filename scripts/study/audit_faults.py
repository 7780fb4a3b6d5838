"""Plants faults of known cause and size in label maps with 1 mm voxels."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import cycle

import numpy as np
from scipy import ndimage

FAULT_RATIO = 0.05  # of all structures in all cases
CAUSES = ("swapped", "shifted", "missing", "cut short")
SHIFTS_MM = (2, 4, 8)
CUT_PERCENTAGES = (20, 35, 50)  # of the structure's volume


@dataclass(frozen=True)
class Fault:
    case: str
    labels: tuple[int, ...]
    cause: str
    size: int = 0  # in mm for a shift, and in percent for a cut


def _shift_structures(voxels: np.ndarray, fault: Fault, rng: np.random.Generator) -> np.ndarray:
    direction = rng.normal(size=3)
    offset = np.rint(fault.size * direction / np.linalg.norm(direction))
    is_selected = np.isin(voxels, fault.labels)
    shifted = ndimage.shift(voxels * is_selected, offset, order=0)
    return np.where(shifted > 0, shifted, voxels * ~is_selected)


def _cut_structure(voxels: np.ndarray, fault: Fault, rng: np.random.Generator) -> np.ndarray:
    """Remove the slices at a random end of a random axis whose total volume is closest to `fault.size`."""
    indices = np.argwhere(voxels == fault.labels[0])
    positions = indices[:, rng.integers(3)] * rng.choice([-1, 1])
    planes = np.unique(positions)
    percentages = 100 * np.mean(positions[:, None] > planes, axis=0)
    last_plane = planes[np.abs(percentages - fault.size).argmin()]
    result = voxels.copy()
    result[tuple(indices[positions > last_plane].T)] = 0
    return result


def apply_fault(voxels: np.ndarray, fault: Fault, rng: np.random.Generator) -> np.ndarray:
    if fault.cause == "swapped":
        first, second = fault.labels
        return np.select([voxels == first, voxels == second], np.array([second, first], voxels.dtype), voxels)
    if fault.cause == "missing":
        return voxels * (voxels != fault.labels[0])
    return (_shift_structures if fault.cause == "shifted" else _cut_structure)(voxels, fault, rng)


def plant_faults(label_maps: dict[str, np.ndarray], labels: list[int], seed: int) -> Iterator[tuple[Fault, np.ndarray]]:
    """Yield faults in distinct cases, each with its label map. Half of the shifts move all structures of the case."""
    rng = np.random.default_rng(seed)
    fault_count = round(FAULT_RATIO * len(label_maps) * len(labels))
    cases = rng.permutation(sorted(label_maps))[:fault_count].tolist()
    for case, cause in zip(cases, cycle(rng.permutation(CAUSES).tolist())):
        label_count = {"swapped": 2, "shifted": rng.choice([1, len(labels)])}.get(cause, 1)
        sizes = {"shifted": SHIFTS_MM, "cut short": CUT_PERCENTAGES}.get(cause, [0])
        fault = Fault(case, tuple(rng.permutation(labels)[:label_count].tolist()), cause, int(rng.choice(sizes)))
        yield fault, apply_fault(label_maps[case], fault, rng)
