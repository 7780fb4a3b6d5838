"""Finds the scans in a file, a directory or a zip archive, and groups them into cases."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from wmcg_nnunet.archives import ZIP_ERRORS, StoredFile, is_hidden_file, list_members
from wmcg_nnunet.errors import InputError
from wmcg_nnunet.images.case_directories import CaseLayout
from wmcg_nnunet.images.cases import Case, ScanSearchResult, VolumeReader, get_case_name
from wmcg_nnunet.images.channel_names import MAX_CHANNEL_COUNT, describe_channel_problem, split_channel_number
from wmcg_nnunet.images.files import (
    DATA_SUFFIX,
    SUFFIX,
    find_data_files,
    read_stored_header,
    read_stored_image,
    remove_suffix,
)
from wmcg_nnunet.images.geometry import describe_geometry_mismatch

SUPPORTED_SOURCES = "a NIfTI, NRRD or MetaImage file, a DICOM series, or a directory or zip archive of those"
ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".7z", ".rar")


def is_dicom(file: StoredFile) -> bool:
    """Return whether `file` is a DICOM file, judging by its first bytes and its suffix."""
    with file.open() as stream:
        prefix = stream.read(132)
    if prefix[128:] == b"DICM" or file.virtual_path.suffix.lower() in (".dcm", ".ima"):
        return True
    if DATA_SUFFIX.search(file.virtual_path.name):  # raw voxels can start with any bytes
        return False
    # A file without a preamble starts with a low tag of group 2 or 8.
    return prefix[:2] in (b"\x02\x00", b"\x08\x00") and prefix[3:4] == b"\x00" and len(prefix) == 132


@dataclass
class _NumberedFile:
    file: StoredFile
    reader: VolumeReader
    stem: str
    case_name: str  # `stem` without its number
    number: int | None


def _looks_like_channels(group: list[_NumberedFile]) -> bool:
    """Return whether files numbered from 0000 share a directory and a grid, unlike the scans of a numbered cohort."""
    if not 1 < len(group) <= MAX_CHANNEL_COUNT or [member.number for member in group] != list(range(len(group))):
        return False
    if len({member.file.virtual_path.parent for member in group}) > 1:
        return False
    try:
        grids = [member.reader.read_header().create_placeholder() for member in group]
    except InputError:  # it is reported when that file's case is read
        return False
    return not any(describe_geometry_mismatch(grids[0], grid) for grid in grids[1:])


@dataclass
class _ScanSearch:
    root: Path
    channel_count: int | None
    modality: str | None
    layout: CaseLayout
    result: ScanSearchResult = field(default_factory=ScanSearchResult)

    def add_failure(self, path: Path, error: Exception) -> None:
        problem = str(error)
        if not isinstance(error, InputError):
            problem = f"{path} cannot be read ({error}). Check that it exists and is readable."
        self.result.cases.append(Case(get_case_name(path, self.root), str(path), problem=problem, location=path))

    def iterate_files(self, path: Path, excluded_directories: set[Path]) -> Iterator[StoredFile]:
        """Yield all files below `path`. Follow symlinks, except to `excluded_directories` and to ancestors."""
        try:
            if path.is_dir():
                if path.resolve() not in excluded_directories:
                    for child in sorted(path.iterdir()):
                        if not is_hidden_file(Path(child.name)):
                            yield from self.iterate_files(child, excluded_directories | {path.resolve()})
            elif path.suffix.lower() == ".zip":
                yield from list_members(path)
            elif path.is_file() or not path.exists():  # a broken link is reported when it is opened
                yield StoredFile(path)
        except (OSError, InputError) as error:
            self.add_failure(path, error)

    def add_volumes(self, files: list[StoredFile]) -> None:
        data_files = defaultdict(list)
        for file in files:
            if DATA_SUFFIX.search(file.virtual_path.name):
                data_files[file.virtual_path.parent].append(file)
        readers = {}
        for file in files:
            if file.virtual_path.name.lower().endswith(".seg.nrrd"):
                self.result.skipped.append(f"{file}: a segmentation")
            elif file.virtual_path.name.lower().endswith(ARCHIVE_SUFFIXES):
                self.result.skipped.append(f"{file}: an archive that must be unpacked first")
            elif SUFFIX.search(file.virtual_path.name):
                parts = file, data_files[file.virtual_path.parent]
                readers[file] = VolumeReader(partial(read_stored_header, *parts), partial(read_stored_image, *parts))
        groups: dict[str, list[_NumberedFile]] = defaultdict(list)
        for file, reader in readers.items():
            stem = remove_suffix(get_case_name(file.virtual_path, self.root))
            name, number = split_channel_number(stem)
            if self.layout.is_channel_name(file.virtual_path.name):
                case = Case(stem, str(file), [file.path], [reader], location=file.virtual_path)
                self.result.cases.append(case)
            else:
                groups[name.lower()].append(_NumberedFile(file, reader, stem, name, number))
        for group in groups.values():
            group.sort(key=lambda member: -1 if member.number is None else member.number)
            self.result.cases += self.create_cases(group)

    def create_cases(self, group: list[_NumberedFile]) -> list[Case]:
        """Return the cases of files whose names differ only in a final number."""
        if self.channel_count and (self.channel_count > 1 or _looks_like_channels(group)):
            case = Case(group[0].case_name, str(group[0].file), location=group[0].file.virtual_path)
            case.files = [member.file.path for member in group]
            case.readers = [member.reader for member in group]
            paths = [member.file.virtual_path for member in group]
            numbers = [member.number for member in group]
            case.problem = describe_channel_problem(paths, numbers, self.channel_count)
            return [case]
        return [
            Case(
                member.case_name if member.number == 0 else member.stem,
                str(member.file),
                [member.file.path],
                [member.reader],
                location=member.file.virtual_path,
            )
            for member in group
        ]

    def filter_dicom_files(self, files: list[StoredFile]) -> Iterator[StoredFile]:
        for file in files:
            try:
                if not SUFFIX.search(file.virtual_path.name) and is_dicom(file):
                    yield file
            except (OSError, InputError, *ZIP_ERRORS) as error:
                self.add_failure(file.virtual_path, error)

    def add_series(self, files: list[StoredFile], required_file: StoredFile | None = None) -> None:
        """Add a case for each DICOM series in `files`, or only for those that contain `required_file`."""
        if not files:
            return
        # pydicom is slow to import.
        from wmcg_nnunet.images.dicom.frames import read_header
        from wmcg_nnunet.images.dicom.series import group_series
        from wmcg_nnunet.images.dicom.volume import read_series, read_series_header

        all_series = group_series(list(map(read_header, files)))
        series_by_directory = defaultdict(list)
        for series in all_series:
            # `modality` is that of the first channel.
            channel = self.layout.locate_channel(series.location)
            modality = None if channel and channel.index else self.modality
            if modality and series.modality not in (modality, "OT", "") and not series.skip_reason:
                series.skip_reason = f"of the modality {series.modality}, and the model takes {modality}"
            if not series.skip_reason:
                series_by_directory[series.directory].append(series)
        for series in all_series:
            if required_file and required_file not in (header.file for header in series.headers):
                continue
            if series.skip_reason:
                self.result.skipped.append(f"{series}: {series.skip_reason}")
                continue
            name = get_case_name(series.directory, self.root)
            siblings = series_by_directory[series.directory]
            if len(siblings) > 1:
                short_names = [sibling.get_name(with_uid=False) for sibling in siblings]
                is_ambiguous = short_names.count(series.get_name(with_uid=False)) > 1
                name += f"_{series.get_name(with_uid=is_ambiguous)}"
            paths = list(dict.fromkeys(header.file.path for header in series.headers))
            reader = VolumeReader(partial(read_series_header, series), partial(read_series, series))
            self.result.cases.append(Case(name, str(series), paths, [reader], series, location=series.location))

    def add_files(self, files: list[StoredFile]) -> None:
        self.add_volumes(files)
        self.add_series(list(self.filter_dicom_files(files)))

    def add_sibling_channels(self, path: Path) -> None:
        """Add the channels of the case directory that contains the file at `path`."""
        siblings = [sibling for sibling in sorted(path.parent.iterdir()) if not is_hidden_file(Path(sibling.name))]
        selected = [
            sibling
            for sibling in siblings
            if self.layout.is_channel_name(sibling.name) or DATA_SUFFIX.search(sibling.name)
        ]
        self.add_files([file for sibling in selected for file in self.iterate_files(sibling, set())])

    def add_single_file(self, path: Path) -> None:
        """Add the volume or the DICOM series that the file at `path` belongs to."""
        source_file = StoredFile(path)
        siblings = [StoredFile(sibling) for sibling in sorted(path.parent.iterdir()) if sibling.is_file()]
        siblings = [file for file in siblings if file == source_file or not is_hidden_file(Path(file.path.name))]
        if not SUFFIX.search(path.name) and is_dicom(source_file):
            self.add_series(list(self.filter_dicom_files(siblings)), required_file=source_file)
        else:
            # Either a detached header or its data file selects the pair.
            headers = [file for file in siblings if find_data_files(file, [source_file])]
            data_files = [file for file in siblings if DATA_SUFFIX.search(file.path.name)]
            self.add_volumes([*(headers or [source_file]), *data_files])


def find_scans(
    source: Path,
    channels: int | None = None,
    modality: str | None = None,
    output: Path | None = None,
    channel_file_names: Sequence[str] = (),
) -> ScanSearchResult:
    """Find the cases in `source`.

    Args:
        source: A directory or zip archive, which is searched recursively, or one file of a volume or DICOM series.
        channels: The number of channels that each case must have. If None, each volume is a case.
        modality: A DICOM modality, such as "CT". Series of other modalities are skipped.
        output: The output directory, which is excluded from the search.
        channel_file_names: The name of each channel's file or DICOM directory, such as "T1". Each directory that has
            one of them is a case, and its other files are skipped.

    Returns:
        The cases and the skipped files. An unreadable case is included, with its `problem` set.

    Raises:
        InputError: If `source` does not exist, contains no scan, or is the output directory.
    """
    if not source.exists():
        raise InputError(f"{source} does not exist. Pass {SUPPORTED_SOURCES}.")
    source = Path(os.path.abspath(source))
    if output and output.resolve() == source.resolve():
        raise InputError(f"The output directory must differ from the input, got {source} for both.")
    is_container = source.is_dir() or source.suffix.lower() == ".zip"
    root = source if is_container else source.parent
    layout = CaseLayout(root, channel_file_names)
    search = _ScanSearch(root, channels, modality, layout)
    if is_container:
        search.add_files(list(search.iterate_files(source, {output.resolve()} if output else set())))
    elif layout.is_channel_name(source.name) and SUFFIX.search(source.name):
        search.add_sibling_channels(source)
    else:
        search.add_single_file(source)
    result = layout.group_cases(search.result)
    if not result.cases:
        raise InputError("\n".join([f"{source} holds no scan. Pass {SUPPORTED_SOURCES}.", *result.skipped]))
    name_counts = Counter(case.name.lower() for case in result.cases)
    for case in result.cases:
        if name_counts[case.name.lower()] > 1:
            case.problem = f"Another scan would also be written as {case.name}. Rename one of them."
    return result
