"""Reads the segments of a binary, fractional or label map DICOM SEG as masks."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import highdicom as hd
import numpy as np
from pydicom import Dataset

from wmcg_nnunet.images.dicom.frames import add_geometry_groups
from wmcg_nnunet.images.dicom.identity import open_dataset
from wmcg_nnunet.images.dicom.planes import NamedMask, Plane, SliceStack
from wmcg_nnunet.images.regridding import find_bounding_box

MIN_PARALLEL_COSINE = 0.9999


def _get_steps(dataset: Dataset) -> np.ndarray:
    shared = dataset.SharedFunctionalGroupsSequence[0]
    directions = np.array(shared.PlaneOrientationSequence[0].ImageOrientationPatient, float).reshape(2, 3).T
    return directions * np.array(shared.PixelMeasuresSequence[0].PixelSpacing, float)[::-1]


def _select_stack(dataset: Dataset, origins: np.ndarray, stacks: Sequence[SliceStack]) -> SliceStack:
    """Return the slices of the frames at `origins`. A SEG omits empty frames, so they alone do not give the spacing."""
    steps = _get_steps(dataset)
    normal = np.cross(*steps.T)
    normal /= np.linalg.norm(normal)
    measures = dataset.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0]
    declared_spacing = abs(float(measures.get("SpacingBetweenSlices") or measures.get("SliceThickness") or 0))
    own_heights = origins[0] @ normal + np.array([0, declared_spacing or 1])
    own_stack = SliceStack(origins[0], steps, normal, normal, own_heights)
    stack = next((stack for stack in stacks if abs(stack.normal @ normal) > MIN_PARALLEL_COSINE), own_stack)
    stack = replace(stack, origin=origins[0], steps=steps)
    return stack.fit_to_planes(origins @ stack.normal, declared_spacing)


def _split_frame(dataset: Dataset, index: int, pixels: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the number and the boolean mask of each segment in the frame at `index`."""
    if dataset.SegmentationType == "LABELMAP":
        yield from ((int(number), pixels == number) for number in np.unique(pixels) if number)
        return
    groups = dataset.PerFrameFunctionalGroupsSequence[index], dataset.SharedFunctionalGroupsSequence[0]
    identification = next(filter(None, (group.get("SegmentIdentificationSequence") for group in groups)))
    max_value = dataset.get("MaximumFractionalValue") or 1
    yield int(identification[0].ReferencedSegmentNumber), pixels >= max_value / 2


def _get_segment_name(segment: Dataset) -> str:
    return str(segment.get("SegmentLabel") or segment.SegmentedPropertyTypeCodeSequence[0].CodeMeaning)


def read_dicom_seg(path: Path, stacks: Sequence[SliceStack]) -> Iterator[NamedMask]:
    """Yield a mask for each segment. A fractional segment has the voxels with at least half its maximum value.

    Args:
        path: The SEG file.
        stacks: The slices on which it can have been drawn, in order of preference.

    Raises:
        InputError: If the file is corrupt.
    """
    with open_dataset(path, with_pixels=True) as dataset:
        add_geometry_groups(dataset, 0)
        positions = [item.PlanePositionSequence[0] for item in dataset.PerFrameFunctionalGroupsSequence]
        origins = np.array([position.ImagePositionPatient for position in positions], float)
        stack = _select_stack(dataset, origins, stacks)
        names = {int(segment.SegmentNumber): _get_segment_name(segment) for segment in dataset.SegmentSequence}
        names.pop(0, None)  # the background of a label map
        # highdicom unpacks one frame at a time, also if 1-bit frames do not start on a byte boundary.
        image = hd.Image.from_dataset(dataset, copy=False)
        planes = defaultdict(list)
        for index, origin in enumerate(origins):
            for number, pixels in _split_frame(dataset, index, image.get_stored_frame(index + 1).T):
                box = find_bounding_box(pixels)
                planes[number].append(Plane(origin + stack.steps @ [side.start for side in box], pixels[box].copy()))
        if undeclared := planes.keys() - names.keys():
            raise ValueError(f"it does not describe the segment {min(undeclared)}")
    for number, name in names.items():
        yield NamedMask(name, stack.create_mask(planes.pop(number, []), f"The segment {name!r} of {path}"))
