"""Decides for each label file whether it is a label map, or the mask of the structure that its name gives."""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

from wmcg_nnunet.archives import StoredFile, is_hidden_file
from wmcg_nnunet.datasets.custom.case_list import CaseEntry, LabelSource
from wmcg_nnunet.datasets.custom.names import extract_channel, get_name_key, is_generic_token, split_words
from wmcg_nnunet.errors import InputError
from wmcg_nnunet.images.dicom.identity import LABEL_MODALITIES, read_identity
from wmcg_nnunet.images.files import SUFFIX
from wmcg_nnunet.images.finding import is_dicom
from wmcg_nnunet.images.slicer_reader import SEGMENTATION_SUFFIX, get_case_name


@dataclass(frozen=True)
class LabelFile:
    path: Path
    name: str = ""  # of the structure if it is a mask. Files that name their segments ignore it.
    is_explicit: bool = False  # whether the user gave `name`, so that all nonzero values are the structure


def _is_label_file(path: Path) -> bool:
    if SUFFIX.search(path.name):
        return True
    with suppress(InputError):
        return path.is_file() and is_dicom(StoredFile(path)) and read_identity(path).modality in LABEL_MODALITIES
    return True  # reading the corrupt file reports it


def _expand_source(source: LabelSource, image_paths: Collection[Path]) -> list[Path]:
    """Return the label files of `source`. A directory without any is returned itself, and reading it is an error."""
    if not os.path.isdir(source.path):
        return [source.path]
    paths = [path for path in sorted(source.path.rglob("*")) if not is_hidden_file(path.relative_to(source.path))]
    return [path for path in paths if path not in image_paths and _is_label_file(path)] or [source.path]


def _list_files(entry: CaseEntry) -> list[LabelFile]:
    return [
        LabelFile(path, source.name, is_explicit=bool(source.name))
        for source in dict.fromkeys(entry.labels)
        for path in _expand_source(source, entry.image_paths)
    ]


def _list_case_names(entry: CaseEntry, channels: Sequence[str]) -> Iterator[str]:
    """Yield the names by which a label file can refer to its case."""
    yield entry.name
    for path in entry.image_paths:
        for name in (re.sub(r"_000\d$", "", get_case_name(path)), get_case_name(path), path.parent.name):
            words = split_words(extract_channel(name, channels)[1])
            yield name
            yield "_".join(word for word in words if not is_generic_token(word.lower()))
            yield from ("_".join(words[:stop]) for stop, word in enumerate(words, 1) if word[-1].isdigit())
        yield from (parent.name for parent in path.parents[1:3] if re.search(r"\d", parent.name))


def _extract_structure_name(text: str, case_keys: Collection[str]) -> str:
    """Remove the case's name and words such as "mask" from both ends of `text`."""
    words = list(re.finditer(r"[^\W_]+", text))

    def is_removable(part: list[re.Match[str]]) -> bool:
        key = get_name_key(" ".join(word[0] for word in part))
        return key in case_keys or is_generic_token(key)

    while words:
        splits = [(words[:length], words[length:]) for length in range(len(words), 0, -1)]
        splits += [(words[length:], words[:length]) for length in range(1, len(words))]
        remainder = next((kept for removed, kept in splits if is_removable(removed)), None)
        if remainder is None:
            return text[words[0].start() : words[-1].end()]
        words = remainder
    return ""


def _name_files(
    entry: CaseEntry, files: list[LabelFile], channels: Sequence[str], shared_stems: Collection[str]
) -> list[LabelFile]:
    """Give each of a case's `files` the name that it has if it is a mask. Other cases have `shared_stems` too."""
    case_keys = set(map(get_name_key, _list_case_names(entry, channels)))
    image_keys = {get_name_key(get_case_name(path)) for path in entry.image_paths}
    # A stem that other cases have does not contain this case's name: rib_1 in the case 1 keeps its number.
    shared_keys = set(map(get_name_key, channels)) if len(files) > 1 else {key for key in case_keys if key.isalpha()}

    def get_name(path: Path) -> str:
        if not SUFFIX.search(path.name) or path.name.lower().endswith(SEGMENTATION_SUFFIX):
            return ""
        stem = get_case_name(path)
        is_shared = get_name_key(stem) in shared_stems and get_name_key(stem) not in image_keys
        return _extract_structure_name(stem, shared_keys if is_shared else case_keys)

    files = [replace(file, name=file.name or get_name(file.path)) for file in files]
    # In a layout such as liver/case_1.nii.gz and spleen/case_1.nii.gz, the directories name the structures.
    unnamed = [file for file in files if not file.name and SUFFIX.search(file.path.name)]
    names = {file: _extract_structure_name(file.path.parent.name, case_keys) for file in unnamed}
    if len(set(names.values())) > 1 and all(names.values()):
        files = [replace(file, name=names.get(file, file.name)) for file in files]
    return files


def list_label_files(
    entries: Sequence[CaseEntry], channels: Sequence[str], value_names: Collection[str]
) -> list[list[LabelFile]]:
    """Return the label files of each of `entries`. `value_names` are the names in --labels.

    Several files of one case are masks. A single one is a mask only if its name is evidently a structure's.
    """
    files_by_case = list(map(_list_files, entries))
    stems_by_case = [{get_name_key(get_case_name(file.path)) for file in files} for files in files_by_case]
    shared_stems = {stem for stem, count in Counter(chain(*stems_by_case)).items() if count > 1}
    files_by_case = [
        _name_files(entry, files, channels, shared_stems) for entry, files in zip(entries, files_by_case, strict=True)
    ]
    counts = Counter(get_name_key(file.name) for files in files_by_case for file in files)
    mask_keys = {get_name_key(file.name) for files in files_by_case if len(files) > 1 for file in files} - {""}
    names_values = bool(value_names) and counts.keys().isdisjoint(map(get_name_key, value_names))

    def resolve_single_file(entry: CaseEntry, file: LabelFile) -> LabelFile:
        key = get_name_key(file.name)
        if file.is_explicit or key in mask_keys:
            return file
        if not key and get_name_key(directory_name := _extract_structure_name(file.path.parent.name, ())) in mask_keys:
            return replace(file, name=directory_name)
        is_in_case_directory = any(file.path.is_relative_to(path.parent) for path in entry.image_paths)
        is_structure = (counts[key] > 1 and not key.isdigit()) or (is_in_case_directory and not re.search(r"\d", key))
        return file if is_structure and not names_values else LabelFile(file.path)

    return [
        [resolve_single_file(entry, files[0])] if len(files) == 1 else files
        for entry, files in zip(entries, files_by_case, strict=True)
    ]
