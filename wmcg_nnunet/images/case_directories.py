"""Groups volumes into cases by their directory, where each channel has a fixed name: CASE/T1.nii.gz, CASE/T2/*.dcm."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import nibabel as nib

from wmcg_nnunet.errors import InputError
from wmcg_nnunet.images.cases import Case, ScanSearchResult, VolumeReader, get_case_name
from wmcg_nnunet.images.channel_names import split_channel_number
from wmcg_nnunet.images.files import SUFFIX, remove_suffix
from wmcg_nnunet.images.geometry import copy_geometry, describe_geometry_mismatch
from wmcg_nnunet.images.regridding import compute_covered_fraction, resample_channel

MIN_COVERED_FRACTION = 0.5  # of either field of view, so that a slab within the first channel is accepted
MAX_LISTED_FILES = 3

type ChannelVolumes = list[list[Case]]  # for each channel, the volumes that have its name


@dataclass(frozen=True)
class ChannelLocation:
    case_directory: Path
    index: int


def _read_on_first_grid(reader: VolumeReader, first_reader: VolumeReader, name: str) -> nib.Nifti1Image:
    """Read a later channel, and resample it by world coordinates if it is not on the first channel's grid."""
    grid = first_reader.read_header().create_placeholder()
    channel = reader.read_image()
    if not describe_geometry_mismatch(grid, channel):
        return channel
    covered_fraction = compute_covered_fraction(grid, channel)
    if max(covered_fraction, compute_covered_fraction(channel, grid)) < MIN_COVERED_FRACTION:
        raise InputError(
            f"{name} covers only {covered_fraction:.0%} of the first channel. Register it to that channel."
        )
    return copy_geometry(grid, resample_channel(channel, grid))


def _format_paths(volumes: Sequence[Case], directory: Path) -> str:
    names = [str(volume.location.relative_to(directory)) for volume in volumes[:MAX_LISTED_FILES]]
    omitted_count = len(volumes) - len(names)
    return ", ".join(names) + (f" and {omitted_count} more" if omitted_count else "")


@dataclass(frozen=True)
class CaseLayout:
    """The case directories below `root`. Without `channel_file_names`, there is none."""

    root: Path
    channel_file_names: Sequence[str]

    def _get_channel_index(self, name: str) -> int | None:
        stem = re.sub(r"(?i)\.(zip|dcm)$", "", remove_suffix(name))
        indices = {file_name.casefold(): index for index, file_name in enumerate(self.channel_file_names)}
        return indices.get(stem.casefold())

    def is_channel_name(self, name: str) -> bool:
        return self._get_channel_index(name) is not None

    def locate_channel(self, location: Path) -> ChannelLocation | None:
        """Return the channel that a volume file is, or whose directory contains a DICOM series at any depth."""
        candidates = [location] if SUFFIX.search(location.name) else [location, *location.parents]
        for path in candidates:
            index = self._get_channel_index(path.name)
            if index is not None and self.root in path.parents:
                return ChannelLocation(path.parent, index)
        return None

    def _describe_layout(self) -> str:
        names = ", ".join(self.channel_file_names)
        return f"The model takes a directory per case, with one image file or DICOM directory for each of: {names}."

    def _describe_problem(self, directory: Path, channels: ChannelVolumes, other_volumes: list[Case]) -> str:
        if problems := [volume.problem for volumes in channels for volume in volumes if volume.problem]:
            return problems[0]
        for name, volumes in zip(self.channel_file_names, channels, strict=True):
            if not volumes:
                found = f" Its other volumes are {_format_paths(other_volumes, directory)}." if other_volumes else ""
                return f"This case has no {name}. {self._describe_layout()}{found}"
            if len(volumes) > 1:
                sources = " and ".join(volume.source for volume in volumes)
                return f"This case has {len(volumes)} volumes for {name}: {sources}. Move all but one elsewhere."
        patient_ids = {volumes[0].series.headers[0].patient for volumes in channels if volumes[0].series}
        if len(patient_ids - {""}) > 1:
            return "The channels of this case differ in PatientID. Replace the other patient's series."
        return ""

    def _create_cases(self, directory: Path, channels: ChannelVolumes, other_volumes: list[Case]) -> list[Case]:
        if len(channels) == 1 and len(channels[0]) > 1:
            return channels[0]  # each is a complete input
        case = Case(get_case_name(directory, self.root), str(directory), location=directory)
        case.problem = self._describe_problem(directory, channels, other_volumes)
        if not case.problem:
            first, *later = (volumes[0] for volumes in channels)
            case.series = first.series
            case.files = [file for volume in (first, *later) for file in volume.files]
            case.readers = [first.readers[0]]
            for volume in later:
                read_image = partial(_read_on_first_grid, volume.readers[0], first.readers[0], volume.source)
                case.readers.append(replace(volume.readers[0], read_image=read_image))
        return [case]

    def _find_case_directories(self, volumes: list[Case]) -> dict[Path, ChannelVolumes]:
        found: dict[Path, ChannelVolumes] = defaultdict(lambda: [[] for _ in self.channel_file_names])
        for volume in volumes:
            if channel := self.locate_channel(volume.location):
                found[channel.case_directory][channel.index].append(volume)

        def is_part_of_other_case(directory: Path) -> bool:
            # CASE/labels/T1.nii.gz is no case, but a template in the root does not hide the cases below it.
            outer_cases = [parent for parent in directory.parents if parent in found and all(found[parent])]
            return bool(outer_cases) and not (outer_cases == [self.root] and all(found[directory]))

        return {directory: channels for directory, channels in found.items() if not is_part_of_other_case(directory)}

    def _needs_no_directory(self, volume: Case) -> bool:
        """Return whether a volume outside the case directories is certainly an input, or an error to report."""
        _, number = split_channel_number(remove_suffix(volume.location.name))
        is_complete_series = volume.series is not None and len(self.channel_file_names) == 1
        return number is not None or is_complete_series or not volume.readers

    def group_cases(self, found: ScanSearchResult) -> ScanSearchResult:
        """Merge the channels of each case directory in `found`, and skip the masks and other volumes beside them."""
        directories = self._find_case_directories(found.cases)
        if not directories:
            for case in found.cases:
                if 0 < len(case.readers) < len(self.channel_file_names):
                    case.problem = f"{self._describe_layout()} {case.problem}".strip()
            return found
        result = ScanSearchResult(skipped=found.skipped)
        channel_ids = {id(volume) for channels in directories.values() for volumes in channels for volume in volumes}
        ancestors = {parent for directory in directories for parent in directory.parents}
        other_volumes = defaultdict(list)
        for volume in found.cases:
            if id(volume) in channel_ids:
                continue
            paths = [volume.location, *volume.location.parents]
            if case_directory := next((path for path in paths if path in directories), None):
                other_volumes[case_directory].append(volume)
            elif self._needs_no_directory(volume):
                result.cases.append(volume)
            elif volume.location in ancestors or (volume.location.parent in ancestors and not volume.series):
                result.skipped.append(f"{volume.source}: not in a case directory")
            else:
                # A sibling of the case directories is a case whose channels are missing or misnamed.
                other_volumes[next(path for path in paths if path.parent in ancestors)].append(volume)
        for directory in sorted({*directories, *other_volumes}):
            channels = directories.get(directory) or [[] for _ in self.channel_file_names]
            volumes = other_volumes[directory]
            result.cases += self._create_cases(directory, channels, volumes)
            if volumes and all(channels):
                result.skipped.append(f"{directory}: {_format_paths(volumes, directory)}: not a channel of the model")
        return result
