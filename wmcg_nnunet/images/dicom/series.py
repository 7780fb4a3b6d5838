"""Groups DICOM files into volumes."""

import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

import numpy as np

from wmcg_nnunet.images.dicom.frames import SPLIT_TAGS, Frame, Header

MIN_SLICES = 3
POSITION_TOLERANCE_MM = 0.01


@dataclass
class Series:
    """The files of one volume. If they do not form a volume, `skip_reason` or `problem` gives the cause."""

    headers: list[Header]
    frames: list[Frame] = field(default_factory=list)
    name_suffix: str = ""  # distinguishes the volumes of one DICOM series
    skip_reason: str = ""
    problem: str = ""

    @property
    def directory(self) -> Path:
        """The deepest directory that contains all files of the series."""
        directories = {header.file.virtual_path.parent for header in self.headers}
        first = min(directories)
        ancestors = (first, *first.parents)
        return next(ancestor for ancestor in ancestors if all(path.is_relative_to(ancestor) for path in directories))

    @property
    def location(self) -> Path:
        """The path of the series' only file, or else its directory."""
        return self.headers[0].file.virtual_path if len(self.headers) == 1 else self.directory

    @property
    def modality(self) -> str:
        return self.headers[0].modality

    def get_name(self, with_uid: bool) -> str:
        first = self.headers[0]
        checksum = f"{zlib.crc32(first.series.encode(errors='replace')):08x}" if with_uid else ""
        return "_".join(filter(None, [f"series{first.series_number}", checksum, self.name_suffix]))

    def __str__(self) -> str:
        if len(self.headers) == 1:
            return str(self.headers[0].file)
        series_number = self.headers[0].series_number or "without a number"
        return f"{self.directory}, series {series_number} ({len(self.headers)} files)"


def get_slice_positions(frames: Sequence[Frame]) -> np.ndarray:
    """Return each frame's position along the normal of the first frame, in mm."""
    return np.array([frame.origin for frame in frames]) @ frames[0].normal


def _group_by_orientation(frames: list[Frame]) -> list[list[Frame]]:
    groups: list[tuple[np.ndarray, list[Frame]]] = []
    for frame in frames:
        directions = frame.directions
        matches = [members for orientation, members in groups if np.abs(orientation - directions).max() < 1e-3]
        if matches:
            matches[0].append(frame)
        else:
            groups.append((directions, [frame]))
    return [members for _, members in groups]


def _has_overlap(stacks: list[list[Frame]]) -> bool:
    ranges = sorted((positions.min(), positions.max()) for positions in map(get_slice_positions, stacks))
    return any(later[0] < earlier[1] + POSITION_TOLERANCE_MM for earlier, later in pairwise(ranges))


def _split_by_tags(frames: list[Frame], tag_names: Sequence[str]) -> Iterator[tuple[list[str], list[Frame]]]:
    """Yield each volume's name parts and frames. A tag can vary within a volume, so only overlapping stacks split."""
    for index, tag_name in enumerate(tag_names):
        stacks = defaultdict(list)
        for frame in frames:
            stacks[frame.split_values[tag_name]].append(frame)
        if min(map(len, stacks.values())) >= MIN_SLICES and _has_overlap(list(stacks.values())):
            for value, stack in stacks.items():
                for name_parts, volume_frames in _split_by_tags(stack, tag_names[index + 1 :]):
                    yield [tag_name + re.sub(r"[^\w.]", "", value), *name_parts], volume_frames
            return
    yield [], frames


def _split_into_volumes(headers: list[Header]) -> Iterator[Series]:
    """Yield the volumes in the `headers` of one DICOM series."""
    if problems := [header.problem for header in headers if header.problem]:
        has_frames = any(header.frames for header in headers)
        if len(headers) < MIN_SLICES and "PixelSpacing" in problems[0] and not has_frames:
            yield Series(headers, skip_reason="too few slices for a volume")
        else:
            yield Series(headers, problem=problems[0])
        return
    headers_by_file = {header.file: header for header in headers}

    def get_headers(frames: list[Frame]) -> list[Header]:
        return [headers_by_file[file] for file in dict.fromkeys(frame.file for frame in frames)]

    groups = _group_by_orientation([frame for header in headers for frame in header.frames])
    stacks = [group for group in groups if len(np.unique(get_slice_positions(group).round(2))) >= MIN_SLICES]
    if unused_frames := [frame for group in groups if group not in stacks for frame in group]:
        yield Series(get_headers(unused_frames), unused_frames, skip_reason="too few parallel slices for a volume")
    for number, stack in enumerate(stacks, 1):
        prefix = [f"plane{number}"] if len(stacks) > 1 else []
        for name_parts, frames in _split_by_tags(stack, list(SPLIT_TAGS)):
            yield Series(get_headers(frames), frames, name_suffix="_".join(prefix + name_parts))


def _get_origins(headers: list[Header]) -> set[tuple[float, ...]]:
    return {tuple(frame.origin.round(2)) for header in headers for frame in header.frames}


def _merge_directories(directories: list[list[Header]]) -> list[list[Header]]:
    """Merge a series that is spread over `directories`, unless they hold copies or scans that reuse one UID."""
    origin_counts = Counter(origin for headers in directories for origin in _get_origins(headers))
    if max(origin_counts.values(), default=1) > 1:
        return directories
    stacks = [[frame for header in headers for frame in header.frames] for headers in directories]
    is_fragmented = min(map(len, stacks)) < MIN_SLICES
    if not is_fragmented and _has_overlap(stacks) and not _has_unique_numbers(stacks):
        return directories
    return [[header for headers in directories for header in headers]]


def _has_unique_numbers(stacks: list[list[Frame]]) -> bool:
    numbers = [frame.number for stack in stacks for frame in stack]
    return len(set(numbers)) == len(numbers)


def group_series(headers: list[Header]) -> list[Series]:
    """Return a Series for each volume in `headers`, and for each group of skipped or unreadable files."""
    skipped_headers: dict[tuple[Path, str, str], list[Header]] = defaultdict(list)
    scan_headers: dict[Hashable, dict[Path, list[Header]]] = defaultdict(lambda: defaultdict(list))
    for header in headers:
        directory = header.file.virtual_path.parent
        if header.skip_reason:
            skipped_headers[directory, header.series, header.skip_reason].append(header)
        else:
            series_key = header.series or (directory, header.series_number)
            scan_headers[series_key, header.patient, header.modality][directory].append(header)
    all_series = [Series(members, skip_reason=reason) for (*_, reason), members in skipped_headers.items()]
    for headers_by_directory in scan_headers.values():
        for members in _merge_directories(list(headers_by_directory.values())):
            all_series.extend(_split_into_volumes(members))

    # A corrupt file without a series UID may be the last slice of any scan in its directory.
    unidentified = [series for series in all_series if series.problem and not series.headers[0].series]
    for corrupt in unidentified:
        siblings = [
            series
            for series in all_series
            if series.frames and not series.skip_reason and series.directory == corrupt.directory
        ]
        for series in siblings:
            series.problem = corrupt.problem
        if siblings:
            all_series.remove(corrupt)
    return all_series
